"""Communities of the kNN graph: too many as proposals, or a set number."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.cluster.neighbours import nearest_neighbours, unit
from mmidax.data.groups import Groups, to_groups, to_labels

_SWEEPS = 30
_DENSE = 128
"""With fewer nodes, SciPy's checks would cost more than the sums."""
_PIECES = 400
_CELLS_PER_PIECE = 5


def louvain(graph: sparse.csr_array, rng: np.random.Generator) -> Groups:
    """Groups of high modularity. Communities move, then single cells, and then both again."""
    degrees, edges = graph.sum(axis=1), graph.tocoo()
    labels = np.arange(len(degrees))
    cells = _links(edges, labels)
    for _ in range(2):
        while True:
            n = labels.max() + 1
            coarse = _links(edges, labels)
            moved = _move(coarse, np.arange(n), np.bincount(labels, degrees), _SWEEPS, rng)
            labels = moved[labels]
            if moved.max() + 1 == n:
                break
        labels = _move(cells, labels, degrees, _SWEEPS // 3, rng)
    return to_groups(labels)


def _links(edges: sparse.coo_array, labels: np.ndarray) -> Any:
    """Between the groups `labels`. A faint one to itself keeps a node's community a choice."""
    n, starts, ends = labels.max() + 1, labels[edges.row], labels[edges.col]
    apart, nodes = starts != ends, np.arange(n)
    starts, ends = np.append(starts[apart], nodes), np.append(ends[apart], nodes)
    weights = np.append(edges.data[apart], np.full(n, 1e-7))
    if n <= _DENSE:
        return np.bincount(starts * n + ends, weights).reshape(n, n)
    return sparse.csr_array((weights, (starts.astype("i4"), ends.astype("i4"))), (n, n))


def _move(
    graph: Any, labels: np.ndarray, degrees: np.ndarray, sweeps: int, rng: np.random.Generator
) -> np.ndarray:
    """Move nodes to the community that gains most, half of them at a time, or they would swap."""
    n = len(labels)
    for _ in range(sweeps):
        best = _best_communities(graph, labels, degrees)
        if np.count_nonzero(best != labels) <= n // 1000:
            break
        free = rng.random(n) < 0.5
        # Few nodes are large ones, and two that move at once may undo each other's gain.
        labels = np.where(free[labels] & ~free[best] if n < 500 else free, best, labels)
    return np.unique(labels, return_inverse=True)[1]


def _best_communities(graph: Any, labels: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    n, shares = len(labels), degrees / max(degrees.sum(), 1e-12)
    volumes = np.bincount(labels, degrees, n)
    if n <= _DENSE:
        members = np.eye(n)[labels]
        links = graph @ members
        gains = links - shares[:, None] * (volumes - members * degrees[:, None])
        return np.where(links > 0, gains, -np.inf).argmax(1)
    members = np.ones(n), labels.astype("i4"), np.arange(n + 1, dtype="i4")
    links = graph @ sparse.csr_array(members, (n, n))
    node = np.repeat(np.arange(n), np.diff(links.indptr))
    others = volumes[links.indices] - (links.indices == labels[node]) * degrees[node]
    gains = links.data - shares[node] * others
    best, top = labels.copy(), gains == np.maximum.reduceat(gains, links.indptr[:-1])[node]
    best[node[top]] = links.indices[top]
    return best


def cut_graph(points: np.ndarray, n_groups: int, repeats: int, rng: np.random.Generator) -> Groups:
    """Join small pieces by their links, `repeats` times, and keep the most typical result."""
    points, rows = unit(points), np.arange(len(points))
    neighbours = nearest_neighbours(points)
    n_pieces = max(n_groups, min(_PIECES, len(points) // _CELLS_PER_PIECE))
    partitions = []
    for seed in rng.integers(2**31, size=repeats):
        pieces = to_labels(k_means_of_rows(points, rows, n_pieces, int(seed)), len(points))
        links = np.zeros((pieces.max() + 1,) * 2)
        np.add.at(links, (pieces[:, None], pieces[neighbours]), 1)
        partitions.append(_join_by_links(links + links.T, n_groups)[pieces])
    likeness = [sum(adjusted_rand_score(a, b) for b in partitions) for a in partitions]
    return to_groups(partitions[np.argmax(likeness)])


def _join_by_links(links: np.ndarray, n_groups: int) -> np.ndarray:
    """[pieces] Join the two groups with the most links beyond chance, until `n_groups` remain."""
    group = np.arange(len(links))
    while len(links) > n_groups:
        excess = links / np.outer(links.sum(0), links.sum(0))
        np.fill_diagonal(excess, -1)
        a, b = sorted(np.unravel_index(excess.argmax(), excess.shape))
        links[a] += links[b]
        links[:, a] += links[:, b]
        links = np.delete(np.delete(links, b, 0), b, 1)
        group = np.where(group == b, a, group - (group > b))
    return group
