"""Novelty and doublet scores for one modality, fitted by cross-validation on typed cells."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse, stats

from mmidax.confidence.departures import Departures, Discriminants, departures, fit_types
from mmidax.confidence.doublets import Doublets, doublet_scores, fit_make_up
from mmidax.confidence.novelty import (
    Baseline,
    fit_baseline,
    novelty_log_odds,
    standardised_measures,
)
from mmidax.confidence.simulation import deeper, doublets, shallower
from mmidax.confidence.type_model import TypeModel, find_states
from mmidax.data.counts import padded
from mmidax.data.groups import group_means
from mmidax.data.scale import Scale, is_expression
from mmidax.engine.blocks import joined, on_cells

_FOLDS = 3
_SIMULATED = 400
"""Doublets in each fold, and at most as many shallower cells."""
_DYING_GAIN, _DYING_LOSS = np.log(3.5), np.log(4 / 3)
"""A dying cell's mitochondrial share over its type's, and the type's genes over its own."""
_DYING_SLOPE = 10.0

Prepare = Callable[[sparse.csr_array, np.ndarray], np.ndarray]
"""From measured values, and the cells of the sample whose batch they have, to the encoder's."""


class Scorer(NamedTuple):
    discriminants: Discriminants
    baseline: Baseline
    doublets: Doublets
    mitochondrial: np.ndarray
    """[features] weights that give the log of a cell's mitochondrial share, up to a constant."""


class Scores(NamedTuple):
    """Probabilities [cells]. The first two are NaN where they are not known."""

    novelty: Any
    doublet: Any
    belonging: Any
    """That it is one cell of a known type."""


def depth_of(n_detected: jax.Array, n_features: int) -> jax.Array:
    """The log of the share of features detected, which counts and their logs have in common."""
    return jnp.log((n_detected + 1) / (n_features + 1))


def depths(values: sparse.csr_array) -> np.ndarray:
    """`depth_of` each cell, on the host."""
    return np.log((np.diff(values.indptr) + 1) / (values.shape[1] + 1))


def score_cells(
    model: TypeModel, scorer: Scorer, x: jax.Array, depth: jax.Array, measured: Any = None
) -> tuple[Scores, jax.Array]:
    """And [cells] by how much each one's depth is less than is usual for its type.

    `measured` [features] is false for those that were filled in.
    """
    found = departures(x, model, scorer.discriminants, measured)
    standardised = standardised_measures(scorer.baseline, found, depth)
    shortfall = scorer.doublets.sizes[found.nearest] - depth
    features = jnp.hstack([standardised, found.mixture])
    doublet, mixed = doublet_scores(scorer.doublets, features, -shortfall)
    # Dying cells can be so many in a fit that they would pass for usual.
    gain = x @ scorer.mitochondrial - (model.means @ scorer.mitochondrial)[found.nearest]
    dying = jnp.minimum(gain - _DYING_GAIN, 2 * (shortfall - _DYING_LOSS))
    dying = jnp.where(dying > -0.5, _DYING_SLOPE * dying, -jnp.inf)
    novelty = jnp.maximum(novelty_log_odds(scorer.baseline, standardised, found.nearest), dying)
    # The arms' posterior already doubts a cell on a border, so only a plain mixture counts here.
    belonging = jax.nn.sigmoid(-jnp.maximum(novelty, 3 * (mixed - 1)))
    return Scores(jax.nn.sigmoid(novelty), doublet, belonging), shortfall


class _Trial(NamedTuple):
    """Cells that the types' means did not come from."""

    found: Departures
    depth: np.ndarray
    weight: np.ndarray
    """0 for a simulated cell."""
    rate: np.ndarray
    """The share of a doublet's counts that was kept, and 0 for a single cell."""


def fit_scorer(
    values: sparse.csr_array,
    x: np.ndarray,
    types: np.ndarray,
    weights: np.ndarray,
    scale: Scale,
    prepare: Prepare,
    mitochondrial: np.ndarray,
) -> tuple[TypeModel, Scorer]:
    """From a sample's measured `values`, the same as the encoder sees them, and types from 0 up.

    `weights` [cells] is how many cells of the data each stands for.
    """
    rng, n_types, states = np.random.default_rng(0), types.max() + 1, find_states(x, types)
    fold = np.argsort(np.lexsort((rng.random(len(types)), types))) % _FOLDS

    def trial(left_out: np.ndarray) -> _Trial:
        rows = np.flatnonzero(left_out)
        fitted = fit_types(x, np.where(left_out, -1, types), n_types, states)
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
            joined(on_cells(departures, cells, *fitted)),
            np.append(depths(values)[rows], depths(simulated)),
            padded(weights[rows], len(cells)),
            np.append(np.zeros(len(cells) - _SIMULATED), rates),
        )

    unseen = joined(trial(fold == i) for i in range(_FOLDS))
    single = jax.tree.map(lambda array: array[unseen.rate == 0], unseen)
    baseline = fit_baseline(single.found, single.depth, single.weight, n_types)
    model, discriminants = fit_types(x, types, n_types, states)
    two_cells = _fit_doublets(unseen, baseline, n_types)
    return model, Scorer(discriminants, baseline, two_cells, mitochondrial)


def _fit_doublets(unseen: _Trial, baseline: Baseline, n_types: int) -> Doublets:
    found, depth, real, two = unseen.found, unseen.depth, unseen.weight > 0, unseen.rate > 0
    features = np.hstack([jax.jit(standardised_measures)(baseline, found, depth), found.mixture])
    step = len(features) // 10_000 + 1
    sizes = group_means(depth[real, None], np.asarray(found.nearest)[real], n_types)[:, 0]
    sizes[sizes == 0] = depth[real].mean()
    rest = depth - sizes[found.nearest]
    spread = stats.median_abs_deviation(rest[real], scale="normal")  # Dying cells do not widen it.
    growth = rest[unseen.rate == 1].mean(), spread**2 + 1e-4
    make_up = fit_make_up(features[~two][::step], features[two])
    return Doublets(*make_up, sizes.astype(np.float32), np.array(growth, np.float32))
