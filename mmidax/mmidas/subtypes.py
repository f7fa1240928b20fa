"""Divisions finer than the types, each a plane through the standardised genes."""

import heapq
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from mmidax.cluster.discriminant import fit_discriminant
from mmidax.cluster.tree import Division


class Subtypes(NamedTuple):
    """Division d moves some cells of the group `parents[d]` to a new one, numbered types + d.

    The first groups are the fitted types. The most distinct divisions come first, then the cuts,
    and last those made by hand. The groups that are left after all of them are the leaves.
    """

    parents: np.ndarray
    kernel: np.ndarray
    """[divisions, features]"""
    bias: np.ndarray
    """[divisions] With the kernel, the log-odds that a cell moves."""
    cuts: np.ndarray
    """[divisions] true for a border between the stages of a continuum."""

    @classmethod
    def none(cls, n_features: int) -> "Subtypes":
        kernel = np.zeros((0, n_features), "f4")
        return cls(np.zeros(0, int), kernel, np.zeros(0, "f4"), np.zeros(0, bool))

    def types_of_groups(self, n_types: int, n_groups: int) -> np.ndarray:
        """[n_groups] the type that each is part of."""
        types = list(range(n_types))
        for parent in self.parents[: n_groups - n_types]:
            types.append(types[parent])
        return np.array(types)

    def extended(self, parent: int, kernel: np.ndarray, bias: float) -> "Subtypes":
        """With one more division."""
        kernels = np.vstack([self.kernel, kernel], dtype="f4")
        parents, biases = np.append(self.parents, parent), np.append(self.bias, np.float32(bias))
        return Subtypes(parents, kernels, biases, np.append(self.cuts, False))


def fit_subtypes(
    divisions: Sequence[Division | None],
    mean_of: Callable[[np.ndarray], np.ndarray],
    covariance: np.ndarray,
) -> Subtypes:
    """From each type's tree of divisions, the mean of any of their rows, and the noise."""
    serial = count()
    ordered: list[np.ndarray] = []
    parents: list[int] = []
    cuts = []
    waiting = [
        (d.is_cut, -d.distinctness, next(serial), k, d) for k, d in enumerate(divisions) if d
    ]
    heapq.heapify(waiting)
    while waiting:
        *_, group, division = heapq.heappop(waiting)
        for part, d in zip((group, len(divisions) + len(parents)), division.further, strict=True):
            if d is not None:
                heapq.heappush(waiting, (d.is_cut, -d.distinctness, next(serial), part, d))
        parents.append(group)
        cuts.append(division.is_cut)
        ordered += division.rows
    if not parents:
        return Subtypes.none(len(covariance))
    sizes = np.array([len(rows) for rows in ordered])
    kernel, bias = fit_discriminant(np.array([mean_of(r) for r in ordered]), sizes, covariance)
    bias = bias + np.log(sizes).astype(np.float32)
    planes = (kernel[:, 1::2] - kernel[:, ::2]).T, bias[1::2] - bias[::2]
    return Subtypes(np.array(parents), *planes, np.array(cuts))
