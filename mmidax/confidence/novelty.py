"""A cell's novelty: its departures from its type, against those of cells that do belong."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.confidence.departures import Departures
from mmidax.data.groups import group_sums

_PRIOR_CELLS = 40
"""A type's usual departures are drawn towards those of all types as if by this many cells. With
fewer, a handful of odd cells that were lumped together would admit anything."""
_FALSE_ALARMS = 0.05
_THRESHOLDS = 3.4, 4.5
"""In robust deviations. Clean data gets fewer false alarms, and dirty data cannot hide."""
_RARITY = 0.35, 1.5
"""A rare type explains an odd cell less readily: by this many deviations for each factor of e in
abundance, down to this threshold."""
_SLOPES = 12.0, 0.25, 0.08
"""Log-odds per deviation below the threshold and above it, and per square above. New cells are rare
below it, but most known ones that trail a little above it are still called rightly."""
_WEIGHTS = np.array([[1.4, 1, 1, 1, 1], [0, 0.5, 0.5, 0, 0]], np.float32)
"""Of each measure when it is high, and when low. More of a type's markers than usual is odd too."""


class Baseline(NamedTuple):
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
    """[types] the `_oddness` at which the novelty is one half."""
    deviation: np.ndarray
    """The oddness's."""


def fit_baseline(
    found: Departures, depth: np.ndarray, weights: np.ndarray, n_types: int
) -> Baseline:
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
    oddness = _oddness(rest / np.exp(spreads[0]))
    threshold, deviation = _thresholds(oddness, nearest[weights > 0], weights[weights > 0], n_types)
    arrays = depths, trend, levels, spreads, threshold, deviation
    return Baseline(*(np.asarray(array, np.float32) for array in arrays))


def _thresholds(
    oddness: np.ndarray, types: np.ndarray, weights: np.ndarray, n_types: int
) -> tuple[np.ndarray, float]:
    """[types] and their unit."""
    quantile = partial(np.quantile, weights=weights, method="inverted_cdf")
    middle = quantile(oddness, 0.5)
    deviation = max(1.48 * np.median(np.abs(oddness - middle)), 0.5)
    abundance = np.log(np.bincount(types, weights, n_types) + 1)
    allowance = _RARITY[0] * (abundance - np.average(abundance[types], weights=weights))
    top = quantile((oddness - middle) / deviation - allowance[types], 1 - _FALSE_ALARMS)
    return middle + deviation * (np.clip(top, *_THRESHOLDS) + allowance).clip(_RARITY[1]), deviation


def _oddness(standardised: Any) -> Any:
    """The length of what is odd, so that no measure makes up for another."""
    high, low = standardised.clip(0) * _WEIGHTS[0], standardised.clip(None, 0) * _WEIGHTS[1]
    return (high**2 + low**2).sum(1) ** 0.5


def standardised_measures(baseline: Baseline, found: Departures, depth: jax.Array) -> jax.Array:
    """[cells, measures] in deviations from what is usual for the cell's type and depth."""
    powers = _powers(depth.clip(*baseline.depths))
    rest = found.measures - powers @ baseline.trend - baseline.levels[found.nearest]
    return rest / jnp.exp(baseline.spreads[0] + powers[:, :1] * baseline.spreads[1])


def novelty_log_odds(baseline: Baseline, standardised: jax.Array, nearest: jax.Array) -> jax.Array:
    excess = (
        _oddness(standardised) - jnp.asarray(baseline.threshold)[nearest]
    ) / baseline.deviation
    below, above, further = _SLOPES
    return excess * jnp.where(excess < 0, below, above + further * excess)


def _powers(depth: np.ndarray | jax.Array) -> np.ndarray:
    return depth[:, None] ** np.array([1, 2])  # type: ignore[return-value]
