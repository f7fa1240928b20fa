"""What each batch adds to normalised expression, which is taken out before the encoder."""

import numpy as np

from mmidax.data.groups import group_sums, to_groups

_PRIOR_CELLS = 2.0
"""A shift is shrunk as if this many more cells showed none, so a lone cell keeps its type."""
_ROUNDS = 10
_RIDGE = 3.0
"""A category with few cells is moved only part of the way."""


def batch_shifts(
    x: np.ndarray, types: np.ndarray, batches: np.ndarray, n_batches: int
) -> np.ndarray:
    """[batches, features] by least squares for x = its type's mean + its batch's shift.

    Only differences within a type count, so a type that one batch alone has is left as it is.
    """
    types = np.unique(types, return_inverse=True)[1]
    counts = np.zeros((types.max() + 1, n_batches))
    np.add.at(counts, (types, batches), 1)
    shares = counts / counts.sum(1, keepdims=True)
    sums = group_sums(x, batches, n_batches) - shares.T @ group_sums(x, types, len(counts))
    contrasts = np.diag(counts.sum(0) + _PRIOR_CELLS) - counts.T @ shares
    return np.linalg.solve(contrasts, sums).astype(np.float32)


def log_ratios(
    counts: np.ndarray, types: np.ndarray, batches: np.ndarray, n_batches: int
) -> np.ndarray:
    """[batches, genes] each batch's counts over those that its mix of types would give."""
    types = np.unique(types, return_inverse=True)[1]
    depths = np.zeros((n_batches, types.max() + 1))
    np.add.at(depths, (batches, types), counts.sum(1))
    expected = depths / (depths.sum(0) + 1e-6) @ group_sums(counts, types, depths.shape[1])
    return np.log((group_sums(counts, batches, n_batches) + 1) / (expected + 1)).astype(np.float32)


def new_shift(x: np.ndarray, type_means: np.ndarray) -> np.ndarray:
    """[features] the shift of one new batch `x`, whose mix of the known types is unknown.

    Cells go to the nearest type and the shift to their mean residual, in turn. This starts both
    from no shift, which suits an odd mix, and from the batch's mean, which suits a large shift.
    """
    half_norms, best = (type_means**2).sum(1) / 2, []
    likeness, total = x @ type_means.T - half_norms, x.sum(0)
    for shift in (np.zeros_like(total), total / (len(x) + _PRIOR_CELLS)):
        for _ in range(_ROUNDS):
            types = (likeness - type_means @ shift).argmax(1)
            explained = np.bincount(types, minlength=len(type_means)) @ type_means
            shift = (total - explained) / (len(x) + _PRIOR_CELLS)
        error = ((x - type_means[types] - shift) ** 2).sum() + _PRIOR_CELLS * shift @ shift
        best.append((error, shift))
    return min(best, key=lambda fit: fit[0])[1].astype(np.float32)


def covariate_effects(points: np.ndarray, covariates: np.ndarray, types: np.ndarray) -> np.ndarray:
    """[cells, n] what the covariates add within types, judged on the cells with a type >= 0."""
    centred, kept = covariates.astype(float), types >= 0
    for rows in to_groups(types):
        centred[rows] -= centred[rows].mean(0)
    scatter = centred[kept].T @ centred[kept] + _RIDGE * np.eye(covariates.shape[1])
    products = (centred * kept[:, None]).astype(points.dtype).T @ points
    return covariates @ np.linalg.solve(scatter, products).astype(points.dtype)
