"""Splitting cells into types from the top down, and voting over several such splits."""

import numpy as np
from scipy.cluster import hierarchy

from mmidax.data.groups import Groups, to_groups
from mmidax.mmidas.start.expression import Expression
from mmidax.mmidas.start.pieces import join_until_apart, k_means, side_by_side
from mmidax.mmidas.start.valleys import Criterion, Gap, measure_gap, settle_border

_MAX_VOTERS = 4000


def split(cells: Expression, criterion: Criterion, rng: np.random.Generator) -> Groups:
    """Divide the cells, then each part in its own components, until no part has a valley."""
    done, waiting = [], [np.arange(len(cells))]
    while waiting:
        rows = waiting.pop()
        large = len(rows) > 2 * criterion.min_cells
        parts = _divide(cells[rows].components(rng), criterion, rng) if large else []
        if len(parts) > 1:
            waiting += [rows[part] for part in parts]
        else:
            done.append(rows)
    return done


def _divide(points: np.ndarray, criterion: Criterion, rng: np.random.Generator) -> Groups:
    """Cut into too many pieces, and join those with no valley between them."""

    def gap(first: np.ndarray, second: np.ndarray) -> Gap:
        rows, side = side_by_side(first, second)
        return measure_gap(points[rows], side)

    for k in dict.fromkeys([int(np.clip(len(points) // 20, 2, 16)), 4, 2]):
        pieces = k_means(points, k, rng)
        parts = join_until_apart(pieces, lambda rows: points[rows].mean(0), gap, criterion, 3)
        if len(parts) > 1:
            return parts
        # k-means draws borders halfway between centres, which misses a valley off to one side.
        for piece in pieces if 1 < len(pieces) <= 4 else []:
            side = settle_border(points, np.isin(np.arange(len(points)), piece))
            if criterion.accepts(measure_gap(points, side)):
                return to_groups(side.astype(int))
    return []


def vote(labels: np.ndarray, min_cells: int, rng: np.random.Generator) -> Groups:
    """Groups of the cells that most of the partitions `labels` [cells, partitions] put together."""
    # Every combination of labels gets a voter before any gets a second, so rare types have some.
    _, first = np.unique(labels, axis=0, return_index=True)
    voters = np.union1d(first[:_MAX_VOTERS], rng.permutation(len(labels))[:_MAX_VOTERS])
    tree = hierarchy.linkage(labels[voters], "average", "hamming")
    members = np.equal.outer(found := hierarchy.fcluster(tree, 0.5, "distance"), np.unique(found))
    shares = members / members.sum(0)
    support = np.zeros((len(labels), shares.shape[1]), np.float32)
    for partition in labels.T:
        by_label = np.zeros((partition.max() + 1, shares.shape[1]), np.float32)
        np.add.at(by_label, partition[voters], shares)
        support += by_label[partition]
    sizes = np.bincount(support.argmax(1), minlength=shares.shape[1])
    return to_groups(support[:, sizes >= min(min_cells, sizes.max())].argmax(1))
