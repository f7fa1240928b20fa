"""Nearest neighbours in a space where fine types are visible."""

import numpy as np
from sklearn.neighbors import NearestNeighbors

from mmidax.data.groups import Groups, to_groups, to_labels
from mmidax.mmidas.shifts import batch_shifts
from mmidax.mmidas.start.expression import Expression, leading_components

N_NEIGHBOURS = 10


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


def nearest_neighbours(points: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """[cells, N_NEIGHBOURS] the nearest other cells among those that are `allowed` [cells]."""
    rows = np.flatnonzero(allowed)
    n = min(N_NEIGHBOURS + 1, len(rows))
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
