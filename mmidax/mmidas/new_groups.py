"""Groups of a query's cells that are of none of the model's types.

A group is set against what its cells' types would show on the query's platform, which the other
groups measure: a factor for each gene, and the ambient RNA that they all have. As in a fit, the two
are parted by strong markers or by many lesser differences.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mmidax.cluster.components import unit
from mmidax.cluster.contrasts import Cluster, best, explained_variance, specificity
from mmidax.cluster.criterion import FEW_CELLS, N_MARKERS, Criterion
from mmidax.confidence.known_groups import (
    CELLS_TO_GROUP,
    FEWEST,
    log_shares,
    small_groups,
)
from mmidax.confidence.platforms import observed_and_expected, shared_factors
from mmidax.confidence.profiles import MARKER_FOLD, Profiles
from mmidax.data.groups import group_sums, to_groups, to_labels
from mmidax.mmidas.all_genes import AllGenes
from mmidax.mmidas.query import Query
from mmidax.preprocess.programmes import state_genes
from mmidax.preprocess.sampling import thinned

logger = logging.getLogger(__name__)

_STRONG = 0.15
"""The strength of markers that makes a group new."""
_EXPLAINED, _BEYOND_OTHERS = 3.0, 4.0
"""So do many lesser differences, if the shares of their genes' variance add up to this much, as
between the halves of a gradient, and to this many times what the better fitting groups leave."""
_BEYOND_DRIFT, _CLEAN_GAP = 30.0, Criterion.separation**2 / 8
"""Without markers of half that strength they may be a donor's stress. They must then be this many
times what those groups leave, or make a clean gap as in a fit."""
_TESTED_GENES = 1500
_ALIKE = 0.5
"""The cosine between their markers from which two new groups are told of as one."""


class NewGroup(NamedTuple):
    rows: np.ndarray
    scores: np.ndarray
    """[genes] how well each marks it, against its cells' types."""

    def markers(self, genes: Sequence[str]) -> str:
        order = np.argsort(-self.scores, kind="stable")[:N_MARKERS]
        return ", ".join(genes[i] for i in order if self.scores[i] > 0)


def new_groups(
    profiles: Profiles,
    counts: sparse.csr_array,
    types: np.ndarray,
    groups: np.ndarray,
    genes: Sequence[str],
    enough: float = 1.0,
) -> list[NewGroup]:
    """Those of the `groups` [cells] that differ from their cells' `types`, the largest first.

    They must have `enough` of what makes a new type.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    members, totals = to_groups(groups), counts.sum(axis=1) + 1e-6
    sizes, depths = np.bincount(groups)[:, None], np.bincount(groups, totals)[:, None]
    # At their group's mean depth, or one huge plasma cell would speak for all the B cells.
    counts = sparse.diags_array((depths / sizes)[groups, 0] / totals) @ counts
    observed, expected = observed_and_expected(profiles.shares, counts, types, groups)
    differences = np.square(np.sqrt(observed / sizes) - np.sqrt(expected / sizes))
    called = np.array([np.bincount(types[rows]).argmax() for rows in members])
    stands_for_type = _best_matches(
        called, differences.sum(1) / expected.sum(1) * sizes[:, 0], sizes
    )
    differences *= specificity(observed, expected) * (sizes >= FEWEST)
    differences /= differences.sum(1, keepdims=True) + 1e-12
    of_states = state_genes(genes)
    tested = np.argsort(-differences.max(0) * ~of_states)[: min(_TESTED_GENES, (~of_states).sum())]
    observed, expected = observed[:, tested], expected[:, tested]
    squares = group_sums(counts[:, tested].power(2), groups, len(members)).toarray()
    dispersions = profiles.dispersions[tested]
    # Donors differ a little in any genes, and types in those that tell other types apart.
    markers = np.isin(tested, profiles.best_markers(_TESTED_GENES))
    # Only a type's own cells can show how readily the platform counts its markers.
    unchecked = (profiles.folds()[np.ix_(called, tested)] > MARKER_FOLD) & stands_for_type[:, None]

    def compared(g: int, voters: np.ndarray) -> tuple[float, np.ndarray]:
        """The variance that parts it from its types, and [genes] how well each marks it."""
        others = voters & (np.arange(len(voters)) != g)
        factors = shared_factors(observed[others], expected[others])
        own, due = observed[g] / sizes[g], expected[g] / sizes[g]
        # The platform may excuse a difference but not make one.
        due = own.clip(due * factors.clip(None, 1), due * factors.clip(1))
        if others.any():
            ambient = (observed / depths)[others].min(0) * depths[g] / sizes[g]
            due = own.clip(due, due + ambient)
        group = _cluster(members[g], own, np.maximum(squares[g] / sizes[g] - own**2, own))
        noise = due + dispersions * due**2
        differ, explained = explained_variance(group, _cluster(members[g], due, noise))
        scores = np.zeros(len(genes))
        scores[tested[differ]] = explained * (specificity(own, due) * (own > due))[differ]
        trust = 1 / (1 + FEW_CELLS / len(members[g]))  # A few odd cells may have any genes.
        # The profile of a type with few cells is itself a little wrong in every gene.
        as_many = members[g][: profiles.sizes[called[g]]]
        differ, explained = explained_variance(group, _cluster(as_many, due, noise))
        counted = markers & ~(unchecked[g] & (own > due))
        return trust * explained[counted[differ]].sum(), trust * scores

    # A new group has no say in what the platform does, or its relatives would hide behind it.
    voters, found = (sizes[:, 0] >= FEWEST) & (len(tested) > 0), []
    while voters.any():
        results = {g: compared(g, voters) for g in np.flatnonzero(voters).tolist()}
        newness = {}
        for g, (explained, scores) in results.items():
            rest = sorted(own for h, (own, _) in results.items() if h != g) or [np.inf]
            strength = best(scores, len(genes))  # A group that only lacks genes is no type.
            left, marked = rest[len(rest) // 4], strength > enough * _STRONG / 2
            drift = 0 if marked else min(_BEYOND_DRIFT * left, _CLEAN_GAP)
            needed = max(_EXPLAINED, _BEYOND_OTHERS * left, drift)
            newness[g] = max(explained / needed, strength / _STRONG) * (strength > 0)
        if (strongest := max(newness.values())) <= enough:
            break
        for g in (g for g in results if newness[g] > max(enough, strongest / 2)):
            voters[g] = False
            found.append(NewGroup(members[g], results[g][1]))
    return sorted(found, key=lambda group: -len(group.rows))


def without_known(
    found: list[NewGroup],
    known: AllGenes,
    genes: np.ndarray,
    counts: sparse.csr_array,
    types: np.ndarray,
) -> list[NewGroup]:
    """Less the groups that the reference had within the same type. `counts` are on its `genes`."""
    shares, groups = known.profiles.genes(genes).shares, known.groups.genes(genes)

    def is_known(group: NewGroup) -> bool:
        markers = np.argsort(-group.scores)[: min(N_MARKERS, np.count_nonzero(group.scores))]
        sizes = np.bincount(types[group.rows], minlength=len(shares))
        usual = np.log(sizes @ shares / sizes.sum())
        seen = log_shares(counts[group.rows], 0 * group.rows)[0]
        return groups.reach(int(sizes.argmax()), markers, usual, seen)

    return [group for group in found if not is_known(group)]


def _best_matches(types: np.ndarray, distances: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[groups] true for the one of each of their `types` that is nearest to it."""
    order = np.lexsort((distances, sizes[:, 0] < FEWEST))
    return np.isin(np.arange(len(types)), order[np.unique(types[order], return_index=True)[1]])


def _cluster(rows: np.ndarray, level: np.ndarray, variance: np.ndarray) -> Cluster:
    """With the moments that the logs of such counts have, to first order."""
    mean = np.log1p(level)
    return Cluster(rows, len(rows) * np.stack([mean, mean**2 + variance / (1 + level) ** 2, level]))


def groups_that_look_new(
    known: AllGenes, query: Query, genes: Iterable[str], types: np.ndarray, called: np.ndarray
) -> pd.DataFrame:
    """A quick look at a sample. `types` [cells] are the fitted ones, and `called` their names."""
    part = max(query.measured, key=lambda each: len(each.rows))
    usable = np.flatnonzero(part.counts.present & (types[part.rows] >= 0))
    rows = thinned(usable, CELLS_TO_GROUP)
    counts, types, called = part.counts.take(rows), types[part.rows[rows]], called[part.rows[rows]]
    names, groups = list(np.array(list(genes), object)[part.genes]), small_groups(counts)
    profiles, found = known.profiles.genes(part.genes), []
    # A type that k-means has cut into pieces shows its markers better as a whole.
    if groups.any() and (found := new_groups(profiles, counts, types, groups, names, enough=0.5)):
        found = new_groups(profiles, counts, types, _joined(found, groups), names)
    records = [
        (
            round(len(group.rows) * len(usable) / len(rows)),
            pd.Series(called[group.rows]).mode()[0],
            group.markers(names),
        )
        for group in without_known(found, known, part.genes, counts, types)
    ]
    return pd.DataFrame(records, columns=["n_cells", "called", "markers"])


def note_new_groups(table: pd.DataFrame, key: str) -> None:
    n_cells, called, markers = table.iloc[0]
    logger.warning(
        "%d group(s) of cells look new: see uns[%r]['new_groups']. The largest, of about %s cells, "
        "is most often called %r but has %s. model.extend or mmidax extend adds such types.",
        *(len(table), key, f"{n_cells:,}", called, markers),
    )


def _joined(found: list[NewGroup], groups: np.ndarray) -> np.ndarray:
    """[cells] the `groups`, with those `found` that have the same markers as one."""
    scores = unit(np.array([group.scores for group in found]))
    parts = groups.max() + 1 + connected_components(scores @ scores.T > _ALIKE)[1]
    places = to_labels([group.rows for group in found], len(groups))
    return np.where(places >= 0, parts[places], groups)
