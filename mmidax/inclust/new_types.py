"""Finding, among the cells without a label, the types that the labelled ones lack."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.data.groups import Groups, to_groups
from mmidax.inclust.objective import ANY_KNOWN, UNLABELLED
from mmidax.preprocess.batch_shifts import covariate_effects

_ROUNDS = 4
_CELLS_PER_PIECE, _MOST_PIECES = 20, 150
_CELLS_PER_ANCHOR, _MOST_ANCHORS = 40, 8
_FEWEST_CELLS = 4
_NEW = 2.0
"""The product in `_novelty` at which a piece is as likely new as known."""
_DOUBTFUL = 0.75
"""A piece between this and 1 gets no label, and the network decides."""
_APART = 4.0
"""Groups that are separated by less than this run into each other."""
_WIDE_ANGLE = 0.4
_IMPARTIAL = 0.8
"""From this ratio of its distances to the two nearest types, a piece leans to neither."""


class _Matches(NamedTuple):
    """For each piece of the unlabelled cells."""

    label: np.ndarray
    """The nearest labelled type."""
    mutual: np.ndarray
    """Whether a part of that type finds this piece nearest in turn."""
    novelty: np.ndarray


def seed_new_types(
    points: np.ndarray,
    labels: np.ndarray,
    covariates: np.ndarray,
    n_new: int,
    threshold: float,
    seed: int,
) -> np.ndarray:
    """[cells] the labels, with at most `n_new` more for new types and `ANY_KNOWN` for old ones.

    The unlabelled cells are cut into small pieces, whose means have little noise. The covariates'
    effects are judged on the pieces that match a labelled type, so new types do not bias them.
    """
    query = np.flatnonzero(labels == UNLABELLED)
    if len(query) < _FEWEST_CELLS:
        return labels
    anchors = [
        anchor
        for rows in to_groups(labels)
        for anchor in k_means_of_rows(
            points, rows, min(_MOST_ANCHORS, len(rows) // _CELLS_PER_ANCHOR), seed
        )
    ]
    types = labels
    for _ in range(_ROUNDS):
        moved = points - covariate_effects(points, covariates, types)
        pieces = k_means_of_rows(
            moved, query, min(_MOST_PIECES, len(query) // _CELLS_PER_PIECE), seed
        )
        matches, types = _match(moved, labels, anchors, pieces), labels.copy()
        # Before any correction, a strong batch effect can make every piece look new.
        bound = max(1, np.median(matches.novelty[matches.mutual]))
        for index in np.flatnonzero(matches.mutual & (matches.novelty <= bound)):
            types[pieces[index]] = matches.label[index]
    novelty, seeds = _shared(moved, pieces, matches.novelty) / threshold, labels.copy()
    for index in np.flatnonzero(novelty < _DOUBTFUL):
        seeds[pieces[index]] = ANY_KNOWN
    new = [rows for rows, x in zip(pieces, novelty, strict=True) if x > 1]
    for number, rows in enumerate(
        _merged(moved - _middle(moved, labels), new, n_new), labels.max() + 1
    ):
        seeds[rows] = number
    return seeds


def _match(points: np.ndarray, labels: np.ndarray, anchors: Groups, pieces: Groups) -> _Matches:
    (own, own_noise), (theirs, their_noise) = _means(points, pieces), _means(points, anchors)
    squares = cdist(own, theirs, "sqeuclidean") - own_noise[:, None] - their_noise
    distances, anchor_labels = np.sqrt(squares.clip(0)), labels[[rows[0] for rows in anchors]]
    label, chosen = anchor_labels[distances.argmin(1)], distances.argmin(0)
    mutual = np.isin(np.arange(len(pieces)), chosen[label[chosen] == anchor_labels])

    types = to_groups(labels)
    within = np.sqrt(
        np.average([points[r].var(0).sum() for r in types], weights=[*map(len, types)])
    )
    usual = max(np.median(distances.min(1)[mutual]), 0.25 * within, 1e-12)
    middle = _middle(points, labels)
    angle = np.nan_to_num(cdist(own - middle, theirs - middle, "cosine")).min(1)
    apart = [separation(points[r], points[labels == k]) for r, k in zip(pieces, label, strict=True)]
    novelty = _novelty(distances.min(1) / usual, angle, np.array(apart))
    return _Matches(label, mutual, novelty * _impartiality(own, _means(points, types)[0]))


def _novelty(distance: np.ndarray, angle: np.ndarray, apart: np.ndarray) -> np.ndarray:
    """Above 1 for a new type. Each measure alone is fooled by something.

    `distance` is relative to that of matched pieces, and is large for deep cells. The cosine
    distance `angle` is large for shallow ones, and the separation `apart` for any batch effect.
    """
    return distance * angle * np.sqrt(apart) / _NEW


def _impartiality(pieces: np.ndarray, types: np.ndarray) -> np.ndarray:
    """[pieces] from 0 for one that has all the marks of one type, to 1 for one with no leaning.

    One donor's cells can stand well apart from the rest of their type, but they keep its markers,
    and so stay much nearer to it than to any other.
    """
    if len(types) < 2:
        return np.ones(len(pieces))
    nearest, second = np.sort(cdist(pieces, types))[:, :2].T
    return np.minimum(nearest / (_IMPARTIAL * second + 1e-12), 1) ** 2


def _middle(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where angles are taken from: amid the labelled types, or amid all cells if there is one."""
    types = to_groups(labels)
    return (_means(points, types)[0] if len(types) > 1 else points).mean(0)


def _means(points: np.ndarray, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Each group's mean, and the squared distance by which sampling is expected to move it."""
    noise = [points[rows].var(0).sum() / max(len(rows) - 1, 1) for rows in groups]
    return np.array([points[rows].mean(0) for rows in groups]), np.array(noise)


def _shared(points: np.ndarray, pieces: Groups, novelty: np.ndarray) -> np.ndarray:
    """Each piece's novelty, averaged with those of the pieces that it runs into."""
    clouds, sizes = [points[rows] for rows in pieces], np.array([len(rows) for rows in pieces])
    weights = np.diag(sizes.astype(float))
    for a, b in combinations(np.flatnonzero(sizes > 1), 2):
        if separation(clouds[a], clouds[b]) < _APART:
            weights[a, b], weights[b, a] = sizes[b] / 2, sizes[a] / 2
    return np.exp(weights @ np.log(novelty + 0.01) / weights.sum(1))


def _merged(points: np.ndarray, groups: Groups, most: int) -> Groups:
    """Join the least separated groups until they stand apart and are few enough.

    Groups that lie in one direction from the origin differ in degree, and count as less separated.
    """
    left = dict(enumerate(groups))

    def gap(a: int, b: int) -> float:
        first, second = points[left[a]], points[left[b]]
        angle = np.nan_to_num(cdist([first.mean(0)], [second.mean(0)], "cosine")).item()
        return separation(first, second) * min(1, angle / _WIDE_ANGLE)

    def sizeable() -> Groups:
        return [rows for rows in left.values() if len(rows) >= _FEWEST_CELLS]

    gaps = {pair: gap(*pair) for pair in combinations(left, 2)}
    while gaps and (min(gaps.values()) < _APART or len(sizeable()) > most):
        a, b = min(gaps, key=gaps.__getitem__)
        left[a] = np.concatenate([left[a], left.pop(b)])
        gaps = {pair: gap(*pair) if a in pair else x for pair, x in gaps.items() if b not in pair}
    return sizeable()


def separation(first: np.ndarray, second: np.ndarray) -> float:
    """The distance between two clouds, in their standard deviations along the line between."""
    direction = first.mean(0) - second.mean(0)
    a, b = first @ direction, second @ direction
    return float((a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2 + 1e-12))
