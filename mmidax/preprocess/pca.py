"""Principal component analysis."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from mmidax.data.groups import to_groups
from mmidax.data.rows import padded
from mmidax.engine.blocks import dealt_blocks, launched, split_blocks
from mmidax.preprocess.normalise import is_expression, standardiser
from mmidax.preprocess.sampling import thinned

N_COMPONENTS = 50
_ITERATIONS = 3
_CELLS_FOR_AXES = 10_000


def leading_axes(centred: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """[features, at most n] principal axes."""
    weights = np.ones(len(centred), np.float32)
    return weighted_axes(dealt_blocks(centred), weights, centred.shape[1], rng)[
        : centred.shape[1], :n
    ]


def weighted_axes(
    blocks: list[jax.Array], weights: np.ndarray, n_features: int, rng: np.random.Generator
) -> np.ndarray:
    """[width, at most 50] by subspace iteration, with `weights` [cells] on the squares."""
    first = rng.standard_normal((n_features, min(N_COMPONENTS, n_features)), dtype=np.float32)
    basis, home = padded(first, blocks[0].shape[1]), blocks[0].device
    places = (block.device for block in blocks)
    weighed = list(zip(blocks, map(jax.device_put, split_blocks(weights), places), strict=True))

    def scattered(basis: np.ndarray | jax.Array) -> jax.Array:
        """The scatter matrix times `basis`, summed in the same order on any devices."""
        parts = launched(_scatter_product, weighed, basis)
        return reduce(jnp.add, (p if p.device == home else jax.device_put(p, home) for p in parts))

    for _ in range(_ITERATIONS):
        basis = _orthonormal(scattered(basis))
    return np.asarray(_ordered(basis, scattered(basis)))


@jax.jit
def _scatter_product(weighed: tuple[jax.Array, jax.Array], basis: jax.Array) -> jax.Array:
    block, weights = weighed
    with jax.default_matmul_precision("highest"):
        return (block @ basis * weights[:, None]).T @ block


@jax.jit
def _orthonormal(rows: jax.Array) -> jax.Array:
    return jnp.linalg.qr(rows.T)[0]


@jax.jit
def _ordered(basis: jax.Array, scattered: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return basis @ jnp.linalg.eigh(scattered @ basis)[1][:, ::-1]


def type_axes(
    centred: np.ndarray, labels: np.ndarray, n: int, rng: np.random.Generator
) -> np.ndarray:
    """[features, at most n] orthonormal axes: between the types `labels`, and then within them.

    The components of all cells would miss what tells two rare types apart.
    """
    typed = np.flatnonzero(labels >= 0)
    means = np.array([centred[rows].mean(0) for rows in to_groups(labels)])
    n_between = min(len(means) - 1, n - n // 4, centred.shape[1])
    between = principal_axes(means - means.mean(0), n_between) if n_between else means[:0].T
    rest = centred[thinned(typed, _CELLS_FOR_AXES)]
    rest -= rest @ between @ between.T
    within = leading_axes(rest, min(n, centred.shape[1]) - n_between, rng)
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
