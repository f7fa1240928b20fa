"""The data-driven start: a first partition of a bounded sample, which the arms then refine."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mmidax.data.groups import Groups, to_labels
from mmidax.mmidas.start.batches import join_across_batches, split_batches
from mmidax.mmidas.start.expression import Expression
from mmidax.mmidas.start.joining import join_fragments, join_shared_states
from mmidax.mmidas.start.splitting import split, vote
from mmidax.mmidas.start.valleys import Criterion

_CELLS_OVER_REPEATS = 60_000
"""Large samples decide clearly and cost more, so they are split fewer times."""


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
