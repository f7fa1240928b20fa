"""Temperature scaling that follows how much of a cell was measured."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

_RIVALS = 12
_PRIOR = np.array([0.0, 0.5, 0.0])
"""The posterior as it is, with evidence that grows as the root of the depth."""
_PENALTY = 0.3
_PANEL_POWER = 0.5


class Calibration(NamedTuple):
    usual_depth: np.ndarray
    weights: np.ndarray
    """[3] for the log of one over the temperature."""

    def sharpness(self, depth: jax.Array, share: jax.Array) -> jax.Array:
        """[cells] what to multiply log-probabilities by, given the `share` of genes measured."""
        return jnp.exp(_conditions(depth - self.usual_depth) @ self.weights) * share**_PANEL_POWER


def fit_calibration(
    logits: np.ndarray, right: np.ndarray, depth: np.ndarray, usual_depth: float
) -> Calibration:
    """From `logits` [cells, types] of unseen cells, and whether each one's likeliest is `right`.

    It minimises the Brier score, which a few wrongly labelled cells do not sway.
    """
    margins = -np.sort(-logits.astype(float))[:, :_RIVALS]
    margins, conditions = margins - margins[:, :1], _conditions(depth - usual_depth)

    def loss(weights: np.ndarray) -> float:
        sharpness = np.exp((conditions @ weights).clip(-10, 10))
        confidence = special.softmax(margins * sharpness[:, None], axis=1)[:, 0]
        return np.square(confidence - right).sum() + _PENALTY * np.square(weights - _PRIOR).sum()

    bounds = [(-6, 1), (0, 4), (0, 4)]  # Less of a cell never makes the same margin surer.
    fits = (optimize.minimize(loss, x, bounds=bounds) for x in (_PRIOR, _PRIOR - [2, 0, 0]))
    best = min(fits, key=lambda fit: fit.fun)
    return Calibration(np.asarray(usual_depth, np.float32), best.x.astype(np.float32))


def _conditions(excess_depth: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    lack = (-excess_depth).clip(0)[:, None]
    return lack ** np.arange(3) * np.array([1, -1, -1])
