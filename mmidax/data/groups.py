"""Partitions of cells, as labels or as lists of rows, and sums over their groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from mmidax.data.counts import Counts, with_values

Groups = list[np.ndarray]
"""The rows of each group."""


def to_groups(labels: np.ndarray) -> Groups:
    """The rows of each label that occurs, in its order. Negative labels are left out."""
    rows = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
    return np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1) if len(rows) else []


def to_labels(groups: Sequence[np.ndarray], n_cells: int) -> np.ndarray:
    labels = np.full(n_cells, -1, np.int32)
    for label, group in enumerate(groups):
        labels[group] = label
    return labels


def group_sums(x: Any, labels: np.ndarray, n_groups: int) -> Any:
    """[groups, features] of `x` [cells, features] by `labels` [cells], sparse if `x` is."""
    members = np.ones(len(labels), np.float32), (labels, np.arange(len(labels)))
    return sparse.csr_array(members, shape=(n_groups, len(labels))) @ x


def group_sizes(labels: np.ndarray, n_groups: int) -> np.ndarray:
    """Cells labelled -1 are left out, here and in `group_means`."""
    return np.bincount(labels + 1, minlength=n_groups + 1)[1:]


def group_means(x: np.ndarray, labels: np.ndarray, n_groups: int) -> np.ndarray:
    """[groups, features] with zeros for a group that has no cell."""
    sums = group_sums(x, labels + 1, n_groups + 1)[1:]
    return (sums / np.maximum(group_sizes(labels, n_groups), 1)[:, None]).astype(np.float32)


def streamed_sums(counts: Counts, labels: np.ndarray, n_groups: int) -> np.ndarray:
    """`group_sums` a block at a time. NaN counts as 0."""

    def summed(here: slice, block: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        groups, own = np.unique(labels[here], return_inverse=True)
        finite = with_values(block, np.nan_to_num(block.data))
        return groups, group_sums(finite, own, len(groups)).toarray()

    sums = np.zeros((n_groups, counts.n_features))
    for groups, part in counts.map(summed):
        sums[groups] += part
    return sums
