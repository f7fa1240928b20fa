"""A start from labels that the user gave for some or all cells."""

import numpy as np
from scipy import special

from mmidax.cluster.criterion import FEW_CELLS
from mmidax.data.groups import Groups, to_groups

_PLAINLY = 12.0
"""The log-odds against a label at which it is not learnt. Overlapping labels seldom reach it."""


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


def with_rare_labels(found: np.ndarray, given: np.ndarray) -> np.ndarray:
    """[cells] the `found` types, and a type for each rare label that is the chief one of none."""
    labelled = [given[rows][given[rows] >= 0] for rows in to_groups(found)]
    chief = [np.bincount(labels).argmax() for labels in labelled if len(labels)]
    rare = np.setdiff1d(np.flatnonzero(np.bincount(given + 1)[1:] < FEW_CELLS), chief)
    return np.where(np.isin(given, rare), found.max() + 1 + given, found)


def trusted_labels(points: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The labels, less those that the label's other cells speak against. No label loses all."""
    rows, trusted = np.flatnonzero(given >= 0), given.copy()
    for _ in range(2):  # A wrong cell hides behind the next, until that is gone.
        rows = rows[trusted[rows] >= 0]
        _, labels, sizes = np.unique(given[rows], return_inverse=True, return_counts=True)
        x, centres = _whitened(points[rows], labels)
        squares = np.square(x).sum(1)[:, None] - 2 * x @ centres.T + np.square(centres).sum(1)
        others = np.maximum(sizes[labels] - 1, 1)
        # From the mean of the label's other cells, less the noise in that mean.
        own = squares[np.arange(len(x)), labels] * (1 + 1 / others)
        squares[np.arange(len(x)), labels] = np.inf
        wrong = own - squares.min(1) > 2 * _PLAINLY
        trusted[rows[wrong & (np.bincount(labels, ~wrong) > 0)[labels]]] = -1
    return trusted


def _classify(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Linear discriminant analysis that needs no more than one cell of a class."""
    x, centres = _whitened(points, labels)
    known, sizes = np.unique(labels[labels >= 0], return_counts=True)
    return known[(x @ centres.T + np.log(sizes) - np.square(centres).sum(1) / 2).argmax(1)]


def _whitened(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points and the labels' centres, in units of the spread within labels."""
    groups = to_groups(labels)
    centres = np.array([points[group].mean(0) for group in groups])
    centred = np.concatenate(
        [points[g] - centre for g, centre in zip(groups, centres, strict=True)]
    )
    within = centred.T @ centred / len(centred)
    ridge = 0.1 * np.trace(within) / len(within) + 1e-9
    root = np.linalg.cholesky(np.linalg.inv(within + ridge * np.eye(len(within))))
    return points @ root, centres @ root
