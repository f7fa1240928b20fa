"""The design of a study, and the comparisons of conditions that it allows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from mmidax.analysis.annotations import Annotated, as_labels, labels_of, types_of
from mmidax.analysis.samples import controls, doubts, group_cells, is_shared, repeats
from mmidax.data.labels import read_column
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MIN_SAMPLES = 2
MIN_CELLS = 10
NO_REPLICATES = "no replicates"
NOT_MEASURED = "not measured on one side"


class Untestable(InputError):
    """The samples at hand cannot show a difference between the conditions."""


class Comparison(NamedTuple):
    """Of one condition with the reference, in one type."""

    code: int
    samples: np.ndarray
    design: np.ndarray
    """[samples, terms] of full rank. The last term marks the condition."""
    heading: dict[str, Any]
    """The columns that all the rows of its result share."""

    @property
    def sides(self) -> np.ndarray:
        """[2, samples] marks those of the reference, and those of the condition."""
        return self.design[:, -1] == [[0], [1]]

    def table(self, **columns: Any) -> pd.DataFrame:
        return pd.DataFrame(self.heading | columns)


@dataclass(frozen=True)
class Study:
    """Which cells form each sample. A donor seen in two conditions gives two, which are a pair."""

    types: pd.Categorical
    """[cells]"""
    codes: np.ndarray
    """[cells] each cell's sample, or -1."""
    conditions: pd.Categorical
    """[samples]"""
    reference: str
    pairs: np.ndarray
    """[samples] the donor or whatever else several conditions share, or else the sample."""
    covariates: pd.DataFrame
    """[samples, covariates]"""
    names: pd.Categorical
    """[samples]"""
    notes: list[str] = field(default_factory=list)
    """What was left out or inferred."""

    def note(self, *sentences: str) -> None:
        """Several tests of one study have the same things to say, and each is said once."""
        for sentence in sentences:
            if sentence not in self.notes:
                logger.warning("%s", sentence)
                self.notes.append(sentence)

    @property
    def groups(self) -> np.ndarray:
        """[cells] the place of each cell's type and sample in `cell_counts`, flattened, or -1."""
        places = self.types.codes.astype(int) * len(self.conditions) + self.codes
        return np.where((self.types.codes >= 0) & (self.codes >= 0), places, -1)

    def cell_counts(self, usable: np.ndarray | bool = True) -> np.ndarray:
        """[types, samples]"""
        sizes = np.zeros((len(self.types.categories) + 1, len(self.conditions) + 1), int)
        np.add.at(sizes, (self.types.codes, self.codes), usable)
        return sizes[:-1, :-1]

    def comparisons(self, sizes: np.ndarray, test: str) -> list[Comparison]:
        """Those that can be made. `sizes` counts the cells, by sample or by type and sample."""
        names = self.types.categories if sizes.ndim > 1 else ["any type"]
        large, made, refusals = self.cell_counts().sum(axis=0) >= MIN_CELLS, [], []
        for condition in self.conditions.categories.drop(self.reference):
            sides = np.array([self.conditions == name for name in (self.reference, condition)])
            replicated, reasons = (sides & large).sum(axis=1).min() >= MIN_SAMPLES, {}
            # Patients may be seen twice, and healthy donors once.
            paired = replicated and any(np.isin(*(self.pairs[side] for side in sides)))
            for code, (name, own) in enumerate(zip(names, np.atleast_2d(sizes), strict=True)):
                try:
                    samples, design = self._design(condition, own >= MIN_CELLS, replicated, paired)
                except Untestable as reason:
                    reasons[name] = reason
                    continue
                heading = {"type": name, "condition": condition, "reference": self.reference}
                heading |= {"n_samples": len(samples), "paired": paired}
                heading |= {"note": "" if replicated else NO_REPLICATES}
                made.append(Comparison(code, samples, design, heading))
            if not replicated and len(reasons) < len(names):
                self.note(
                    f"{condition!r} against {self.reference!r} has no replicates, so its changes "
                    "are given without p-values. Each side needs two samples, such as donors or "
                    "animals: any two samples differ, whatever their condition."
                )
            if reasons:
                name, why = next(iter(reasons.items()))
                which = f" for {len(reasons)} of {len(names)} types ({examples(reasons, 8)})"
                refusals.append(
                    f"No {test} of {condition!r}{which * (sizes.ndim > 1)}. "
                    f"Among the samples {f'in which {name!r} has' if sizes.ndim > 1 else 'with'} "
                    f"{MIN_CELLS} cells or more, {why}."
                )
        if not made:
            raise Untestable(f"The conditions cannot be compared. {refusals[0]}")
        self.note(*refusals)
        return made

    def _design(
        self, condition: str, usable: np.ndarray, replicated: bool, paired: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        sides = [usable & (self.conditions == name) for name in (self.reference, condition)]
        pairs, fewest = self.pairs, MIN_SAMPLES if replicated else 1
        if paired:
            complete = np.isin(pairs, np.intersect1d(*(pairs[side] for side in sides)))
            sides = [side & complete for side in sides]
        if min(side.sum() for side in sides) < fewest:
            raise Untestable(
                f"there are {sides[0].sum()} of {self.reference!r} and {sides[1].sum()} of "
                f"{condition!r}{' in complete pairs' if paired else ''}, and each "
                f"side needs {fewest}"
            )
        samples = np.flatnonzero(sides[0] | sides[1])
        terms = [_encoded(column.iloc[samples]) for _, column in self.covariates.items()]
        if paired:
            terms.append(pd.get_dummies(pairs[samples]).to_numpy(float))
        matrix = np.ones((len(samples), 1))
        for column in (column for term in terms if replicated for column in term.T):
            matrix = _widened(matrix, column)
        full = _widened(matrix, sides[1][samples])
        if full is matrix:
            raise Untestable(f"the covariates alone tell {condition!r} from {self.reference!r}")
        if replicated and len(samples) <= full.shape[1]:
            raise Untestable(f"{len(samples)} samples are too few for so many covariates")
        return samples, full

    def result(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        """One table with q-values, in which a row that has a `note` has no p-value."""
        table = pd.concat(tables, ignore_index=True)
        table.loc[table["note"] != "", table.columns.isin(["p_value", "standard_error"])] = np.nan
        table["q_value"] = q_values_by_type(table, table["p_value"])
        table = table.assign(**{name: table.pop(name) for name in ("n_samples", "paired", "note")})
        table.attrs["notes"] = list(self.notes)
        return table


def read_study(
    adata: Annotated,
    condition_key: str,
    sample_key: str | None,
    reference: object = None,
    pair_key: str | None = None,
    covariates: str | Sequence[str] = (),
    label_key: str | None = None,
    key: str = "mmidax",
) -> Study:
    """The study that these columns of `obs` describe."""
    types, by_cell = types_of(adata, key, label_key), labels_of(adata, condition_key)
    covariates = [covariates] if isinstance(covariates, str) else list(covariates)
    sample_key = condition_key if sample_key is None else sample_key
    names = as_labels(read_column(adata.obs, sample_key))
    notes = [*doubts(label_key or "type", types), *doubts(condition_key, by_cell)]
    if sample_key != condition_key:
        notes += doubts(sample_key, names, is_sample=True)
    codes, first = group_cells(names, by_cell)
    others = adata.obs.loc[:, ~adata.obs.columns.isin([sample_key, pair_key, *covariates])]
    if np.bincount(codes[codes >= 0]).max() < MIN_CELLS:
        others = others.iloc[:, :0]  # These are no libraries, and will be refused.
    donor_key, suspects = repeats(others, codes, first, by_cell[first].remove_unused_categories())
    if suspects:
        notes.append(
            f"Several samples of one condition share their value of {examples(suspects)}. They "
            "count as independent. If they are repeats of one donor, the p-values are too small: "
            "give that column as the samples."
        )
    if donor_key is not None:
        notes.append(
            f"Several values of {sample_key!r} are repeats of one {donor_key!r}, and are not "
            f"independent. Their cells are pooled, so each {donor_key!r} counts once a side."
        )
        sample_key, names = donor_key, as_labels(adata.obs[donor_key].where(codes >= 0))
        codes, first = group_cells(names, by_cell)
    conditions, pairs = by_cell[first].remove_unused_categories(), names[first]
    columns = {name: _by_sample(adata, name, codes, first).array for name in covariates}
    if pair_key is not None:
        pairs = as_labels(_by_sample(adata, pair_key, codes, first))
        notes += doubts(pair_key, pairs)
    elif len(np.unique(names.codes[first])) < len(first):
        notes.append(
            f"Some values of {sample_key!r} occur in several conditions, so the tests are paired "
            "by them. If they are different donors with the same name, give each its own name."
        )
    if pair_key is not None or len(pairs.unique()) < len(pairs):
        notes += _incomplete(pairs.codes, conditions, pair_key or sample_key)
    for name, column in columns.items():
        notes += doubts(name, as_labels(pd.Series(column)))
    reference = _reference(conditions.categories, reference, condition_key)
    design = pairs.codes, pd.DataFrame(columns), names[first]
    study = Study(types, codes, conditions, reference, *design)
    sizes = study.cell_counts().sum(axis=0)
    if (small := sizes < MIN_CELLS).any():
        notes.append(
            f"{sizes[small].sum():,} cells are left out, since their samples have fewer than "
            f"{MIN_CELLS} cells each: {examples(names[first][small], 8)}."
        )
    study.note(*notes)
    return study


def _by_sample(adata: Annotated, name: str, codes: np.ndarray, first: np.ndarray) -> pd.Series:
    column = read_column(adata.obs, name)
    if not is_shared(column, codes, first) or (as_labels(column.iloc[first]).codes < 0).any():
        raise InputError(
            f"obs[{name!r}] is missing for a sample, or differs among its cells. "
            "A covariate or a pairing must have one value for each sample."
        )
    return column.iloc[first]


def _incomplete(pairs: np.ndarray, conditions: pd.Categorical, name: str) -> Iterator[str]:
    counts = pd.crosstab(pairs, conditions)
    if counts.max(axis=None) > 1:
        raise InputError(
            f"One {name!r} has several samples in the same condition, and they are not independent "
            f"replicates. Give {name!r} as the column of samples, or, if it is a batch, as a "
            "covariate."
        )
    if (n_alone := int((counts.sum(axis=1) == 1).sum())) == len(counts):
        raise InputError(f"No value of {name!r} is in two conditions, so it pairs no samples.")
    if n_alone:
        yield (
            f"{n_alone} of {len(counts)} values of {name!r} have one condition only, and are left "
            "out of the paired tests."
        )


def _reference(conditions: pd.Index, given: object, name: str) -> str:
    if len(conditions) < 2:
        raise InputError(f"obs[{name!r}] has only the condition {examples(conditions)}. Give two.")
    if given is None:
        if len(named := controls(conditions)) != 1:
            raise InputError(
                f"The names in obs[{name!r}] do not say which condition is the control. Give one "
                f"of {examples(conditions, 10)} as `reference`, or with --reference."
            )
        logger.info("Taking %r as the reference condition.", given := named[0])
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


def q_values_by_type(table: pd.DataFrame, p_values: pd.Series) -> pd.Series:
    """The larger of those within a row's type, and over all the types of its condition.

    Every type has the same weight, or a small type would pay for a large one's many genes.
    """
    by_type = p_values.groupby([table["condition"], table["type"]])
    n_tests = by_type.transform("count").where(p_values.notna())
    weighted = p_values * n_tests * (1 / n_tests).groupby(table["condition"]).transform("mean")
    overall = weighted.clip(upper=1).groupby(table["condition"]).transform(q_values)
    return overall.clip(lower=by_type.transform(q_values))
