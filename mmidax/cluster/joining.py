"""Joining groups that splitting should not have parted."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from mmidax.cluster.valleys import (
    Criterion,
    Gap,
    join_until_apart,
    measure_gap,
    near_pairs,
    settle_border,
    side_by_side,
)
from mmidax.data.groups import Groups
from mmidax.preprocess.expression import Expression

_SAME_MIX = 0.75
"""Batches are centred if two groups' shares of them overlap this much."""
_CELLS_PER_STATE = 20
_PARALLEL = 0.6
"""The least cosine between two differences for them to be the same one."""
_UNRELATED = 1.4
"""Pairs are in different lineages if they lie this many times their own length apart."""


def gap_between(
    cells: Expression, first: np.ndarray, second: np.ndarray, rng: np.random.Generator
) -> Gap:
    """The gap between two groups, in the components of their own cells."""
    rows, side = side_by_side(first, second)
    counts = cells.batch_counts([first, second])
    overlap = (counts / counts.sum(1, keepdims=True)).min(0).sum()
    points = replace(cells[rows], kinds=side & (overlap < _SAME_MIX)).components(rng)
    gap, settled = measure_gap(points, side), settle_border(points, side)
    kept = settled == side
    if kept.mean() > 0.8 and min(kept[side].mean(), kept[~side].mean()) > 0.5:
        return max(gap, measure_gap(points, settled), key=lambda gap: gap.significance)
    return gap


def join_fragments(
    cells: Expression, groups: Groups, criterion: Criterion, rng: np.random.Generator
) -> Groups:
    """Mend types that an early split cut in two.

    These groups have passed the test once, so they are joined only if they now clearly fail it.
    """
    lenient = replace(
        criterion, significance=0.7 * criterion.significance, valley=1.2 * criterion.valley
    )
    logged = cells.logged()
    return join_until_apart(
        groups,
        lambda rows: logged[rows].mean(axis=0),
        lambda first, second: gap_between(cells, first, second, rng),
        lenient,
        n_nearest=2,
    )


def join_shared_states(cells: Expression, groups: Groups) -> Groups:
    """Join pairs of groups that differ as at least two other pairs do, across lineages.

    Damage, stimulation or a batch can part every type in two by the same genes. What many types
    share is a state, however deep its valley.
    """
    while pairs := _parallel_pairs(cells.centroids(groups), np.array([len(g) for g in groups])):
        joined = {index for pair in pairs for index in pair}
        rest = [group for index, group in enumerate(groups) if index not in joined]
        groups = rest + [np.concatenate([groups[a], groups[b]]) for a, b in pairs]
    return groups


def _parallel_pairs(centres: np.ndarray, sizes: np.ndarray) -> list[tuple[int, int]]:
    """The best supported set of three or more pairs with one difference, if there is any."""
    pairs = np.array(near_pairs(centres, 3), int).reshape(-1, 2)
    pairs = pairs[sizes[pairs].min(1) >= _CELLS_PER_STATE]
    differences = centres[pairs[:, 0]] - centres[pairs[:, 1]]
    directions = differences / (np.linalg.norm(differences, axis=1, keepdims=True) + 1e-12)
    best, best_support = np.array([], int), 0.0
    for cosines in directions @ directions.T:
        strength = np.abs(cosines)
        alike = _disjoint(pairs, np.argsort(-strength)[: (strength > _PARALLEL).sum()])
        if len(alike) >= 3:
            axis = np.sign(cosines[alike]) @ directions[alike]
            alike = alike[_states_of_one_type(centres, pairs[alike], axis / np.linalg.norm(axis))]
        if len(alike) >= 3 and strength[alike].sum() > best_support:
            best, best_support = alike, strength[alike].sum()
    return [(a, b) for a, b in pairs[best]]


def _states_of_one_type(centres: np.ndarray, pairs: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """[pairs] true for those that `axis` parts as a state shared across lineages would."""
    a, b = pairs.T
    lengths, middles = np.linalg.norm(centres[a] - centres[b], axis=1), centres[pairs].mean(1)
    # Apart from the state, one of the two is the other's nearest.
    flattened = centres - np.outer(centres @ axis, axis)
    nearest = (cdist(flattened, flattened) + np.diag(np.full(len(centres), np.inf))).argmin(1)
    kept = (nearest[a] == b) | (nearest[b] == a)
    if not kept.any():
        return kept
    # A state has the same two levels in every type. Doublets are strung out along their axis.
    levels = middles @ axis
    kept &= np.abs(levels - np.median(levels[kept])) < 0.7 * lengths
    # The long sides of a parallelogram are parallel too, and those are the types.
    apart = cdist(middles, middles[kept]).max(1, initial=0) / lengths
    return kept & (apart > 1) & ((kept & (apart > _UNRELATED)).sum() >= 2)


def _disjoint(pairs: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    chosen: list[int] = []
    for i in ranked:
        if not np.isin(pairs[i], pairs[chosen]).any():
            chosen.append(i)
    return np.array(chosen, int)
