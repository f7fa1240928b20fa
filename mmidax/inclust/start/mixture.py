"""A set number of clusters when no cell has a label."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from mmidax.inclust.start.points import covariate_effects, principal_axes

_COMPONENTS = 20
_TRIES = 24
_CELLS_PER_TRY = 5000
_MOST_WORK = 1.5e6
"""Cells times clusters times tries."""


def first_clusters(
    matrices: list[np.ndarray], covariates: np.ndarray, n_clusters: int, seed: int
) -> np.ndarray:
    """[cells] the likeliest of several Gaussian mixtures on the matrices' main components.

    The clusters share one covariance, so a direction counts by how well it parts them and not by
    its variance. k-means would cut along sequencing depth instead.
    """
    points = np.hstack([_leading(matrix, covariates) for matrix in matrices])
    some = np.random.default_rng(seed).permutation(len(points))[:_CELLS_PER_TRY]
    some = some if len(some) >= 10 * n_clusters else np.arange(len(points))
    tries = int(np.clip(_MOST_WORK / (len(some) * n_clusters), 3, _TRIES))
    mixture = GaussianMixture(
        n_clusters, covariance_type="tied", n_init=tries, tol=3e-4, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mixture.fit(points[some]).predict(points)


def _leading(matrix: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """The main components without the covariates' effects, scaled to a total variance of 1."""
    values = matrix - covariate_effects(matrix, covariates, np.zeros(len(matrix), int))
    values -= values.mean(0)
    points = values @ principal_axes(values, _COMPONENTS)
    return points / (np.sqrt(points.var(0).sum()) or 1)
