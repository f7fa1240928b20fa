"""Principal component analysis, and how many components stand above noise."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from mmidax.preprocess.normalise import is_expression, standardiser

N_COMPONENTS = 50


def leading_components(centred: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """[cells, at most n] principal components, by subspace iteration unless the cells are few."""
    if len(centred) < 250:
        variances, scores = np.linalg.eigh(centred @ centred.T)
        return (scores * np.sqrt(np.abs(variances)))[:, ::-1][:, : min(n, centred.shape[1])]
    basis = rng.standard_normal((centred.shape[1], n + 4), dtype=np.float32)
    for _ in range(4):
        basis = linalg.qr(centred.T @ (centred @ basis), mode="economic", check_finite=False)[0]
    scores = centred @ basis
    return scores @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :n]


def noise_edge(variances: np.ndarray, n_cells: int) -> float:
    """The Marchenko-Pastur edge: the top eigenvalue if features of these variances were apart."""
    grid = np.linspace(0.01, 0.99, 50)[:, None] / max(variances.max(), 1e-12)
    return float((1 / grid[:, 0] + (variances / (1 - variances * grid)).sum(1) / n_cells).min())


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
