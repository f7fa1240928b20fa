"""Empty droplets: a few counts, drawn from the RNA of all the cells that burst."""

from typing import Any

import numpy as np

from mmidax.data.groups import group_sums, to_groups

_SHALLOW = 0.2
"""An empty droplet is smaller than this share of the cell in which the median count lies."""
_FEWEST_DROPLETS, _FEWEST_CELLS = 20, 6
_UNEXPLAINED = 0.3
"""The share of the droplets' divergence from the nearest type that a mix of types may leave."""


def empty_droplets(counts: Any, groups: np.ndarray) -> np.ndarray:
    """[cells] true for the shallow ones that ambient RNA explains better than any type does.

    `groups` [cells] are types so far. A shallow type of its own, such as platelets, has genes that
    no mix of the deeper types gives, and is not taken for ambient RNA.
    """
    totals, none = np.ravel(counts.sum(axis=1, dtype=float)), np.zeros(len(groups), bool)
    shallow = totals < _SHALLOW * np.quantile(totals, 0.5, weights=totals, method="inverted_cdf")
    typed = np.bincount(groups[~shallow], minlength=groups.max() + 1) >= _FEWEST_CELLS
    if shallow.sum() < _FEWEST_DROPLETS or typed.sum() < 2:
        return none
    sums = _dense(group_sums(counts, np.where(shallow, len(typed), groups), len(typed) + 1))
    average = (sums.sum(0) + 1) / (sums.sum() + sums.shape[1])
    types, rows = _shares(sums[:-1][typed], average), np.flatnonzero(shallow)
    x = _dense(counts[rows]).astype(np.float32)
    best = (x @ np.log(types).T).max(1)
    ambient = np.zeros(x.shape[1])
    for own in to_groups(np.where(x @ np.log(average) > best, groups[rows], -1)):
        if len(own) >= _FEWEST_DROPLETS and _is_a_mix(x[own], types):
            ambient += x[own].sum(0)
        elif len(own) >= _FEWEST_CELLS and not typed[groups[rows[own[0]]]]:
            best = np.maximum(best, x @ np.log(_shares(x[own].sum(0), average)))
    if ambient.any():
        none[rows] = x @ np.log(_shares(ambient, average)) > best
    return none


def _is_a_mix(counts: np.ndarray, types: np.ndarray) -> bool:
    """Whether a mix of the `types` explains half of these cells about as well as the others do."""
    learnt, unseen = counts[::2].sum(0), counts[1::2].sum(0)
    weights = np.full(len(types), 1 / len(types), np.float32)
    for _ in range(50):
        weights *= types @ (learnt / (weights @ types)) / learnt.sum()
    mix = weights @ types
    one, mixed = (np.log(types) @ unseen).max(), np.log(mix) @ unseen
    own = max(np.log(_shares(learnt, mix, prior)) @ unseen for prior in (1e3, 1e4, 1e5))
    return mixed > one and own - mixed < _UNEXPLAINED * (own - one)


def _shares(sums: np.ndarray, average: np.ndarray, prior: float = 1000) -> np.ndarray:
    """With `prior` counts more of the `average`, so that no gene is impossible."""
    return ((sums + prior * average) / (sums.sum(-1, keepdims=True) + prior)).astype(np.float32)


def _dense(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.toarray()
