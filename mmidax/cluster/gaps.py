"""The gap between two groups of cells: a line that tells them apart, and the valley along it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.cluster.components import orthonormal
from mmidax.cluster.contrasts import Cluster, standard_error
from mmidax.cluster.criterion import (
    BORDER,
    CELLS_PER_SIDE,
    DEEP_VALLEY,
    FEW_STRAYS,
    GENES_ON_LINE,
    N_GRADIENTS,
    STANDARD_ERRORS,
)
from mmidax.data.counts import padded
from mmidax.engine.blocks import on_items
from mmidax.preprocess.expression import Expression, Residuals

_ROOMS = np.array([160, 512, 2 * CELLS_PER_SIDE])
"""The cells of a pair are padded to one of these numbers."""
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
    alignment: float = 0.0
    """Near their border, the cosine between their difference and the way in which the cells of a
    side vary along it, for the side where that is less. Along a continuum it is near 1."""


class _Pair(NamedTuple):
    residuals: Residuals
    in_b: np.ndarray
    """[padded cells] true for those of the second cluster."""
    flattened: np.bool_
    """Whether the line is drawn without the gradients that both share."""


class _Lines(NamedTuple):
    halves: np.ndarray
    """[padded cells, 2] as from `cross_fitted_lines`."""
    alignment: np.ndarray


def measure_gaps(
    cells: Expression,
    pairs: list[tuple[Cluster, Cluster]],
    rng: np.random.Generator,
    sizes: list[tuple[int, int]] | None = None,
) -> list[Gap]:
    """Each cell is placed on a line that was learned without it, so noise digs no valley.

    `sizes` are those of the groups that each pair's clusters are samples of.
    """
    sizes = sizes or [(len(a), len(b)) for a, b in pairs]
    items = {i: _pair(cells, *pair, rng) for i, pair in enumerate(pairs) if min(map(len, pair)) > 2}
    start = rng.standard_normal((GENES_ON_LINE, N_GRADIENTS + 1), "f4")

    def lines(wanted: dict[int, _Pair]) -> dict[int, _Lines]:
        found = on_items(
            _lines,
            list(wanted.values()),
            cells.table,
            start,
            static=(cells.counts,),
            item_bytes=lambda pair: len(pair.in_b) * (16 * len(start) + 4 * cells.table.shape[1]),
            cpu_items=64,
        )
        return dict(zip(wanted, found, strict=True))

    def gap_of(i: int, pair: _Pair, found: _Lines) -> tuple[Gap, np.ndarray]:
        taken = np.bincount(items[i].in_b[items[i].residuals.rows >= 0])
        n, weights = taken.sum(), np.repeat(sizes[i] / taken, taken)
        gap, drawn = _gap_on(found.halves[:n], pair.in_b[:n], weights)
        return gap._replace(alignment=float(found.alignment)), drawn

    gaps, again = [Gap()] * len(pairs), {}
    for i, halves in lines(items).items():
        gaps[i], drawn = gap_of(i, pair := items[i], halves)
        given, n = pair.in_b[: len(drawn)], len(drawn)
        if not pair.flattened:
            continue
        # Without its gradients a curved continuum is pressed flat, into a shallow false valley.
        if gaps[i].valley >= DEEP_VALLEY:
            again[i] = pair._replace(flattened=np.False_)
        # Cells on the wrong side of a deep valley blur the line.
        elif (
            np.sum(drawn != given) > FEW_STRAYS * np.bincount(given).min()
            and 2 < drawn.sum() < n - 2
        ):
            again[i] = pair._replace(in_b=padded(drawn, len(pair.in_b)))
    for i, halves in lines(again).items():
        # Moving cells would deepen any valley, so then only the distance is measured again.
        gap = gap_of(i, again[i], halves)[0]
        gaps[i] = Gap(*gaps[i][:2], *gap[2:4], gaps[i].alignment) if again[i].flattened else gap
    return gaps


def _pair(cells: Expression, a: Cluster, b: Cluster, rng: np.random.Generator) -> _Pair:
    t = np.abs(a.moments[0] - b.moments[0]) / standard_error(a, b) * ~cells.state_genes
    genes = np.argsort(-t)[: np.clip(np.count_nonzero(t > 1.2), 20, GENES_ON_LINE)]
    first, second = (rng.permutation(side.rows)[:CELLS_PER_SIDE] for side in (a, b))
    rows = np.concatenate([first, second])
    means = (len(first) * a.moments[0][genes] + len(second) * b.moments[0][genes]) / len(rows)
    shape = int(_ROOMS[_ROOMS.searchsorted(len(rows))]), GENES_ON_LINE
    residuals = cells.residuals(rows, genes, means, np.ones(len(genes)), shape)
    flattened = np.bool_(min(len(rows), len(genes)) >= 10 * N_GRADIENTS)
    return _Pair(residuals, np.arange(shape[0]) >= len(first), flattened)


def _lines(pair: _Pair, table: jax.Array, start: jax.Array, counts: bool) -> _Lines:
    x, used = pair.residuals.of(table, counts), pair.residuals.scale
    sides = (jnp.stack([~pair.in_b, pair.in_b]) & (pair.residuals.rows >= 0)).astype(x.dtype)
    flat = jax.lax.cond(pair.flattened, _without_gradients, lambda x, *_: x, x, sides, start)
    return _Lines(cross_fitted_lines(flat, sides, used), alignment(x, sides))  # type: ignore[arg-type]


def alignment(x: jax.Array, sides: jax.Array) -> jax.Array:
    """As in a `Gap`. Only the covariance of different genes counts, so noise adds nothing."""

    def moments(sides: jax.Array) -> tuple[jax.Array, ...]:
        (mean_a, mean_b), within = _within_sides(x, sides)
        squares = sides @ within**2
        scale = 1 / ((squares / sides.sum(1, keepdims=True)).mean(0) + 0.05)
        return mean_b - mean_a, scale, within, squares

    difference, scale, *_ = moments(sides)
    towards = x @ (difference * scale) * jnp.array([[1], [-1]])
    ranks = jnp.argsort(jnp.argsort(jnp.where(sides > 0, towards, jnp.inf))) + 0.5
    shares = ranks / sides.sum(1, keepdims=True)
    sides = sides * ((shares > BORDER[0]) & (shares < BORDER[1]))
    difference, scale, within, squares = moments(sides)
    along = (sides * (within @ (difference * scale))) @ within - squares * (difference * scale)
    lengths = jnp.sqrt((along**2 @ scale) * (difference**2 @ scale)) + 1e-20
    return (along @ (difference * scale) / lengths).min()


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


def _within_sides(x: jax.Array, sides: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[2, genes] each side's mean, and [cells, genes] what is left of each cell."""
    means = sides @ x / sides.sum(1, keepdims=True)
    return means, x - sides[0, :, None] * means[0] - sides[1, :, None] * means[1]


def _without_gradients(x: jax.Array, sides: jax.Array, axes: jax.Array) -> jax.Array:
    """Shrink the few axes along which both sides vary most, which would blur the line."""
    within = _within_sides(x, sides)[1]

    def improved(_: jax.Array, axes: jax.Array) -> jax.Array:
        # The barrier makes this about a sixth faster on a CPU.
        return orthonormal(jax.lax.optimization_barrier(within @ axes).T @ within)

    axes = jax.lax.fori_loop(0, 3, improved, axes)
    scores = within @ axes
    variances, rotation = jnp.linalg.eigh(scores.T @ scores)
    axes = axes @ rotation
    return x - (x @ axes * (1 - jnp.sqrt(variances[0].clip(0) / variances.clip(1e-9)))) @ axes.T


def cross_fitted_lines(x: jax.Array, sides: jax.Array, used: jax.Array) -> jax.Array:
    """[cells, 2] a discriminant in each half of the genes, from the means of the other cells.

    `sides` [2, cells] marks the two groups, and `used` [genes] is 0 for padding.
    """
    sizes = sides.sum(1, keepdims=True)
    (mean_a, mean_b), within = _within_sides(x, sides)
    variances = sides @ within**2 / sizes
    error = jnp.sqrt(jnp.maximum((variances / sizes).sum(0), (variances / sizes[::-1]).sum(0)))
    own = within * (sides / (sizes - 1)).sum(0)[:, None]  # How far each cell moved its side's mean.
    weights = mean_b - mean_a + own * (sides[0] - sides[1])[:, None]
    weights -= weights.clip(-STANDARD_ERRORS * error, STANDARD_ERRORS * error)
    weights *= x - (mean_a + mean_b - own) / 2
    half = np.isin(np.arange(x.shape[1]) % 4, (0, 3))  # The genes come best first.
    variance = variances.mean(0)
    scale = used / (variance + 0.2 * variance.sum() / used.sum() + 1e-9)
    return weights @ (np.column_stack([half, ~half]) * scale[:, None])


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
