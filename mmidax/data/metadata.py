"""Join a table of metadata to the cells by barcode."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from mmidax.data.delimited import MISSING, decimal_mark, open_delimited, ungrouped
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_PLAIN_NUMBER = r"[-+]?((0|[1-9]\d{0,14})([.,]\d*)?|\.\d+)([eE][-+]?\d+)?"  # "007" is a name.


def join_metadata(obs: pd.DataFrame, metadata: str | Path | pd.DataFrame) -> pd.DataFrame:
    """`obs` with the columns of a table, which has the barcodes in its index or any column."""
    cells = obs.index.astype(str)
    if isinstance(metadata, pd.DataFrame):
        table, delimiter = metadata.reset_index(names="barcode (index)"), None
    else:
        table, delimiter = _read(Path(metadata).expanduser(), cells)
    if (names := cosmx_names(table)) is not None:
        table = table.assign(**{"": names})
    key = _barcode_column(table, cells)
    places = _places(cells, pd.Index(table[key].astype(str)), table)
    table = table.drop(columns=[key, "barcode (index)", ""], errors="ignore")
    if delimiter is not None:
        table = typed(table[table.index.isin(places)], delimiter)
    if replaced := [name for name in table if name in obs]:
        logger.warning("The metadata replaces the cells' own %s.", examples(replaced, 10))
    joined = table.reindex(places)
    return obs.assign(**{str(name): column.array for name, column in joined.items()})


def typed(text: pd.DataFrame, delimiter: str) -> pd.DataFrame:
    """A file's columns as numbers where every value is plainly one, and otherwise categories."""
    columns = text.reset_index(drop=True).items()
    # Beside semicolons or decimal commas, a point is as likely to mark thousands as a comma is.
    first = map(str, text[:60].to_numpy().ravel())
    marks = ",." if delimiter == ";" or decimal_mark(first) == "," else ","
    return pd.DataFrame({name: _typed(each, marks).array for name, each in columns}, text.index)


def cosmx_names(table: pd.DataFrame) -> pd.Series | None:
    """CosMx numbers the cells anew in each field of view. Its newer files name them like this."""
    if "fov" not in table or "cell_ID" not in table or "" in table:
        return None
    return "c_1_" + table["fov"].astype(str) + "_" + table["cell_ID"].astype(str)


def _read(path: Path, cells: pd.Index) -> tuple[pd.DataFrame, str]:
    file = open_delimited(path, row_names=cells)
    if any(name in cells for name in file.header):
        raise InputError(
            f"The first row of {path} holds a barcode. The metadata needs a header that names its "
            "columns, and a row for each cell."
        )
    table = file.text()
    if len(repeated := table.columns[table.columns.duplicated()]):
        raise InputError(f"{path} has several columns named {examples(repeated)}. Rename them.")
    return table, file.delimiter


def _bare(barcodes: pd.Index | pd.Series) -> pd.Index:
    """Without the "-1" that some tools drop, or what R does to the names of columns."""
    names = pd.Index(barcodes.astype(str)).str.replace(r"^X(?=\d)", "", regex=True)
    return names.str.replace(r"[.:# ]", "-", regex=True).str.removesuffix("-1")


def _barcode_column(table: pd.DataFrame, cells: pd.Index) -> str:
    """The first of those that name the most cells."""
    bare, n_named = _bare(cells), {}
    for name, column in table.items():
        n_named[name] = bare.isin(_bare(column.astype(str).drop_duplicates())).sum()
        if n_named[name] == len(cells):
            break
    return max(n_named, key=n_named.__getitem__)


def _places(cells: pd.Index, barcodes: pd.Index, table: pd.DataFrame) -> np.ndarray:
    """Each cell's row in the table, or -1."""
    if barcodes.equals(cells):
        return np.arange(len(cells))
    wanted, offered = cells, barcodes
    n_exact = cells.isin(barcodes).sum()
    if n_exact < len(cells) and _bare(cells).isin(_bare(barcodes)).sum() > n_exact:
        wanted, offered = _bare(cells), _bare(barcodes)
    used = offered.isin(wanted)
    _refuse_chance_matches(cells, barcodes, int(used.sum()))
    distinct = table.drop(columns="barcode (index)", errors="ignore").assign(_barcode=offered)
    rows = np.flatnonzero(used & ~distinct.duplicated().to_numpy())
    repeated = [*offered[rows][offered[rows].duplicated()]]
    repeated += [*wanted[wanted.duplicated() & wanted.isin(offered)]]
    if repeated:
        raise InputError(
            f"The metadata cannot be joined, as barcodes are repeated: {examples(repeated)}. Make "
            "them unique, or give one row for each cell in the cells' order."
        )
    places = np.append(rows, -1)[offered[rows].get_indexer(wanted)]
    for what, names in (
        ("cell(s) have no metadata", cells[places < 0]),
        ("row(s) of the metadata match no cell", barcodes[~used]),
    ):
        if len(names):
            logger.warning("%s %s: %s", f"{len(names):,}", what, examples(names))
    return places


def _refuse_chance_matches(cells: pd.Index, barcodes: pd.Index, n_matched: int) -> None:
    both = f"The cells are {examples(cells)}; the metadata has {examples(barcodes)}."
    # Two 10x samples share up to a few percent of their barcodes.
    if n_matched < 0.1 * min(len(cells), len(barcodes)) or not n_matched:
        matching = f"Only {n_matched:,} barcode(s)" if n_matched else "No barcode"
        raise InputError(
            f"{matching} of the metadata can be found among the cells. {both} Use the metadata of "
            "this sample, with the same names."
        )
    if _is_shifted(cells, barcodes):
        raise InputError(
            f"One side seems to be numbered from 0 and the other from 1. {both} Give both the same "
            "names, with an empty row for a first cell that has no metadata."
        )


def _is_shifted(cells: pd.Index, barcodes: pd.Index) -> bool:
    """Whether names that differ only by a number count from 0 on one side and 1 on the other."""
    sides = [names[names != ""].str.extract(r"^(\D*)(\d{1,15})$") for names in (cells, barcodes)]
    prefixes = pd.concat(sides)[0]
    if prefixes.isna().any() or prefixes.nunique() > 1:
        return False
    own, given = (side[1].astype(int) for side in sides)
    if (own.min() == 0) == (given.min() == 0):
        return False
    from_zero, other = (own, given) if own.min() == 0 else (given, own)
    # Bare numbers that run on from 1 are R's or a spreadsheet's, even if the last are missing.
    counted = not prefixes.iloc[0] and given.min() == 1 and len(given) > given.max() / 2
    return bool(counted or other.max() > from_zero.max())


def _typed(column: pd.Series, thousands_marks: str) -> pd.Series:
    codes, spellings = pd.factorize(column.mask(column.isin(MISSING)))
    # Labels that look the same must be the same, whatever spaces and accents they were typed with.
    text = pd.Series(spellings).astype(str).str.normalize("NFC").str.replace("\xa0", " ")
    digits = ungrouped(text)
    plain = digits.str.fullmatch(_PLAIN_NUMBER).astype(bool)
    mostly_numbers = plain[codes[codes >= 0]].mean() > 0.5
    marked = {mark: text.str.contains(mark, regex=False).astype(bool) for mark in ",."}
    if marked[","].any() and marked["."].any():
        plain &= ~marked[","]
    for mark in thousands_marks:
        if digits[marked[mark]].str.fullmatch(r"[-+]?[1-9]\d{0,2}[,.]\d{3}").all():
            plain &= ~marked[mark]
    if plain.all():
        numbers = pd.to_numeric(digits.str.replace(",", "."))
        if numbers.nunique() == digits.nunique():  # The clusters 1.1 and 1.10 are not one number.
            return numbers.reindex(codes)
        plain = ~numbers.isin(numbers[~digits.duplicated()].loc[lambda n: n.duplicated()])
    if mostly_numbers:
        odd = examples(text[~plain].unique())
        logger.warning("The column %r is read as text, because it holds %s.", column.name, odd)
    return text.astype("category").reindex(codes)
