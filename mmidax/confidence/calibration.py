"""A temperature and a bias for each type, which follow how shallow a cell is for its type."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

_RIVALS = 16
"""Only a cell's likeliest categories count in the fit."""
_KNOTS = np.array([0.1, 0.5, 1.0, 10.0], np.float32)
"""Between these shortfalls of depth, the log of the temperature is linear."""
_PRIOR = np.array([0.0, 1.0, 1.0, 0.5])
"""The posterior as it is, with evidence that falls with the depth."""
_PENALTY = 0.1
_SHALLOW = 0.2, 0.8
"""The shortfalls at which the bias begins, and is whole. The arms have learnt lesser ones."""
_BIAS_PENALTY = 2.0


class Calibration(NamedTuple):
    weights: np.ndarray
    """[4] the log of one over the temperature at full depth, and how fast it falls."""
    bias: np.ndarray
    """[categories] Undoes the drift of shallow cells towards the types that have few genes."""

    def at_full_depth(self) -> Self:
        """For a modality that was not thinned."""
        return self._replace(
            weights=self.weights * np.array([1, 0, 0, 0], "f4"), bias=0 * self.bias
        )

    def __call__(self, logits: jax.Array, shortfall: jax.Array) -> jax.Array:
        """[cells, categories] calibrated logits."""
        sharpness = jnp.exp(_log_sharpness(self.weights, shortfall))
        return sharpness * logits + _shallowness(shortfall) * self.bias


def fit_calibration(logits: np.ndarray, truth: np.ndarray, shortfall: np.ndarray) -> Calibration:
    """From the `logits` [cells, categories] of unseen cells, and their true categories."""
    n_categories, shallowness = logits.shape[1], _shallowness(shortfall)
    rivals = np.argpartition(-logits, min(_RIVALS, n_categories) - 1)[:, :_RIVALS]
    logits = np.take_along_axis(logits, rivals, 1).astype(float)
    logits = (logits - logits.max(1, keepdims=True)).clip(-1e4)
    bias, is_true = np.zeros(n_categories), truth[:, None] == rivals
    weights = _fit_temperature(logits, 0 * logits, is_true, shortfall)
    tempered = np.exp(_log_sharpness(weights, shortfall)) * logits
    for _ in range(8):  # Damped Newton steps on the log-likelihood.
        p = special.softmax(tempered + shallowness * bias[rivals], axis=1)
        slope, curvature = (
            np.bincount(rivals.ravel(), x.ravel(), n_categories)
            for x in (shallowness * (is_true - p), shallowness**2 * p * (1 - p))
        )
        bias += (slope - _BIAS_PENALTY * bias) / (2 * curvature + _BIAS_PENALTY)
    weights = _fit_temperature(logits, shallowness * bias[rivals], is_true, shortfall)
    return Calibration(weights.astype(np.float32), bias.astype(np.float32))


def _fit_temperature(
    logits: np.ndarray, offsets: np.ndarray, is_true: np.ndarray, shortfall: np.ndarray
) -> np.ndarray:
    """By the Brier score, which a few wrongly labelled cells do not sway."""

    def loss(weights: np.ndarray) -> float:
        p = special.softmax(np.exp(_log_sharpness(weights, shortfall)) * logits + offsets, axis=1)
        return np.square(p - is_true).sum() / 2 + _PENALTY * np.square(weights - _PRIOR).sum()

    bounds = [(-6, 1), *[(0, 4)] * 3]  # Less of a cell never makes the same margin surer.
    fits = (optimize.minimize(loss, x, bounds=bounds) for x in (_PRIOR, _PRIOR - [2, 0, 0, 0]))
    return min(fits, key=lambda fit: fit.fun).x


def _log_sharpness(weights: Any, shortfall: Any) -> Any:
    spans = (shortfall[:, None] - _KNOTS[:-1]).clip(0, np.diff(_KNOTS))
    return weights[0] - spans @ weights[1:, None]


def _shallowness(shortfall: Any) -> Any:
    least, most = _SHALLOW
    return (shortfall[:, None].clip(least, most) - least) / (most - least)
