"""The levels above and below the types: a tree over them, their classes, and their subtypes."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

from mmidax.cluster.components import components, unit
from mmidax.cluster.contrasts import Cluster, profiles, summarise
from mmidax.cluster.criterion import CLASS_DISTANCE
from mmidax.cluster.discovery import propose
from mmidax.cluster.joining import Comparer, Pair, join
from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.data.groups import Groups, to_groups
from mmidax.preprocess.expression import Expression


def type_distances(centres: np.ndarray) -> np.ndarray:
    """[types, types] one minus the correlation of their differences from the average type."""
    directions = unit(centres - centres.mean(0))
    return (1 - directions @ directions.T).clip(0) * (1 - np.eye(len(centres)))


def type_tree(centres: np.ndarray) -> np.ndarray:
    """[types - 1, 4] SciPy's linkage matrix, by the average of `type_distances`."""
    if len(centres) < 2:
        return np.empty((0, 4))
    return hierarchy.linkage(squareform(type_distances(centres), checks=False), "average")


def count_classes(tree: np.ndarray, distance: float = CLASS_DISTANCE) -> int:
    return 1 + int(np.count_nonzero(tree[:, 2] > distance))


def cut(tree: np.ndarray, n_groups: int) -> np.ndarray:
    """[types] each type's group, at the level of the tree that has exactly `n_groups`."""
    group = next(islice(_levels(tree), len(tree) + 1 - n_groups, None))
    return np.unique(group, return_inverse=True)[1]


def smallest_branch(tree: np.ndarray, types: set[int]) -> frozenset[int]:
    """The types under the lowest node that holds all of these."""
    own = list(types)
    group = next(group for group in _levels(tree) if np.ptp(group[own]) == 0)
    return frozenset(np.flatnonzero(group == group[own[0]]).tolist())


def _levels(tree: np.ndarray) -> Iterator[np.ndarray]:
    """[types] the highest node so far above each type, from the leaves up."""
    yield (group := np.arange(len(tree) + 1))
    for node, (a, b) in enumerate(tree[:, :2], len(group)):
        yield (group := np.where((group == a) | (group == b), node, group))


def branches(tree: np.ndarray, n_groups: int, sizes: np.ndarray) -> list[str]:
    """[types] the same groups, named by their rank in cells."""
    group = cut(tree, n_groups)
    rank = np.argsort(np.argsort(-np.bincount(group, sizes), kind="stable"))
    return list(map(str, rank[group]))


def members(tree: np.ndarray) -> list[frozenset[int]]:
    """The types under each node: first the leaves, and then the forks from the lowest up."""
    nodes = [frozenset([k]) for k in range(len(tree) + 1)]
    for a, b in tree[:, :2].astype(int):
        nodes.append(nodes[a] | nodes[b])
    return nodes


def newick(tree: np.ndarray, names: list[str], named: Mapping[frozenset[int], str]) -> str:
    """Every name is quoted, and a branch is as long as the fall in the tree's height."""

    def quoted(name: str) -> str:
        return name and "'" + name.replace("'", "''") + "'"

    nodes = [(quoted(name), 0.0) for name in names]
    for (a, b, height, _), under in zip(tree, members(tree)[len(names) :], strict=True):
        parts = (f"{text}:{height - below:.6g}" for text, below in (nodes[int(a)], nodes[int(b)]))
        nodes.append((f"({','.join(parts)}){quoted(named.get(under, ''))}", height))
    return nodes[-1][0] + ";"


def closest_pair(means: np.ndarray, sizes: np.ndarray) -> tuple[int, int, float]:
    """Ward's rule: the two groups whose join adds least to the sum of squares, and how much."""
    costs = squareform(pdist(means, "sqeuclidean")) / np.add.outer(1 / sizes, 1 / sizes)
    np.fill_diagonal(costs, np.inf)
    return *divmod(int(costs.argmin()), len(costs)), float(costs.min())


class Division(NamedTuple):
    """A group of cells in two parts. Each part's own divisions follow."""

    rows: tuple[np.ndarray, np.ndarray]
    """The larger part first."""
    distinctness: float
    is_cut: bool
    """True if the parts are stages of a continuum."""
    further: tuple["Division | None", "Division | None"]


def divide_into_subtypes(comparer: Comparer, clusters: list[Cluster]) -> list[Division | None]:
    """For each type, the tree of its subtypes, which valleys part, and then of their stages."""
    pairs: dict[Cluster, Pair] = {}

    def whole_of(parts: list[Cluster], by_size: bool = False) -> Cluster:
        while len(parts) > 1:
            # By size, a continuum is first cut near its middle.
            sizes = np.array([len(part) if by_size else 1 for part in parts])
            nearest = [parts[i] for i in closest_pair(profiles(comparer.cells, parts), sizes)[:2]]
            a, b = sorted(nearest, key=len, reverse=True)
            parts = [*(part for part in parts if part not in nearest), a + b]
            pairs[parts[-1]] = comparer.pair(a, b)
        return parts[0]

    communities = propose(comparer, clusters)
    families = join(comparer, communities, comparer.as_subtypes)
    pieces = [
        [piece for piece in own if piece.rows[0] in subtype.rows]
        for own, family in zip(communities, families, strict=True)
        for subtype in family
    ]
    stages = join(comparer, pieces, comparer.as_stages)
    subtypes = iter([whole_of(own, by_size=True) for own in stages])
    cuts = [True] * len(pairs)
    wholes = [whole_of(list(islice(subtypes, len(family)))) for family in families]
    cuts += map(comparer.is_continuum, comparer.gaps([*pairs.values()][len(cuts) :]))
    divisions: dict[Cluster, Division] = {}
    for (whole, (a, b, _, distinctness)), is_cut in zip(pairs.items(), cuts, strict=True):
        further = divisions.get(a), divisions.get(b)
        divisions[whole] = Division((a.rows, b.rows), distinctness, is_cut, further)
    return [divisions.get(whole) for whole in wholes]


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
    points = components(cells, summarise(cells, [rows]), rng)[0]
    halves = k_means_of_rows(points, np.arange(len(rows)), 2, int(rng.integers(2**31)))
    gain = sum(len(half) * ((points[half].mean(0) - points.mean(0)) ** 2).sum() for half in halves)
    return gain if len(halves) > 1 else 0.0, [rows[half] for half in halves]
