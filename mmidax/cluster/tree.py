"""The tree over types, and partitions with a set number of types."""

import numpy as np
from scipy.cluster import hierarchy

from mmidax.cluster.kmeans import k_means
from mmidax.data.groups import Groups, to_groups
from mmidax.preprocess.expression import Expression


def type_tree(centres: np.ndarray) -> np.ndarray:
    """[types - 1, 4] SciPy's linkage matrix, by average distance between the types' centres."""
    return hierarchy.linkage(centres, "average") if len(centres) > 1 else np.empty((0, 4))


def cut(tree: np.ndarray, n_groups: int) -> np.ndarray:
    """[types] each type's group, at the level of the tree that has exactly `n_groups`."""
    group = np.arange(len(tree) + 1)
    for step, (a, b) in enumerate(tree[: len(group) - n_groups, :2]):
        group[(group == a) | (group == b)] = len(tree) + 1 + step
    return np.unique(group, return_inverse=True)[1]


def resize(cells: Expression, groups: Groups, n_types: int, rng: np.random.Generator) -> Groups:
    """Join along the tree, or halve the most spread-out groups, until there are `n_types`."""
    if len(groups) > n_types:
        coarse = to_groups(cut(type_tree(cells.centroids(groups)), n_types))
        return [np.concatenate([groups[i] for i in members]) for members in coarse]
    options = [_halves(cells, group, rng) for group in groups]
    while len(options) < n_types and max(gain for gain, _ in options) > 0:
        _, halves = options.pop(int(np.argmax([gain for gain, _ in options])))
        options += [_halves(cells, half, rng) for half in halves]
    return [np.concatenate(halves) for _, halves in options]


def _halves(cells: Expression, rows: np.ndarray, rng: np.random.Generator) -> tuple[float, Groups]:
    """The sum of squares that halving a group explains, and its halves."""
    if len(rows) < 2:
        return 0.0, [rows]
    points = cells[rows].components(rng)
    halves = k_means(points, 2, rng)
    gain = sum(len(half) * ((points[half].mean(0) - points.mean(0)) ** 2).sum() for half in halves)
    return gain if len(halves) > 1 else 0.0, [rows[half] for half in halves]
