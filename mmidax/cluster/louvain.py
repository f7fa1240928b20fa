"""Louvain's communities. The devices move cells, and the host the few communities they form."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.data.groups import Groups, to_groups
from mmidax.data.rows import padded
from mmidax.engine.blocks import chosen_devices, padded_length, widened

_SWEEPS = 30
_FEW_NODES = 128
"""Up to this many, a device would take longer to be asked than the host takes to answer."""
_LINKS = 24
"""A node on a device follows its strongest links. Nine cells in ten have no more than these."""
_SMALL_GRAPH = 500
_WHOLE = 2**30
"""Volumes are whole numbers out of this, so that their sums do not depend on the order."""

_Move = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From each node's community, and [sweeps, nodes] who is free to move, to the new communities."""


def louvain(graph: sparse.csr_array, rng: np.random.Generator) -> Groups:
    """Groups of high modularity. Cells move, and then twice in turn communities and cells."""

    def moved(move: _Move, labels: np.ndarray, sweeps: int) -> np.ndarray:
        free = rng.integers(2, size=(sweeps, len(labels)), dtype=bool)
        return np.unique(move(labels, free), return_inverse=True)[1]

    edges, labels = graph.tocoo(), np.arange(graph.shape[0])
    move_cells = _mover(edges, labels)
    labels = moved(move_cells, labels, _SWEEPS)
    for _ in range(2):
        while True:
            n = labels.max() + 1
            joined = moved(_mover(edges, labels), np.arange(n), _SWEEPS)
            labels = joined[labels]
            if joined.max() + 1 == n:
                break
        labels = moved(move_cells, labels, _SWEEPS // 3)
    return to_groups(labels)


def _mover(edges: sparse.coo_array, labels: np.ndarray) -> _Move:
    """For the graph whose nodes are the groups `labels`."""
    n, starts, ends = labels.max() + 1, labels[edges.row], labels[edges.col]
    degrees, apart = np.bincount(starts, edges.data, n), starts != ends
    starts, ends, weights = starts[apart], ends[apart], edges.data[apart]
    if n <= _FEW_NODES:
        links = np.bincount(starts * n + ends, weights, n * n).reshape(n, n)
        return partial(_move_few, links, degrees)
    volumes = np.rint(degrees * _WHOLE / max(degrees.sum(), 1e-12)).astype(np.int32)
    strongest = _strongest_links(sparse.csr_array((weights, (starts, ends)), (n, n)))
    graph, room = jax.device_put(strongest, chosen_devices()[0]), padded_length(n)
    nodes = padded(degrees.astype(np.float32), room), padded(volumes, room), np.int32(n)

    def move(labels: np.ndarray, free: np.ndarray) -> np.ndarray:
        labels = np.append(labels, np.arange(n, room)).astype(np.int32)
        turns = padded(widened(free, room), _SWEEPS), len(free)
        return np.asarray(_move_many(*graph, *nodes, labels, *turns))[:n]

    return move


def _strongest_links(graph: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """[links + 1, padded nodes] the other ends and the weights. Spare ones lead back, with none."""
    n, room = graph.shape[0], padded_length(graph.shape[0])
    nodes = np.repeat(np.arange(n), np.diff(graph.indptr))
    order = np.argsort(nodes + 1 / (2 + graph.data))
    rank = np.arange(graph.nnz) - graph.indptr[nodes]
    at, order = (rank[rank < _LINKS], nodes[rank < _LINKS]), order[rank < _LINKS]
    ends = np.tile(np.arange(room, dtype=np.int32), (_LINKS + 1, 1))
    weights = np.zeros(ends.shape, np.float32)
    ends[at], weights[at] = graph.indices[order], graph.data[order]
    return ends, weights


def _move_few(
    links: np.ndarray, degrees: np.ndarray, labels: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """Move nodes to the community that gains most, a few at a time, or they would swap."""
    n, shares = len(labels), degrees / max(degrees.sum(), 1e-12)
    for turn in free:
        members = np.eye(n)[labels]
        pull = links @ members
        gains = pull - shares[:, None] * (degrees @ members - members * degrees[:, None])
        best = np.where(pull + members > 0, gains, -np.inf).argmax(1)
        if (best == labels).all():
            break
        # Few nodes are large ones, and two that move at once may undo each other's gain.
        labels = np.where(turn[labels] & ~turn[best], best, labels)
    return labels


@jax.jit
def _move_many(
    ends: jax.Array,
    weights: jax.Array,
    degrees: jax.Array,
    volumes: jax.Array,
    n: jax.Array,
    labels: jax.Array,
    free: jax.Array,
    sweeps: jax.Array,
) -> jax.Array:
    """The same on padded lists of links, until at most a thousandth of `n` nodes would move."""

    def sweep(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        i, _, labels = state
        theirs, sizes = labels[ends], jnp.zeros_like(volumes).at[labels].add(volumes)
        # Unrolled, the comparison of each link with every other is one loop that holds nothing.
        links = zip(theirs, weights, strict=True)
        pull = reduce(jnp.add, (jnp.where(theirs == own, weight, 0) for own, weight in links))
        gains = pull - degrees / _WHOLE * (sizes[theirs] - (theirs == labels) * volumes)
        # A CPU's argmax would treble the time. The margin is for rounding, as XLA may recompute.
        best = jnp.where(gains >= gains.max(0) - 1e-6 * degrees, theirs, 0).max(0)
        goes = jnp.where(n < _SMALL_GRAPH, free[i, labels] & ~free[i, best], free[i])
        return i + 1, jnp.count_nonzero(best != labels), jnp.where(goes, best, labels)

    def unsettled(state: tuple[jax.Array, ...]) -> jax.Array:
        return (state[0] < sweeps) & (state[1] > n // 1000)

    first: tuple[jax.Array, ...] = jnp.int32(0), n, labels
    return jax.lax.while_loop(unsettled, sweep, first)[2]
