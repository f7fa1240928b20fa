"""Finding the genes that some cells of a file did not measure, and have only zeros for."""

import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups
from mmidax.preprocess.normalise import count_detections, measured_genes

_RUNS, _RUN = 12, 32
"""A group is first judged on a few runs of its cells, which are quick to read from disk."""


def measured_by_group(
    data: Counts, groups: np.ndarray, rates: np.ndarray | None = None
) -> np.ndarray:
    """[groups that occur, features] false where a group's zeros stand for no measurement.

    `rates` [features] is how often a whole cell shows each, by default in the other groups.
    """
    members = [rows[data.present[rows]] for rows in to_groups(groups)]
    measured = np.ones((len(members), data.shape[1]), bool)
    if not data.is_expression:
        return measured
    some = [_runs(rows) for rows in members]
    seen, sizes = _detections(data, some), np.array([len(rows) for rows in some])
    total = seen.sum(0)
    for i, (own, size) in enumerate(zip(seen, sizes, strict=True)):
        usual = (total - own) / max(sizes.sum() - size, 1) if rates is None else rates
        measured[i] = measured_genes(own, size, usual)
    if len(panels := np.flatnonzero(~measured.all(1))):  # A rare gene may show in another cell.
        measured[panels] = _detections(data, [members[i] for i in panels]) > 0
    return measured


def same_genes(groups: np.ndarray, measured: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """The cells of the `groups` with equal rows of `measured`, and the first such row."""
    firsts: dict[bytes, int] = {}
    sets = np.array([firsts.setdefault(row.tobytes(), i) for i, row in enumerate(measured)])
    members = to_groups(sets[np.unique(groups, return_inverse=True)[1]])
    return list(zip(members, firsts.values(), strict=True))


def _runs(rows: np.ndarray) -> np.ndarray:
    starts = np.linspace(0, len(rows), _RUNS, endpoint=False, dtype=int)
    places = np.unique(starts[:, None] + np.arange(_RUN))
    return rows[places[places < len(rows)]]


def _detections(data: Counts, members: list[np.ndarray]) -> np.ndarray:
    rows, codes = np.concatenate(members), np.repeat(range(len(members)), [*map(len, members)])
    order = np.argsort(rows)
    return count_detections(data.cells(rows[order]), codes[order], len(members))
