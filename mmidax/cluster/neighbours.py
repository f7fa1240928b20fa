"""Nearest neighbours within groups of cells, and their graph."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.cluster.criterion import N_NEIGHBOURS
from mmidax.data.groups import to_groups
from mmidax.engine.blocks import longest, on_items, padded_size

_PACK, _TILE, _WIDTH = 2048, 128, 64


def packs(sizes: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Small groups share the arrays of one shape. Gives each pack's groups, and its padded size."""
    members: list[list[int]] = []
    left = np.zeros(len(sizes), int)
    for group in np.argsort(-sizes, kind="stable").tolist():
        pack = int((left >= sizes[group]).argmax())
        if left[pack] < sizes[group] or not members:
            pack = len(members)
            members.append([])
            left[pack] = padded_size(int(sizes[group]), _PACK)
        members[pack].append(group)
        left[pack] -= sizes[group]
    return [(np.array(own), int(sizes[own].sum() + left[i])) for i, own in enumerate(members)]


class _Pack(NamedTuple):
    """Every array but the last is by cell."""

    points: Any
    groups: Any
    allowed: Any
    n_neighbours: Any
    size: Any


def _search_groups(
    points: list[np.ndarray], allowed: list[np.ndarray], n_neighbours: list[int]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each group, [cells, k] the nearest allowed cells, and the neighbours that they share."""
    sizes, items = np.array([len(x) for x in points], int), []
    width = max((x.shape[1] + -x.shape[1] % _WIDTH for x in points), default=_WIDTH)
    packed, places = packs(sizes), {}
    for number, (groups, room) in enumerate(packed):
        arrays = np.zeros((room, width), "f4"), np.full(room, -1, "i4"), np.zeros(room, bool)
        items.append(pack := _Pack(*arrays, np.zeros(room, "i4"), np.int32(sizes[groups].sum())))
        for group, stop in zip(groups, sizes[groups].cumsum(), strict=True):
            own, x = slice(stop - sizes[group], stop), points[group]
            pack.points[own, : x.shape[1]], pack.groups[own] = x - x.mean(0), group
            pack.allowed[own], pack.n_neighbours[own] = allowed[group], n_neighbours[group]
            places[group] = number, own
    found = on_items(
        _search,
        items,
        static=(max([N_NEIGHBOURS, *n_neighbours]),),
        item_bytes=lambda pack: 16 * _TILE * len(pack.groups),
        cpu_items=8,
    )
    results = []
    for group, k in enumerate(n_neighbours):
        number, own = places[group]
        neighbours, shared = found[number][own, :, :k].swapaxes(0, 1)
        results.append((np.where(neighbours >= 0, neighbours - own.start, -1), shared))
    return results


def _search(pack: _Pack, k: int) -> jax.Array:
    """[cells, 2, k] neighbours or -1, and the size of the overlap of the two neighbourhoods."""
    room, places = len(pack.groups), jnp.arange(len(pack.groups))
    half_norms = jnp.where(pack.allowed, jnp.square(pack.points).sum(1) / 2, jnp.inf)

    def advance(i: jax.Array, found: jax.Array) -> jax.Array:
        points, groups, wanted, own = (
            jax.lax.dynamic_slice_in_dim(x, i * _TILE, _TILE)
            for x in (pack.points, pack.groups, pack.n_neighbours, places)
        )
        eligible = (groups[:, None] == pack.groups) & (own[:, None] != places)
        scores = jnp.where(eligible, points @ pack.points.T - half_norms, -jnp.inf)
        scores, nearest = _highest(scores, k)
        nearest = jnp.where((scores > -jnp.inf) & (jnp.arange(k) < wanted[:, None]), nearest, -1)
        return jax.lax.dynamic_update_slice_in_dim(found, nearest, i * _TILE, 0)

    n_tiles = longest(-(-pack.size // _TILE))
    nearest = jax.lax.fori_loop(0, n_tiles, advance, jnp.full((room, k), -1))
    closed = jnp.column_stack([places, nearest])
    theirs = closed[nearest]
    common = theirs == closed[:, :1, None]
    for j in range(1, k + 1):  # Unrolled, the comparison of all with all holds nothing.
        common |= theirs == closed[:, j : j + 1, None]
    return jnp.stack([nearest, (common & (theirs >= 0)).sum(2, dtype=jnp.int32)], 1)


def _highest(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`top_k`. Long rows are folded, since the best lie in the k columns with the best of all."""
    if scores.shape[1] == _PACK:
        return jax.lax.top_k(scores, k)
    folded = scores.reshape(len(scores), -1, _PACK)
    columns = jax.lax.top_k(folded.max(1), k)[1]
    candidates = jnp.take_along_axis(folded, columns[:, None], 2).reshape(len(scores), -1)
    best, places = jax.lax.top_k(candidates, k)
    return best, places // k * _PACK + jnp.take_along_axis(columns, places % k, 1)


def nearest_neighbours(
    points: np.ndarray, allowed: np.ndarray | None = None, k: int = 10
) -> np.ndarray:
    """[cells, at most k] the nearest other cells among those that are `allowed` [cells]."""
    allowed = np.ones(len(points), bool) if allowed is None else allowed
    return _search_groups([points], [allowed], [min(k, int(allowed.sum()) - 1)])[0][0]


def neighbours_within(
    points: np.ndarray, allowed: np.ndarray, strata: list[np.ndarray], k: int = 10
) -> np.ndarray:
    """[cells, k] allowed neighbours from the last of `strata` in which a cell has enough.

    Each stratum is a partition [cells]. A cell that has none in any is its own neighbour.
    """
    found = np.repeat(np.arange(len(points))[:, None], k, axis=1)
    for level, stratum in enumerate(strata):
        groups = [rows for rows in to_groups(stratum) if allowed[rows].sum() > (k if level else 1)]
        wanted = [min(k, int(allowed[rows].sum()) - 1) for rows in groups]
        own = _search_groups([points[g] for g in groups], [allowed[g] for g in groups], wanted)
        for rows, (near, _) in zip(groups, own, strict=True):
            found[rows] = rows[near[:, np.arange(k) % near.shape[1]]]
    return found


def shared_neighbour_graphs(points: list[np.ndarray]) -> list[sparse.csr_array]:
    """Each group's symmetric links to near cells, weighed by their neighbours' Jaccard index."""
    wanted = [min(N_NEIGHBOURS, max(4, len(x) // 8), len(x) - 1) for x in points]
    graphs = []
    for neighbours, shared in _search_groups(
        points, [np.ones(len(x), bool) for x in points], wanted
    ):
        n, k = neighbours.shape
        weights = (shared / (2 * (k + 1) - shared)).astype(np.float32).ravel()
        near = sparse.csr_array(
            (weights, neighbours.ravel(), np.arange(n + 1, dtype="i4") * k), (n, n)
        )
        graphs.append((near + near.T).tocsr())
    return graphs
