"""k-means on the components of a bounded sample."""

import warnings

import numpy as np
from scipy.cluster.vq import vq
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from mmidax.data.groups import Groups, to_groups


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


def k_means_of_rows(points: np.ndarray, rows: np.ndarray, n: int, seed: int) -> Groups:
    """These rows in at most `n` pieces, by k-means."""
    if n <= 1:
        return [rows]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Equal cells.
        pieces = KMeans(n, n_init=1, max_iter=30, random_state=seed).fit_predict(points[rows])
    return [rows[piece] for piece in to_groups(pieces)]
