"""Louvain's communities in many graphs at once. The devices move the nodes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.cluster.criterion import N_LINKS
from mmidax.cluster.neighbours import packs
from mmidax.data.groups import Groups, to_groups
from mmidax.engine.blocks import on_items

_SWEEPS = 30
_SMALL_GRAPH = 500
_WHOLE = 2**30
"""Volumes are whole numbers out of this, so that their sums do not depend on the order."""


class _Pack(NamedTuple):
    """Several graphs side by side, and nodes without links up to one of a few sizes."""

    ends: Any
    """[links + 1, nodes] Spare links lead back to the node, with no weight."""
    weights: Any
    degrees: Any
    volumes: Any
    """[nodes] each one's share of its own graph's degrees."""
    in_small_graph: Any
    labels: Any
    free: Any
    """[nodes] a bit for each sweep, which is set if the node may move in it."""
    sweeps: Any


def louvain(graphs: list[sparse.csr_array], rng: np.random.Generator) -> list[Groups]:
    """Each graph's groups of high modularity. Cells move, then twice communities and cells."""
    if not graphs:
        return []
    graph, owners = _block_diagonal(graphs)
    cells, labels = _Mover(graph, owners), np.arange(len(owners))
    labels = cells.moved(labels, _SWEEPS, rng)
    for _ in range(2):
        coarse, theirs, joined = graph, owners, labels
        labels = np.arange(len(owners))
        while True:
            (coarse, theirs), labels = _contracted(coarse, theirs, joined), joined[labels]
            joined = _Mover(coarse, theirs).moved(np.arange(len(theirs)), _SWEEPS, rng)
            if joined.max() + 1 == len(theirs):
                break
        labels = cells.moved(labels, _SWEEPS // 3, rng)
    return [to_groups(labels[rows]) for rows in to_groups(owners)]


def _block_diagonal(graphs: list[sparse.csr_array]) -> tuple[sparse.csr_array, np.ndarray]:
    """One graph, and [nodes] which of them each is from."""
    sizes = np.array([graph.shape[0] for graph in graphs])
    ends = [
        graph.indices + start for graph, start in zip(graphs, sizes.cumsum() - sizes, strict=True)
    ]
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(graph.indptr) for graph in graphs)]))
    arrays = np.concatenate([graph.data for graph in graphs]), np.concatenate(ends), offsets
    return sparse.csr_array(arrays, (sizes.sum(),) * 2), np.repeat(np.arange(len(sizes)), sizes)


def _contracted(
    graph: sparse.csr_array, owners: np.ndarray, labels: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """The same two for the groups `labels`. Links within a group become a loop."""
    n, theirs = len(labels), np.zeros(labels.max() + 1, int)
    theirs[labels] = owners
    members = sparse.csr_array((np.ones(n, "f4"), labels, np.arange(n + 1)), (n, len(theirs)))
    return members.T.tocsr() @ (graph @ members), theirs


class _Mover:
    """Moves the nodes of graphs that lie side by side, as their rising `owners` say."""

    def __init__(self, graph: sparse.csr_array, owners: np.ndarray) -> None:
        degrees, members, sizes = graph.sum(axis=1), to_groups(owners), np.bincount(owners)
        shares = degrees / np.maximum(np.bincount(owners, degrees), 1e-12)[owners]
        (ends, weights), self._places = _strongest_links(graph), np.empty(len(owners), np.int32)
        self._packs = []
        for graphs, room in packs(sizes):
            nodes = np.concatenate([members[i] for i in graphs])
            self._places[nodes] = np.arange(n := len(nodes))
            own = np.tile(np.arange(room, dtype="i4"), (N_LINKS + 1, 1))
            by_node = np.zeros(room, "f4"), np.zeros(room, "i4"), np.zeros(room, bool)
            pack = _Pack(own, np.zeros(own.shape, "f4"), *by_node, own[-1], None, None)
            pack.ends[:-1, :n], pack.weights[:-1, :n] = (
                self._places[ends[nodes]].T,
                weights[nodes].T,
            )
            pack.degrees[:n], pack.volumes[:n] = degrees[nodes], np.rint(shares[nodes] * _WHOLE)
            pack.in_small_graph[:n] = sizes[owners[nodes]] < _SMALL_GRAPH
            self._packs.append((nodes, pack))

    def moved(self, labels: np.ndarray, sweeps: int, rng: np.random.Generator) -> np.ndarray:
        """[nodes] the new communities, numbered from 0 in the order of their graphs."""
        # On a device, a community goes by the place of one of its nodes.
        leaders, items = self._places[np.unique(labels, return_index=True)[1]], []
        for nodes, pack in self._packs:
            own = np.append(leaders[labels[nodes]], pack.labels[len(nodes) :])
            free = rng.integers(2**31, size=len(own), dtype=np.int32)
            items.append(pack._replace(labels=own, free=free, sweeps=np.int32(sweeps)))
        found = on_items(_move, items, item_bytes=lambda pack: 8 * pack.ends.nbytes, cpu_items=8)
        labels = np.empty_like(labels)
        for (nodes, _), own in zip(self._packs, found, strict=True):
            labels[nodes] = nodes[own[: len(nodes)]]
        return np.unique(labels, return_inverse=True)[1]


def _strongest_links(graph: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """[nodes, links] the other ends and the weights. Loops and spare links have no weight."""
    n, lengths, order = graph.shape[0], np.diff(graph.indptr), np.arange(graph.nnz)
    nodes = np.repeat(np.arange(n), lengths)
    strengths = np.where(graph.indices == nodes, 0, graph.data)
    many = np.flatnonzero((lengths > N_LINKS)[nodes])
    order[many] = many[np.argsort(nodes[many] + 1 / (2 + strengths[many]), kind="stable")]
    is_link = np.arange(N_LINKS) < lengths[:, None]
    kept = order[(graph.indptr[:-1, None] + np.arange(N_LINKS))[is_link]]
    ends, weights = (
        np.repeat(np.arange(n, dtype="i4")[:, None], N_LINKS, 1),
        np.zeros(is_link.shape, "f4"),
    )
    ends[is_link], weights[is_link] = graph.indices[kept], strengths[kept]
    return ends, weights


def _at(values: jax.Array, places: jax.Array) -> jax.Array:
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _move(pack: _Pack) -> jax.Array:
    """Move nodes to the community that gains most, until at most a thousandth of them would."""
    n, free = jnp.count_nonzero(pack.degrees), pack.free

    def sweep(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        i, _, labels = state
        theirs, sizes = _at(labels, pack.ends), jnp.zeros_like(labels).at[labels].add(pack.volumes)

        def add_link(j: jax.Array, pull: jax.Array) -> jax.Array:
            return pull + jnp.where(theirs == theirs[j], pack.weights[j], 0)

        pull = jax.lax.fori_loop(0, N_LINKS, add_link, jnp.zeros_like(pack.weights), unroll=6)
        gains = pull - pack.degrees / _WHOLE * (
            _at(sizes, theirs) - (theirs == labels) * pack.volumes
        )
        # A CPU's argmax would treble the time. The margin is for rounding, as XLA may recompute.
        best = jnp.where(gains >= gains.max(0) - 1e-6 * pack.degrees, theirs, 0).max(0)
        # Only some move at a time, or they would swap. Few nodes are large ones, and two that move
        # at once may undo each other's gain, so there a community either gives or takes.
        turn = (free >> i) & 1 > 0
        goes = jnp.where(pack.in_small_graph, turn[labels] & ~turn[best], turn)
        return i + 1, jnp.count_nonzero(best != labels), jnp.where(goes, best, labels)

    def unsettled(state: tuple[jax.Array, ...]) -> jax.Array:
        return (state[0] < pack.sweeps) & (state[1] > n // 1000)

    first: tuple[jax.Array, ...] = jnp.int32(0), n, pack.labels
    return jax.lax.while_loop(unsettled, sweep, first)[2]
