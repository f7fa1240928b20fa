"""Telling a type that only some batches hold from a batch's copy of another type."""

import numpy as np
from scipy import linalg

from mmidax.cluster.contrasts import (
    Cluster,
    best,
    explained_variance,
    profiles,
    specificity,
    summarise,
)
from mmidax.cluster.criterion import (
    CELLS_PER_SIDE,
    COPY_LEANING,
    FEW_CELLS,
    N_RIVALS,
    SCARCE,
    SHARED_BATCHES,
    Criterion,
)
from mmidax.data.groups import to_groups, to_labels
from mmidax.preprocess.expression import Expression

_FEWEST = FEW_CELLS // 2


def batch_counts(cells: Expression, clusters: list[Cluster]) -> np.ndarray:
    """[clusters, batches]"""
    batches, n = np.asarray(cells.batches), len(cells.batch_sizes)
    return np.array([np.bincount(batches[cluster.rows], minlength=n) for cluster in clusters])


def found_together(cells: Expression, own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[others] whether either cluster is found where the other is, from their `batch_counts`."""
    sizes = np.maximum(cells.batch_sizes, 1)
    met = others @ (own / sizes)
    at_home = (others**2 / sizes).sum(1) * own.sum() / others.sum(1)
    own_at_home = (own**2 / sizes).sum() * others.sum(1) / own.sum()
    return met >= SCARCE * np.minimum(at_home, own_at_home)


def share_a_batch(cells: Expression, a: Cluster, b: Cluster) -> bool:
    if cells.batches is None:
        return True
    counts = batch_counts(cells, [a, b])
    return bool(found_together(cells, counts[0], counts[1:])[0])


def matched(cells: Expression, a: Cluster, b: Cluster) -> list[Cluster] | None:
    """The two in the batch that has most of both, if they are mostly of different batches."""
    if cells.batches is None:
        return None
    counts = batch_counts(cells, [a, b])
    if (counts / counts.sum(1, keepdims=True)).min(0).sum() > SHARED_BATCHES:
        return None
    both = [own.rows[cells.batches[own.rows] == counts.min(0).argmax()] for own in (a, b)]
    return summarise(cells, both) if min(map(len, both)) >= FEW_CELLS else None


def are_copies(
    cells: Expression, a: Cluster, b: Cluster, others: list[Cluster], criterion: Criterion
) -> bool:
    """Whether clusters of different batches are one type.

    A copy keeps what tells a type from its neighbours in the same batch, whatever else the batch
    changes. Where each is alone in its batch, two types must at least both have markers.
    """
    counts, batches = batch_counts(cells, [a, b]), np.asarray(cells.batches)
    side = np.sign(counts[0] / len(a) - counts[1] / len(b))
    others = [other for other in others if other is not a and other is not b]
    near = [other.rows for other in _nearest_first(cells, a, others)]
    beside = [
        [rows[side[batches[rows]] == sign][:CELLS_PER_SIDE] for rows in near] for sign in (1, -1)
    ]
    spanning = [pair for pair in zip(*beside, strict=True) if min(map(len, pair)) >= _FEWEST]
    effects = [np.subtract(*profiles(cells, summarise(cells, [*p]))) for p in spanning[:N_RIVALS]]
    leanings = [
        _leanings(cells, own, across, rows, effects)
        for own, across, rows in zip((a, b), (b, a), beside, strict=True)
    ]
    if any(map(len, leanings)):
        return bool(np.median(np.concatenate(leanings)) < COPY_LEANING)
    if not cells.counts:
        return False
    (genes, explained), n_genes = explained_variance(a, b), len(cells.state_genes)
    first, second = a.moments[2][genes], b.moments[2][genes]
    scores = explained * specificity(first, second) * ~cells.state_genes[genes]
    weaker = min(best(scores[side], n_genes) for side in (first > second, first < second))
    return weaker < criterion.weak_markers / 2 or best(scores, n_genes) < 3 * criterion.weak_markers


def without_strays(cells: Expression, clusters: list[Cluster]) -> list[Cluster]:
    """Send back to the rest of their kind the cells of a small cluster that only the shifts made.

    A type of one batch shows with the batches left in, and so is a kind. A cluster of one batch
    that is none holds cells which a shift had put in another batch's type.
    """
    if (kinds := cells.kinds) is None:
        return clusters
    counts = np.array([np.bincount(kinds[c.rows], minlength=kinds.max() + 1) for c in clusters])
    sizes, homes = counts.sum(1), counts.argmax(0)
    strays = (sizes < 3 * FEW_CELLS) & (batch_counts(cells, clusters).max(1) > 0.9 * sizes)
    strays[homes] = False
    if not strays.any():
        return clusters
    labels = to_labels([cluster.rows for cluster in clusters], len(cells))
    return summarise(cells, to_groups(np.where(strays[labels], homes[kinds], labels)))


def _nearest_first(cells: Expression, own: Cluster, others: list[Cluster]) -> list[Cluster]:
    centres = profiles(cells, [own, *others])
    return [others[i] for i in np.argsort(np.linalg.norm(centres[1:] - centres[0], axis=1))]


def _leanings(
    cells: Expression,
    own: Cluster,
    across: Cluster,
    beside: list[np.ndarray],
    effects: list[np.ndarray],
) -> np.ndarray:
    """How far `across` lies along the lines from `own` to the first groups `beside` it.

    What the batches do to related types, `effects`, does not count. The rest of their effect is
    unrelated to those lines, which gives 0. A type of its own lies midway.
    """
    beside = [rows for rows in beside if len(rows) >= _FEWEST][:N_RIVALS]
    if not beside:
        return np.zeros(0)
    # Two halves of `own` have unrelated noise, which would otherwise lean every line alike.
    halves = summarise(cells, [own.rows[i::2][:CELLS_PER_SIDE] for i in (0, 1)])
    centres = profiles(cells, [*halves, across, *summarise(cells, beside)])
    # One loud gene changes every other's share of a cell, which is no likeness either.
    rescaling = -np.expm1(-centres.mean(0)) if cells.counts else np.zeros(centres.shape[1])
    ignored = linalg.orth(np.column_stack([rescaling, *effects]))
    even, odd, other, *ends = centres - centres @ ignored @ ignored.T
    lines = np.array(ends) - even
    return lines @ (other - odd) / np.maximum((lines * (ends - odd)).sum(1), 1e-9)
