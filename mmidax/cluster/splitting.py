"""Splitting cells into types from the top down, within and across batches, and voting on it."""

from dataclasses import replace

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist

from mmidax.cluster.kmeans import k_means
from mmidax.cluster.valleys import (
    Criterion,
    Gap,
    join_until_apart,
    measure_gap,
    settle_border,
    side_by_side,
)
from mmidax.data.groups import Groups, to_groups
from mmidax.preprocess.expression import Expression

_MAX_VOTERS = 4000
Pair = tuple[np.ndarray, np.ndarray]
"""Rows on either side of a divide between batches."""
_SCARCE = 0.25
"""A group is absent from batches where its share of the cells is under this much of its usual."""
_CELLS_PER_SIDE = 10
_UNLIKE, _UNLIKE_IF_UPRIGHT = 1.5, 3.0
"""Two groups are two types if batches leave this many times more unexplained than in others."""
_LEANING = 0.18
"""A difference is upright if it leans less than this towards a typical other group."""
_MOST_RELATED = 15


def split(cells: Expression, criterion: Criterion, rng: np.random.Generator) -> Groups:
    """Divide the cells, then each part in its own components, until no part has a valley."""
    done, waiting = [], [np.arange(len(cells))]
    while waiting:
        rows = waiting.pop()
        large = len(rows) > 2 * criterion.min_cells
        parts = _divide(cells[rows].components(rng), criterion, rng) if large else []
        if len(parts) > 1:
            waiting += [rows[part] for part in parts]
        else:
            done.append(rows)
    return done


def _divide(points: np.ndarray, criterion: Criterion, rng: np.random.Generator) -> Groups:
    """Cut into too many pieces, and join those with no valley between them."""

    def gap(first: np.ndarray, second: np.ndarray) -> Gap:
        rows, side = side_by_side(first, second)
        return measure_gap(points[rows], side)

    for k in dict.fromkeys([int(np.clip(len(points) // 20, 2, 16)), 4, 2]):
        pieces = k_means(points, k, rng)
        parts = join_until_apart(pieces, lambda rows: points[rows].mean(0), gap, criterion, 3)
        if len(parts) > 1:
            return parts
        # k-means draws borders halfway between centres, which misses a valley off to one side.
        for piece in pieces if 1 < len(pieces) <= 4 else []:
            side = settle_border(points, np.isin(np.arange(len(points)), piece))
            if criterion.accepts(measure_gap(points, side)):
                return to_groups(side.astype(int))
    return []


def vote(labels: np.ndarray, min_cells: int, rng: np.random.Generator) -> Groups:
    """Groups of the cells that most of the partitions `labels` [cells, partitions] put together."""
    # Every combination of labels gets a voter before any gets a second, so rare types have some.
    _, first = np.unique(labels, axis=0, return_index=True)
    voters = np.union1d(first[:_MAX_VOTERS], rng.permutation(len(labels))[:_MAX_VOTERS])
    tree = hierarchy.linkage(labels[voters], "average", "hamming")
    members = np.equal.outer(found := hierarchy.fcluster(tree, 0.5, "distance"), np.unique(found))
    shares = members / members.sum(0)
    support = np.zeros((len(labels), shares.shape[1]), np.float32)
    for partition in labels.T:
        by_label = np.zeros((partition.max() + 1, shares.shape[1]), np.float32)
        np.add.at(by_label, partition[voters], shares)
        support += by_label[partition]
    sizes = np.bincount(support.argmax(1), minlength=shares.shape[1])
    return to_groups(support[:, sizes >= min(min_cells, sizes.max())].argmax(1))


def split_batches(cells: Expression, criterion: Criterion, rng: np.random.Generator) -> Groups:
    """Split with each batch left in place, and then again with the batches of each part centred.

    Centring shows finer types, but at the first level it would erase those of one batch alone.
    """
    parts = join_across_batches(cells, part_by_batch(cells, split(cells, criterion, rng)))
    centred = replace(cells, kinds=np.zeros(len(cells), int))
    return [rows[finer] for rows in parts for finer in split(centred[rows], criterion, rng)]


def part_by_batch(cells: Expression, groups: Groups) -> Groups:
    """Take out of each group a batch's cells that differ from the rest as no batch makes them."""
    parts, related, batches = [], _related(cells, groups), np.asarray(cells.batches)
    for rows, counts, others in zip(groups, cells.batch_counts(groups), related, strict=True):
        for batch in np.flatnonzero(counts >= max(2 * _CELLS_PER_SIDE, 0.1 * len(rows))):
            own, rest = rows[batches[rows] == batch], rows[batches[rows] != batch]
            if len(rest) >= 2 * _CELLS_PER_SIDE and not _differ_by_batch(cells, own, rest, others):
                parts.append(own)
                rows = rest
        parts.append(rows)
    return parts


def join_across_batches(cells: Expression, groups: Groups) -> Groups:
    """Join each group with its counterpart in the batches that lack it."""
    if cells.batches is None:
        return groups
    while True:
        pairs = _counterparts(cells, groups)
        pairs = [
            (a, b)
            for (a, b), others in zip(pairs, _related(cells, _joined(groups, pairs)), strict=False)
            if _differ_by_batch(cells, groups[a], groups[b], others)
        ]
        if not pairs:
            return groups
        groups = _joined(groups, pairs)


def _joined(groups: Groups, pairs: list[tuple[int, int]]) -> Groups:
    """The pairs in order, and then the groups in none."""
    rest = [group for index, group in enumerate(groups) if index not in np.ravel(pairs)]
    return [np.concatenate([groups[a], groups[b]]) for a, b in pairs] + rest


def _related(cells: Expression, groups: Groups) -> list[Groups]:
    """For each group, the nearest others."""
    centres = cells.centroids(groups)
    nearest = np.argsort(cdist(centres, centres), axis=1)[:, 1 : _MOST_RELATED + 1]
    return [[groups[i] for i in others] for others in nearest]


def _counterparts(cells: Expression, groups: Groups) -> list[tuple[int, int]]:
    """Pairs that share no batch, each being the nearest such group to the other."""
    counts = cells.batch_counts(groups)
    homes, shares = counts / counts.sum(1, keepdims=True), counts / np.maximum(counts.sum(0), 1)
    met = homes @ shares.T
    beside = met >= _SCARCE * np.diag(met)  # [a, b] whether b is found where a is.
    centres = cells.centroids(groups)
    distances = np.where(beside | beside.T, np.inf, cdist(centres, centres))
    nearest = distances.argmin(1)
    mutual = [(a, b) for a, b in enumerate(nearest) if a < b and nearest[b] == a]
    return [(a, b) for a, b in mutual if distances[a, b] < np.inf]


def _differ_by_batch(
    cells: Expression, first: np.ndarray, second: np.ndarray, others: Groups
) -> bool:
    """Whether two groups differ as `others` do between the same batches, or as no types would."""
    counts = cells.batch_counts([first, second])
    side = np.sign(counts[0] / len(first) - counts[1] / len(second))[cells.batches]
    parted = [(rows[side[rows] > 0], rows[side[rows] < 0]) for rows in others]
    shared = [pair for pair in parted if min(map(len, pair)) >= _CELLS_PER_SIDE]
    leanings = _leanings(cells, (first, second), parted)
    if max(leanings) > 0.5:  # One of the two is nearer to a third group.
        return False
    upright = bool(np.median(leanings) < _LEANING)
    if not shared:
        return upright
    own, *theirs = _unexplained(cells, [(first, second), *shared])
    slight = 0.1 * np.linalg.norm(np.subtract(*cells.centroids([first, second])))
    return bool(own < (_UNLIKE_IF_UPRIGHT if upright else _UNLIKE) * max(slight, *theirs))


def _unexplained(cells: Expression, pairs: list[Pair]) -> np.ndarray:
    """[pairs] the length of each difference beyond those of the others, leaving out the first."""
    # Two halves of the cells have unrelated noise, so it drops out of their products.
    even, odd = (cells.centroids([rows[i::2] for pair in pairs for rows in pair]) for i in (0, 1))
    even, odd = even[::2] - even[1::2], odd[::2] - odd[1::2]
    products, weights = (even + odd) @ (even + odd).T, np.eye(len(pairs))
    for i in range(len(pairs)):
        rest = np.setdiff1d(np.arange(1, len(pairs)), i)
        weights[i, rest] = -np.linalg.lstsq(products[np.ix_(rest, rest)], products[rest, i])[0]
    return np.sqrt(np.abs(((weights @ even) * (weights @ odd)).sum(1)))


def _leanings(cells: Expression, pair: Pair, parted: list[Pair]) -> np.ndarray:
    """How far each of `pair` lies along the line from the other to each group beside that one.

    A batch's effect is unrelated to those lines, which gives 0. A type of its own lies midway.
    """
    beside = [(i, rows) for sides in parted for i, rows in enumerate(sides)]
    beside = [(i, rows) for i, rows in beside if len(rows) >= _CELLS_PER_SIDE]
    if not beside:
        return np.zeros(1)
    own = np.array([i for i, _ in beside])
    centres = cells.centroids([*pair, *(rows for _, rows in beside)])
    lines, across = centres[2:] - centres[own], centres[1 - own] - centres[own]
    return (lines * across).sum(1) / ((lines**2).sum(1) + 1e-12)
