"""Whether a condition has more cells of a type, or changed ones. The unit is the sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.analysis.annotations import Annotated, batch_keys, labels_of, members, states_of
from mmidax.analysis.artefacts import Totals
from mmidax.analysis.expression import expression_of, first_modality
from mmidax.analysis.moderated import count_effects, linear_effects
from mmidax.analysis.pseudobulk import summed
from mmidax.analysis.study import NOT_MEASURED, Comparison, Study, q_values, read_study
from mmidax.data.cells import N_GENES, Cells
from mmidax.data.names import examples
from mmidax.data.unlog import as_counts

_MOST_UNMEASURED = 0.01
"""The share of the counts that may be missing on one side before the state is not compared."""


def differential_abundance(
    adata: Annotated,
    *,
    condition_key: str,
    sample_key: str | None = None,
    reference: object = None,
    pair_key: str | None = None,
    covariates: str | Sequence[str] = (),
    label_key: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """Test each type's number of cells in a sample, against the number of all other cells.

    The arguments are those of `differential_expression`. Returns a row for each `type` and
    `condition`: the mean `share_reference` and `share`, `log2_odds_ratio`, `p_value` and `q_value`.
    """
    study = read_study(
        adata, condition_key, sample_key, reference, pair_key, covariates, label_key, key
    )
    return compare_abundance(study)


def compare_abundance(study: Study) -> pd.DataFrame:
    sizes, tables = study.cell_counts(), []
    for comparison in study.comparisons(sizes.sum(axis=0), "test of abundance"):
        counts = sizes[:, comparison.samples]
        totals = counts.sum(axis=0)
        # The odds are the same either way round, and the smaller part is the one that is noisy.
        is_most = 2 * counts.sum(axis=1) > totals.sum()
        part = np.where(is_most[:, None], totals - counts, counts)
        binomial = 1 - part.sum(axis=1, keepdims=True) / totals.sum()
        rest = totals - part + 0.5 * totals / totals.mean()
        # The shares sum to one, so one of a type's others tells nothing new.
        borrow = max(len(counts) - 2, 0) / max(len(counts) - 1, 1)
        effect, _, p = count_effects(comparison.design, part * binomial, rest, borrow)
        before, after = (np.mean((counts / totals)[:, side], axis=1) for side in comparison.sides)
        table = comparison.table(
            type=study.types.categories,
            share_reference=before,
            share=after,
            log2_odds_ratio=np.where(is_most, -effect, effect) / np.log(2),
            p_value=p,
        )
        tables.append(table)
    return study.result(tables)


def state_shift(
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
    modality: str | None = None,
) -> pd.DataFrame:
    """Test whether each type's cells move within the type, by a linear model of samples' means.

    The arguments are those of `differential_expression`. Returns a row for each `type` and
    `condition`: the `axis` of the state (from 1) that shifts most surely, its `shift` in standard
    deviations of the cells of one sample, a `p_value` over all axes (Simes's) and `q_value`.
    `from_depth` is the most that a difference in sequencing depth could shift that axis, and only
    a shift beyond it counts.
    """
    study = read_study(
        adata, condition_key, sample_key, reference, pair_key, covariates, label_key, key
    )
    return compare_states(study, adata, expression_of(adata, source, layer), key, modality)


def compare_states(
    study: Study, adata: Annotated, cells: Cells | None, key: str, modality: str | None = None
) -> pd.DataFrame:
    conditions = pd.Series(study.conditions.take(study.codes, allow_fill=True))
    for name in batch_keys(adata, key):
        # Taking out groups that lie in one condition takes out the condition too.
        if (conditions.groupby(labels_of(adata, name), observed=True).nunique() < 2).mean() > 0.5:
            study.note(
                f"The fit took out {name!r}, and with it the difference between the conditions. "
                "The map and the state therefore hide what all types share of it, so a state that "
                "does not shift is no evidence against an effect. The tests of shares and genes "
                "still hold."
            )
    parts = pd.crosstab(study.types, adata.obs.get(f"{key}_type", study.types), normalize="index")
    if "group" in adata.uns.get(key, {}).get("types", ()) or parts.max(axis=1).min() < 0.9:
        study.note(
            "Some labels hold several of the model's types. Each of those has axes of its own, so "
            "their shifts can cancel. Join them with model.rename, which gives them one state."
        )
    states = states_of(adata, key, modality)
    has_state = np.isfinite(states).all(axis=1)
    comparisons = study.comparisons(study.cell_counts(has_state), "test of the state")
    depths, totals = _sequencing(adata, cells, modality, study)
    groups, tables, skewed = members(study.types, has_state), [], []
    for comparison in comparisons:
        rows = groups[comparison.heading["type"]]
        rows = rows[np.isin(study.codes[rows], comparison.samples)]
        tables.append(_shift(comparison, states[rows], depths[rows], study.codes[rows]))
        if totals is not None:
            counts = totals.counts(comparison.code, comparison.samples).sum(axis=0)
            if counts[totals.unmeasured(comparison)].sum() > _MOST_UNMEASURED * counts.sum():
                tables[-1]["note"] = NOT_MEASURED
                skewed.append(comparison.heading["type"])
    if skewed:
        study.note(
            f"The states of {examples(dict.fromkeys(skewed), 8)} get no p-value, since many genes "
            "have no count on one side. Fit and compare on the genes that all samples measured."
        )
    return study.result(tables)


def _sequencing(
    adata: Annotated, cells: Cells | None, modality: str | None, study: Study
) -> tuple[np.ndarray, Totals | None]:
    """Each cell's log depth, or else its log number of genes, and the summed counts if any."""
    chosen = None if cells is None else cells.modalities.get(modality or "", first_modality(cells))
    if chosen is None or not (measured := chosen.counts).is_expression:
        if N_GENES in adata.obs and adata.obs[N_GENES].notna().all():
            return np.log1p(adata.obs[N_GENES].to_numpy(float)), None
        study.note(
            "There are no counts to read, so a shift of the state could come from sequencing depth "
            "alone. If there are any, give them as `source`, or with --input."
        )
        return np.zeros(len(study.codes)), None
    depths = np.zeros(len(measured))

    def counts(here: slice, block: sparse.csr_array) -> sparse.csr_array:
        block = as_counts(block, measured.scale)
        depths[here] = np.log1p(block.sum(axis=1))
        return block

    sums = summed(measured, study.groups, study.cell_counts().size, counts)
    return depths, Totals.of(sums, len(study.conditions))


def _shift(
    comparison: Comparison, states: np.ndarray, depths: np.ndarray, samples: np.ndarray
) -> pd.DataFrame:
    cells = pd.DataFrame(np.column_stack([states, depths]), dtype=float)
    by_sample = cells.groupby(samples)
    means, n = by_sample.mean().to_numpy().T, by_sample.size().to_numpy()
    within = (cells - by_sample.transform("mean")).to_numpy().T
    spread = np.sqrt((within**2).sum(axis=1) / (n - 1).sum())
    # An axis that a type does not use is constant, but for rounding.
    axes = np.flatnonzero(spread[:-1] > 1e-5 * np.abs(states).max())
    if not len(axes):
        return comparison.table(axis=[1], shift=0.0, from_depth=0.0, p_value=1.0)
    deeper = linear_effects(comparison.design, means[-1:], 1 / n).effect[0]
    margin = abs(deeper) * _steepest(within[axes] / spread[axes, None], within[-1])
    shift, _, p = linear_effects(comparison.design, means[axes] / spread[axes, None], 1 / n, margin)
    best = np.lexsort([-np.abs(shift), p])[0]
    return comparison.table(
        axis=[axes[best] + 1], shift=shift[best], from_depth=margin[best], p_value=q_values(p).min()
    )


def _steepest(states: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """[axes] the most that each axis could move with log depth, judged within the samples.

    Subtracting the slope would not do, since deep cells also differ in truth: it would make a shift
    where there is none. For the same reason no axis is trusted more than the typical one.
    """
    if (squares := depths @ depths) < 1e-12:
        return np.zeros(len(states))
    slopes = np.abs(states @ depths) / squares
    return np.maximum(slopes + 2 / np.sqrt(squares), np.sqrt(np.mean(slopes**2)))
