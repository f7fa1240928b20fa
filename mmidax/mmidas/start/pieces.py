"""Cutting cells into pieces, and joining neighbouring pieces."""

from collections.abc import Callable

import numpy as np
from scipy.cluster.vq import vq
from scipy.spatial.distance import cdist

from mmidax.data.groups import Groups, to_groups
from mmidax.mmidas.start.valleys import Criterion, Gap


def side_by_side(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of both groups, and which of them are the second's."""
    rows = np.concatenate([first, second])
    return rows, np.arange(len(rows)) >= len(first)


def near_pairs(centres: np.ndarray, n_nearest: int) -> list[tuple[int, int]]:
    """Each centre with its nearest others."""
    distances = cdist(centres, centres, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances, axis=1)[:, : min(n_nearest, len(centres) - 1)].tolist()
    return sorted({(min(a, b), max(a, b)) for a, others in enumerate(nearest) for b in others})


def k_means(points: np.ndarray, k: int, rng: np.random.Generator) -> Groups:
    """At most `k` groups. On small inputs scikit-learn's overhead would be most of the start."""
    centres = [points[rng.integers(len(points))]]
    distances = ((points - centres[0]) ** 2).sum(1)
    while len(centres) < k and distances.sum() > 0:
        centres.append(points[rng.choice(len(points), p=distances / distances.sum())])
        distances = np.minimum(distances, ((points - centres[-1]) ** 2).sum(1))
    for _ in range(10):
        groups = to_groups(vq(points, np.array(centres), check_finite=False)[0])
        centres = [points[group].mean(0) for group in groups]
    return groups


def join_until_apart(
    groups: Groups,
    centre: Callable[[np.ndarray], np.ndarray],
    gap: Callable[[np.ndarray, np.ndarray], Gap],
    criterion: Criterion,
    n_nearest: int,
) -> Groups:
    """Join neighbouring groups, the least separated first, until all that remain are apart."""
    groups, centres = list(groups), [centre(group) for group in groups]
    alive = list(range(len(groups)))
    gaps: dict[tuple[int, int], Gap] = {}
    while len(alive) > 1:
        near = near_pairs(np.array([centres[i] for i in alive]), n_nearest)
        pairs = [(alive[a], alive[b]) for a, b in near]
        gaps |= {(a, b): gap(groups[a], groups[b]) for a, b in pairs if (a, b) not in gaps}
        failed = [pair for pair in pairs if not criterion.accepts(gaps[pair])]
        if not failed:
            break
        a, b = min(failed, key=lambda pair: gaps[pair].separation)
        alive = [*(i for i in alive if i not in (a, b)), len(groups)]
        groups.append(np.concatenate([groups[a], groups[b]]))
        centres.append(centre(groups[-1]))
    return [groups[i] for i in alive]
