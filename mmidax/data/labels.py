"""Known labels from a column of the cells' table."""

import logging

import numpy as np
import pandas as pd

from mmidax.data.delimited import MISSING
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_NO_LABEL = ["unknown", "unlabeled", "unlabelled", "unassigned", "unannotated", "none", "?", "-1"]
UNLABELLED = frozenset([*_NO_LABEL, "<na>", *map(str.lower, MISSING)])
"""Markers, in any case, that stand for no label."""


def read_column(obs: pd.DataFrame, key: str) -> pd.Series:
    """A column of `obs`, or an error that names those there are."""
    if key not in obs.columns:
        columns = ", ".join(map(str, obs.columns)) or "none; add some with --obs FILE"
        raise InputError(f"The cells have no column {key!r}. Their columns are: {columns}.")
    return obs[key]


def read_labels(obs: pd.DataFrame, key: str) -> tuple[np.ndarray, list[str]]:
    """[cells] int32 codes, with -1 for an unlabelled cell, and the name of each code.

    Names are sorted, so the codes do not depend on the order of cells or of categories.
    """
    codes, spelt = categories(read_column(obs, key))
    names = sorted((name for name in spelt if name.strip().lower() not in UNLABELLED), key=_order)
    return np.append(pd.Index(names).get_indexer(spelt), -1).astype(np.int32)[codes], names


def training_labels(obs: pd.DataFrame, key: str | None) -> tuple[np.ndarray, list[str]]:
    """`read_labels` for a fit, which may have no column but not one without labels."""
    if key is None:
        return np.full(len(obs), -1, np.int32), []
    codes, names = read_labels(obs, key)
    if not names:
        raise InputError(f"No cell has a label in {key!r}. Leave out --label-key to fit without.")
    folded = (
        pd.Index(names).str.normalize("NFKC").str.casefold().str.replace(r"\s|\.$", "", regex=True)
    )
    if (alike := folded.duplicated(keep=False)).any():
        logger.warning(
            "The labels %s in %r differ only in case, spaces or a full stop, and are taken for "
            "different types. If they are one, spell them alike.",
            examples(pd.Index(names)[alike], 10),
            key,
        )
    return codes, names


def categories(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's code and each code's name, neither of which depends on the column's type."""
    codes, uniques = pd.factorize(values)
    names, order = np.unique([spelling(value) for value in uniques], return_inverse=True)
    return np.append(order, -1)[codes], names.tolist()


def spelling(value: object) -> str:
    """A category's name. One missing value turns a column of integers into floats."""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return f"{value:.0f}" if whole else str(value)


def _order(name: str) -> tuple[float, str]:
    return (int(name) if name.isdecimal() else np.inf), name
