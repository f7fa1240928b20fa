"""How the types of a finished fit lie to each other: their gaps, their tree and their subtypes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmidax.cluster.contrasts import Cluster, profiles, summarise
from mmidax.cluster.criterion import N_RIVALS
from mmidax.cluster.discriminant import within_covariance
from mmidax.cluster.gaps import measure_gaps
from mmidax.cluster.joining import Comparer
from mmidax.cluster.tree import divide_into_subtypes, type_tree
from mmidax.data.groups import group_means, group_sizes, to_groups, to_labels
from mmidax.mmidas.network import Network
from mmidax.mmidas.subtypes import Subtypes, fit_subtypes
from mmidax.mmidas.training_set import TrainingSet
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.sampling import thinned

_CELLS_PER_TYPE, _CELLS_IN_ALL = (60, 2000), 40_000
_CELLS_FOR_MOMENTS = 5000
WEAKNESSES = {"": 1, "valley": 0, "markers": -1}
"""As a table of gaps holds them."""


class Layout(NamedTuple):
    """How the types lie to each other in the first modality. NaN or -1 where that is unknown."""

    nearest: np.ndarray
    separation: np.ndarray
    valley: np.ndarray
    apart: np.ndarray
    """True where a type has no weakness against any of its nearest."""
    tree: np.ndarray
    subtypes: Subtypes
    gaps: np.ndarray
    """As from `rival_gaps`."""


def some_of_each(types: np.ndarray, seed: int) -> np.ndarray:
    """The sorted rows of a bounded number of the cells of each of the `types` [cells] >= 0."""
    rng, groups = np.random.default_rng(seed), to_groups(types)
    most = np.clip(_CELLS_IN_ALL // len(groups), *_CELLS_PER_TYPE)
    return np.sort(np.concatenate([rng.permutation(rows)[:most] for rows in groups]))


def type_layout(
    network: Network, training_set: TrainingSet, types: np.ndarray, n_types: int
) -> Layout:
    """From a bounded number of the cells of each type in `types` [cells]."""
    (name, measured), *_ = training_set.data.items()
    rng, types = np.random.default_rng(training_set.settings.seed), types.copy()
    types[~measured.present] = -1
    sizes, known = group_sizes(types, n_types), np.unique(types[types >= 0])
    rows = some_of_each(types, training_set.settings.seed)
    groups = to_groups(types[rows])
    batches = None if training_set.batches is None else training_set.batches[rows]
    cells = Expression.of(measured.cells(rows), batches, training_set.start.state_genes)
    cells = replace(cells, kinds=None if batches is None else types[rows])
    comparer = Comparer(cells, training_set.settings.start.criterion, rng)
    clusters = dict(zip(known.tolist(), summarise(cells, groups), strict=True))

    centres = np.zeros((n_types, measured.n_features), np.float32)
    centres[known] = profiles(cells, list(clusters.values()))
    nearest, apart = np.full(n_types, -1), sizes > 0
    separation, valley = np.full((2, n_types), np.nan)
    gaps = rival_gaps(comparer, clusters, sizes, clusters)
    for (k, other), (*gap, weakness) in zip(gaps[:, :2].astype(int), gaps[:, 2:], strict=True):
        apart[k] &= weakness == WEAKNESSES[""]
        nearest[k], (separation[k], valley[k]) = other, gap

    def inputs(some: np.ndarray) -> np.ndarray:
        theirs = None if batches is None else batches[some]
        return network.inputs(name, measured.dense(rows[some]), theirs)

    subtypes = Subtypes.none(measured.n_features)
    trees = divide_into_subtypes(comparer, list(clusters.values()))
    found = dict(zip(clusters, trees, strict=True))
    divisions = [found.get(k) for k in range(n_types)]
    if any(divisions):
        some = thinned(np.arange(len(cells)), _CELLS_FOR_MOMENTS)
        x, labels = inputs(some), to_labels(groups, len(cells))[some]
        spread = within_covariance(x, labels, group_means(x, labels, len(groups)))
        subtypes = fit_subtypes(divisions, lambda part: inputs(part).mean(0), spread)
    return Layout(nearest, separation, valley, apart, type_tree(centres), subtypes, gaps)


def rival_gaps(
    comparer: Comparer, clusters: Mapping[int, Cluster], sizes: np.ndarray, types: Iterable[int]
) -> np.ndarray:
    """[pairs, 5] each of `types`, a rival, their separation, their valley, and their weakness.

    A type's nearest rival comes last. `clusters` are samples of types of these `sizes`.
    """
    known, centres = np.array(list(clusters)), profiles(comparer.cells, list(clusters.values()))
    half_norms = np.square(centres).sum(1) / 2
    rivals = []
    for k in types:
        order = known[np.argsort(half_norms - centres @ centres[known == k][0])]
        rivals += [(k, other) for other in order[order != k][:N_RIVALS][::-1].tolist()]
    pairs = sorted({(min(pair), max(pair)) for pair in rivals})
    samples = [(clusters[a], clusters[b]) for a, b in pairs]
    found = measure_gaps(
        comparer.cells, samples, comparer.rng, [(sizes[a], sizes[b]) for a, b in pairs]
    )
    gaps, rows = dict(zip(pairs, found, strict=True)), []
    for k, other in rivals:
        gap = gaps[min(k, other), max(k, other)]
        weakness = comparer.weakness(clusters[k], clusters[other], gap, sizes[other] / sizes[k])
        rows.append((k, other, gap.separation, min(gap.valley, 1), WEAKNESSES[weakness]))
    return np.array(rows, float).reshape(-1, 5)
