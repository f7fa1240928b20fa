"""k-means on the components of a bounded sample."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from mmidax.data.groups import Groups, to_groups


def k_means_of_rows(points: np.ndarray, rows: np.ndarray, n: int, seed: int) -> Groups:
    """These rows in at most `n` pieces, by k-means."""
    if n <= 1:
        return [rows]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Equal cells.
        pieces = KMeans(n, n_init=1, max_iter=30, random_state=seed).fit_predict(points[rows])
    return [rows[piece] for piece in to_groups(pieces)]
