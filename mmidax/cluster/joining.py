"""Joining neighbouring clusters, the most alike first, until all that remain are apart."""

import heapq
from collections.abc import Callable, Container, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, count
from typing import Literal, NamedTuple

import numpy as np

from mmidax.cluster.batches import are_copies, batch_counts, found_together, matched, share_a_batch
from mmidax.cluster.components import unit
from mmidax.cluster.contrasts import (
    Cluster,
    MarkerScores,
    is_faded,
    markers,
    profiles,
    weaker_fold,
)
from mmidax.cluster.criterion import (
    FEW_CELLS,
    N_RIVALS,
    PROGRAMME,
    SMALL_RIVAL,
    STAGE,
    Criterion,
)
from mmidax.cluster.gaps import Gap, measure_gaps
from mmidax.preprocess.expression import Expression


class Pair(NamedTuple):
    """Two clusters, and what is known of them without a look at their cells."""

    a: Cluster
    b: Cluster
    markers: MarkerScores
    distinctness: float


GapTest = Callable[[Gap, list[Cluster]], bool]
"""Whether a pair with this gap stays two. The list holds all the clusters beside them."""
Rule = Callable[[Pair], bool | GapTest]
"""Whether a pair stays two or, if that depends on their gap, how."""


@dataclass(frozen=True)
class Comparer:
    """Compares clusters of `cells`."""

    cells: Expression
    criterion: Criterion
    rng: np.random.Generator
    positions: np.ndarray | None = None
    """[cells, n] in the components of the whole data. Without them no pair is distinct."""
    typical_sharpness: float = 1.0

    def markers(self, a: Cluster, b: Cluster) -> MarkerScores:
        return markers(a, b, self.cells.state_genes)

    def gaps(self, pairs: list[Pair]) -> list[Gap]:
        return measure_gaps(self.cells, [(pair.a, pair.b) for pair in pairs], self.rng)

    def position(self, cluster: Cluster) -> np.ndarray:
        if self.positions is None:
            return np.zeros(1)
        return unit(self.positions[cluster.rows].sum(0))

    def pair(self, a: Cluster, b: Cluster) -> Pair:
        """Sharp markers and a wide angle make it distinct. Real values have only their distance."""
        found = self.markers(a, b)
        if not self.cells.counts:
            return Pair(a, b, found, float(np.linalg.norm(a.moments[0] - b.moments[0])))
        distance = 0.0
        if self.positions is not None:
            distance = np.square(self.position(a) - self.position(b)).sum()
        distance /= 1 + FEW_CELLS / min(len(a), len(b))  # A few odd cells may point anywhere.
        return Pair(a, b, found, float(found.sharpness / self.typical_sharpness * np.exp(distance)))

    def are_types(self, a: Cluster, b: Cluster, others: list[Cluster]) -> bool:
        """The rule `as_types`, for one pair."""
        test = self.as_types(pair := self.pair(a, b))
        return test(self.gaps([pair])[0], others) if callable(test) else test

    def as_types(self, pair: Pair) -> bool | GapTest:
        """Distinct with a valley or strong markers, or else parted by a clean gap."""
        (a, b, found, _), rule, counts = pair, self.criterion, self.cells.counts
        distinct = self.positions is not None and pair.distinctness > rule.distinctness
        if not self._may_part(pair) or (counts and not distinct and not self.may_differ(found)):
            return False

        def differ(gap: Gap) -> bool:
            return self._is_parted(found, gap) if counts and distinct else self._is_clean(gap)

        def beyond_batches(others: list[Cluster]) -> bool:
            if not share_a_batch(self.cells, a, b):
                return not are_copies(self.cells, a, b, others, rule)
            if not distinct or (within := matched(self.cells, a, b)) is None:
                return True
            return self.pair(*within).distinctness > rule.distinctness

        return lambda gap, others: differ(gap) and beyond_batches(others)

    def as_identities(self, found: Container[Cluster], pair: Pair) -> bool | GapTest:
        """Types, of which neither is the other with genes turned on or further along a continuum.

        `found` holds the clusters that have taken in no state. One that has is blurred by it:
        it seems less distinct than it is, so a valley is all that it must keep.
        Doublets make it vary towards every type, so it is no continuum across an empty valley.
        """
        test = self.as_types(pair)
        if not callable(test) or not self.cells.counts:
            return test
        rule, fold = self.criterion, weaker_fold(pair.a, pair.b, self.cells.state_genes)
        pure = pair.a in found and pair.b in found

        def apart(gap: Gap, others: list[Cluster]) -> bool:
            only_adds = fold ** (1 - np.clip(gap.alignment, 0, rule.alignment) ** 2) < rule.fold
            is_state = only_adds and gap.true_separation < rule.separation
            is_state |= (pure or gap.valley > rule.clean_valley / 2) and self.is_continuum(gap)
            if is_state and not is_faded(pair.a, pair.b, others):
                return False
            return test(gap, others) if pure else self._is_parted(pair.markers, gap)

        return apart

    def as_subtypes(self, pair: Pair) -> bool | GapTest:
        """Parted by a valley and by some marker, however slight beside other types' ones."""
        marked = pair.markers.strength > self.criterion.weak_markers or not self.cells.counts
        if self._may_part(pair) and marked and share_a_batch(self.cells, pair.a, pair.b):
            return lambda gap, _: self.is_valley(gap)
        return False

    def as_stages(self, pair: Pair) -> bool:
        """Told apart by some marker or by many slight differences, with or without a valley."""
        a, b, found, _ = pair
        marked = found.strength > self.criterion.weak_markers / 2 or found.explained > STAGE
        large = self.cells.counts and min(len(a), len(b)) >= FEW_CELLS
        return marked and large and self._may_part(pair) and share_a_batch(self.cells, a, b)

    def may_differ(self, found: MarkerScores) -> bool:
        """Whether there are markers, or so many small differences that a clean gap is possible."""
        # A gene that explains a share e adds about 4 e to the square of the separation.
        rule = self.criterion
        return found.strength > rule.weak_markers or 8 * found.explained > rule.separation**2

    def is_valley(self, gap: Gap) -> bool:
        rule = self.criterion
        return gap.significance > rule.significance and gap.valley < rule.valley

    def weakness(
        self, own: Cluster, rival: Cluster, gap: Gap, size_ratio: float = 1.0
    ) -> Literal["", "valley", "markers"]:
        """What a type lacks against a rival, if anything, to come back under another seed.

        `size_ratio` is the rival's cells over its own.
        """
        rule = self.criterion
        if size_ratio < SMALL_RIVAL and self.is_valley(gap):
            return ""
        if not self._is_deep(gap):
            return "valley"
        fold = partial(weaker_fold, own, rival, self.cells.state_genes)
        return "" if self._is_clean(gap) or fold() > rule.decisive_fold else "markers"

    def is_continuum(self, gap: Gap) -> bool:
        """Whether the gap is only a thin stretch along which both sides already vary."""
        rule = self.criterion
        return gap.alignment > rule.alignment and gap.true_separation < rule.separation

    def _is_parted(self, found: MarkerScores, gap: Gap) -> bool:
        rule = self.criterion
        strong = found.strength > rule.strong_markers and gap.valley < rule.valley / 2
        return strong or self.is_valley(gap)

    def _is_clean(self, gap: Gap) -> bool:
        far = gap.true_separation > self.criterion.separation or not self.cells.counts
        return far and self._is_deep(gap)

    def _is_deep(self, gap: Gap) -> bool:
        return self.is_valley(gap) and gap.valley < self.criterion.clean_valley

    def _may_part(self, pair: Pair) -> bool:
        programme = pair.markers.of_states > PROGRAMME * (pair.markers.strength + 0.01)
        return min(len(pair.a), len(pair.b)) >= self.criterion.min_cells and not programme


def typical_sharpness(cells: Expression, clusters: list[Cluster]) -> float:
    """That between the clusters of two random cells, if they are of different ones."""
    pairs = list(combinations(clusters, 2))
    sharpness = [markers(a, b, cells.state_genes).sharpness for a, b in pairs]
    return float(np.average(sharpness, weights=[len(a) * len(b) for a, b in pairs])) if pairs else 1


def join(
    comparer: Comparer,
    families: Sequence[list[Cluster]],
    rule: Rule,
    beside: Callable[[int], list[Cluster]] = lambda _: [],
) -> list[list[Cluster]]:
    """Each family's clusters after the joins. `beside` gives the clusters outside a family.

    The families go on side by side, so that the gaps which they wait for are measured together.
    """
    searches = {
        i: _joining(comparer, own, rule, partial(beside, i)) for i, own in enumerate(families)
    }
    joined = list(families)
    gaps: dict[Pair, Gap] = {}
    while searches:
        wanted = []
        for i, search in list(searches.items()):
            try:
                wanted += search.send(gaps or None)  # type: ignore[arg-type]
            except StopIteration as end:
                joined[i] = end.value
                del searches[i]
        gaps = dict(zip(wanted, comparer.gaps(wanted), strict=True))
    return joined


def _joining(
    comparer: Comparer, clusters: list[Cluster], rule: Rule, beside: Callable[[], list[Cluster]]
) -> Generator[list[Pair], dict[Pair, Gap], list[Cluster]]:
    """Yields the pairs whose gaps it needs next.

    A joined cluster is judged afresh as a whole, so near pairs cannot chain far ones.
    """
    serial = count()
    spaces = [profiles(comparer.cells, clusters)]
    if comparer.positions is not None:
        spaces.append(np.array([comparer.position(cluster) for cluster in clusters]))
    half_norms = [np.einsum("cg,cg->c", space, space) / 2 for space in spaces]
    alive: dict[int, Cluster] = dict(enumerate(clusters))
    queue: list[tuple[float, int, int, int, Pair]] = []
    seen: set[frozenset[Cluster]] = set()
    gaps: dict[Pair, Gap] = {}

    counts = None if comparer.cells.batches is None else batch_counts(comparer.cells, clusters)

    def meet_rivals(i: int) -> None:
        ways = [norms - space @ space[i] for space, norms in zip(spaces, half_norms, strict=True)]
        if counts is not None:  # Its copy in another batch may be further than its neighbours.
            ways.append(
                np.where(found_together(comparer.cells, counts[i], counts), np.inf, ways[0])
            )
        for distances in ways:
            distances[i] = np.inf
            nearest = np.argsort(distances)[:N_RIVALS]
            for j in nearest[np.isfinite(distances[nearest])].tolist():
                if (both := frozenset((alive[i], alive[j]))) not in seen:
                    seen.add(both)
                    pair = comparer.pair(alive[i], alive[j])
                    heapq.heappush(queue, (pair.distinctness, next(serial), i, j, pair))

    def is_current(i: int, j: int, pair: Pair) -> bool:
        return alive.get(i) is pair.a and alive.get(j) is pair.b

    def upcoming(first: Pair) -> list[Pair]:
        """With the later pairs that no join before their turn is likely to change."""
        wanted, busy = [first], {first.a, first.b}
        for *_, i, j, pair in sorted(queue):
            if is_current(i, j, pair) and pair not in gaps and busy.isdisjoint(pair[:2]):
                busy |= {pair.a, pair.b}
                wanted += [pair] if callable(rule(pair)) else []
        return wanted

    while True:  # A join may leave a third cluster with a rival that it has not met.
        for i in alive:
            meet_rivals(i)
        if not queue:
            return list(alive.values())
        while queue:
            _, _, i, j, pair = heapq.heappop(queue)
            if not is_current(i, j, pair):
                continue
            if callable(apart := rule(pair)):
                if pair not in gaps:
                    measured = yield (wanted := upcoming(pair))
                    gaps.update((each, measured[each]) for each in wanted)
                apart = apart(gaps.pop(pair), [*alive.values(), *beside()])
            if apart:
                continue
            alive[i] = pair.a + pair.b
            del alive[j]
            if counts is not None:
                counts[i] += counts[j]
            places = [profiles(comparer.cells, [alive[i]])[0], comparer.position(alive[i])]
            for space, half_norm, place in zip(spaces, half_norms, places, strict=False):
                space[i], half_norm[i], half_norm[j] = place, place @ place / 2, np.inf
            meet_rivals(i)
