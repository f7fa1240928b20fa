"""The kNN graph, in a space where fine types are visible, and its communities."""

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from mmidax.cluster.kmeans import k_means
from mmidax.data.groups import Groups, to_groups, to_labels
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.pca import leading_components

N_NEIGHBOURS = 10
_PIECES = 400
_CELLS_PER_PIECE = 5


def type_space(cells: Expression, groups: Groups, rng: np.random.Generator) -> np.ndarray:
    """[cells, n] coordinates along the types' differences, and along the main axes within types.

    Global principal components alone would miss what tells two rare types apart.
    """
    points = cells.logged().toarray()
    if cells.batches is not None:
        types, batches = to_labels(groups, len(cells)), cells.batches
        typed = types >= 0 if groups else np.ones(len(cells), bool)
        shifts = batch_shifts(points[typed], types[typed], batches[typed], batches.max() + 1)
        for shift, rows in zip(shifts[np.unique(batches)], to_groups(batches), strict=True):
            points[rows] -= shift
    points -= points.mean(0)
    between = np.empty((len(points), 0), np.float32)
    if len(groups) > 1:
        centres = np.array([points[group].mean(0) for group in groups])
        basis = np.linalg.qr((centres[1:] - centres[0]).T)[0]
        between = points @ basis
        for block in range(0, len(points), 4096):  # Without a second copy of the matrix.
            points[block : block + 4096] -= between[block : block + 4096] @ basis.T
    return np.hstack([between, leading_components(points, 10 if groups else 30, rng)])


def nearest_neighbours(
    points: np.ndarray, allowed: np.ndarray, k: int = N_NEIGHBOURS
) -> np.ndarray:
    """[cells, k] the nearest other cells among those that are `allowed` [cells]."""
    rows = np.flatnonzero(allowed)
    n = min(k + 1, len(rows))
    search = NearestNeighbors(n_neighbors=n, algorithm="brute").fit(points[rows])
    found = rows[search.kneighbors(points, return_distance=False)]
    return np.where(allowed[:, None], found[:, 1:], found[:, :-1])


def within_batches(
    found: np.ndarray,
    points: np.ndarray,
    allowed: np.ndarray,
    batches: np.ndarray,
    types: np.ndarray,
) -> np.ndarray:
    """The neighbours `found`, each replaced by one of the same type from the cell's own batch."""
    found = found.copy()
    for rows in to_groups(batches):
        if allowed[rows].sum() > found.shape[1]:
            own = rows[nearest_neighbours(points[rows], allowed[rows])]
            found[rows] = np.where(types[own] == types[found[rows]], own, found[rows])
    return found


def graph_types(cells: Expression, n_types: int, repeats: int, rng: np.random.Generator) -> Groups:
    """Join small pieces by their links, `repeats` times, and keep the most typical result."""
    points = type_space(cells, [], rng)
    points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-12
    neighbours = nearest_neighbours(points, np.ones(len(points), bool))
    n_pieces = max(n_types, min(_PIECES, len(points) // _CELLS_PER_PIECE))
    partitions = []
    for _ in range(repeats):
        pieces = to_labels(k_means(points, n_pieces, rng), len(points))
        links = np.zeros((pieces.max() + 1,) * 2)
        np.add.at(links, (pieces[:, None], pieces[neighbours]), 1)
        partitions.append(_join_by_links(links + links.T, n_types)[pieces])
    likeness = [sum(adjusted_rand_score(a, b) for b in partitions) for a in partitions]
    return to_groups(partitions[np.argmax(likeness)])


def _join_by_links(links: np.ndarray, n_groups: int) -> np.ndarray:
    """[pieces] Join the two groups with the most links beyond chance, until `n_groups` remain."""
    group = np.arange(len(links))
    while len(links) > n_groups:
        excess = links / np.outer(links.sum(0), links.sum(0))
        np.fill_diagonal(excess, -1)
        a, b = sorted(np.unravel_index(excess.argmax(), excess.shape))
        links[a] += links[b]
        links[:, a] += links[:, b]
        links = np.delete(np.delete(links, b, 0), b, 1)
        group = np.where(group == b, a, group - (group > b))
    return group
