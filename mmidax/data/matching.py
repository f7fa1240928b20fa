"""Find the cells of some results in an expression matrix: the right rows, or a refusal."""

import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from mmidax.data.cells import CHECKSUM, N_GENES, Cells, by_barcode, file_column, open_cells
from mmidax.data.checksums import split_checksums
from mmidax.data.labels import categories
from mmidax.data.names import examples, positions
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_STRETCH = 8
"""Two samples share single barcodes by chance, but not this many in a row."""
_GIVE_THE_DATA = "Give the data that was annotated, or annotate this data with the model."


def locate(
    source: Any,
    results: pd.DataFrame,
    layer: str | None = None,
    *,
    read: Callable[..., Cells] = open_cells,
    exact: bool = False,
) -> tuple[Cells, np.ndarray]:
    """The opened source, and the row in it of each cell of the table `results`.

    Cells are found by the checksums of their values. Where those cannot serve, since the matrix has
    other genes or another scale, or no model wrote them, cells are found by name and then checked.
    `exact` refuses such a matrix.
    """
    cells = read(source, layer=layer)
    if results is getattr(source, "obs", None):
        return cells, np.arange(len(cells.obs))
    try:
        return cells, _rows(results, cells.identified_obs, exact)
    except InputError as refusal:
        if layer is None or cells is source:
            raise
        # A layer shares its rows with the matrix that was annotated, if that is still beside it.
        with suppress(InputError):
            return cells, _rows(results, read(source, layer=None).identified_obs, exact)
        raise refusal


def _rows(results: pd.DataFrame, offered: pd.DataFrame, exact: bool) -> np.ndarray:
    if CHECKSUM not in results or results[CHECKSUM].isna().any():
        return _by_name(results, offered)
    matrices, values = split_checksums(results[CHECKSUM])
    own_matrices, own_values = split_checksums(offered[CHECKSUM])
    if np.array_equal(values, own_values):
        return np.arange(len(results))
    wanted, names = (by_barcode(obs).index.astype(str) for obs in (results, offered))
    if renamed := not wanted.isin(names).all():
        rows = positions(pd.Index(values), pd.Index(own_values))
    else:
        rows = positions(_hashed([values, wanted]), _hashed([own_values, names]))
    if (rows >= 0).all():
        return rows
    if (lost := (rows < 0) & (exact | (matrices == own_matrices[0]))).any():
        cause = "" if renamed else "It has cells of those names, but with other values. "
        raise _lacking(results.index[lost], cause)
    rows = _by_name(results, offered)
    _refuse_other_depths(results, offered.iloc[rows])
    logger.info("The expression has other genes or another scale, so cells are matched by name.")
    return rows


def _by_name(results: pd.DataFrame, offered: pd.DataFrame) -> np.ndarray:
    """A name that recurs is told apart by the columns that both sides have."""
    if results.index.is_(offered.index):  # One table was made from the other, in this process.
        return np.arange(len(results))
    wanted, names = (by_barcode(obs).index.astype(str) for obs in (results, offered))
    if (absent := (rows := positions(wanted, names)) < 0).any():
        raise _lacking(results.index[absent], f"Its own are {examples(names)}. ")
    if not (recurs := wanted.isin(names[names.duplicated()])).any():
        _refuse_other_metadata(results, offered.iloc[rows])
        return rows
    keys = [(wanted, names)] + [
        (left, right)
        for left, right in _shared_columns(results, offered).values()
        if _hashed([wanted, left]).isin(_hashed([names, right])).all()
    ]
    left, right = map(_hashed, zip(*keys, strict=True))
    rows = positions(left, right)
    ambiguous = left.isin(right[right.duplicated()]).any()
    if (rows < 0).any() or (ambiguous and not _in_one_order(wanted, names)):
        raise InputError(
            f"Several cells of the expression data share a name, such as "
            f"{examples(wanted[recurs].unique())}, and no column of both tables tells them apart. "
            "Give both a column of samples, or give every cell a name of its own."
        )
    return rows


def _in_one_order(wanted: pd.Index, names: pd.Index) -> bool:
    """Whether the names are the same, and would not be if two samples changed places."""
    if not wanted.equals(names) or len(names) <= _STRETCH:
        return False
    stretches = np.lib.stride_tricks.sliding_window_view(pd.factorize(names)[0], _STRETCH)
    return not pd.DataFrame(stretches).duplicated().any()


def _refuse_other_depths(results: pd.DataFrame, matched: pd.DataFrame) -> None:
    """A cell that has many genes in one matrix has many in any other. Each file must show it."""
    if N_GENES not in results:
        return
    depths = pd.DataFrame({i: obs[N_GENES].to_numpy() for i, obs in enumerate((results, matched))})
    files = file_column(matched)
    for _, own in depths.groupby(np.zeros(len(depths)) if files is None else categories(files)[0]):
        if (own.nunique() > 1).all() and not _are_related(own[0], own[1]):
            raise InputError(
                "The expression data has the annotated cells' names, such as "
                f"{examples(results.index[own.index])}, but they seem to be other cells: their "
                f"numbers of detected genes are unrelated. {_GIVE_THE_DATA}"
            )


def _are_related(first: pd.Series, second: pd.Series) -> bool:
    """Whether each value follows its partner, by three standard errors more than their neighbours.

    Two samples that are sorted alike also rise and fall alike, so this is of steps between cells.
    """
    steps, others = first.rank().diff(), second.rank().diff()
    if steps.equals(others):
        return True
    by_place = np.nanmax([0, *(steps.corr(others.shift(lag), min_periods=3) for lag in (-1, 1))])
    return steps.corr(others, min_periods=3) - by_place > min(3 / np.sqrt(len(steps)), 0.5)


def _refuse_other_metadata(results: pd.DataFrame, matched: pd.DataFrame) -> None:
    """A user may have changed a column, but another sample's cells differ in most of them."""
    shared = _shared_columns(results, matched)
    differing = [name for name, (left, right) in shared.items() if (left != right).any()]
    if len(differing) > max(len(shared) / 2, 1):
        raise InputError(
            "The expression data has the annotated cells' names, but they seem to be other cells: "
            f"the two differ in the columns {examples(differing)}. {_GIVE_THE_DATA}"
        )


def _shared_columns(
    results: pd.DataFrame, offered: pd.DataFrame
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each column of both, in a form that is equal whatever type or file it was kept in."""
    names = results.columns.intersection(offered.columns).difference([CHECKSUM, N_GENES])
    shared = {name: (_comparable(results[name]), _comparable(offered[name])) for name in names}
    files, own_files = file_column(results), file_column(offered)
    if files is not None and own_files is not None:
        own = categories(own_files)[1]
        closest = {name: _closest_path(name, own) for name in categories(files)[1]}
        shared[str(files.name)] = _comparable(files.map(closest)), _comparable(own_files)
    return shared


def _closest_path(path: str, others: list[str]) -> str:
    """The one of `others` that ends most like it, as when it is named from another folder."""
    parts = PurePath(path).parts[::-1]
    alike = [sum(takewhile(bool, map(eq, parts, PurePath(x).parts[::-1]))) for x in others]
    best = max(alike, default=0)
    return others[alike.index(best)] if best and alike.count(best) == 1 else path


def _comparable(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_float_dtype(column) and (column % 1).any():  # Too many values to spell.
        return np.nan_to_num(column.to_numpy(np.float32, na_value=np.nan), nan=np.inf)
    codes, names = categories(column)
    return pd.util.hash_array(np.array([*names, ""], object))[codes]


def _hashed(columns: Any) -> pd.Index:
    table = pd.DataFrame(dict(enumerate(map(np.asarray, columns))))
    return pd.Index(pd.util.hash_pandas_object(table, index=False))


def _lacking(names: pd.Index, cause: str) -> InputError:
    return InputError(
        f"The expression data lacks {len(names):,} of the annotated cells, such as "
        f"{examples(names)}. {cause}{_GIVE_THE_DATA}"
    )
