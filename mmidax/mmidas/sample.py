"""Choosing the cells and features that a fit holds in memory."""

from collections.abc import Mapping

import numpy as np

from mmidax.data.groups import Groups, to_groups
from mmidax.data.measured import Measured
from mmidax.data.rows import select_columns, take
from mmidax.mmidas.start.expression import Expression, moments

_CELLS_FOR_GENES = 10_000
_CELLS_PER_LABEL = 200
_CELLS_PER_BATCH = 20
_LEAST_CANDIDATES = 3000


def choose_cells(
    data: Mapping[str, Measured], labels: np.ndarray, size: int, batches: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The sample's rows in order, and which of them are held out of the whole fit.

    The choice does not depend on the seed, so that fits are scored on the same cells.
    """
    rng = np.random.default_rng(0)
    usable = rng.permutation(np.flatnonzero(np.any([m.present for m in data.values()], axis=0)))
    by_label = [usable[group] for group in to_groups(labels[usable])]
    by_modality = [usable[m.present[usable]][: size // 10] for m in data.values()]
    chosen = [usable[:size], *by_modality, *(group[:_CELLS_PER_LABEL] for group in by_label)]
    if batches is not None:
        chosen += [usable[group[:_CELLS_PER_BATCH]] for group in to_groups(batches[usable])]
    rows = np.unique(np.concatenate(chosen))
    scarce = np.concatenate([usable[:0], *(group[:5] for group in by_label)])
    complete = np.all([m.present for m in data.values()], axis=0)
    candidates = np.setdiff1d(rows[complete[rows]], scarce)
    # Enough for consensus to be known to about 0.02, without starving a small data set.
    n_held_out = int(min(len(candidates) / 10, max(150, len(rows) / 20), 2000))
    return rows, np.isin(rows, rng.permutation(candidates)[:n_held_out])


def read_expression(
    measured: Measured, rows: np.ndarray, columns: np.ndarray, batches: np.ndarray | None
) -> Expression:
    """`batches` is [all cells]."""
    theirs = None if batches is None else batches[rows]
    return Expression.of(take(select_columns(measured.rows, columns), rows), measured.scale, theirs)


def candidate_features(measured: Measured, rows: np.ndarray, n_genes: int) -> np.ndarray:
    """The columns worth reading: the most variable, and those that few cells express highly."""
    n_variable = max(n_genes, _LEAST_CANDIDATES)
    if measured.rows.shape[1] <= n_variable:
        return np.arange(measured.rows.shape[1])
    rows = rows[measured.present[rows]]
    spaced = rows[:: -(-len(rows) // _CELLS_FOR_GENES)]
    cells = Expression.of(take(measured.rows, spaced), measured.scale)
    mean, variance = moments(cells.logged())
    dispersion = variance / (np.abs(mean) + 0.01)
    return np.union1d(_highest(variance, n_variable), _highest(dispersion, n_variable // 3))


def model_features(cells: Expression, groups: Groups, n_genes: int) -> np.ndarray:
    """The columns that vary most, among cells and among types of any size."""
    score = moments(cells.logged())[1]
    if groups:
        score = score + cells.centroids(groups).var(0)
    return _highest(score, n_genes)


def _highest(scores: np.ndarray, n: int) -> np.ndarray:
    return np.sort(np.argsort(-scores, kind="stable")[:n])
