"""Counts summed over each type in each sample, and the genes that differ between conditions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

from mmidax.analysis.annotations import (
    FALSE_DISCOVERY_RATE,
    Annotated,
    as_labels,
    labels_of,
    types_of,
)
from mmidax.analysis.artefacts import Totals
from mmidax.analysis.expression import expression_of, first_modality
from mmidax.analysis.moderated import count_effects
from mmidax.analysis.samples import group_cells, is_shared
from mmidax.analysis.study import (
    NOT_MEASURED,
    Comparison,
    Study,
    Untestable,
    q_values_by_type,
    read_study,
)
from mmidax.data.cells import Modality
from mmidax.data.counts import Counts
from mmidax.data.labels import read_column
from mmidax.data.names import examples
from mmidax.errors import InputError

MIN_COUNT = 10
MIN_GENES = 10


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
    modality = first_modality(expression_of(adata, source, layer))
    counts = summed(_counts_of(modality), codes, len(first))
    shared = [name for name, column in adata.obs.items() if is_shared(column, codes, first)]
    obs = adata.obs.iloc[first][shared].copy()
    obs.index = ["|".join(names) for names in zip(*(group[first] for group in groups), strict=True)]
    own = {"type": groups[0][first], "n_cells": np.bincount(codes[codes >= 0])}
    obs = obs.rename(columns={name: f"obs_{name}" for name in own if name != label_key})
    var = pd.DataFrame(index=modality.features)
    return AnnData(sparse.csr_matrix(counts), obs=obs.assign(**own), var=var)


def _counts_of(modality: Modality) -> Counts:
    if (scale := modality.counts.scale) != "counts":
        layers = examples(modality.counts_layers)
        raise InputError(
            f"Pseudobulk sums counts, but these values are on the scale {scale!r}. "
            + (f"Give the layer {layers}." if layers else "Give the raw counts.")
        )
    return modality.counts


def summed(
    counts: Counts,
    codes: np.ndarray,
    n_groups: int,
    terms: Callable[[slice, sparse.csr_array], sparse.csr_array] = lambda _, block: block,
) -> sparse.csr_array:
    """[groups, terms] the sums over the cells, whose groups are `codes` or -1."""
    membership = sparse.eye_array(n_groups, n_groups + 1, format="csc")[:, codes]
    sums: list[sparse.csr_array] = []
    for part in counts.map(lambda here, block: membership[:, here].tocsr() @ terms(here, block)):
        sums.append(part)
        # Only sums of like size are added, so that a large one is not copied for every block.
        while len(sums) > 1 and 2 * sums[-1].nnz >= sums[-2].nnz:
            sums.append(sums.pop() + sums.pop())
    return sum(sums[1:], sums[0]).sorted_indices()


def differential_expression(
    adata: Annotated,
    *,
    condition_key: str,
    sample_key: str | None = None,
    reference: object = None,
    pair_key: str | None = None,
    covariates: str | Sequence[str] = (),
    label_key: str | None = None,
    source: Any = None,
    layer: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """Test each gene in each type, by a Poisson log-normal model of each sample's summed counts.

    Every other condition is compared with `reference`, which may be left out if one has a name
    such as "control". Tests are paired by `pair_key`, and by `sample_key` itself if its values
    occur in several conditions. `covariates` are columns with one value a sample. A type is tested
    in the samples that have 10 of its cells, and needs two on each side.

    Returns a row for each `type`, `condition` and `feature`, the surest first within a type, with
    `mean_count`, `log2_fold_change`, `standard_error`, `p_value`, `q_value`, `n_samples` and
    `paired`. The q-value holds both within one type and over all types. `ambient` is true where
    RNA from other types could explain a finding or, without replicates, a clear change. `note` says
    why a row has no p-value: the study has no replicates, or one side did not measure the gene.
    """
    study = read_study(
        adata, condition_key, sample_key, reference, pair_key, covariates, label_key, key
    )
    return compare_genes(study, first_modality(expression_of(adata, source, layer)))


def compare_genes(study: Study, modality: Modality) -> pd.DataFrame:
    comparisons = study.comparisons(sizes := study.cell_counts(), "gene test")
    sums = summed(_counts_of(modality), study.groups, sizes.size, _products)
    totals, tables, shallow = Totals.of(sums[:, : len(modality.features)], sizes.shape[1]), [], []
    for comparison in comparisons:
        own = sums[comparison.code * sizes.shape[1] + comparison.samples].toarray()
        n_cells = sizes[comparison.code, comparison.samples]
        if (table := _genes(comparison, own, n_cells, totals, modality.features)) is None:
            shallow.append(comparison.heading["type"])
        else:
            tables.append(table)
    if not tables:
        raise Untestable(f"No type has {MIN_GENES} genes with {MIN_COUNT} counts a sample to test.")
    if shallow:
        study.note(f"The types {examples(dict.fromkeys(shallow), 8)} have too few counts to test.")
    lacking = pd.concat([table["feature"][table["note"] == NOT_MEASURED] for table in tables])
    if len(lacking := lacking.unique()):
        study.note(
            f"{len(lacking):,} genes ({examples(lacking, 8)}) have no count in any cell of one "
            "side, as when tables with different genes are joined. They get no p-value."
        )
    table = study.result(tables)
    # Many ambient findings would lower the bar for the others, and let false ones through.
    among_the_rest = q_values_by_type(table, np.maximum(table["p_value"], table["ambient"]))
    table["q_value"] = np.where(table["ambient"], table["q_value"], among_the_rest)
    table["ambient"] &= ~(table["q_value"] >= FALSE_DISCOVERY_RATE)
    return table


def _products(_: slice, block: sparse.csr_array) -> sparse.csr_array:
    """Each cell's counts, their squares, their products with its depth, and its squared depth."""
    depth = (block := block.astype(float)).sum(axis=1)
    scaled, squared = sparse.diags_array(depth) @ block, sparse.csr_array(depth[:, None] ** 2)
    return sparse.hstack([block, block.power(2), scaled.tocsr(), squared], format="csr")


def _genes(
    comparison: Comparison,
    sums: np.ndarray,
    n_cells: np.ndarray,
    totals: Totals,
    features: pd.Index,
) -> pd.DataFrame | None:
    """One comparison's table, from each sample's summed `_products`."""
    counts, lacking = sums[:, : len(features)], totals.unmeasured(comparison)
    depths = counts[:, ~lacking].sum(axis=1, keepdims=True).clip(1)
    enough = (counts * (np.median(depths) / depths) >= MIN_COUNT).sum(axis=0)
    is_expressed = enough >= comparison.sides.sum(axis=1).min()
    if len(genes := np.flatnonzero(is_expressed & ~lacking)) < MIN_GENES:
        return None
    sizes, others = _size_factors(counts[:, genes]), comparison.design[:, :-1]
    # Each sample's count a cell if the condition did nothing, as a burst must not explain itself.
    rates = others @ np.linalg.pinv(others) @ np.log((counts[:, genes] + 0.5) / sizes[:, None])
    clumps = _clump_sizes(sums, genes, np.exp(rates) * (sizes / n_cells)[:, None]).T
    effect, error, p = count_effects(comparison.design, counts.T[genes] / clumps, sizes / clumps)
    # Not the effect over its error, which is small for a gene that one side lacks, however clear.
    z = np.sign(effect) * stats.norm.isf(p.clip(1e-300) / 2)
    # Without replicates, no q-value will pick out the changes that need explaining.
    is_clear = (p < FALSE_DISCOVERY_RATE / len(p)) | (not comparison.heading["note"])
    tested = comparison.table(
        feature=features[genes],
        mean_count=(counts[:, genes] / sizes[:, None]).mean(axis=0),
        log2_fold_change=effect / np.log(2),
        standard_error=error / np.log(2),
        p_value=p,
        ambient=totals.ambient(comparison, genes, z) & is_clear,
    ).sort_values("p_value", kind="stable")
    if not len(untested := features[is_expressed & lacking]):
        return tested
    return pd.concat([tested, comparison.table(feature=untested, ambient=False, note=NOT_MEASURED)])


def _size_factors(counts: np.ndarray) -> np.ndarray:
    """[samples] the mean ratio to the pooled profile, over the steadier half of the genes.

    A median of ratios, or a mean of their logarithms, would be too low in a sample with few counts.
    """
    ratios, steady = counts / counts.mean(axis=0), np.ones(counts.shape[1], bool)
    for _ in range(10):
        sizes = ratios[:, steady].mean(axis=1)
        distance = np.abs(ratios - sizes[:, None]).sum(axis=0)
        steady = distance <= np.median(distance)
    return sizes.clip(1e-6)


def _clump_sizes(sums: np.ndarray, genes: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """[samples, genes] how many counts are worth one independent count, as cells express in bursts.

    It is the variance over the mean, of the cells' counts about their depth times the sample's
    share of the gene. The steadiest genes show what one molecule counts for, which is not 1 in
    reads or in corrected counts. A gene's excess over that is shared out by its `levels`.
    """
    depth = np.hsplit(sums[:, :-1], 3)[0].sum(axis=1, keepdims=True).clip(1e-30)
    counts, squares, products = (part[:, genes] for part in np.hsplit(sums[:, :-1], 3))
    share, squared_depth = counts / depth, sums[:, -1:]
    residuals = squares - 2 * share * products + share**2 * squared_depth
    variance, total = (residuals / (1 - squared_depth / depth**2).clip(0.1)).sum(0), counts.sum(0)
    unit = max(np.quantile(variance / total, 0.1), 0.01)
    return unit + levels * (variance - unit * total).clip(0) / (levels * counts).sum(axis=0)


def volcano_points(genes: pd.DataFrame, n_names: int = 10) -> pd.DataFrame:
    """One type's tests with `x`, `y`, whether each is `found`, and which can be `named`."""
    genes = genes.dropna(subset="p_value")
    x, y = genes["log2_fold_change"], -np.log10(genes["p_value"].clip(lower=1e-300))
    found = (genes["q_value"] < FALSE_DISCOVERY_RATE) & np.logical_not(genes.get("ambient", False))
    named: list[int] = []
    width, height = (x.max() - x.min()) / 8, y.max() / 25
    for row in y[found].nlargest(3 * n_names).index:
        if all(abs(x[row] - x[o]) > width or abs(y[row] - y[o]) > height for o in named):
            named.append(row)
    return genes.assign(x=x, y=y, found=found, named=genes.index.isin(named[:n_names]))
