"""Novelty and doublet scores for one modality, fitted by cross-validation on typed cells."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse, stats

from mmidax.confidence.doublets import Doublets, doublet_scores, fit_make_up
from mmidax.confidence.novelty import Usual, fit_usual, novelty_log_odds, standardised_measures
from mmidax.confidence.reference import (
    Departures,
    Reference,
    States,
    departures,
    fit_reference,
    type_means,
)
from mmidax.confidence.simulation import deeper, doublets, shallower
from mmidax.data.counts import padded
from mmidax.data.scale import Scale
from mmidax.preprocess.normalise import is_expression

_FOLDS = 3
_SIMULATED = 400
"""Doublets in each fold, and at most as many shallower cells."""
_BLOCK = 256
_DYING_GAIN, _DYING_LOSS = np.log(3.5), np.log(4 / 3)
"""A dying cell's mitochondrial share over its type's, and the type's genes over its own."""
_DYING_SLOPE = 10.0

Prepare = Callable[[sparse.csr_array, np.ndarray], np.ndarray]
"""From measured values, and the cells of the sample whose batch they have, to the encoder's."""


class Screen(NamedTuple):
    reference: Reference
    usual: Usual
    doublets: Doublets
    mitochondrial: np.ndarray
    """[features] weights that give the log of a cell's mitochondrial share, up to a constant."""


class Scores(NamedTuple):
    """Each is [cells]."""

    novelty: jax.Array
    """As log-odds."""
    doublet: jax.Array
    mixed: jax.Array
    """The log-odds of two unlike cells, of which neither's type is the droplet's."""
    shortfall: jax.Array
    """By how much its depth is less than is usual for its type."""

    def belonging(self) -> jax.Array:
        """The probability that the cell is one cell of a known type.

        Cells on the border of two types look a little mixed, which the arms' posterior has
        already counted. So only a plain mixture counts here.
        """
        return jax.nn.sigmoid(-jnp.maximum(self.novelty, 3 * (self.mixed - 1)))


def depth_of(n_detected: jax.Array, n_features: int) -> jax.Array:
    """The log of the share of features detected, which counts and their logs have in common."""
    return jnp.log((n_detected + 1) / (n_features + 1))


def depths(values: sparse.csr_array) -> np.ndarray:
    """`depth_of` each cell, on the host."""
    return np.log((np.diff(values.indptr) + 1) / (values.shape[1] + 1))


def screen_cells(screen: Screen, x: jax.Array, depth: jax.Array, measured: Any = None) -> Scores:
    """`measured` [features] is false for those that were filled in."""
    found = departures(screen.reference, x, measured)
    standardised = standardised_measures(screen.usual, found, depth)
    shortfall = screen.doublets.sizes[found.nearest] - depth
    two = doublet_scores(screen.doublets, jnp.hstack([standardised, found.mixture]), -shortfall)
    # Dying cells can be so many in a fit that they would pass for usual.
    levels = screen.reference.means @ screen.mitochondrial
    gain = x @ screen.mitochondrial - levels[found.nearest]
    dying = jnp.minimum(gain - _DYING_GAIN, 2 * (shortfall - _DYING_LOSS))
    dying = jnp.where(dying > -0.5, _DYING_SLOPE * dying, -jnp.inf)
    novelty = novelty_log_odds(screen.usual, standardised, found.nearest)
    return Scores(jnp.maximum(novelty, dying), *two, shortfall)


class _Trial(NamedTuple):
    """Cells that a reference has not seen."""

    found: Departures
    depth: np.ndarray
    weight: np.ndarray
    """0 for a simulated cell."""
    rate: np.ndarray
    """The share of a doublet's counts that was kept, and 0 for a single cell."""


def fit_screen(
    values: sparse.csr_array,
    x: np.ndarray,
    types: np.ndarray,
    weights: np.ndarray,
    states: States,
    scale: Scale,
    prepare: Prepare,
    mitochondrial: np.ndarray,
) -> Screen:
    """From a sample's measured `values`, the same as the encoder sees them, and types from 0 up.

    `weights` [cells] is how many cells of the data each stands for.
    """
    rng, n_types = np.random.default_rng(0), types.max() + 1
    fold = np.argsort(np.lexsort((rng.random(len(types)), types))) % _FOLDS

    def trial(reference: Reference, rows: np.ndarray) -> _Trial:
        some = rng.permutation(rows)[:_SIMULATED]
        first, second = rng.choice(rows, (2, _SIMULATED), p=weights[rows] / weights[rows].sum())
        rates = np.where(np.arange(_SIMULATED) % 2, 2 ** -rng.uniform(0, 2, _SIMULATED), 1)
        made = [shallower(values[some], scale, 2 ** -rng.uniform(0.5, 3.5, len(some)), rng)]
        # Sums of cells vary less than true ones, so only a few stand in for a deeper run.
        deep = some[: len(some) // 4 * is_expression(scale)]
        made += [deeper(values[some], scale, types[some], rng)[: len(deep)]] if len(deep) else []
        like = np.concatenate([some, deep, first])
        made.append(doublets(values[first], values[second], scale, rates, rng))
        simulated = sparse.vstack(made, format="csr")
        cells = np.vstack([x[rows], prepare(simulated, like)])
        return _Trial(
            _in_blocks(reference, cells),
            np.append(depths(values)[rows], depths(simulated)),
            padded(weights[rows], len(cells)),
            np.append(np.zeros(len(cells) - _SIMULATED), rates),
        )

    trials = [
        trial(
            fit_reference(x[fold != i], types[fold != i], n_types, states),
            np.flatnonzero(fold == i),
        )
        for i in range(_FOLDS)
    ]
    unseen = jax.tree.map(lambda *parts: np.concatenate(parts), *trials)
    single = jax.tree.map(lambda array: array[unseen.rate == 0], unseen)
    usual = fit_usual(single.found, single.depth, single.weight, n_types)
    reference = fit_reference(x, types, n_types, states)
    return Screen(reference, usual, _fit_doublets(unseen, usual, n_types), mitochondrial)


def _fit_doublets(unseen: _Trial, usual: Usual, n_types: int) -> Doublets:
    found, depth, real, two = unseen.found, unseen.depth, unseen.weight > 0, unseen.rate > 0
    features = np.hstack([jax.jit(standardised_measures)(usual, found, depth), found.mixture])
    step = len(features) // 10_000 + 1
    sizes = type_means(depth[real, None], np.asarray(found.nearest)[real], n_types)[:, 0]
    sizes[sizes == 0] = depth[real].mean()
    rest = depth - sizes[found.nearest]
    spread = stats.median_abs_deviation(rest[real], scale="normal")  # Dying cells do not widen it.
    growth = rest[unseen.rate == 1].mean(), spread**2 + 1e-4
    make_up = fit_make_up(features[~two][::step], features[two])
    return Doublets(*make_up, sizes.astype(np.float32), np.array(growth, np.float32))


_departures = jax.jit(departures)


def _in_blocks(reference: Reference, x: np.ndarray) -> Departures:
    reference = jax.device_put(reference)
    blocks = (padded(x[start : start + _BLOCK], _BLOCK) for start in range(0, len(x), _BLOCK))
    found = [_departures(reference, block) for block in blocks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(x)], *found)
