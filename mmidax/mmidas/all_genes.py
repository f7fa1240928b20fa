"""The types on all of the reference's genes, for the cells that the arms cannot judge.

Those are the cells of a gene panel, and those of a type that was added after the fit.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from mmidax.confidence.doublets import RATE
from mmidax.confidence.known_groups import CELLS_TO_GROUP, KnownGroups
from mmidax.confidence.platforms import Platform
from mmidax.confidence.profiles import MOST_GENES, Profiles, fit_profiles, nearest_types, posterior
from mmidax.confidence.scoring import Scores
from mmidax.confidence.unmeasured import measured_by_group
from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups
from mmidax.data.unlog import DEEPEST, as_counts
from mmidax.mmidas.network import Assignment, some_members, without_zeros
from mmidax.preprocess.sampling import thinned

_CELLS, _CELLS_PER_TYPE = 10_000, (20, 1000)
_NEAR = 3
"""A cell is tried in the added types only if one of them is among this many nearest."""
_BLOCK = 512


class AllGenes(NamedTuple):
    """The rows of `profiles` are the fitted types, and then the added ones."""

    profiles: Profiles
    groups: KnownGroups
    platforms: Platform
    """[batches, genes] for the model's last batches, which it was adapted to."""
    n_added: int = 0

    @classmethod
    def of(cls, profiles: Profiles, groups: KnownGroups) -> Self:
        none = np.zeros((0, len(profiles.dispersions)), np.float32)
        return cls.from_arrays(cls(profiles, groups, Platform(none, none)).to_arrays())

    def on_platform(self, from_last: int) -> Profiles:
        """As seen in the batch whose number, less that of all the batches, is `from_last`."""
        if not 0 < -from_last <= len(self.platforms.factors):
            return self.profiles
        return Platform(*(x[from_last] for x in self.platforms)).view(self.profiles)

    def to_arrays(self) -> dict[str, Any]:
        """Half precision keeps a rate to under one in a hundred."""
        rates, dispersions, loadings, sizes = self.profiles
        halved = {"log_rates": np.log(rates).astype("f2"), "loadings": loadings.astype("f2")}
        rest = {"dispersions": dispersions, "sizes": sizes, "n_added": self.n_added}
        return (
            halved | rest | {"groups": self.groups._asdict(), "platforms": self.platforms._asdict()}
        )

    @classmethod
    def from_arrays(cls, x: dict[str, Any]) -> Self:
        rates, loadings = np.exp(x["log_rates"].astype("f4")), x["loadings"].astype("f4")
        profiles = Profiles(rates, x["dispersions"], loadings, x["sizes"])
        return cls(
            profiles, KnownGroups(**x["groups"]), Platform(**x["platforms"]), int(x["n_added"])
        )


def counted(cells: Counts) -> Counts:
    """Logs become counts again."""
    if cells.scale != "log":
        return cells
    return cells.transformed(partial(as_counts, scale="log", most=DEEPEST), scale="counts")


def fit_all_genes(
    cells: Counts, types: np.ndarray, batches: np.ndarray | None
) -> tuple[AllGenes | None, np.ndarray]:
    """With the columns that it holds, which every batch measured. None if they are not genes."""
    columns = np.arange(cells.n_features)
    if not cells.is_expression:
        return None, columns
    if batches is not None:
        columns = columns[measured_by_group(cells, batches).all(0)]
    sizes = np.bincount(types[types >= 0])
    most = int(np.clip(_CELLS // len(sizes), *_CELLS_PER_TYPE))
    rows = np.sort(np.concatenate(some_members(types, len(sizes), cells, most)))
    counts = counted(cells).columns(columns)
    profiles = fit_profiles(counts.take(rows), types[rows], sizes)
    rows = thinned(np.flatnonzero(cells.present & (types >= 0)), CELLS_TO_GROUP)
    return AllGenes.of(profiles, KnownGroups.of(counts.take(rows), types[rows])), columns


class Measured(NamedTuple):
    """Cells of a query that measured the same genes."""

    rows: np.ndarray
    counts: Counts
    """Those cells, on those genes."""
    genes: np.ndarray
    """The columns of the profiles."""
    is_panel: bool
    """Whether they have too few of the arms' genes."""


class Calls(NamedTuple):
    """Cells of which the profiles have something to say."""

    rows: np.ndarray
    probabilities: sparse.csr_array
    """[cells, types] What a row lacks of 1 is left to the arms."""
    novelty: np.ndarray

    @property
    def types(self) -> np.ndarray:
        """[cells] or -1 where the arms decide."""
        if not len(self.rows):
            return self.rows
        decided = self.probabilities.sum(axis=1) > 0.5
        return np.where(decided, self.probabilities.argmax(axis=1), -1)


def profile_calls(known: AllGenes, query: Sequence[Measured], from_last: np.ndarray) -> Calls:
    """`from_last` [cells] is as for `AllGenes.on_platform`."""
    n_types = len(known.profiles.sizes)
    found = [Calls(np.zeros(0, int), sparse.csr_array((0, n_types), dtype="f4"), np.zeros(0))]
    for part in (part for part in query if part.is_panel or known.n_added):
        genes = known.profiles.genes(part.genes).best_markers(MOST_GENES)
        platforms = np.where(-from_last > len(known.platforms.factors), 0, -from_last)[part.rows]
        for rows in to_groups(np.where(part.counts.present, platforms, -1)):
            profiles = known.on_platform(from_last[part.rows[rows[0]]]).genes(part.genes[genes])
            first = 0 if part.is_panel else n_types - known.n_added
            work = partial(_block_calls, profiles, first, part.rows[rows])
            found += part.counts.columns(genes).cells(rows).map(work, _BLOCK)
    rows, probabilities, novelty = zip(*found, strict=True)
    stacked = sparse.vstack(probabilities, format="csr")
    return Calls(np.concatenate(rows), stacked, np.concatenate(novelty))


def _block_calls(
    profiles: Profiles, first: int, rows: np.ndarray, here: slice, counts: sparse.csr_array
) -> Calls:
    """Only the types from `first` on get a probability."""
    tried = nearest_types(profiles.shares, counts, _NEAR)[:, first:].any(1)
    probabilities, novelty = posterior(profiles, counts[tried])
    probabilities[:, :first] = 0
    kept = np.where(probabilities > 1e-4, probabilities, 0).astype(np.float32)
    return Calls(rows[here][tried], without_zeros(kept), novelty)


def overruled(found: Assignment, calls: Calls, categories: np.ndarray) -> Assignment:
    """The arms' probabilities and scores, with what the profiles say in their place."""
    if not len(calls.rows):
        return found
    own, shape = calls.probabilities.tocoo(), found.probabilities.shape
    given = sparse.csr_array((own.data, (calls.rows[own.row], categories[own.col])), shape)
    left = 1 - given.sum(axis=1)
    probabilities = given + sparse.diags_array(left * (left > 0.01)) @ found.probabilities
    decided = calls.types >= 0
    scores, novelty = Scores(*map(np.array, found.scores)), calls.novelty[decided]
    for column, new in zip(scores, (novelty, RATE, 1 - novelty), strict=True):
        column[calls.rows[decided]] = new
    choices = found.choices.copy()
    choices[calls.rows[decided]] = -1
    return found._replace(probabilities=probabilities, scores=scores, choices=choices)
