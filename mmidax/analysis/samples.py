"""Which cells form each sample of a study, and what in `obs` puts that in doubt."""

import re
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from mmidax.analysis.annotations import as_labels
from mmidax.data.labels import UNLABELLED
from mmidax.data.names import examples
from mmidax.errors import InputError

DONOR = re.compile(
    r"(donor|patient|subject|individual|ind|participant|person|animal|mouse|rat)"
    r"[\W_]?(id|name|code|number|no)?",
    re.IGNORECASE,
)
_CONTROL = re.compile(
    r"((controls?|ctrl|ctl|healthy|normal|untreated|unstim(ulated)?|uninfected|vehicle|mock|wt"
    r"|wild.?type|dmso|pbs|saline|sham|placebo|baseline|pre|before)[\W_]*)+|0|false",
    re.IGNORECASE,
)


def controls(conditions: Collection[object]) -> list[object]:
    """Those that are named with nothing but words for a control, such as "Healthy control"."""
    return [name for name in conditions if _CONTROL.fullmatch(str(name).strip())]


def group_cells(*columns: pd.Categorical) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's combination of the columns, or -1 if one is missing, and a cell of each."""
    rows = np.flatnonzero(np.all([column.codes >= 0 for column in columns], axis=0))
    if not len(rows):
        raise InputError("No cell has a value in all the columns given. Check that they are right.")
    shape = [len(column.categories) for column in columns]
    flat = np.ravel_multi_index([column.codes[rows] for column in columns], shape)
    codes = np.full(len(columns[0]), -1)
    _, first, codes[rows] = np.unique(flat, return_index=True, return_inverse=True)
    return codes, rows[first]


def is_shared(values: pd.Series, codes: np.ndarray, first: np.ndarray) -> bool:
    """Whether all the cells of each group have the same value."""
    numbered = pd.factorize(values)[0]
    return bool((numbered == numbered[first][codes])[codes >= 0].all())


def doubts(name: str, labels: pd.Categorical, *, is_sample: bool = False) -> Iterator[str]:
    """A sentence for each thing about a column that its user may not have meant."""
    if n_missing := int(labels.isna().sum()):
        yield f"{n_missing:,} of {len(labels):,} cells have no {name!r}, and are left out."
    values = labels.remove_unused_categories().categories.sort_values(key=_folded)
    if len(alike := values[_folded(values).duplicated(keep=False)]):
        yield (
            f"The values {examples(alike, 6)} of {name!r} differ only in case or spaces, and are "
            "kept apart. If they mean the same, spell them alike."
        )
    if is_sample and len(blank := values[_folded(values).isin(UNLABELLED)]):
        yield (
            f"The {labels.isin(blank).sum():,} cells whose {name!r} is {examples(blank)} count as "
            "a sample. If that stands for no sample, make it a missing value."
        )


def _folded(values: pd.Index) -> pd.Index:
    return pd.Index(["".join(value.split()).casefold() for value in values], dtype=object)


def repeats(
    obs: pd.DataFrame, codes: np.ndarray, first: np.ndarray, conditions: pd.Categorical
) -> tuple[str | None, list[str]]:
    """The column of donors of which the samples are repeats, and other columns that could be one.

    Only its name tells a donor from a batch or a sex. Another column is suspect if it groups the
    samples within their conditions, or if each of three or more values recurs in every condition.
    """
    suspects = []
    for name, column in obs.items():
        values = as_labels(column.iloc[first].astype(str).where(column.iloc[first].notna()))
        known = values.codes >= 0
        sizes = pd.crosstab(values.codes[known], conditions.codes[known]).to_numpy()
        if len(sizes) < 2 or sizes.max() < 2 or not is_shared(column, codes, first):
            continue
        if DONOR.fullmatch(str(name)) and known.all():
            return str(name), []
        is_nested = len(conditions.categories) < len(sizes) == np.count_nonzero(sizes)
        is_measure = pd.api.types.is_numeric_dtype(column) and 2 * len(sizes) > known.sum()
        is_crossed = len(sizes) > 2 and sizes.min() > 1
        if DONOR.fullmatch(str(name)) or is_crossed or (is_nested and not is_measure):
            suspects.append(str(name))
    return None, suspects
