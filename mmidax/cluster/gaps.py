"""The gap between two groups of cells: a line that tells them apart, and the valley along it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.cluster.contrasts import Cluster, standard_error
from mmidax.cluster.criterion import CELLS_PER_SIDE, STANDARD_ERRORS
from mmidax.data.rows import padded
from mmidax.engine.blocks import BLOCK, chosen_devices, dealing_to
from mmidax.preprocess.expression import Expression

_GENES_ON_LINE = 600
_ROOMS = BLOCK * np.array([1, 3, -(-2 * CELLS_PER_SIDE // BLOCK)])
"""The cells of a pair are padded to one of these numbers."""
_GRADIENTS = 3
_DEEP = 0.3
_FEW_STRAYS = 0.02
_BETWEEN = np.linspace(0.3, 0.7, 5)
_HALF_WIDTHS = np.array([[0.15], [0.25]])


class Gap(NamedTuple):
    """What lies between two clusters, along the line that tells them apart."""

    significance: float = 0.0
    """The shortfall of cells between them, in standard errors."""
    valley: float = 1.0
    """The density between them, over the least that one population could have there."""
    separation: float = 0.0
    """The distance between them, in standard deviations."""
    true_separation: float = 0.0
    """The same with only the spread that two halves of the genes agree on, and so no noise."""


def measure_gap(
    cells: Expression,
    a: Cluster,
    b: Cluster,
    rng: np.random.Generator,
    sizes: tuple[int, int] | None = None,
) -> Gap:
    """Each cell is placed on a line that was learned without it, so noise digs no valley.

    `sizes` are those of the groups that the clusters are samples of.
    """
    if min(len(a), len(b)) < 3:
        return Gap()
    t = np.abs(a.moments[0] - b.moments[0]) / standard_error(a, b) * ~cells.state_genes
    genes = np.argsort(-t)[: np.clip(np.count_nonzero(t > 1.2), 20, _GENES_ON_LINE)]
    first, second = (rng.permutation(side.rows)[:CELLS_PER_SIDE] for side in (a, b))
    rows, taken = np.concatenate([first, second]), np.array([len(first), len(second)])
    means = (taken[0] * a.moments[0] + taken[1] * b.moments[0]) / len(rows)
    room, used = (
        _ROOMS[_ROOMS.searchsorted(len(rows))],
        padded(np.ones(len(genes), "f4"), _GENES_ON_LINE),
    )
    with dealing_to(chosen_devices()[:1]):
        blocks = cells.residuals(genes, means, used, padded(rows + 1, room) - 1)
    axes = padded(rng.standard_normal((len(genes), _GRADIENTS + 1), "f4"), _GENES_ON_LINE)
    x, weights = _joined(blocks), np.repeat(np.array(sizes or (len(a), len(b))) / taken, taken)

    def gap_between(in_b: np.ndarray, flattened: bool) -> tuple[Gap, np.ndarray]:
        sides = padded(np.eye(2, dtype="f4")[in_b.astype(int)], room).T
        values = _without_gradients(x, sides, axes) if flattened else x
        halves = np.asarray(cross_fitted_lines(values, sides, used))[: len(rows)]
        return _gap_on(halves, in_b, weights)

    given = np.repeat([False, True], taken)
    if min(len(rows), len(genes)) < 10 * _GRADIENTS:
        return gap_between(given, flattened=False)[0]
    gap, drawn = gap_between(given, flattened=True)
    # Without its gradients a curved continuum is pressed flat, which makes a shallow false valley.
    if gap.valley >= _DEEP:
        return gap_between(given, flattened=False)[0]
    # Cells on the wrong side of a deep valley blur the line. Moving them would deepen any valley,
    # so only the distance is measured again.
    n_strays = np.count_nonzero(drawn != given)
    if n_strays > _FEW_STRAYS * taken.min() and np.bincount(drawn, minlength=2).min() > 2:
        gap = Gap(*gap[:2], *gap_between(drawn, flattened=True)[0][2:])
    return gap


def _gap_on(halves: np.ndarray, in_b: np.ndarray, weights: np.ndarray) -> tuple[Gap, np.ndarray]:
    """Also [cells] which lie nearer to the second side."""
    lines, sides = np.vstack([halves.sum(1), halves.T]), (~in_b, in_b)
    low, high = (_medians(lines[:, side]) for side in sides)
    if high[0] <= low[0]:
        return Gap(), in_b
    whole, first, second = (lines - low) / np.maximum(high - low, 1e-6)
    lines = np.array([whole, (first + second) / 2, (first - second) / 2])
    # Variances within the two sides, and robust to strays from a third type.
    deviations = [_medians(np.abs(lines[:, side] - _medians(lines[:, side]))) for side in sides]
    spread, both, noise = np.square(deviations).mean(0).ravel() / 0.455
    doubt = noise * np.sqrt(np.sum(1 / np.bincount(in_b)))
    shared = min(max(both - noise, 0) + 2 * doubt, spread) if (high > low).all() else spread
    separations = (np.array([spread, shared]) + 1e-3) ** -0.5
    return Gap(*deepest_valley(whole, weights), *separations.tolist()), whole > 0.5


def _medians(lines: np.ndarray) -> np.ndarray:
    """[lines, 1] For so few values, `np.median` takes ten times as long."""
    lines, n = np.sort(lines), lines.shape[1]
    return (lines[:, (n - 1) // 2, None] + lines[:, n // 2, None]) / 2


_joined = jax.jit(jnp.concatenate)
_dot = partial(jnp.dot, precision="highest")


def _within_sides(x: jax.Array, sides: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[2, genes] each side's mean, and [cells, genes] what is left of each cell."""
    means = _dot(sides, x) / sides.sum(1, keepdims=True)
    return means, x - sides[0, :, None] * means[0] - sides[1, :, None] * means[1]


@jax.jit
def _without_gradients(x: jax.Array, sides: jax.Array, axes: jax.Array) -> jax.Array:
    """Shrink the few axes along which both sides vary most, which would blur the line."""
    within = _within_sides(x, sides)[1]
    axes = jax.lax.fori_loop(
        0, 3, lambda _, a: jnp.linalg.qr(_dot(_dot(within, a).T, within).T)[0], axes
    )
    scores = _dot(within, axes)
    variances, rotation = jnp.linalg.eigh(_dot(scores.T, scores))
    axes = _dot(axes, rotation)
    return x - _dot(
        _dot(x, axes) * (1 - jnp.sqrt(variances[0].clip(0) / variances.clip(1e-9))), axes.T
    )


@jax.jit
def cross_fitted_lines(x: jax.Array, sides: jax.Array, used: jax.Array) -> jax.Array:
    """[cells, 2] a discriminant in each half of the genes, from the means of the other cells.

    `sides` [2, cells] marks the two groups, and `used` [genes] is 0 for padding.
    """
    sizes = sides.sum(1, keepdims=True)
    (mean_a, mean_b), within = _within_sides(x, sides)
    variances = _dot(sides, within**2) / sizes
    error = jnp.sqrt(jnp.maximum((variances / sizes).sum(0), (variances / sizes[::-1]).sum(0)))
    own = within * (sides / (sizes - 1)).sum(0)[:, None]  # How far each cell moved its side's mean.
    weights = mean_b - mean_a + own * (sides[0] - sides[1])[:, None]
    weights -= weights.clip(-STANDARD_ERRORS * error, STANDARD_ERRORS * error)
    weights *= x - (mean_a + mean_b - own) / 2
    half = np.isin(np.arange(x.shape[1]) % 4, (0, 3))  # The genes come best first.
    variance = variances.mean(0)
    scale = used / (variance + 0.2 * variance.sum() / used.sum() + 1e-9)
    return _dot(weights, np.column_stack([half, ~half]) * scale[:, None])


def deepest_valley(line: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The significance and height of the lowest density between two groups, at 0 and 1.

    One population is taken to be log-concave, as normal, even and skewed gradients are, so that
    its density between two points is at least the geometric mean of those at the points.
    """
    order, centres = np.argsort(line), np.array([0, 1, *_BETWEEN])
    above, below = (np.searchsorted(line[order], centres + s * _HALF_WIDTHS) for s in (1, -1))
    running = np.concatenate([[0], np.cumsum(weights[order])])
    counts, density = above - below + 0.5, running[above] - running[below] + 0.5
    least, between = density[:, :1] ** (1 - _BETWEEN) * density[:, 1:2] ** _BETWEEN, density[:, 2:]
    # The root of a count has variance 1/4; that of the bound follows by the delta method.
    of_bound = least * ((1 - _BETWEEN) ** 2 / counts[:, :1] + _BETWEEN**2 / counts[:, 1:2])
    shortfall = 2 * (np.sqrt(least) - np.sqrt(between))
    shortfall /= np.sqrt(between / counts[:, 2:] + of_bound)
    deepest = shortfall.argmax()
    return float(shortfall.flat[deepest]), float((between / least).flat[deepest])
