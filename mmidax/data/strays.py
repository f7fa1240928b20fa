"""Numbers about cells that stand among a table's counts, told by their values alone."""

import numpy as np
from scipy import sparse

_LEAST = 20
"""With fewer cells or genes than this, a real gene could look like a stray."""


def stray_columns(matrix: sparse.csr_matrix) -> np.ndarray:
    """[features] true for scores and totals in a matrix [cells, features] of counts."""
    strays = np.zeros(matrix.shape[1], bool)
    if min(matrix.shape) < _LEAST:
        return strays
    odd = (matrix.data < 0) | (matrix.data % 1 > 0)
    n_odd = np.bincount(matrix.indices[odd], minlength=len(strays))
    scores = n_odd > 0
    # Estimated counts have a few fractions in many genes. A score has them in most cells.
    if scores.mean() > 0.1 or (n_odd[scores] < matrix.shape[0] / 2).any():
        return strays
    return scores | _totals(matrix, ~scores)


def _totals(matrix: sparse.csr_matrix, counts: np.ndarray) -> np.ndarray:
    """[features] the largest few `counts`, if in every cell each is as much as all the rest."""
    largest = np.argsort(-(np.ones(matrix.shape[0]) @ matrix) * counts)[:5]
    totals = np.zeros(len(counts), bool)
    for n in range(1, len(largest) + 1):
        chosen = np.isin(np.arange(len(counts)), largest[:n])
        rest = matrix @ (counts & ~chosen).astype(float)
        if rest.any() and (matrix[:, largest[:n]].toarray().min(1) >= rest).all():
            totals = chosen
    return totals
