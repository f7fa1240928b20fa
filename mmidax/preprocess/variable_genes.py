"""Highly variable genes: those that vary most among cells, and among types of any size."""

import numpy as np

from mmidax.data.counts import Counts, with_values
from mmidax.data.groups import Groups, streamed_sums
from mmidax.data.unlog import DEEPEST
from mmidax.nn.normalise import log_normalised
from mmidax.preprocess.depth import depth_bins, noise_variance
from mmidax.preprocess.expression import Expression, in_counts
from mmidax.preprocess.sampling import thinned

_CELLS_FOR_GENES = 10_000
_LEAST_CANDIDATES = 3000
_NOISE_FLOOR = 0.02
"""Keeps a gene that a cell or two express from heading the list."""


def candidate_genes(counts: Counts, rows: np.ndarray, n_genes: int) -> np.ndarray:
    """The columns worth reading: the most variable, and those that vary most beyond noise."""
    if counts.n_features <= max(n_genes, _LEAST_CANDIDATES):
        return np.arange(counts.n_features)
    values = in_counts(counts).take(thinned(rows[counts.present[rows]], _CELLS_FOR_GENES))
    if not counts.is_expression:
        variance = np.ma.masked_invalid(values.toarray()).var(0).filled(0)
        scores = np.sign(variance) if counts.scale == "units" else variance
        return _highest(scores, max(n_genes, _LEAST_CANDIDATES))
    totals = np.maximum(values.sum(axis=1), 1e-6)
    weights = np.full(len(totals), 1 / len(totals), "f4")
    logs = log_normalised(values, min(np.median(totals), DEEPEST))
    mean = weights @ logs
    variance = np.maximum(weights @ with_values(logs, logs.data**2) - mean**2, 0)
    bins, no_states = depth_bins(totals / np.median(totals)), np.zeros(len(mean), bool)
    beyond_noise = highly_variable_genes(mean, variance, bins, no_states, _LEAST_CANDIDATES)
    return np.union1d(_highest(variance, n_genes), beyond_noise)


def highly_variable_genes(
    mean: np.ndarray,
    variance: np.ndarray,
    bins: np.ndarray | None,
    state_genes: np.ndarray,
    n_genes: int,
) -> np.ndarray:
    """The sorted columns that vary most beyond sampling noise, but for those of states.

    `bins` are the cells' `depth_bins`, or None for values that are not counts.
    """
    noise = 1 if bins is None else noise_variance(bins, mean) + _NOISE_FLOOR
    scores = np.where(state_genes, -1, variance / noise)
    return _highest(scores, min(n_genes, int((~state_genes).sum())))


def modelled_genes(
    cells: Expression, groups: Groups, n_genes: int, used: np.ndarray | None = None
) -> np.ndarray:
    """The sorted columns that vary most among the `used` cells, and among the types `groups`."""
    if cells.values.shape[1] <= n_genes:
        return np.arange(cells.values.shape[1])
    rows = np.arange(len(cells)) if used is None else np.flatnonzero(used)
    mean, square, _ = cells.sums([rows])[0] / len(rows)
    between_types = cells.centroids(groups).var(0) if groups else 0
    return _highest(square - mean**2 + between_types, n_genes)


def streamed_variable_genes(
    logs: Counts, labels: np.ndarray, allowed: np.ndarray, n_genes: int
) -> np.ndarray:
    """The same among the `allowed` [genes] of logs, which are read a block at a time."""
    if allowed.sum() <= n_genes:
        return np.flatnonzero(allowed)
    sizes = np.bincount(labels + 1)
    sums = streamed_sums(logs, labels + 1, len(sizes))
    squares = streamed_sums(logs.transformed(lambda block: block.power(2)), 0 * labels, 1)[0]
    variance = squares / len(labels) - (sums.sum(0) / len(labels)) ** 2
    between_types = (sums[sizes > 0] / (sizes[sizes > 0, None] + 3)).var(0)
    return _highest(np.where(allowed, variance + between_types, -np.inf), n_genes)


def _highest(scores: np.ndarray, n: int) -> np.ndarray:
    return np.sort(np.argsort(-scores, kind="stable")[:n])
