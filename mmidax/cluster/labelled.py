"""A start from labels that the user gave for some or all cells."""

import numpy as np
from scipy import special

from mmidax.data.groups import Groups, to_groups


def spread_labels(
    points: np.ndarray, given: np.ndarray, groups: Groups, n_given: int, n_spare: int
) -> np.ndarray:
    """[cells] a label for every cell. Those from `n_given` on are new types.

    A new type is one of the `groups` that has far fewer labelled cells than chance would give it,
    at the rate of the groups that have any.
    """
    reached = np.concatenate([group for group in groups if (given[group] >= 0).any()])
    labels, rate = given.copy(), (given[reached] >= 0).mean()
    new = [group for group in groups if _lacks_labels(given[group] >= 0, rate)][:n_spare]
    for label, group in enumerate(new, n_given):
        labels[group[given[group] < 0]] = label
    fixed = labels >= 0
    for _ in range(5):
        labels = np.where(fixed, labels, _classify(points, labels))
    return labels


def _lacks_labels(labelled: np.ndarray, rate: float) -> bool:
    by_chance = special.bdtr(labelled.sum(), len(labelled), rate)
    return bool(labelled.mean() < rate / 5 and by_chance < 0.01)


def _classify(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Linear discriminant analysis that needs no more than one cell of a class."""
    groups = to_groups(labels)
    centres = np.array([points[group].mean(0) for group in groups])
    centred = np.concatenate(
        [points[g] - centre for g, centre in zip(groups, centres, strict=True)]
    )
    within = centred.T @ centred / len(centred)
    ridge = 0.1 * np.trace(within) / len(within) + 1e-9
    weights = np.linalg.solve(within + ridge * np.eye(len(within)), centres.T)
    offsets = np.log([len(group) for group in groups]) - (centres * weights.T).sum(1) / 2
    return np.unique(labels[labels >= 0])[(points @ weights + offsets).argmax(1)]
