"""The data-driven start: a first partition of a bounded sample, which the arms then refine."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import sparse

from mmidax.cluster.joining import gap_between, join_fragments, join_shared_states
from mmidax.cluster.splitting import join_across_batches, split, split_batches, vote
from mmidax.cluster.valleys import Criterion
from mmidax.data.groups import Groups, to_labels
from mmidax.data.rows import Rows, blocks, take
from mmidax.data.scale import Scale
from mmidax.preprocess.expression import Expression

_CELLS_OVER_REPEATS = 60_000
"""Large samples decide clearly and cost more, so they are split fewer times."""
_N_OUTLIERS = 2000
_FAR = 8.0
"""Outliers are chosen for being far off, so the tail of a gradient would pass a milder test."""


@dataclass(frozen=True)
class Start:
    """How the first types are found."""

    method: Literal["valleys", "graph", "none"] = "valleys"
    """The graph needs the number of types. With "none" every category is open, as in the paper."""
    criterion: Criterion = field(default_factory=Criterion)
    repeats: int = 9
    """The most splits that vote."""
    shared_states: bool = True
    """Take a difference that recurs across lineages for a state, not a type."""

    @property
    def enabled(self) -> bool:
        return self.method != "none"


def find_types(cells: Expression, start: Start, rng: np.random.Generator) -> Groups:
    """The rows of each type, largest first."""
    repeats = int(np.clip(_CELLS_OVER_REPEATS // len(cells), 1, start.repeats))
    splitter = split if cells.batches is None else split_batches
    splits = [splitter(cells, start.criterion, rng) for _ in range(repeats)]
    if start.shared_states:
        splits = [join_shared_states(cells, groups) for groups in splits]
    ballots = np.stack([to_labels(groups, len(cells)) for groups in splits], axis=1)
    groups = vote(ballots, start.criterion.min_cells, rng)
    groups = join_across_batches(cells, join_fragments(cells, groups, start.criterion, rng))
    return sorted(groups, key=len, reverse=True)


def rare_types(
    rows: Rows,
    scale: Scale,
    eligible: np.ndarray,
    sample: Expression,
    groups: Groups,
    criterion: Criterion,
    rng: np.random.Generator,
    batches: np.ndarray | None = None,
) -> Groups:
    """Rows of the data that form types of their own, far from the `groups` of the sample."""
    outliers = _worst_explained(rows, scale, eligible, sample, groups)
    theirs = None if batches is None else batches[outliers]
    strangers = Expression.of(take(rows, outliers), scale, theirs)
    both = Expression(sparse.vstack([sample.values, strangers.values], format="csr"), True)
    if sample.batches is not None and theirs is not None:
        both = replace(both, batches=np.concatenate([sample.batches, theirs]))
    known, found = list(groups), []
    centres = list(both.centroids(known))
    far = replace(criterion, significance=np.inf, separation=_FAR)
    parts = join_across_batches(strangers, split(strangers, criterion, rng))
    for part in sorted(parts, key=len, reverse=True):
        candidate = part + len(sample)
        centre = both.centroids([candidate])[0]
        nearest = np.argsort(np.linalg.norm(centres - centre, axis=1))[:3]
        if all(far.accepts(gap_between(both, known[i][:500], candidate, rng)) for i in nearest):
            found.append(outliers[part])
            known.append(candidate)
            centres.append(centre)
    return found


def _worst_explained(
    rows: Rows, scale: Scale, eligible: np.ndarray, sample: Expression, groups: Groups
) -> np.ndarray:
    """The cells furthest from every type, compared with other cells of their depth."""
    profiles = np.sqrt(np.expm1(sample.centroids(groups)))
    profiles = (profiles / np.linalg.norm(profiles, axis=1, keepdims=True)).T.astype(np.float32)
    likeness, detected = np.zeros((2, rows.shape[0]), np.float32)
    for start, block in blocks(rows):
        roots = (block.expm1() if scale == "log" else block).sqrt().toarray()
        here = slice(start, start + len(roots))
        likeness[here] = (roots @ profiles).max(1) / (np.linalg.norm(roots, axis=1) + 1e-9)
        detected[here] = np.diff(block.indptr)
    cells = np.flatnonzero(eligible)
    strata = np.array_split(cells[np.argsort(detected[cells], kind="stable")], 20)
    worst = [stratum[np.argsort(likeness[stratum])[: _N_OUTLIERS // 20]] for stratum in strata]
    return np.sort(np.concatenate(worst))
