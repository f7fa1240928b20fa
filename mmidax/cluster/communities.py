"""Communities of the kNN graph: too many as proposals, or a set number."""

import numpy as np
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.cluster.neighbours import nearest_neighbours, unit
from mmidax.data.groups import Groups, group_sums, to_groups, to_labels

_SWEEPS = 30
_PIECES = 400
_CELLS_PER_PIECE = 5


def louvain(graph: sparse.csr_array, rng: np.random.Generator) -> Groups:
    """Groups of high modularity. Communities move, then single cells, and then both again."""
    degrees = graph.sum(axis=1)
    labels = np.arange(len(degrees))
    for _ in range(2):
        while True:
            n = labels.max() + 1
            coarse = group_sums(group_sums(graph, labels, n).T, labels, n)
            moved = _move(coarse, np.arange(n), np.bincount(labels, degrees), _SWEEPS, rng)
            labels = moved[labels]
            if moved.max() + 1 == n:
                break
        labels = _move(graph, labels, degrees, _SWEEPS // 3, rng)
    return to_groups(labels)


def _move(
    graph: sparse.csr_array,
    labels: np.ndarray,
    degrees: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Move nodes to the community that gains most, half of them at a time, or they would swap."""
    n, shares = len(labels), degrees / max(degrees.sum(), 1e-12)
    # A faint link to itself keeps a node's own community among its choices.
    graph = (graph - sparse.diags_array(graph.diagonal()) + 1e-9 * sparse.eye_array(n)).tocsr()
    for _ in range(sweeps):
        links = graph @ sparse.csr_array((np.ones(n), labels, np.arange(n + 1)), (n, n))
        node = np.repeat(np.arange(n), np.diff(links.indptr))
        stays = links.indices == labels[node]
        volumes = np.bincount(labels, degrees, n)[links.indices] - stays * degrees[node]
        gains = links.data - shares[node] * volumes + 1e-7 * stays
        best, top = labels.copy(), gains == np.maximum.reduceat(gains, links.indptr[:-1])[node]
        best[node[top]] = links.indices[top]
        if np.count_nonzero(best != labels) <= n // 1000:
            break
        free = rng.random(n) < 0.5
        # Few nodes are large ones, and two that move at once may undo each other's gain.
        labels = np.where(free[labels] & ~free[best] if n < 500 else free, best, labels)
    return np.unique(labels, return_inverse=True)[1]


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
