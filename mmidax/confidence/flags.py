"""Types that are made of doublets or of dying cells."""

import numpy as np
from scipy import optimize, sparse

from mmidax.data.groups import group_sums, to_groups

FLAGS = DOUBLETS, DYING, EMPTY = "doublets", "dying", "empty droplets"
_MOST_PARENTS = 5
_UNEXPLAINED = 0.3
"""The share of a type's distance from the nearest other that a mixture may leave."""
_TWO_CELLS = 1.4
_SECOND_CELL = 0.3
_MITOCHONDRIAL = 3.0, 0.1
"""A dying cell's share of mitochondrial counts: times the usual cell's, and at least."""
_FEWER_GENES = 0.7


def made_of_doublets(counts: sparse.csr_array, types: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[types] true where the mean counts are those of about two cells of larger types, added up.

    A true type between two others has markers of its own, or the counts of one cell.
    """
    n = np.maximum(np.bincount(types, minlength=len(sizes)), 1)[:, None]
    means, squares = (group_sums(x, types, len(n)).toarray() / n for x in (counts, counts**2))
    weights = 1 / (means.max(0) + 0.1 * means.mean() + 1e-12) ** 1.5
    noise = (squares - means**2) @ weights / np.maximum(n[:, 0] - 1, 1)
    scaled = means * np.sqrt(weights)
    products, flagged = scaled @ scaled.T, np.zeros(len(sizes), bool)
    for own in np.flatnonzero(sizes < np.sort(sizes)[-2:][0]).tolist():
        cells, left = _mixture(products, own, sizes > sizes[own])
        beyond = left[0] - noise[own], left[-1] - noise[own]
        flagged[own] = (
            cells.sum() > _TWO_CELLS
            and cells.sum() - cells.max() > _SECOND_CELL
            and beyond[1] < _UNEXPLAINED * beyond[0]
        )
    return flagged


def _mixture(products: np.ndarray, own: int, allowed: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """How many cells of each chosen parent a cell holds, and the error after each was added."""
    parents: list[int] = []
    lengths, cells, left = np.diag(products) + 1e-12, np.zeros(0), []
    for _ in range(min(_MOST_PARENTS, allowed.sum())):
        gains = (products[own] - cells @ products[parents]) / np.sqrt(lengths)
        gains[parents] = gains[~allowed] = -np.inf
        parents.append(gains.argmax())
        root = np.linalg.cholesky(
            products[np.ix_(parents, parents)] + 1e-9 * np.diag(lengths[parents])
        )
        cells = optimize.nnls(root.T, np.linalg.solve(root, products[own, parents]))[0]
        left.append(products[own, own] - cells @ products[own, parents])
    return cells, left


def made_of_dying_cells(
    mitochondrial: np.ndarray, n_detected: np.ndarray, types: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """[types] true where cells have few genes and a large `mitochondrial` share [cells]."""
    cells = np.column_stack([mitochondrial, n_detected])
    usual = np.quantile(cells, 0.5, axis=0, weights=weights, method="inverted_cdf")
    shares, detected = np.array([np.median(cells[rows], 0) for rows in to_groups(types)]).T
    times, least = _MITOCHONDRIAL
    return (shares > max(times * usual[0], least)) & (detected < _FEWER_GENES * usual[1])
