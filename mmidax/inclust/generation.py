"""Cells under other covariates: a move in the latent space, decoded to every gene."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from mmidax.data.counts import Counts
from mmidax.inclust.network import BLOCK, Network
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
    width = network.objective.vae.hidden + 1
    readout = np.zeros((width, len(others)))
    if not len(others):
        return readout.astype(np.float32)
    hidden = np.empty((len(mean), width), np.float32)
    for here, block in logs.blocks(BLOCK):
        hidden[here] = _with_ones(network.decode(mean[here])[0])
        readout += np.nan_to_num(block[:, others].T @ hidden[here]).T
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


def moved(network: Network, generator: Generator, y: np.ndarray, change: np.ndarray) -> np.ndarray:
    """[cells, latent] how far μ moves when the covariates go up by `change`."""
    own = np.einsum("ik,ic,kcl->il", y, change, generator.responses, optimize=True)
    return change @ network.embedding + own


def decode_all(
    network: Network, generator: Generator, columns: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """[cells, all features] for at most `BLOCK` cells. The network's own are at `columns`."""
    hidden, decoded = network.decode(z)
    values = np.empty((len(z), len(columns) + generator.readout.shape[1]), np.float32)
    others = np.setdiff1d(np.arange(values.shape[1]), columns)
    values[:, columns], values[:, others] = decoded, _with_ones(hidden) @ generator.readout
    return values


def carried_over(logs: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Expression changed as its decoded mean changes, so a cell keeps what decoding would lose.

    A fall is made in proportion: subtracting it from sparse values and cutting off at zero would
    leave their mean too high.
    """
    falls = after < before
    return np.where(falls, logs * after / np.where(falls, before, 1), logs + (after - before))


def _with_ones(hidden: np.ndarray) -> np.ndarray:
    return np.hstack([hidden, np.ones_like(hidden[:, :1])])
