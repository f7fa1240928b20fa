"""Counts summed over each type in each sample, and the genes that differ between conditions."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from joblib import Parallel, delayed
from scipy import sparse, stats

from mmidax.analysis.annotations import (
    FALSE_DISCOVERY_RATE,
    Annotated,
    as_labels,
    labels_of,
    types_of,
)
from mmidax.analysis.expression import first_modality
from mmidax.analysis.study import (
    MIN_CELLS,
    Untestable,
    cell_counts,
    comparisons,
    group_cells,
    is_shared,
    q_values,
    read_study,
    with_q_values,
)
from mmidax.data.cells import Modality
from mmidax.data.labels import read_column
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MIN_COUNT = 10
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


def _summed_counts(
    modality: Modality, rows: np.ndarray, codes: np.ndarray, *, and_squares: bool = False
) -> sparse.csr_array:
    """[groups, features] from the cells at `rows`, whose groups are `codes`. Squares go beside."""
    measured = modality.counts
    if measured.scale != "counts":
        layers = examples(modality.counts_layers)
        raise InputError(
            f"Pseudobulk sums counts, but these values are on the scale {measured.scale!r}. "
            + (f"Give the layer {layers}." if layers else "Give the raw counts.")
        )
    ones, places = np.ones((codes >= 0).sum()), (codes[codes >= 0], rows[codes >= 0])
    membership = sparse.csc_array((ones, places), shape=(codes.max() + 1, measured.shape[0]))
    sums: list[sparse.csr_array] = []
    for here, block in measured.blocks():
        if and_squares:
            block = sparse.hstack([block, block.astype(float).power(2)], format="csr")
        sums.append(membership[:, here].tocsr() @ block)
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
    tested in the samples that have 10 of its cells, and needs two on each side. A p-value is
    raised where the difference could come from which cells were drawn.

    Returns a row for each `type`, `condition` and `feature`, the surest first within a type, with
    `mean_count`, `log2_fold_change`, `standard_error`, `p_value`, `q_value`, `n_samples` and
    `paired`. The q-value holds both within one type and over all types.
    """
    study = read_study(adata, condition_key, sample_key, reference, pair_key, covariates)
    types = types_of(adata, key, label_key)
    sizes, shape = cell_counts(types, study), (len(types.categories), len(study.conditions))
    tested = list(comparisons(study, types.categories, sizes >= MIN_CELLS, "gene test"))
    modality, rows = first_modality(adata, source, layer)
    usable = (types.codes >= 0) & (study.codes >= 0)
    codes = np.where(usable, types.codes.astype(int) * shape[1] + study.codes, -1)
    sums = _summed_counts(modality, rows, codes, and_squares=True)
    headings, tests, n_tests = [], [], 0
    for code, heading, samples, design in tested:
        counts, squares = np.hsplit(sums[code * shape[1] + samples].toarray(), 2)
        genes = _expressed(counts, design[:, -1])
        if len(genes) < MIN_GENES:
            logger.warning("The type %r has too few counts for a gene test.", heading["type"])
            continue
        headings.append(heading | {"feature": modality.features[genes]})
        noise = _drawing_noise(counts, squares, sizes[code, samples], design[:, -1] > 0)
        tests.append(delayed(_test)(counts[:, genes], noise[:, genes], design))
        n_tests += len(genes)
    if not tests:
        raise Untestable(f"No type has {MIN_GENES} genes with {MIN_COUNT} counts a sample to test.")
    logger.info("Testing %s genes in types with PyDESeq2", f"{n_tests:,}")
    results = Parallel(-1 if n_tests > _TESTS_FOR_A_POOL else 1)(tests)
    tables = [
        pd.DataFrame(heading | result).sort_values("p_value", kind="stable")
        for heading, result in zip(headings, results, strict=True)
    ]
    table = with_q_values(tables)
    within = table.groupby(["condition", "type"])["p_value"].transform(q_values)
    return table.assign(q_value=np.maximum(table["q_value"], within))


def _expressed(counts: np.ndarray, is_case: np.ndarray) -> np.ndarray:
    """The genes with enough counts in any samples, as many as the smaller side has."""
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    enough = counts * (np.median(totals) / totals) >= MIN_COUNT
    return np.flatnonzero(enough.sum(axis=0) >= min(is_case.sum(), (1 - is_case).sum()))


def _drawing_noise(
    counts: np.ndarray, squares: np.ndarray, n_cells: np.ndarray, is_case: np.ndarray
) -> np.ndarray:
    """[2, genes] the relative variance that each side's total has from the choice of its cells."""
    within = (squares - counts**2 / n_cells[:, None]) * (n_cells / (n_cells - 1))[:, None]
    sides = np.array([~is_case, is_case], float)
    return (sides @ within).clip(0) / np.maximum(sides @ counts, 1) ** 2


def _test(counts: np.ndarray, noise: np.ndarray, design: np.ndarray) -> dict[str, np.ndarray]:
    """PyDESeq2's results, but never surer than the drawing of the cells allows.

    It takes a gene to vary about as others of its mean do. One that comes in bursts from a few
    cells varies far more, and with few samples is called different in cells dealt at random.
    """
    result = _deseq2(counts, design)
    ratio = 2 ** result["log2_fold_change"]
    z = np.abs(ratio - 1) / np.sqrt(noise[0] + ratio**2 * noise[1]).clip(1e-30)
    return result | {"p_value": np.maximum(result["p_value"], 2 * stats.norm.sf(z))}


def _deseq2(counts: np.ndarray, design: np.ndarray) -> dict[str, np.ndarray]:
    # PyDESeq2 changes the warning filters on import, and warns of each of its own remedies.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from pydeseq2.dds import DeseqDataSet
        from pydeseq2.ds import DeseqStats

        samples = AnnData(counts.round())
        matrix = pd.DataFrame(design, index=samples.obs_names).add_prefix("term_")
        options: dict[str, Any] = {"quiet": True, "n_cpus": 1}
        fit = DeseqDataSet(adata=samples, design=matrix, **options)
        fit.deseq2()
        test = DeseqStats(fit, np.eye(design.shape[1])[-1], independent_filter=False, **options)
        test.summary()
    return {ours: test.results_df[theirs].to_numpy() for theirs, ours in _DESEQ_COLUMNS.items()}


def volcano_points(genes: pd.DataFrame, n_names: int = 10) -> pd.DataFrame:
    """One type's tests with `x`, `y`, whether each is `found`, and which can be `named`."""
    x, y = genes["log2_fold_change"], -np.log10(genes["p_value"].clip(lower=1e-300))
    found = genes["q_value"] < FALSE_DISCOVERY_RATE
    named: list[int] = []
    width, height = (x.max() - x.min()) / 8, y.max() / 25
    for row in y[found].nlargest(3 * n_names).index:
        if all(abs(x[row] - x[o]) > width or abs(y[row] - y[o]) > height for o in named):
            named.append(row)
    return genes.assign(x=x, y=y, found=found, named=genes.index.isin(named[:n_names]))
