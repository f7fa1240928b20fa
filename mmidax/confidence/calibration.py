"""Temperature scaling that follows how shallow a cell is for its type."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

_RIVALS = 12
_KNOTS = np.array([0.1, 0.5, 1.0, 10.0], np.float32)
"""Between these shortfalls of depth, the log of the temperature is linear."""
_PRIOR = np.array([0.0, 1.0, 1.0, 0.5])
"""The posterior as it is, with evidence that falls with the depth."""
_PENALTY = 0.1


class Calibration(NamedTuple):
    weights: np.ndarray
    """[4] the log of one over the temperature at full depth, and how fast it falls."""

    @classmethod
    def constant(cls, sharpness: float) -> "Calibration":
        return cls(np.array([np.log(sharpness), 0, 0, 0], np.float32))

    def sharpness(self, shortfall: jax.Array) -> jax.Array:
        """[cells] what to multiply their log-probabilities by."""
        return jnp.exp(_log_sharpness(self.weights, shortfall))


def fit_calibration(logits: np.ndarray, right: np.ndarray, shortfall: np.ndarray) -> Calibration:
    """From `logits` [cells, types] of unseen cells, and whether each one's likeliest is `right`.

    It minimises the Brier score, which a few wrongly labelled cells do not sway.
    """
    margins = -np.sort(-logits.astype(float))[:, :_RIVALS]

    def loss(weights: np.ndarray) -> float:
        sharpness = np.exp(_log_sharpness(weights, shortfall))
        confidence = special.softmax(margins * sharpness[:, None], axis=1)[:, 0]
        return np.square(confidence - right).sum() + _PENALTY * np.square(weights - _PRIOR).sum()

    bounds = [(-6, 1), *[(0, 4)] * 3]  # Less of a cell never makes the same margin surer.
    fits = (optimize.minimize(loss, x, bounds=bounds) for x in (_PRIOR, _PRIOR - [2, 0, 0, 0]))
    return Calibration(min(fits, key=lambda fit: fit.fun).x.astype(np.float32))


def _log_sharpness(weights: Any, shortfall: Any) -> Any:
    return weights[0] - (shortfall[:, None] - _KNOTS[:-1]).clip(0, np.diff(_KNOTS)) @ weights[1:]
