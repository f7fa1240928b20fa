"""Cutting the kNN graph into a set number of communities."""

import numpy as np
from sklearn.metrics import adjusted_rand_score

from mmidax.cluster.components import unit
from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.cluster.neighbours import nearest_neighbours
from mmidax.data.groups import Groups, to_groups, to_labels

_PIECES = 400
_CELLS_PER_PIECE = 5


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
