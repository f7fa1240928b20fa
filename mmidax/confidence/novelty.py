"""A cell's novelty: its departures from its type, against those of cells that do belong."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.confidence.reference import Departures
from mmidax.data.groups import group_sums

_PRIOR_CELLS = 8
"""A type's usual departures are drawn towards those of all types as if by this many cells."""
_FALSE_ALARMS = 0.04
_THRESHOLDS = 2.3, 4.0
"""In robust deviations. Clean data gets fewer false alarms, and dirty data cannot hide."""
_SLOPES = 8.0, 1.5
"""Log-odds per deviation. New cells are rare below the threshold, but known ones trail above it."""


class Usual(NamedTuple):
    """The measures of cells that belong to a type but were not used to describe it."""

    depths: np.ndarray
    """[2] the range of depth over which the trend is known."""
    trend: np.ndarray
    """[2, measures] the effects of depth and of its square."""
    levels: np.ndarray
    """[types, measures]"""
    spreads: np.ndarray
    """[2, measures] the log of the deviation, and how it changes with depth."""
    threshold: np.ndarray
    """The sum of the standardised measures at which the novelty is one half."""
    deviation: np.ndarray
    """That sum's."""


def fit_usual(found: Departures, depth: np.ndarray, weights: np.ndarray, n_types: int) -> Usual:
    """From cells whose `weights` say how many they stand for, with 0 for simulated ones."""
    nearest, measures = np.asarray(found.nearest), np.asarray(found.measures, float)
    depths, sizes = np.quantile(depth, [0.01, 0.99]), np.bincount(nearest, minlength=n_types)
    powers = _powers(np.clip(depth, *depths))
    centred, levels = powers - powers.mean(0), np.zeros((n_types, measures.shape[1]))
    for _ in range(3):
        rest = centred.T @ (measures - levels[nearest])
        trend = np.linalg.solve(centred.T @ centred + np.eye(2), rest)
        rest = measures - powers @ trend
        levels = group_sums(rest, nearest, n_types) + _PRIOR_CELLS * rest.mean(0)
        levels /= sizes[:, None] + _PRIOR_CELLS
    rest -= levels[nearest]
    sizes = np.log(np.abs(rest) + 0.3 * rest.std(0) + 1e-6)
    widening = centred[:, 0] @ sizes / (centred[:, 0] @ centred[:, 0] + 1)
    rest = (rest / np.exp(powers[:, :1] * widening))[weights > 0]
    spreads = np.stack([np.log(rest.std(0) + 1e-3), widening])
    sums = (rest / np.exp(spreads[0])).sum(1)
    middle, top = np.quantile(
        sums, [0.5, 1 - _FALSE_ALARMS], weights=weights[weights > 0], method="inverted_cdf"
    )
    deviation = max(1.48 * np.median(np.abs(sums - middle)), 1.0)
    threshold = middle + deviation * np.clip((top - middle) / deviation, *_THRESHOLDS)
    arrays = depths, trend, levels, spreads, threshold, deviation
    return Usual(*(np.asarray(array, np.float32) for array in arrays))


def standardised_measures(usual: Usual, found: Departures, depth: jax.Array) -> jax.Array:
    """[cells, measures] in deviations from what is usual for the cell's type and depth."""
    powers = _powers(depth.clip(*usual.depths))
    rest = found.measures - powers @ usual.trend - usual.levels[found.nearest]
    return rest / jnp.exp(usual.spreads[0] + powers[:, :1] * usual.spreads[1])


def novelty_log_odds(usual: Usual, standardised: jax.Array) -> jax.Array:
    excess = (standardised.sum(1) - usual.threshold) / usual.deviation
    return excess * jnp.where(excess < 0, *_SLOPES)


def _powers(depth: np.ndarray | jax.Array) -> np.ndarray:
    return depth[:, None] ** np.array([1, 2])  # type: ignore[return-value]
