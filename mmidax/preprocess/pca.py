"""Principal component analysis."""

from typing import NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from mmidax.data.groups import to_groups
from mmidax.data.scale import is_expression
from mmidax.preprocess.normalise import standardiser
from mmidax.preprocess.sampling import thinned

N_COMPONENTS = 50
_CELLS_FOR_AXES = 10_000


def type_axes(centred: np.ndarray, labels: np.ndarray, n: int) -> np.ndarray:
    """[features, at most n] orthonormal axes: between the types `labels`, and then within them.

    The components of all cells would miss what tells two rare types apart.
    """
    typed = np.flatnonzero(labels >= 0)
    means = np.array([centred[rows].mean(0) for rows in to_groups(labels)])
    n_between = min(len(means) - 1, n - n // 4, centred.shape[1])
    between = principal_axes(means - means.mean(0), n_between) if n_between else means[:0].T
    rest = centred[thinned(typed, _CELLS_FOR_AXES)]
    rest -= rest @ between @ between.T
    n_within = min(n, centred.shape[1]) - n_between
    within = principal_axes(rest, n_within) if n_within else means[:0].T
    return np.hstack([between, within]).astype(np.float32)


def principal_axes(centred: np.ndarray, n: int) -> np.ndarray:
    """[features, at most n]"""
    return randomized_svd(centred, min(n, *centred.shape), n_iter=4, random_state=0)[2].T


class Projection(NamedTuple):
    """From features to their principal components."""

    centre: np.ndarray
    axes: np.ndarray
    """[features, components]"""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(values - self.centre) @ self.axes


def fit_projection(values: np.ndarray, scale: str) -> Projection:
    """Components of scaled genes. A few real features, such as components, are left as they are."""
    centre, spread = map(np.asarray, standardiser(values, by_column=scale != "real")[:2])
    if scale == "real" and values.shape[1] <= N_COMPONENTS:
        return Projection(centre, np.eye(values.shape[1], dtype=np.float32))
    if is_expression(scale):  # Genes that are hardly seen would be all noise.
        spread = spread + 0.2 * spread.mean()
    with one_thread():
        axes = principal_axes(np.nan_to_num((values - centre) / spread, copy=False), N_COMPONENTS)
    return Projection(centre, axes / spread[:, None])


def one_thread() -> threadpool_limits:
    """Thousands of small products are far slower with threads, which spin on a busy machine."""
    return threadpool_limits(1)
