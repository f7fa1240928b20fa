"""Finding types in cells that are in memory: communities propose, and contrasts decide."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np

from mmidax.cluster.batches import without_strays
from mmidax.cluster.components import components
from mmidax.cluster.contrasts import Cluster, profiles, summarise
from mmidax.cluster.criterion import FEW_CELLS, Criterion
from mmidax.cluster.discriminant import redrawn
from mmidax.cluster.joining import Comparer, join, typical_sharpness
from mmidax.cluster.louvain import louvain
from mmidax.cluster.neighbours import shared_neighbour_graphs
from mmidax.cluster.responses import Response, reunited, shared_response
from mmidax.data.groups import Groups, to_groups, to_labels
from mmidax.preprocess.ambient import empty_droplets
from mmidax.preprocess.expression import Expression


@dataclass(frozen=True)
class Start:
    """How the first types are found."""

    method: Literal["valleys", "graph", "none"] = "valleys"
    """The graph needs the number of types. With "none" every category is open, as in the paper."""
    criterion: Criterion = field(default_factory=Criterion)
    repeats: int = 9
    """The cuts of the graph from which the most typical is taken."""
    shared_states: bool = True
    """Take a difference that recurs across lineages for a state, not a type."""

    @property
    def enabled(self) -> bool:
        return self.method != "none"


def find_types(
    cells: Expression, start: Start, rng: np.random.Generator
) -> tuple[Groups, np.ndarray]:
    """The rows of each type, largest first, and the state genes with those of any response.

    Empty droplets are a type of their own, and have no part in finding the others.
    """
    groups, state_genes = _types(cells, start, rng)
    labels = to_labels(groups, len(cells))
    if cells.counts and (empty := empty_droplets(cells.values, labels)).any():
        # They would set the depth and the typical difference that the other types are judged by.
        rest = np.flatnonzero(~empty)
        groups, state_genes = _types(cells.only(rest), start, rng)
        groups = [*(rest[rows] for rows in groups), np.flatnonzero(empty)]
    return sorted(groups, key=len, reverse=True), state_genes


def _types(cells: Expression, start: Start, rng: np.random.Generator) -> tuple[Groups, np.ndarray]:
    if cells.batches is not None:
        cells = replace(cells, kinds=_kinds(cells, start.criterion, rng))
    comparer, clusters = _clusters(cells, start.criterion, rng)

    def response() -> Response | None:
        sizes = np.array([len(cluster) for cluster in clusters])
        return shared_response(profiles(cells, clusters), sizes) if start.shared_states else None

    if found := response():
        state_genes = cells.state_genes | np.isin(np.arange(len(cells.state_genes)), found.genes)
        cells = replace(cells, state_genes=state_genes)
        responding = [(clusters[a], clusters[b]) for a, b in found.pairs]
        comparer, clusters = _clusters(cells, start.criterion, rng)
        if found := response():
            responding += [(clusters[a], clusters[b]) for a, b in found.pairs]
        clusters = reunited(clusters, responding)
    # States are joined last: a response shows only while its groups are apart, and a group that
    # still holds several types varies along every difference.
    (clusters,) = join(comparer, [clusters], partial(comparer.as_identities, set(clusters)))
    return [np.sort(cluster.rows) for cluster in clusters], cells.state_genes


def _clusters(
    cells: Expression, criterion: Criterion, rng: np.random.Generator
) -> tuple[Comparer, list[Cluster]]:
    comparer, clusters = _divided(cells, criterion, rng)
    clusters = _joined(comparer, clusters)  # An early border may have cut a type.
    parts = _part_by_batch(comparer, clusters)
    clusters = _joined(comparer, parts) if len(parts) > len(clusters) else clusters
    return comparer, without_strays(cells, clusters)


def _divided(
    cells: Expression, criterion: Criterion, rng: np.random.Generator
) -> tuple[Comparer, list[Cluster]]:
    positions = components(cells, summarise(cells, [np.arange(len(cells))]), rng)[0]
    proposed = summarise(cells, louvain(shared_neighbour_graphs([positions]), rng)[0])
    comparer = Comparer(cells, criterion, rng, positions, typical_sharpness(cells, proposed))
    return comparer, divide(comparer, _joined(comparer, proposed))


def _joined(comparer: Comparer, clusters: list[Cluster]) -> list[Cluster]:
    return join(comparer, [clusters], comparer.as_types)[0]


def _kinds(cells: Expression, criterion: Criterion, rng: np.random.Generator) -> np.ndarray:
    """[cells] types found with the batches left in, and then joined with their copies.

    Correcting first would scatter a type that only one batch has over the others.
    """
    comparer, clusters = _divided(replace(cells, batches=None), criterion, rng)
    comparer = replace(comparer, cells=cells)
    return to_labels([c.rows for c in _joined(comparer, clusters)], len(cells))


def _part_by_batch(comparer: Comparer, clusters: list[Cluster]) -> list[Cluster]:
    """Take out of each cluster the cells of a batch that aligning the batches forced into it."""
    cells, parts = comparer.cells, []
    if cells.batches is None:
        return clusters
    for whole in clusters:
        rest, others = whole, [other for other in clusters if other is not whole]
        groups = [whole.rows[group] for group in to_groups(cells.batches[whole.rows])]
        for own in summarise(cells, [rows for rows in groups if len(rows) >= FEW_CELLS]):
            without = Cluster(np.setdiff1d(rest.rows, own.rows), rest.sums - own.sums)
            if len(without) >= FEW_CELLS and comparer.are_types(own, without, others):
                parts.append(own)
                rest = without
        parts.append(rest)
    return parts


def divide(
    comparer: Comparer, clusters: list[Cluster], further: np.ndarray | None = None
) -> list[Cluster]:
    """Look into each cluster, and then into its parts, until none holds two types.

    Fine types and rare ones are invisible in the components of all cells. The clusters of one
    level of this tree are looked into together. `further` [cells] is false where one look is to do.
    """
    done: list[Cluster] = []
    while clusters:

        def beside(i: int, known: list[Cluster] = clusters + done) -> list[Cluster]:
            return known[:i] + known[i + 1 :]

        families = join(comparer, propose(comparer, clusters), comparer.as_types, beside)
        clusters = []
        for parts in families:
            goes_on = len(parts) > 1 and (further is None or further[parts[0].rows[0]])
            (clusters if goes_on else done).extend(parts)
    return done


def propose(comparer: Comparer, clusters: list[Cluster]) -> list[list[Cluster]]:
    """The communities of each cluster, in its own genes and components."""
    large = [cluster for cluster in clusters if len(cluster) > FEW_CELLS]
    points = components(comparer.cells, large, comparer.rng)
    found = list(map(redrawn, points, louvain(shared_neighbour_graphs(points), comparer.rng)))
    communities = [c.rows[own] for c, each in zip(large, found, strict=True) for own in each]
    parts, sizes = iter(summarise(comparer.cells, communities)), map(len, found)
    return [list(islice(parts, next(sizes))) if len(c) > FEW_CELLS else [c] for c in clusters]
