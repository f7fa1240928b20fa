"""Whether a condition has more cells of a type, or changed ones. The unit is the sample."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from mmidax.analysis.annotations import (
    Annotated,
    batch_keys,
    members,
    states_of,
    types_of,
)
from mmidax.analysis.study import (
    MIN_CELLS,
    cell_counts,
    comparisons,
    q_values,
    read_study,
    with_q_values,
)
from mmidax.data.names import examples

logger = logging.getLogger(__name__)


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
    sizes, tables = cell_counts(types, study), []
    large = sizes.sum(axis=0, keepdims=True) >= MIN_CELLS
    for _, heading, samples, design in comparisons(study, ["all"], large, "test of abundance"):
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
    return with_q_values(tables)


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
    sizes, groups, tables = cell_counts(types, study), members(types), []
    tested = comparisons(study, types.categories, sizes >= MIN_CELLS, "test of the state")
    for code, heading, samples, design in tested:
        rows = groups[types.categories[code]]
        by_sample = pd.DataFrame(states[rows], dtype=float).groupby(study.codes[rows])
        n = sizes[code, samples]
        variance = np.average(by_sample.var().loc[samples], axis=0, weights=n - 1).clip(1e-30)
        means = by_sample.mean().loc[samples].to_numpy() / np.sqrt(variance)
        shift, p = _t_test(design, means, (1 / n).mean())
        axis = p.argmin()
        columns = {"axis": [axis + 1], "shift": shift[axis], "p_value": q_values(p).min()}
        tables.append(pd.DataFrame(heading | columns))
    return with_q_values(tables)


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
