"""The ways in which a cell departs from the mean of its nearest type."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.extmath import randomized_svd

from mmidax.confidence.type_model import TypeModel
from mmidax.data.groups import to_groups
from mmidax.nn.elementary import row_argmax

_MOST_AXES = 192
_PRIOR_CELLS = 5
"""A type's variances are drawn towards the pooled ones as if by this many cells."""
_FLOOR = 0.15
"""The least variance of a feature, as a share of the average feature's."""
_SURPRISE = 4.0, 24.0
"""The squared deviations from which a feature counts as foreign, and beyond which no more."""


class Discriminants(NamedTuple):
    """How the features tell the types of a `TypeModel` apart, singly and together."""

    precisions: np.ndarray
    """[types, features] one over the variance within the type."""
    centre: np.ndarray
    """[features] the mean of the types' means."""
    ceiling: np.ndarray
    """[features] the highest mean of any type."""
    between: np.ndarray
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


def fit_types(
    x: np.ndarray, types: np.ndarray, n_types: int, states: np.ndarray
) -> tuple[TypeModel, Discriminants]:
    """A type without cells keeps its row, and is never the nearest. Type -1 is left out."""
    sizes = np.bincount(types[types >= 0], minlength=n_types)
    means, squares = np.zeros((2, n_types, x.shape[1]), x.dtype)
    for k, rows in zip(np.flatnonzero(sizes), to_groups(types), strict=True):
        own = x[rows]
        means[k] = own.mean(0)
        squares[k] = np.square(own - means[k]).sum(0)
    pooled, filled = squares.sum(0) / int(sizes.sum()), means[sizes > 0]
    usual, centre = max(pooled.mean(), 1e-6 * filled.var(0).mean(), 1e-12), filled.mean(0)
    variances = (squares + _PRIOR_CELLS * pooled) / (sizes[:, None] + _PRIOR_CELLS)

    # The covariance within types is taken as the states plus equal noise in every feature.
    spreads = np.square(states).sum(1) + 1e-30
    shrinking = (1 - np.sqrt(2 * usual / (spreads + 2 * usual))) / spreads

    def whitened(rows: np.ndarray) -> np.ndarray:
        return (rows - (rows @ states.T * shrinking) @ states) / usual**0.5

    offsets, n_axes = (means - centre) * (sizes[:, None] > 0), min(n_types, _MOST_AXES)
    _, lengths, axes = randomized_svd(whitened(offsets), n_axes, n_iter=1, random_state=0)
    axes = whitened(axes).T * (lengths**2 > 1e-5 * lengths[0] ** 2 + 1e-9)
    places = offsets @ axes

    # The noise in a small type's mean makes it look further from every cell than it is.
    reach = np.square(places).sum(1)
    excess = np.minimum(x.shape[1] * n_axes / n_types / np.maximum(sizes, 1), reach / 2)
    arrays = (
        1 / (variances + _FLOOR * usual),
        centre,
        filled.max(0),
        filled.var(0) / (filled.var(0) + pooled + 0.01 * usual) + 1e-3,
        axes,
        places,
        np.where(sizes > 0, (excess - reach) / 2, -np.inf),
    )
    ones = np.ones_like(centre)
    model = TypeModel(means, states, pooled + _FLOOR * usual, ones, ones)
    return jax.tree.map(lambda array: array.astype("f4"), (model, Discriminants(*arrays)))


def departures(
    x: jax.Array, model: TypeModel, known: Discriminants, measured: Any = None
) -> Departures:
    """Five measures, since a new type can resemble a known one in any four.

    Features that are not `measured` were filled in, and only help to find the nearest type.
    """
    point = jnp.dot(x - known.centre, known.axes, precision="highest")
    nearest = row_argmax(jnp.dot(point, known.places.T, precision="highest") + known.bias)
    place, mean, precision = (
        jnp.asarray(array)[nearest] for array in (known.places, model.means, known.precisions)
    )
    foreign = jnp.maximum(x - known.ceiling, 0) ** 2 / model.noise
    foreign = jnp.clip(foreign, *_SURPRISE) - _SURPRISE[0]
    if measured is not None:  # Stretched so that it scatters almost as a whole cell does.
        stretch = measured / jnp.average(measured, weights=known.between).clip(1e-3)
        x, foreign = mean + (x - mean) * jnp.cbrt(stretch), foreign * stretch
        point = jnp.dot(x - known.centre, known.axes, precision="highest")
    centred, markers = x - known.centre, jnp.maximum(mean - known.centre, 0)
    weights = markers**2 * precision
    shortfall = jnp.minimum(x - mean, 0) ** 2 * precision * known.between
    measures = (
        # It is far from the type among the discriminants, and not as far out along its own.
        jnp.log(jnp.square(point - place).sum(1) + 1),
        -(point * place).sum(1) / (jnp.square(place).sum(1) + 1),
        # It has less of the type's strongest markers, and of its other genes.
        -(centred * weights).sum(1) / ((markers * weights).sum(1) + 1e-12),
        jnp.log(shortfall.sum(1) / known.between.sum() + 0.01),
        # It has genes that no type has.
        jnp.log(foreign.sum(1) + 5),
    )
    return Departures(nearest, jnp.stack(measures, 1), _mixture(known, point, place))


def _mixture(known: Discriminants, point: jax.Array, place: jax.Array) -> jax.Array:
    """The step from the type's `place` towards the other type that explains most of the rest."""
    places, rest = known.places, point - place
    # The compiler shares the point's product with that which found the nearest type.
    of_point, of_place = (jnp.dot(x, places.T, precision="highest") for x in (point, place))
    along = of_point - of_place - (rest * place).sum(1, keepdims=True)
    spans = jnp.square(place).sum(1, keepdims=True) + jnp.square(places).sum(1)
    spans = jnp.maximum(spans - 2 * of_place, 0) + 1
    steps = jnp.where(jnp.isfinite(known.bias), jnp.maximum(along, 0) * jax.lax.rsqrt(spans), 0)
    span = jnp.take_along_axis(spans, row_argmax(steps)[:, None], 1)[:, 0]
    return jnp.stack([jnp.log1p(steps.max(1)), steps.max(1) * jax.lax.rsqrt(span)], 1)
