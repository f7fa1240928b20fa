"""Principal components, k-means and regression on small matrices."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from mmidax.data.groups import Groups, to_groups

_RIDGE = 3.0
"""A category with few cells is moved only part of the way."""


def principal_axes(centred: np.ndarray, n: int) -> np.ndarray:
    """[features, at most n]"""
    return randomized_svd(centred, min(n, *centred.shape), n_iter=4, random_state=0)[2].T


def split(points: np.ndarray, rows: np.ndarray, n: int, seed: int) -> Groups:
    """These rows in at most `n` pieces, by k-means."""
    if n <= 1:
        return [rows]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Equal cells.
        pieces = KMeans(n, n_init=1, max_iter=30, random_state=seed).fit_predict(points[rows])
    return [rows[piece] for piece in to_groups(pieces)]


def covariate_effects(points: np.ndarray, covariates: np.ndarray, types: np.ndarray) -> np.ndarray:
    """[cells, n] what the covariates add within types, judged on the cells with a type >= 0."""
    centred, kept = covariates.astype(float), types >= 0
    for rows in to_groups(types):
        centred[rows] -= centred[rows].mean(0)
    scatter = centred[kept].T @ centred[kept] + _RIDGE * np.eye(covariates.shape[1])
    products = (centred * kept[:, None]).astype(points.dtype).T @ points
    return covariates @ np.linalg.solve(scatter, products).astype(points.dtype)


def separation(first: np.ndarray, second: np.ndarray) -> float:
    """The distance between two clouds, in their standard deviations along the line between."""
    direction = first.mean(0) - second.mean(0)
    a, b = first @ direction, second @ direction
    return float((a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2 + 1e-12))
