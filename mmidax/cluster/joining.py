"""Joining neighbouring clusters, the most alike first, until all that remain are apart."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations, count

import numpy as np

from mmidax.cluster.batches import are_copies, batch_counts, found_together, share_a_batch
from mmidax.cluster.contrasts import Cluster, Markers, markers, profiles
from mmidax.cluster.criterion import FEW_CELLS, N_RIVALS, PROGRAMME, Criterion
from mmidax.cluster.gaps import Gap, measure_gap
from mmidax.cluster.neighbours import unit
from mmidax.preprocess.expression import Expression

Apart = Callable[[Cluster, Cluster, list[Cluster]], bool]
"""Whether the first two stay two. The list holds all the clusters beside them."""


@dataclass(frozen=True)
class Judge:
    """Compares clusters of `cells`."""

    cells: Expression
    criterion: Criterion
    rng: np.random.Generator
    positions: np.ndarray | None = None
    """[cells, n] in the components of the whole data. Without them no pair is distinct."""
    typical_sharpness: float = 1.0

    def markers(self, a: Cluster, b: Cluster) -> Markers:
        return markers(a, b, self.cells.state_genes)

    def gap(self, a: Cluster, b: Cluster) -> Gap:
        return measure_gap(self.cells, a, b, self.rng)

    def position(self, cluster: Cluster) -> np.ndarray:
        if self.positions is None:
            return np.zeros(1)
        return unit(self.positions[cluster.rows].sum(0))

    def distinctness(self, a: Cluster, b: Cluster) -> float:
        """Sharp markers and a wide angle each raise it. Real values have only their distance."""
        if not self.cells.counts:
            return float(np.linalg.norm(a.moments[0] - b.moments[0]))
        distance = np.square(self.position(a) - self.position(b)).sum()
        distance /= 1 + FEW_CELLS / min(len(a), len(b))  # A few odd cells may point anywhere.
        return float(self.markers(a, b).sharpness / self.typical_sharpness * np.exp(distance))

    def are_types(self, a: Cluster, b: Cluster, others: list[Cluster]) -> bool:
        """Distinct with a valley or strong markers, or else parted by a clean gap."""
        rule, found = self.criterion, self.markers(a, b)
        if min(len(a), len(b)) < rule.min_cells or self._is_state(found):
            return False
        if not self._differ(a, b, found):
            return False
        return share_a_batch(self.cells, a, b) or not are_copies(self.cells, a, b, others, rule)

    def _differ(self, a: Cluster, b: Cluster, found: Markers) -> bool:
        rule = self.criterion
        if not self.cells.counts:
            gap = self.gap(a, b)
            return self.is_valley(gap) and gap.valley < rule.clean_valley
        if self.positions is not None and self.distinctness(a, b) > rule.distinctness:
            gap = self.gap(a, b)
            strong = found.strength > rule.strong_markers and gap.valley < rule.valley / 2
            return strong or self.is_valley(gap)
        if not self.may_differ(found):
            return False
        gap = self.gap(a, b)
        clean = gap.valley < rule.clean_valley and gap.true_separation > rule.separation
        return clean and self.is_valley(gap)

    def are_subtypes(self, a: Cluster, b: Cluster, others: list[Cluster]) -> bool:
        """Parted by a valley and by some marker, however slight beside other types' ones."""
        rule, found = self.criterion, self.markers(a, b)
        if min(len(a), len(b)) < rule.min_cells or self._is_state(found):
            return False
        marked = found.strength > rule.weak_markers or not self.cells.counts
        return marked and share_a_batch(self.cells, a, b) and self.is_valley(self.gap(a, b))

    def may_differ(self, found: Markers) -> bool:
        """Whether there are markers, or so many small differences that a clean gap is possible."""
        # A gene that explains a share e adds about 4 e to the square of the separation.
        rule = self.criterion
        return found.strength > rule.weak_markers or 8 * found.explained > rule.separation**2

    def is_valley(self, gap: Gap) -> bool:
        rule = self.criterion
        return gap.significance > rule.significance and gap.valley < rule.valley

    def _is_state(self, found: Markers) -> bool:
        return found.of_states > PROGRAMME * (found.strength + 0.01)


def typical_sharpness(cells: Expression, clusters: list[Cluster]) -> float:
    """That between the clusters of two random cells, if they are of different ones."""
    pairs = list(combinations(clusters, 2))
    sharpness = [markers(a, b, cells.state_genes).sharpness for a, b in pairs]
    return float(np.average(sharpness, weights=[len(a) * len(b) for a, b in pairs])) if pairs else 1


def join(
    judge: Judge, clusters: list[Cluster], apart: Apart, beside: Sequence[Cluster] = ()
) -> list[Cluster]:
    """A joined cluster is judged afresh as a whole, so near pairs cannot chain far ones."""
    serial = count()
    spaces = [profiles(judge.cells, clusters)]
    if judge.positions is not None:
        spaces.append(np.array([judge.position(cluster) for cluster in clusters]))
    half_norms = [np.einsum("cg,cg->c", space, space) / 2 for space in spaces]
    alive: dict[int, Cluster] = dict(enumerate(clusters))
    queue: list[tuple[float, int, int, int, Cluster, Cluster]] = []
    seen: set[frozenset[Cluster]] = set()

    counts = None if judge.cells.batches is None else batch_counts(judge.cells, clusters)

    def meet_rivals(i: int) -> None:
        ways = [norms - space @ space[i] for space, norms in zip(spaces, half_norms, strict=True)]
        if counts is not None:  # Its copy in another batch may be further than its neighbours.
            ways.append(np.where(found_together(judge.cells, counts[i], counts), np.inf, ways[0]))
        for distances in ways:
            distances[i] = np.inf
            nearest = np.argsort(distances)[:N_RIVALS]
            for j in nearest[np.isfinite(distances[nearest])].tolist():
                if (pair := frozenset((alive[i], alive[j]))) not in seen:
                    seen.add(pair)
                    score = judge.distinctness(alive[i], alive[j])
                    heapq.heappush(queue, (score, next(serial), i, j, alive[i], alive[j]))

    while True:  # A join may leave a third cluster with a rival that it has not met.
        for i in alive:
            meet_rivals(i)
        if not queue:
            return list(alive.values())
        while queue:
            _, _, i, j, a, b = heapq.heappop(queue)
            current = alive.get(i) is a and alive.get(j) is b
            if not current or apart(a, b, [*alive.values(), *beside]):
                continue
            alive[i] = a + b
            del alive[j]
            if counts is not None:
                counts[i] += counts[j]
            places = [profiles(judge.cells, [alive[i]])[0], judge.position(alive[i])]
            for space, half_norm, place in zip(spaces, half_norms, places, strict=False):
                space[i], half_norm[i], half_norm[j] = place, place @ place / 2, np.inf
            meet_rivals(i)
