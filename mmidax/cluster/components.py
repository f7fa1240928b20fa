"""Each group of cells in its own genes and principal components."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.cluster.contrasts import Cluster
from mmidax.cluster.criterion import N_COMPONENTS, N_GENES
from mmidax.data.counts import padded
from mmidax.engine.blocks import longest, on_items, padded_size
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.expression import Expression, Residuals, padded_width
from mmidax.preprocess.variable_genes import highly_variable_genes

_TILE = 128
"""A program takes this many cells at a time, as far as the group goes, and so serves any size."""
_SMALL = 512
"""Most groups have fewer cells and genes than this, which is worth a program of its own."""
_SPARE_AXES = 8
_ITERATIONS = 3


class _Group(NamedTuple):
    residuals: Residuals
    size: Any
    batches: Any = None
    """[cells]"""
    shifting: Any = None
    """[cells, batches] what each cell adds to each batch's shift."""


def components(
    cells: Expression, clusters: list[Cluster], rng: np.random.Generator
) -> list[np.ndarray]:
    """[cells, n] of each, less the batches' shifts. Unit length evens out counts' depth."""
    clusters, depths = list(clusters), np.array([cells.own_depth(c.rows) for c in clusters])
    moved = np.flatnonzero(depths != cells.depth)
    for i, sums in zip(
        moved, cells.sums([clusters[i].rows for i in moved], depths[moved]), strict=True
    ):
        clusters[i] = Cluster(clusters[i].rows, sums)
    items = [_group(cells, *own) for own in zip(clusters, depths, strict=True)]
    start = rng.standard_normal(
        (padded_width(N_GENES), N_COMPONENTS + _SPARE_AXES), dtype=np.float32
    )
    found = on_items(
        _components,
        items,
        cells.table,
        start,
        static=(cells.counts,),
        item_bytes=lambda item: 8 * len(item.residuals.genes) * len(item.residuals.rows),
        cpu_items=16,
    )
    points = [x[: len(c), : max(2, len(c) // 5)] for x, c in zip(found, clusters, strict=True)]
    return list(map(unit if cells.counts else np.array, points))


def unit(points: np.ndarray) -> np.ndarray:
    return points / (np.linalg.norm(points, axis=-1, keepdims=True) + 1e-12)


def _group(cells: Expression, cluster: Cluster, depth: float) -> _Group:
    rows, (mean, variance, _) = cluster.rows, cluster.moments
    # With far more genes than cells, noise would hide the weaker components.
    n_genes = next((n for n in (N_GENES // 4, N_GENES // 2) if len(rows) < n), N_GENES)
    room, width = padded_size(len(rows), 2048), min(cells.table.shape[1], padded_width(N_GENES))
    if n_genes < _SMALL < width:
        room = width = _SMALL
    bins = cells.bins(rows, depth) if cells.counts else None
    genes = highly_variable_genes(mean, variance, bins, cells.state_genes, n_genes)
    # Halfway to equal variances: markers are often faint, but so is noise.
    scale = (variance[genes] + 0.05) ** (-0.25 * cells.counts)
    group = _Group(
        cells.residuals(rows, genes, mean[genes], scale, (room, width), depth), np.int32(len(rows))
    )
    if cells.batches is None or cells.kinds is None:
        return group
    _, batches, sizes = np.unique(cells.batches[rows], return_inverse=True, return_counts=True)
    # The shifts are linear in the cells, so those of the identity give the weights.
    shifting = batch_shifts(
        sparse.eye_array(len(rows), format="csr"), cells.kinds[rows], batches, len(sizes)
    )
    shifting = padded(shifting - sizes @ shifting / len(rows), padded_size(len(sizes), 16))
    return group._replace(
        batches=padded(batches.astype("i4"), room), shifting=padded(shifting.T.astype("f4"), room)
    )


def _components(group: _Group, table: jax.Array, start: jax.Array, counts: bool) -> jax.Array:
    """[padded cells, N_COMPONENTS] by subspace iteration from the axes `start`."""
    residuals, n_tiles = group.residuals, longest(-(-group.size // _TILE))
    room, is_cell, start = len(residuals.rows), residuals.rows >= 0, start[: len(residuals.genes)]

    def tile(x: Any, i: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, i * _TILE, _TILE)

    def filled(make: Callable[[jax.Array], jax.Array], *shape: int) -> jax.Array:
        def write(i: jax.Array, x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(x, make(i), i * _TILE, 0)

        return jax.lax.fori_loop(0, n_tiles, write, jnp.zeros((room, *shape)))

    def summed(make: Callable[[jax.Array], jax.Array], *shape: int) -> jax.Array:
        return jax.lax.fori_loop(0, n_tiles, lambda i, total: total + make(i), jnp.zeros(shape))

    def without_batches(x: jax.Array, shifting: Any) -> jax.Array:
        shifts = summed(lambda i: tile(shifting, i).T @ tile(x, i), shifting.shape[1], len(start))
        return filled(
            lambda i: (tile(x, i) - shifts[tile(group.batches, i)]) * tile(is_cell, i)[:, None],
            len(start),
        )

    x = filled(lambda i: residuals.cells(i * _TILE, _TILE).of(table, counts), len(start))
    x = x if group.shifting is None else without_batches(x, group.shifting)
    # Outlying cells would each claim a component, so they count for less in finding them.
    squares = filled(lambda i: jnp.einsum("cg,cg->c", tile(x, i), tile(x, i))) + 1e-24
    median = jnp.sort(jnp.where(is_cell, squares, jnp.inf))[group.size // 2]
    weights = jnp.clip(median / squares, 1e-12, 1)[:, None]

    def improved(_: jax.Array, axes: jax.Array) -> jax.Array:
        def scatter(i: jax.Array) -> jax.Array:
            return (tile(x, i) @ axes * tile(weights, i)).T @ tile(x, i)

        return orthonormal(summed(scatter, *axes.shape[::-1]))

    # Once more, since rounding spoils the weak axes beside strong ones.
    axes = orthonormal(jax.lax.fori_loop(0, _ITERATIONS, improved, start).T)
    points = filled(lambda i: tile(x, i) @ axes, axes.shape[1])
    return points @ jnp.linalg.eigh((points * weights).T @ points)[1][:, : -N_COMPONENTS - 1 : -1]


def orthonormal(rows: jax.Array) -> jax.Array:
    """[length, n] orthogonal columns that span the `rows`, and vanish where those add nothing.

    From the rows' products with each other, which takes a tenth of the time of a QR.
    """
    rows /= jnp.abs(rows).max() + 1e-30
    squares, turn = jnp.linalg.eigh(rows @ rows.T)
    return (turn.T @ rows).T * jax.lax.rsqrt(jnp.abs(squares) + 1e-7 * squares[-1] + 1e-30)
