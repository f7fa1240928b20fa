"""Choosing the cells that a fit holds in memory, and those that it holds out.

The choice does not depend on a fit's seed, so that fits are scored on the same cells.
"""

from collections.abc import Iterable, Mapping
from functools import reduce

import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups

_CELLS_PER_LABEL = 200
_CELLS_PER_BATCH = 20
_NEVER_HELD_OUT = 5
"""The cells of each label that are always trained on."""


def stratified_sample(
    usable: np.ndarray, size: int, strata: Iterable[tuple[np.ndarray, int]]
) -> np.ndarray:
    """The sorted rows of `size` random cells that are `usable` [cells], and of small groups.

    A stratum is a partition [cells], with -1 for no group, and the fewest cells to take of each
    of its groups.
    """
    order = np.random.default_rng(0).permutation(np.flatnonzero(usable))
    extra = (_first_of_each(order, labels, least) for labels, least in strata)
    return np.unique(np.concatenate([order[:size], *extra]))


def sample_and_hold_out(
    data: Mapping[str, Counts], labels: np.ndarray, size: int, batches: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a sample with every modality, label and batch, and which of them are held out."""
    present = [measured.present for measured in data.values()]
    usable, complete = reduce(np.logical_or, present), reduce(np.logical_and, present)
    strata = [(np.where(has, 0, -1), size // 10) for has in present] + [(labels, _CELLS_PER_LABEL)]
    if batches is not None:
        strata.append((batches, _CELLS_PER_BATCH))
    rows, rng = stratified_sample(usable, size, strata), np.random.default_rng(0)
    order = rng.permutation(np.flatnonzero(usable))
    scarce = _first_of_each(order, labels, _NEVER_HELD_OUT)
    candidates = np.setdiff1d(rows[complete[rows]], scarce)
    # Enough for consensus to be known to about 0.02, without starving a small data set.
    n_held_out = int(min(len(candidates) / 10, max(150, len(rows) / 20), 2000))
    return rows, np.isin(rows, rng.permutation(candidates)[:n_held_out])


def thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """At most `most` of `rows`, evenly spaced."""
    return rows[:: max(1, -(-len(rows) // most))]


def _first_of_each(order: np.ndarray, labels: np.ndarray, n: int) -> np.ndarray:
    return np.concatenate([order[:0], *(order[group[:n]] for group in to_groups(labels[order]))])
