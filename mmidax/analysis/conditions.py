"""What differs between conditions in each type: its genes, its abundance and its state.

The sample is the unit of every test.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from joblib import Parallel, delayed
from scipy import sparse, stats

from mmidax.analysis.annotations import (
    Annotated,
    as_labels,
    batch_keys,
    labels_of,
    members,
    states_of,
    types_of,
)
from mmidax.analysis.expression import first_modality
from mmidax.analysis.study import (
    MIN_CELLS,
    Study,
    Untestable,
    group_cells,
    is_shared,
    q_values,
    read_study,
)
from mmidax.data.cells import Modality
from mmidax.data.labels import read_column
from mmidax.data.names import examples
from mmidax.data.rows import blocks
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MIN_COUNT = 5
MIN_GENES = 10
_TESTS_FOR_A_POOL = 20_000
_DESEQ_COLUMNS = {
    "baseMean": "mean_count",
    "log2FoldChange": "log2_fold_change",
    "lfcSE": "standard_error",
    "pvalue": "p_value",
}


def pseudobulk(
    adata: Annotated,
    *,
    sample_key: str,
    condition_key: str | None = None,
    label_key: str | None = None,
    source: Any = None,
    layer: str | None = None,
    key: str = "mmidax",
) -> AnnData:
    """The summed counts of each type in each sample that has it, from one pass over the cells.

    `obs` has `type`, `n_cells`, and each column of `adata.obs` that the summed cells share. With
    `condition_key`, a sample seen in several conditions gets a row for each. `label_key` names a
    column to use in place of the types, and `source` has the counts if `adata` does not.
    """
    groups = [types_of(adata, key, label_key), as_labels(read_column(adata.obs, sample_key))]
    groups += [] if condition_key is None else [labels_of(adata, condition_key)]
    codes, first = group_cells(*groups)
    modality, rows = first_modality(adata, source, layer)
    counts = _summed_counts(modality, rows, codes)
    shared = [name for name, column in adata.obs.items() if is_shared(column, codes, first)]
    obs = adata.obs.iloc[first][shared].copy()
    obs.index = ["|".join(names) for names in zip(*(group[first] for group in groups), strict=True)]
    own = {"type": groups[0][first], "n_cells": np.bincount(codes[codes >= 0])}
    obs = obs.rename(columns={name: f"obs_{name}" for name in own if name != label_key})
    var = pd.DataFrame(index=modality.features)
    return AnnData(sparse.csr_matrix(counts), obs=obs.assign(**own), var=var)


def _summed_counts(modality: Modality, rows: np.ndarray, codes: np.ndarray) -> sparse.csr_array:
    """[groups, features] from the cells at `rows`, whose groups are `codes`."""
    measured = modality.measured
    if measured.scale != "counts":
        layers = examples(modality.counts_layers)
        raise InputError(
            f"Pseudobulk sums counts, but these values are on the scale {measured.scale!r}. "
            + (f"Give the layer {layers}." if layers else "Give the raw counts.")
        )
    ones, places = np.ones((codes >= 0).sum()), (codes[codes >= 0], rows[codes >= 0])
    membership = sparse.csc_array((ones, places), shape=(codes.max() + 1, measured.rows.shape[0]))
    sums: list[sparse.csr_array] = []
    for start, block in blocks(measured.rows):
        sums.append(membership[:, start : start + block.shape[0]].tocsr() @ block)
        # Only sums of like size are added, so that a large one is not copied for every block.
        while len(sums) > 1 and 2 * sums[-1].nnz >= sums[-2].nnz:
            sums.append(sums.pop() + sums.pop())
    return sum(sums[1:], sums[0]).sorted_indices()


def differential_expression(
    adata: Annotated,
    *,
    condition_key: str,
    sample_key: str,
    reference: object = None,
    pair_key: str | None = None,
    covariates: str | Sequence[str] = (),
    label_key: str | None = None,
    source: Any = None,
    layer: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """Test each gene in each type by PyDESeq2, on the summed counts of each sample.

    Every other condition is compared with `reference`: by default one with a name such as
    "control", or else the first. Tests are paired by `pair_key`, and by `sample_key` itself if its
    values occur in several conditions. `covariates` are columns with one value a sample. A type is
    tested in the samples that have 10 of its cells, and needs two on each side.

    Returns a row for each `type`, `condition` and `feature`, the surest first within a type, with
    `mean_count`, `log2_fold_change`, `standard_error`, `p_value`, `q_value` and `n_samples`. The
    q-value holds both within one type and over all types.
    """
    study = read_study(adata, condition_key, sample_key, reference, pair_key, covariates)
    types = types_of(adata, key, label_key)
    sizes, shape = _sizes(types, study), (len(types.categories), len(study.conditions))
    comparisons = list(_comparisons(study, types.categories, sizes >= MIN_CELLS, "gene test"))
    modality, rows = first_modality(adata, source, layer)
    usable = (types.codes >= 0) & (study.codes >= 0)
    codes = np.where(usable, types.codes.astype(int) * shape[1] + study.codes, -1)
    counts = _summed_counts(modality, rows, codes)
    headings, tests, n_tests = [], [], 0
    for code, heading, samples, design in comparisons:
        table = counts[code * shape[1] + samples]
        genes = _expressed(table.toarray(), design[:, -1])
        if len(genes) < MIN_GENES:
            logger.warning("The type %r has too few counts for a gene test.", heading["type"])
            continue
        headings.append(heading | {"feature": modality.features[genes]})
        tests.append(delayed(_deseq2)(table[:, genes], design))
        n_tests += len(genes)
    if not tests:
        raise Untestable(f"No type has {MIN_GENES} genes with {MIN_COUNT} counts a sample to test.")
    logger.info("Testing %s genes in types with PyDESeq2", f"{n_tests:,}")
    results = Parallel(-1 if n_tests > _TESTS_FOR_A_POOL else 1)(tests)
    tables = [
        pd.DataFrame(heading | result).sort_values("p_value", kind="stable")
        for heading, result in zip(headings, results, strict=True)
    ]
    table = _finished(tables)
    within = table.groupby(["condition", "type"])["p_value"].transform(q_values)
    return table.assign(q_value=np.maximum(table["q_value"], within))


def _expressed(counts: np.ndarray, is_case: np.ndarray) -> np.ndarray:
    """The genes with enough counts in any samples, as many as the smaller side has."""
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    enough = counts * (np.median(totals) / totals) >= MIN_COUNT
    return np.flatnonzero(enough.sum(axis=0) >= min(is_case.sum(), (1 - is_case).sum()))


def _deseq2(counts: sparse.csr_array, design: np.ndarray) -> dict[str, np.ndarray]:
    # PyDESeq2 changes the warning filters on import, and warns of each of its own remedies.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from pydeseq2.dds import DeseqDataSet
        from pydeseq2.ds import DeseqStats

        samples = AnnData(counts.toarray().round())
        matrix = pd.DataFrame(design, index=samples.obs_names).add_prefix("term_")
        options: dict[str, Any] = {"quiet": True, "n_cpus": 1}
        fit = DeseqDataSet(adata=samples, design=matrix, **options)
        fit.deseq2()
        test = DeseqStats(fit, np.eye(design.shape[1])[-1], independent_filter=False, **options)
        test.summary()
    return {ours: test.results_df[theirs].to_numpy() for theirs, ours in _DESEQ_COLUMNS.items()}


def differential_abundance(
    adata: Annotated,
    *,
    condition_key: str,
    sample_key: str,
    reference: object = None,
    pair_key: str | None = None,
    covariates: str | Sequence[str] = (),
    label_key: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """Test each type's share of a sample's cells, by a linear model of its log odds.

    The arguments are those of `differential_expression`. Returns a row for each `type` and
    `condition`: the mean `share_reference` and `share`, `log2_odds_ratio`, `p_value` and `q_value`.
    """
    study = read_study(adata, condition_key, sample_key, reference, pair_key, covariates)
    types = types_of(adata, key, label_key)
    sizes, tables = _sizes(types, study), []
    large = sizes.sum(axis=0, keepdims=True) >= MIN_CELLS
    for _, heading, samples, design in _comparisons(study, ["all"], large, "test of abundance"):
        counts, is_case = sizes[:, samples].T, design[:, -1] > 0
        totals = counts.sum(axis=1, keepdims=True)
        # Half a cell in a mean sample. Scaled so, a type that is absent has one share everywhere.
        extra = 0.5 * totals / totals.mean()
        inside, outside = counts + extra, totals - counts + extra
        pooled = inside.sum(axis=0) / (inside + outside).sum(axis=0)
        counting_noise = (1 / totals).mean() / (pooled * (1 - pooled))
        effect, p = _t_test(design, np.log(inside / outside), counting_noise)
        columns = {
            "type": types.categories,
            "share_reference": (counts / totals)[~is_case].mean(axis=0),
            "share": (counts / totals)[is_case].mean(axis=0),
            "log2_odds_ratio": effect / np.log(2),
            "p_value": p,
        }
        tables.append(pd.DataFrame(heading | columns))
    return _finished(tables)


def state_shift(
    adata: Annotated,
    *,
    condition_key: str,
    sample_key: str,
    reference: object = None,
    pair_key: str | None = None,
    covariates: str | Sequence[str] = (),
    label_key: str | None = None,
    key: str = "mmidax",
    modality: str | None = None,
) -> pd.DataFrame:
    """Test whether each type's cells move within the type, by a linear model of samples' means.

    The arguments are those of `differential_expression`. Returns a row for each `type` and
    `condition`: the `axis` of the state (from 1) that shifts most surely, its `shift` in standard
    deviations of the cells of one sample, a `p_value` over all axes (Simes's) and `q_value`.
    """
    study = read_study(adata, condition_key, sample_key, reference, pair_key, covariates)
    if removed := {condition_key, sample_key} & set(batch_keys(adata, key)):
        logger.warning("The fit took out %s, which hides shifts of the state.", examples(removed))
    states = states_of(adata, key, modality)
    types = types_of(adata, key, label_key).copy()
    types[~np.isfinite(states).all(axis=1)] = np.nan
    sizes, groups, tables = _sizes(types, study), members(types), []
    comparisons = _comparisons(study, types.categories, sizes >= MIN_CELLS, "test of the state")
    for code, heading, samples, design in comparisons:
        rows = groups[types.categories[code]]
        by_sample = pd.DataFrame(states[rows], dtype=float).groupby(study.codes[rows])
        n = sizes[code, samples]
        variance = np.average(by_sample.var().loc[samples], axis=0, weights=n - 1).clip(1e-30)
        means = by_sample.mean().loc[samples].to_numpy() / np.sqrt(variance)
        shift, p = _t_test(design, means, (1 / n).mean())
        axis = p.argmin()
        columns = {"axis": [axis + 1], "shift": shift[axis], "p_value": q_values(p).min()}
        tables.append(pd.DataFrame(heading | columns))
    return _finished(tables)


def _sizes(types: pd.Categorical, study: Study) -> np.ndarray:
    """[types, samples] the number of cells."""
    sizes = np.zeros((len(types.categories) + 1, len(study.conditions) + 1), int)
    np.add.at(sizes, (types.codes, study.codes), 1)
    return sizes[:-1, :-1]


def _comparisons(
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
            yield code, heading | {"n_samples": len(samples)}, samples, design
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


def _t_test(
    design: np.ndarray, values: np.ndarray, least_variance: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The condition's effect on each column of `values` [samples, columns], and its p-value.

    A few samples can agree by luck more closely than the drawing of their cells allows, so the
    residual variance is taken to be at least `least_variance`.
    """
    inverse, freedom = np.linalg.pinv(design), design.shape[0] - design.shape[1]
    effects = inverse @ values
    variance = np.maximum(((values - design @ effects) ** 2).sum(axis=0) / freedom, least_variance)
    t = effects[-1] / np.sqrt(variance * (inverse[-1] ** 2).sum())
    return effects[-1], 2 * stats.t.sf(np.abs(t), freedom)


def _finished(tables: list[pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(tables, ignore_index=True)
    q = table.groupby("condition")["p_value"].transform(q_values)
    return table.assign(q_value=q, n_samples=table.pop("n_samples"))
