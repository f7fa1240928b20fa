"""Cells under other covariates: a move in the latent space, decoded to every gene."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

from mmidax.data.counts import Counts
from mmidax.engine.blocks import joined, on_cells
from mmidax.inclust.network import Network
from mmidax.inclust.training_set import Selection

_READOUT_RIDGE = 10.0
_BORROWED = 0.05
"""What a cell of the nearest other type counts for, against one of the type itself."""
_RESPONSE_RIDGE = 0.01


class Generator(NamedTuple):
    """What generation needs besides the network."""

    readout: np.ndarray
    """[hidden + 1, other features] from the decoder's hidden layer to the genes it lacks."""
    responses: np.ndarray
    """[clusters, covariates, latent] how far each cluster's response departs from E."""


def fit_readout(
    network: Network, mean: np.ndarray, logs: Counts, selection: Selection
) -> np.ndarray:
    """Ridge regression of each gene outside the network, on the sampled cells that measured it."""
    others = np.setdiff1d(np.arange(logs.shape[1]), selection.genes.columns)
    if not len(others):
        return np.zeros((network.objective.vae.hidden + 1, 0), np.float32)
    hidden = joined(on_cells(_hidden, mean, network))
    readout = np.zeros((width := hidden.shape[1], len(others)))
    for here, block in logs.columns(others).blocks():
        readout += np.nan_to_num(block.T @ hidden[here]).T
    patterns, pattern_of = np.unique(selection.measured[:, others], axis=1, return_inverse=True)
    ridge = np.diag([_READOUT_RIDGE] * (width - 1) + [1e-6])
    for number, groups in enumerate(patterns.T):
        cells, genes = hidden[groups[selection.groups]].astype(float), pattern_of.ravel() == number
        readout[:, genes] = np.linalg.solve(cells.T @ cells + ridge, readout[:, genes])
    return readout.astype(np.float32)


def fit_responses(
    unified: np.ndarray, covariates: np.ndarray, chosen: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Regress u on the covariates within each cluster, and within those nearest to it.

    One E serves every type, so what is peculiar to a type's response stays in u. A type that was
    never seen under a condition takes its neighbours' response to it.
    """
    n, width = len(means), covariates.shape[1]
    scatter, products = np.zeros((n, width, width)), np.zeros((n, width, unified.shape[1]))
    for cluster in np.unique(chosen):
        centred = covariates[chosen == cluster] - covariates[chosen == cluster].mean(0)
        scatter[cluster] = centred.T @ centred
        products[cluster] = centred.T @ unified[chosen == cluster]
    squares = cdist(means, means, "sqeuclidean") + 1e-12
    squares[:, ~scatter.any((1, 2))] = 1e30
    np.fill_diagonal(squares, 1e30)
    weights = _BORROWED * np.exp(2 - 2 * squares / squares.min(1, keepdims=True))
    np.fill_diagonal(weights, 1)
    scatter, products = np.tensordot(weights, scatter, 1), np.tensordot(weights, products, 1)
    return np.linalg.solve(scatter + _RESPONSE_RIDGE * np.eye(width), products).astype(np.float32)


def generate(
    network: Network,
    generator: Generator,
    logs: Counts,
    moves: tuple[np.ndarray, np.ndarray, Counts],
    columns: np.ndarray,
    measured: np.ndarray,
    decode_only: bool,
) -> Iterator[np.ndarray]:
    """Blocks [cells, all features] of `logs`, given their μ, u and change of covariates.

    The network's own features are at `columns`. Those not `measured` [features] are decoded.
    """
    order = np.argsort(np.append(columns, np.setdiff1d(np.arange(logs.shape[1]), columns)))
    cells, static = (logs.present, logs, *moves), (logs.is_expression, decode_only)
    return on_cells(_generate, cells, network, generator, order, measured, static=static)


def _generate(
    block: tuple,
    network: Network,
    generator: Generator,
    order: jax.Array,
    measured: jax.Array,
    is_expression: bool,
    decode_only: bool,
) -> jax.Array:
    def decode(z: jax.Array) -> jax.Array:
        values = jnp.hstack([network.decode(z), _hidden(z, network) @ generator.readout])[:, order]
        return values.clip(0) if is_expression else values

    present, logs, mean, unified, change = (x.astype("f4") for x in block)
    y = jnp.exp(network.vae.classify(unified))
    own = jnp.einsum("ik,ic,kcl->il", y, change, generator.responses)
    before, after = decode(mean), decode(mean + change @ network.embedding + own)
    # The cell changes as its decoded mean does, and so keeps what decoding would lose.
    changed = logs + (after - before)
    if is_expression:  # Cutting a fall off at zero would leave the mean of sparse values too high.
        changed = jnp.where(after < before, logs * after / before, changed)
    kept = measured if is_expression else ~jnp.isnan(logs)
    return (after if decode_only else jnp.where(kept, changed, after)) * present[:, None]


def _hidden(z: jax.Array, network: Network) -> jax.Array:
    """The decoder's hidden layer, and a column of ones."""
    return jnp.hstack([network.vae.features(z), jnp.ones((len(z), 1))])
