"""What the cells of each type look like, and in which ways a cell departs from its nearest type.

Cells are [cells, features] on the scale that the encoder sees, with their batch taken out.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.extmath import randomized_svd

from mmidax.data.groups import group_sums
from mmidax.preprocess.sampling import thinned

_MOST_AXES = 192
_STATE_AXES = 30
_CELLS_FOR_STATES = 3000
_PRIOR_CELLS = 5
"""A type's variances are drawn towards the pooled ones as if by this many cells."""
_FLOOR = 0.15
"""The least variance of a feature, as a share of the average feature's."""
_SURPRISE = 4.0, 24.0
"""The squared deviations from which a feature counts as foreign, and beyond which no more."""


class Reference(NamedTuple):
    """Per-type statistics, and the linear discriminants that part the types."""

    means: np.ndarray
    """[types, features]"""
    precisions: np.ndarray
    """[types, features] one over the variance within the type."""
    centre: np.ndarray
    """[features] the mean of the types' means."""
    noise: np.ndarray
    """[features] the pooled variance within types."""
    ceiling: np.ndarray
    """[features] the highest mean of any type."""
    telling: np.ndarray
    """[features] the share of the variance that lies between types."""
    axes: np.ndarray
    """[features, axes] along which the cells of a type have a variance of about 1."""
    places: np.ndarray
    """[types, axes] the means on those axes."""
    bias: np.ndarray
    """[types] added to each type's log-likelihood."""


class Departures(NamedTuple):
    """How each cell stands to the type nearest to it."""

    nearest: jax.Array
    measures: jax.Array
    """[cells, 5] each rises as the cell is less like that type."""
    mixture: jax.Array
    """[cells, 2] how surely, and how far, it has moved towards a second type."""


class States(NamedTuple):
    """The main directions in which cells vary within their types."""

    axes: np.ndarray
    """[axes, features]"""
    variances: np.ndarray


def type_means(x: np.ndarray, types: np.ndarray, n_types: int) -> np.ndarray:
    sizes = np.maximum(np.bincount(types, minlength=n_types), 1).astype(np.float32)
    return group_sums(x, types, n_types) / sizes[:, None]


def find_states(x: np.ndarray, types: np.ndarray, n_types: int) -> States:
    some = thinned(np.arange(len(x)), _CELLS_FOR_STATES)
    within = x[some] - type_means(x, types, n_types)[types[some]]
    _, lengths, axes = randomized_svd(within, _STATE_AXES, n_iter=2, random_state=0)
    return States(axes, lengths**2 / len(some))


def fit_reference(x: np.ndarray, types: np.ndarray, n_types: int, states: States) -> Reference:
    """A type without cells keeps its row, and is never the nearest."""
    sizes, means = np.bincount(types, minlength=n_types), type_means(x, types, n_types)
    squares = group_sums(np.square(x - means[types]), types, n_types)
    pooled, filled = squares.sum(0) / len(x), means[sizes > 0]
    usual, centre = max(pooled.mean(), 1e-6 * filled.var(0).mean(), 1e-12), filled.mean(0)
    variances = (squares + _PRIOR_CELLS * pooled) / (sizes[:, None] + _PRIOR_CELLS)

    # The covariance within types is taken as the states plus equal noise in every feature.
    offsets = np.where(sizes[:, None] > 0, means - centre, 0)
    shares = states.variances / (states.variances + 2 * usual)
    weights = (offsets - (offsets @ states.axes.T * shares) @ states.axes) / usual
    lengths, turns = np.linalg.eigh(weights.astype(float) @ offsets.T)
    lengths, turns = lengths[-_MOST_AXES:], turns[:, -_MOST_AXES:]
    scales = np.where(lengths > 1e-5 * lengths[-1] + 1e-9, lengths, np.inf) ** -0.5
    axes = weights.T @ (turns * scales)
    places = offsets @ axes

    # The noise in a small type's mean makes it look further from every cell than it is.
    reach = np.square(places).sum(1)
    excess = np.minimum(x.shape[1] * len(lengths) / n_types / np.maximum(sizes, 1), reach / 2)
    arrays = (
        means,
        1 / (variances + _FLOOR * usual),
        centre,
        pooled + _FLOOR * usual,
        filled.max(0),
        filled.var(0) / (filled.var(0) + pooled + 0.01 * usual) + 1e-3,
        axes,
        places,
        np.where(sizes > 0, (excess - reach) / 2, -np.inf),
    )
    return Reference(*(array.astype(np.float32) for array in arrays))


def departures(reference: Reference, x: jax.Array, measured: Any = None) -> Departures:
    """Five measures, since a new type can resemble a known one in any four.

    Features that are not `measured` were filled in, and only help to find the nearest type.
    """
    point = jnp.dot(x - reference.centre, reference.axes, precision="highest")
    nearest = (jnp.dot(point, reference.places.T, precision="highest") + reference.bias).argmax(1)
    place, mean, precision = (
        jnp.asarray(array)[nearest]
        for array in (reference.places, reference.means, reference.precisions)
    )
    foreign = jnp.maximum(x - reference.ceiling, 0) ** 2 / reference.noise
    foreign = jnp.clip(foreign, *_SURPRISE) - _SURPRISE[0]
    if measured is not None:  # Stretched so that it scatters almost as a whole cell does.
        stretch = measured / jnp.average(measured, weights=reference.telling).clip(1e-3)
        x, foreign = mean + (x - mean) * jnp.cbrt(stretch), foreign * stretch
        point = jnp.dot(x - reference.centre, reference.axes, precision="highest")
    centred, markers = x - reference.centre, jnp.maximum(mean - reference.centre, 0)
    weights = markers**2 * precision
    shortfall = jnp.minimum(x - mean, 0) ** 2 * precision * reference.telling
    measures = (
        # It is far from the type among the discriminants, and not as far out along its own.
        jnp.log(jnp.square(point - place).sum(1) + 1),
        -(point * place).sum(1) / (jnp.square(place).sum(1) + 1),
        # It has less of the type's strongest markers, and of its other genes.
        -(centred * weights).sum(1) / ((markers * weights).sum(1) + 1e-12),
        jnp.log(shortfall.sum(1) / reference.telling.sum() + 0.01),
        # It has genes that no type has.
        jnp.log(foreign.sum(1) + 5),
    )
    return Departures(nearest, jnp.stack(measures, 1), _mixture(reference, point, place))


def _mixture(reference: Reference, point: jax.Array, place: jax.Array) -> jax.Array:
    """The step from the type's `place` towards the other type that explains most of the rest."""
    places, rest = reference.places, point - place
    # The compiler shares the point's product with that which found the nearest type.
    of_point, of_place = (jnp.dot(x, places.T, precision="highest") for x in (point, place))
    along = of_point - of_place - (rest * place).sum(1, keepdims=True)
    spans = jnp.square(place).sum(1, keepdims=True) + jnp.square(places).sum(1)
    spans = jnp.maximum(spans - 2 * of_place, 0) + 1
    steps = jnp.where(jnp.isfinite(reference.bias), jnp.maximum(along, 0) * jax.lax.rsqrt(spans), 0)
    span = jnp.take_along_axis(spans, steps.argmax(1, keepdims=True), 1)[:, 0]
    return jnp.stack([jnp.log1p(steps.max(1)), steps.max(1) * jax.lax.rsqrt(span)], 1)
