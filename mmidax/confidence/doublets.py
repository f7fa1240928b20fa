"""The probability that a droplet held two cells, learnt from simulated doublets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

RATE = 0.06
"""The share of doublets that is expected before a cell is seen."""
_MOST_FROM_SIZE = 2.0
"""Log-odds. A deeper run makes every cell look large, so size alone must not make a doublet."""
_PENALTY = 0.3


class Doublets(NamedTuple):
    """A likelihood ratio of doublets to single cells, from a cell's make-up and from its size."""

    weights: np.ndarray
    """[features + 1] for the log of the ratio, if the two cells differ."""
    alike: np.ndarray
    """The share of doublets whose make-up is that of one cell."""
    sizes: np.ndarray
    """[types] the usual depth."""
    growth: np.ndarray
    """[2] the depth that a second cell adds, and the variance of depth within a type."""


def fit_make_up(measured: np.ndarray, simulated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`weights` and `alike`, from the features of measured cells and of simulated doublets.

    It is a logistic regression which allows for the doublets among the measured cells.
    """
    x = np.vstack([measured, simulated]).astype(float)
    centre, spread = x.mean(0), x.std(0) + 1e-3
    x = np.column_stack([(x - centre) / spread, np.ones(len(x))])
    is_simulated = np.arange(len(x)) >= len(measured)

    def loss(values: np.ndarray) -> float:
        alike = special.expit(values[-1])
        ratio = alike + (1 - alike) * np.exp((x @ values[:-1]).clip(-30, 30))
        odds = len(simulated) / len(measured) * ratio / (1 - RATE + RATE * ratio)
        return _PENALTY * values @ values + np.log1p(odds).sum() - np.log(odds[is_simulated]).sum()

    *slopes, intercept, alike = optimize.minimize(loss, np.zeros(x.shape[1] + 1), tol=1e-2).x
    weights = np.append(slopes / spread, intercept - slopes @ (centre / spread))
    return weights.astype(np.float32), np.asarray(special.expit(alike), np.float32)


def doublet_scores(
    doublets: Doublets, features: jax.Array, excess_depth: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """[cells] the probability of two cells, and the log-odds of two unlike ones by make-up."""
    score = jnp.clip(features @ doublets.weights[:-1] + doublets.weights[-1], -30, 12)
    unlike = (1 - doublets.alike) * jnp.exp(score)
    added, variance = doublets.growth
    size = added * (excess_depth - added / 2) / variance
    odds = RATE / (1 - RATE) * (doublets.alike + unlike)
    with_size = odds * jnp.exp(_MOST_FROM_SIZE * jnp.tanh(size / _MOST_FROM_SIZE))
    return with_size / (1 + with_size), jnp.log(RATE / (1 - RATE) * unlike)
