"""The samples of a study, and the design matrices that compare their conditions."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from mmidax.analysis.annotations import Annotated, as_labels, labels_of
from mmidax.data.labels import read_column
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MIN_SAMPLES = 2
MIN_CELLS = 10
_CONTROL = re.compile(r"control|ctrl|healthy|normal|untreated|unstim\w*|vehicle|mock|wt", re.I)


class Untestable(InputError):
    """The samples at hand cannot show a difference between the conditions."""


@dataclass(frozen=True)
class Study:
    """Which cells form each sample. A donor seen in two conditions gives two, which are a pair."""

    codes: np.ndarray
    """[cells] each cell's sample, or -1."""
    conditions: pd.Categorical
    """[samples]"""
    reference: str
    pairs: np.ndarray | None
    """[samples] the donor, or whatever else several conditions share."""
    covariates: pd.DataFrame
    """[samples, covariates]"""

    @property
    def others(self) -> list[str]:
        return [name for name in self.conditions.categories if name != self.reference]

    def design(self, condition: str, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the `usable` samples that compare `condition`, and their design matrix.

        The matrix has full rank, and its last column marks the condition.
        """
        sides = [usable & (self.conditions == name) for name in (self.reference, condition)]
        if self.pairs is not None:
            complete = np.isin(self.pairs, np.intersect1d(*(self.pairs[side] for side in sides)))
            sides = [side & complete for side in sides]
        if min(side.sum() for side in sides) < MIN_SAMPLES:
            raise Untestable(
                f"there are {sides[0].sum()} of {self.reference!r} and {sides[1].sum()} of "
                f"{condition!r}{'' if self.pairs is None else ' in complete pairs'}, and each "
                f"side needs {MIN_SAMPLES}"
            )
        samples = np.flatnonzero(sides[0] | sides[1])
        terms = [_encoded(column.iloc[samples]) for _, column in self.covariates.items()]
        if self.pairs is not None:
            terms.append(pd.get_dummies(self.pairs[samples]).to_numpy(float))
        matrix = np.ones((len(samples), 1))
        for column in (column for term in terms for column in term.T):
            matrix = _widened(matrix, column)
        full = _widened(matrix, sides[1][samples])
        if full is matrix:
            raise Untestable(f"the covariates alone tell {condition!r} from {self.reference!r}")
        if len(samples) <= full.shape[1]:
            raise Untestable(f"{len(samples)} samples are too few for so many covariates")
        return samples, full


def read_study(
    adata: Annotated,
    condition_key: str,
    sample_key: str,
    reference: object,
    pair_key: str | None,
    covariates: str | Sequence[str],
) -> Study:
    """The study that these columns of `obs` describe, unless it has too few samples for a test."""
    by_cell = labels_of(adata, condition_key)
    names = as_labels(read_column(adata.obs, sample_key))
    codes, first = group_cells(names, by_cell)
    conditions = by_cell[first].remove_unused_categories()
    pairs = None
    if pair_key is not None:
        pairs = pd.factorize(_by_sample(adata, pair_key, codes, first))[0]
    elif len(np.unique(names.codes[first])) < len(first):
        pairs = names.codes[first]
    if pairs is not None:
        _check_pairs(pairs, conditions, pair_key or sample_key)
    covariates = [covariates] if isinstance(covariates, str) else covariates
    columns = {name: _by_sample(adata, name, codes, first).array for name in covariates}
    reference = _reference(conditions.categories, reference, condition_key)
    study = Study(codes, conditions, reference, pairs, pd.DataFrame(columns))
    large, reasons = np.bincount(codes[codes >= 0]) >= MIN_CELLS, []
    for condition in study.others:
        try:
            study.design(condition, large)
        except Untestable as reason:
            reasons.append(reason)
    if len(reasons) == len(study.others):
        raise Untestable(
            f"The conditions cannot be compared. Among the samples in obs[{sample_key!r}] with "
            f"{MIN_CELLS} cells or more, {reasons[0]}. Only samples, such as donors or animals, "
            "are replicates: a test of cells would call any difference between two samples "
            "significant."
        )
    return study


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


def _by_sample(adata: Annotated, name: str, codes: np.ndarray, first: np.ndarray) -> pd.Series:
    column = read_column(adata.obs, name)
    if not is_shared(column, codes, first) or (as_labels(column.iloc[first]).codes < 0).any():
        raise InputError(
            f"obs[{name!r}] is missing for a sample, or differs among its cells. "
            "A covariate or a pairing must have one value for each sample."
        )
    return column.iloc[first]


def _check_pairs(pairs: np.ndarray, conditions: pd.Categorical, name: str) -> None:
    counts = pd.crosstab(pairs, conditions)
    if counts.max(axis=None) > 1:
        raise InputError(
            f"One {name!r} has several samples in the same condition, and they are not independent "
            f"replicates. Give {name!r} as the column of samples, or, if it is a batch, as a "
            "covariate."
        )
    if n_alone := int((counts.sum(axis=1) == 1).sum()):
        logger.warning(
            "%d of %d values of %r have one condition only, and are left out of the paired tests.",
            *(n_alone, len(counts), name),
        )


def _reference(conditions: pd.Index, given: object, name: str) -> str:
    if len(conditions) < 2:
        raise InputError(f"obs[{name!r}] has only the condition {examples(conditions)}. Give two.")
    if given is None:
        chosen = next(filter(_CONTROL.fullmatch, conditions), conditions[0])
        logger.info("Taking %r as the reference condition.", chosen)
        return chosen
    if (chosen := as_labels(pd.Series([given]))[0]) not in conditions:
        raise InputError(
            f"The reference {given!r} is not in obs[{name!r}]. "
            f"Choose among {examples(conditions, 10)}."
        )
    return chosen


def _encoded(covariate: pd.Series) -> np.ndarray:
    if not pd.api.types.is_any_real_numeric_dtype(covariate):
        return pd.get_dummies(covariate).to_numpy(float)
    values = covariate.to_numpy(float)
    return (values - values.mean())[:, None] / (values.std() or 1)


def _widened(matrix: np.ndarray, column: np.ndarray) -> np.ndarray:
    """The matrix with this column, or the matrix itself if the column adds nothing."""
    wider = np.column_stack([matrix, column])
    return wider if np.linalg.matrix_rank(wider) == wider.shape[1] else matrix


def q_values(p_values: np.ndarray | pd.Series) -> np.ndarray:
    """Benjamini and Hochberg's, over the tests that have a p-value."""
    q = np.array(p_values, dtype=float)
    q[np.isfinite(q)] = stats.false_discovery_control(q[np.isfinite(q)])
    return q


def cell_counts(types: pd.Categorical, study: Study) -> np.ndarray:
    """[types, samples] the number of cells."""
    sizes = np.zeros((len(types.categories) + 1, len(study.conditions) + 1), int)
    np.add.at(sizes, (types.codes, study.codes), 1)
    return sizes[:-1, :-1]


def comparisons(
    study: Study, names: Sequence[str], usable: np.ndarray, test: str
) -> Iterator[tuple[int, dict[str, Any], np.ndarray, np.ndarray]]:
    """The type's code, first columns, samples and design of each test that can be run."""
    refusals = []
    for condition in study.others:
        reasons = {}
        for code, name in enumerate(names):
            try:
                samples, design = study.design(condition, usable[code])
            except Untestable as reason:
                reasons[name] = reason
                continue
            heading = {"type": name, "condition": condition, "reference": study.reference}
            yield (
                code,
                heading | {"n_samples": len(samples), "paired": study.pairs is not None},
                samples,
                design,
            )
        if reasons:
            name, why = next(iter(reasons.items()))
            message = (
                f"No {test} of {condition!r} for {len(reasons)} of {len(names)} types "
                f"({examples(reasons, 8)}). Among the samples with {MIN_CELLS} cells of "
                f"{name!r}, {why}."
            )
            refusals.append((len(reasons), message))
    if sum(n for n, _ in refusals) == len(names) * len(study.others):
        raise Untestable(refusals[0][1])
    for _, message in refusals:
        logger.warning("%s", message)


def with_q_values(tables: list[pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(tables, ignore_index=True)
    q = table.groupby("condition")["p_value"].transform(q_values)
    return table.assign(q_value=q, n_samples=table.pop("n_samples"), paired=table.pop("paired"))
