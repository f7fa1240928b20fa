"""Highly variable genes: those that vary most among cells, and among types of any size."""

import numpy as np

from mmidax.data.groups import Groups, streamed_sums
from mmidax.data.measured import Measured
from mmidax.data.rows import Rows, take, transformed
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.sampling import thinned

_CELLS_FOR_GENES = 10_000
_LEAST_CANDIDATES = 3000
_NOISE_FLOOR = 0.02
"""Keeps a gene that a cell or two express from heading the list."""


def candidate_genes(measured: Measured, rows: np.ndarray, n_genes: int) -> np.ndarray:
    """The columns worth reading: the most variable, and those that vary most beyond noise."""
    if measured.rows.shape[1] <= max(n_genes, _LEAST_CANDIDATES):
        return np.arange(measured.rows.shape[1])
    spaced = thinned(rows[measured.present[rows]], _CELLS_FOR_GENES)
    cells = Expression.of(take(measured.rows, spaced), measured.scale)
    beyond_noise = _highest(_variance_ratio(cells, *cells.moments), _LEAST_CANDIDATES)
    return np.union1d(_highest(cells.moments[1], n_genes), beyond_noise)


def highly_variable_genes(
    cells: Expression, mean: np.ndarray, variance: np.ndarray, n_genes: int
) -> np.ndarray:
    """The sorted columns that vary most beyond sampling noise, but for those of states."""
    scores = np.where(cells.state_genes, -1, _variance_ratio(cells, mean, variance))
    return _highest(scores, min(n_genes, int((~cells.state_genes).sum())))


def modelled_genes(
    cells: Expression, groups: Groups, n_genes: int, used: np.ndarray | None = None
) -> np.ndarray:
    """The sorted columns that vary most among the `used` cells, and among the types `groups`."""
    if cells.values.shape[1] <= n_genes:
        return np.arange(cells.values.shape[1])
    between_types = cells.centroids(groups).var(0) if groups else 0
    return _highest((cells if used is None else cells[used]).moments[1] + between_types, n_genes)


def _variance_ratio(cells: Expression, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    noise = cells.noise_variance(mean) + _NOISE_FLOOR if cells.counts else 1
    return variance / noise


def streamed_variable_genes(
    logs: Rows, labels: np.ndarray, allowed: np.ndarray, n_genes: int
) -> np.ndarray:
    """The same among the `allowed` [genes] of logs, which are read a block at a time."""
    if allowed.sum() <= n_genes:
        return np.flatnonzero(allowed)
    sizes = np.bincount(labels + 1)
    sums = streamed_sums(logs, labels + 1, len(sizes))
    squares = streamed_sums(transformed(logs, lambda block: block.power(2)), 0 * labels, 1)[0]
    variance = squares / len(labels) - (sums.sum(0) / len(labels)) ** 2
    between_types = (sums[sizes > 0] / (sizes[sizes > 0, None] + 3)).var(0)
    return _highest(np.where(allowed, variance + between_types, -np.inf), n_genes)


def _highest(scores: np.ndarray, n: int) -> np.ndarray:
    return np.sort(np.argsort(-scores, kind="stable")[:n])
