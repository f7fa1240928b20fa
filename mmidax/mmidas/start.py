"""What is decided before training: cells, features, first types and neighbours."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mmidax.cluster.atlas import Atlas, Found
from mmidax.cluster.discovery import find_types
from mmidax.cluster.graph_cut import cut_graph
from mmidax.cluster.labelled import spread_labels, trusted_labels, with_rare_labels
from mmidax.cluster.neighbours import neighbours_within
from mmidax.cluster.tree import resize
from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups, to_labels
from mmidax.data.survey import measure
from mmidax.engine import Progress
from mmidax.mmidas.settings import Settings
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.pca import one_thread, principal_axes, type_axes
from mmidax.preprocess.sampling import sample_and_hold_out
from mmidax.preprocess.variable_genes import candidate_genes, modelled_genes

logger = logging.getLogger(__name__)

_MOST_ROUNDS = 6
"""Each can divide every type about tenfold."""
_LEAST_PER_TYPE, _AMPLE_PER_TYPE = 40, 200


class StartingPoint(NamedTuple):
    """Arrays over the cells of the sample, unless they say otherwise."""

    rows: np.ndarray
    """Each cell's row in the data."""
    held_out: np.ndarray
    """True for the cells that reach neither the start, nor training, nor pruning."""
    labels: np.ndarray
    """The first category, or -1."""
    neighbours: np.ndarray
    """[cells, n] places in the sample."""
    columns: dict[str, np.ndarray]
    """The features that the arms see, by modality."""
    state_genes: np.ndarray
    """[the first modality's columns] true for the genes of programmes and responses."""


@dataclass
class Milestones:
    """Lets a long start go on from where it was stopped."""

    reached: dict[str, Any] = field(default_factory=dict)
    save: Callable[[dict[str, Any]], object] = id
    share: Callable[[Any], Any] = lambda result: result
    """Gives every process the leader's result."""

    def once(self, name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if name not in self.reached:
            self.reached[name] = self.share(work())
            self.save(self.reached)
        return self.reached[name]


def find_start(
    data: Mapping[str, Counts],
    given: np.ndarray,
    settings: Settings,
    batches: np.ndarray | None = None,
    state_genes: np.ndarray | None = None,
    progress: Progress | None = None,
    milestones: Milestones | None = None,
) -> StartingPoint:
    """Types start from the first modality, and from the `given` labels [all cells] >= 0.

    `state_genes` [features] marks that modality's genes that are to make no type.
    """
    (name, first), *others = data.items()
    progress = progress or Progress()
    rows, held_out = sample_and_hold_out(data, given, settings.training.sample_size, batches)
    candidates = candidate_genes(first, rows[~held_out], settings.n_genes)
    everything = first.columns(candidates)
    usable, types = first.present.copy(), np.full(len(given), -1, np.int32)
    usable[rows[held_out]] = False
    states = np.zeros(first.shape[1], bool) if state_genes is None else state_genes.copy()
    if settings.start.enabled:
        used = rows[usable[rows]]
        sample = _read(everything, used, batches, states[candidates])
        atlas = Atlas(everything, usable, batches, sample, used, [], settings.start.criterion)
        types, responsive = _first_types(atlas, settings, progress, milestones or Milestones())
        states[candidates] = responsive
        rows, held_out = _with_every_type(rows, held_out, types, settings)
        del sample, atlas

    progress.stage("Choosing genes and neighbours")
    rng, labels, seen = _generator(settings, "neighbours"), types[rows], first.present[rows]
    cells, trained = _read(everything, rows[seen], batches, states[candidates]), ~held_out[seen]
    labels[seen] = _as_many_as_asked(cells, labels[seen], settings, rng)
    chosen = modelled_genes(cells, to_groups(labels[seen]), settings.n_genes, trained)
    columns = {name: candidates[chosen]}
    columns |= {key: _features_of(other, rows[~held_out], settings) for key, other in others}

    points = _type_space(cells, chosen, labels[seen])
    neighbours = _neighbours(points, cells, labels[seen], trained)
    everyone = np.repeat(np.arange(len(rows))[:, None], neighbours.shape[1], axis=1)
    everyone[seen] = np.flatnonzero(seen)[neighbours]
    if given.max() >= 0:
        space = partial(_type_space, cells, chosen)
        labels = _with_given(points, space, labels, given[rows], seen, held_out, settings)
    return StartingPoint(rows, held_out, labels, everyone, columns, states[columns[name]])


def first_types(counts: Any, settings: Settings | None = None) -> np.ndarray:
    """[cells] the search's type for each row of a matrix, or -1 outside the cells it trains on."""
    data, labels = measure(counts), np.full(counts.shape[0], -1, np.int32)
    with one_thread():
        start = find_start({"rna": data}, labels, settings or Settings())
    labels[start.rows] = np.where(start.held_out, -1, start.labels)
    return labels


def _read(
    counts: Counts, rows: np.ndarray, batches: np.ndarray | None, state_genes: np.ndarray
) -> Expression:
    return Expression.of(
        counts.cells(rows), None if batches is None else batches[rows], state_genes
    )


def _generator(settings: Settings, stage: str) -> np.random.Generator:
    """Each stage has its own, so that a resumed start draws what an unbroken one would."""
    return np.random.default_rng([settings.seed, *stage.encode()])


def _first_types(
    atlas: Atlas, settings: Settings, progress: Progress, milestones: Milestones
) -> tuple[np.ndarray, np.ndarray]:
    """[all cells] the type of each that was looked at, and the sample's state genes."""
    sample, start, rng = atlas.sample, settings.start, _generator(settings, "sample")

    def in_sample() -> dict[str, Any]:
        if start.method == "graph" and settings.n_types:
            genes = modelled_genes(sample, [], settings.n_genes)
            points = _type_space(sample, genes, np.full(len(sample), -1))
            found = cut_graph(points, settings.n_types, start.repeats, rng), sample.state_genes
        else:
            found = find_types(sample, start, rng)
        return {"labels": to_labels(found[0], len(sample)), "state_genes": found[1]}

    deepens = start.method == "valleys" and sample.counts and atlas.usable.sum() > len(sample)
    first = milestones.once("sample", in_sample) if deepens else in_sample()
    if not deepens:
        groups = [atlas.sample_rows[rows] for rows in to_groups(first["labels"])]
        return to_labels(groups, len(atlas.usable)), first["state_genes"]
    sample = replace(sample, state_genes=first["state_genes"])
    atlas = replace(atlas, sample=sample, sample_types=to_groups(first["labels"]))
    found = atlas.first()
    for name in map("round_{}".format, range(_MOST_ROUNDS)):
        if found.settled.all():
            break

        def deepen(found: Found = found, name: str = name) -> dict[str, Any]:
            return atlas.deepen(found, _generator(settings, name), progress)._asdict()

        found = Found(**milestones.once(name, deepen))
    return found.labels, sample.state_genes


def _with_every_type(
    rows: np.ndarray, held_out: np.ndarray, types: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The sample, with more cells of the types that it holds few of."""
    groups, rng = to_groups(types), _generator(settings, "training cells")
    least = np.clip(settings.training.sample_size // len(groups), _LEAST_PER_TYPE, _AMPLE_PER_TYPE)
    inside = np.zeros(len(types), bool)
    inside[rows] = True
    extra = [
        rng.permutation(group[~inside[group]])[: max(least - inside[group].sum(), 0)]
        for group in groups
    ]
    larger = np.union1d(rows, np.concatenate(extra))
    return larger, np.isin(larger, rows[held_out])


def _as_many_as_asked(
    cells: Expression, labels: np.ndarray, settings: Settings, rng: np.random.Generator
) -> np.ndarray:
    """[cells] numbered by falling size."""
    groups = to_groups(labels)
    wanted = settings.n_types or min(len(groups), settings.max_types or len(groups))
    if settings.n_types is None and wanted < len(groups):
        logger.warning(
            "The data has about %d types, so some are joined. Raise --max-types to keep them all.",
            len(groups),
        )
    if groups and wanted != len(groups):
        groups = resize(cells, groups, wanted, rng)
    return to_labels(sorted(groups, key=len, reverse=True), len(labels))


def _type_space(cells: Expression, genes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    x, typed = cells.logged(np.arange(len(cells)), genes), labels >= 0
    if cells.batches is not None:
        known = typed if typed.any() else ~typed
        shifts = batch_shifts(x[known], labels[known], cells.batches[known], len(cells.batch_sizes))
        for rows in to_groups(cells.batches):
            x[rows] -= shifts[cells.batches[rows[0]]]
    x -= x.mean(0)
    return x @ (type_axes(x, labels, 64) if typed.any() else principal_axes(x, 30))


def _neighbours(
    points: np.ndarray, cells: Expression, labels: np.ndarray, allowed: np.ndarray
) -> np.ndarray:
    """Within a cell's type, and within its batch where that has enough of the type."""
    if (loose := labels < 0).any() and not loose.all():
        centres = np.array([points[rows].mean(0) for rows in to_groups(labels)])
        nearest = (points[loose] @ centres.T - np.square(centres).sum(1) / 2).argmax(1)
        labels = labels.copy()
        labels[loose] = nearest
    strata = [np.maximum(labels, 0)]
    if cells.batches is not None:
        strata.append(strata[0] * len(cells.batch_sizes) + cells.batches)
    return neighbours_within(points, allowed, strata)


def _features_of(measured: Counts, rows: np.ndarray, settings: Settings) -> np.ndarray:
    candidates = candidate_genes(measured, rows, settings.n_genes)
    if len(candidates) <= settings.n_genes:
        return candidates
    cells = Expression.of(measured.columns(candidates).cells(rows[measured.present[rows]]))
    return candidates[modelled_genes(cells, [], settings.n_genes)]


def _with_given(
    points: np.ndarray,
    space: Callable[[np.ndarray], np.ndarray],
    found: np.ndarray,
    given: np.ndarray,
    seen: np.ndarray,
    held_out: np.ndarray,
    settings: Settings,
) -> np.ndarray:
    """`points` are the cells `seen` in the `space` of the `found` types."""
    labels, used = np.where(held_out, -1, given).astype(np.int32), seen & ~held_out
    if settings.start.enabled and labels[used].max() >= 0:
        labels[used] = trusted_labels(points[used[seen]], labels[used])
        # With no axis of its own, a rare label would take the odd cells of the type around it.
        if ((finer := with_rare_labels(found[seen], labels[seen])) != found[seen]).any():
            points = space(finer)
        groups, room = to_groups(found[used]), settings.n_types or settings.max_types
        n_given = given.max() + 1
        n_spare = room - n_given if room else len(groups)
        labels[used] = spread_labels(points[used[seen]], labels[used], groups, n_given, n_spare)
    return labels
