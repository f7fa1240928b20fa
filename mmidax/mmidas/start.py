"""What is decided on the host before training: cells, features, first types and neighbours."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmidax.cluster.discovery import find_types, rare_types
from mmidax.cluster.labelled import spread_labels
from mmidax.cluster.neighbours import graph_types, nearest_neighbours, type_space, within_batches
from mmidax.cluster.tree import resize
from mmidax.data.groups import Groups, to_groups, to_labels
from mmidax.data.measured import Measured
from mmidax.data.rows import select_columns
from mmidax.mmidas.settings import Settings
from mmidax.preprocess.expression import Expression, read_expression
from mmidax.preprocess.pca import one_thread
from mmidax.preprocess.sampling import sample_and_hold_out
from mmidax.preprocess.variable_genes import candidate_genes, highly_variable_genes

logger = logging.getLogger(__name__)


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


def find_start(
    data: Mapping[str, Measured],
    given: np.ndarray,
    settings: Settings,
    batches: np.ndarray | None = None,
) -> StartingPoint:
    """Types start from the first modality, and from the `given` labels [all cells] >= 0."""
    rng = np.random.default_rng(settings.seed)
    (name, first), *others = data.items()
    rows, held_out = sample_and_hold_out(data, given, settings.training.sample_size, batches)
    candidates = candidate_genes(first, rows[~held_out], settings.n_genes)
    with one_thread():
        rows, held_out, labels = _first_types(
            first, candidates, rows, held_out, batches, settings, rng
        )

    seen = first.present[rows]
    cells = read_expression(first, rows[seen], candidates, batches)
    trained = np.flatnonzero(~held_out[seen])
    chosen = highly_variable_genes(
        cells[trained], to_groups(labels[seen][trained]), settings.n_genes
    )
    columns = {name: candidates[chosen]}
    columns |= {key: _features_of(other, rows[~held_out], settings) for key, other in others}

    groups = to_groups(labels[seen])
    points = type_space(replace(cells, values=cells.values[:, chosen]), groups, rng)
    near = nearest_neighbours(points, ~held_out[seen])
    if cells.batches is not None:
        near = within_batches(near, points, ~held_out[seen], cells.batches, labels[seen])
    neighbours = np.flatnonzero(seen)[near]
    alone = np.repeat(np.arange(len(rows))[:, None], neighbours.shape[1], axis=1)
    alone[seen] = neighbours

    if given.max() >= 0:
        used = seen & ~held_out
        labels = _with_given(points[trained], labels, given[rows], used, held_out, settings)
    return StartingPoint(rows, held_out, labels, alone, columns)


def _first_types(
    measured: Measured,
    columns: np.ndarray,
    rows: np.ndarray,
    held_out: np.ndarray,
    batches: np.ndarray | None,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sample's rows, held-out cells and labels, with the cells of any rarer types added."""
    labels = np.full(len(rows), -1, np.int32)
    if not settings.start.enabled:
        return rows, held_out, labels
    used = measured.present[rows] & ~held_out
    cells = read_expression(measured, rows[used], columns, batches)
    groups = _start(cells, settings, rng)
    labels[used] = to_labels(groups, len(cells))

    unseen = measured.present.copy()
    unseen[rows] = False
    room = (settings.n_types or settings.max_types) - len(groups)
    if cells.counts and room and unseen.sum() >= len(rows):
        everything, criterion = select_columns(measured.rows, columns), settings.start.criterion
        rare = rare_types(
            everything, measured.scale, unseen, cells, groups, criterion, rng, batches
        )
        for label, members in enumerate(rare[:room], len(groups)):
            rows = np.append(rows, members)
            held_out = np.append(held_out, np.zeros(len(members), bool))
            labels = np.append(labels, np.full(len(members), label, np.int32))
    return rows, held_out, labels


def _start(cells: Expression, settings: Settings, rng: np.random.Generator) -> Groups:
    if settings.start.method == "graph" and settings.n_types:
        return graph_types(cells, settings.n_types, settings.start.repeats, rng)
    groups = find_types(cells, settings.start, rng)
    if settings.n_types is None and len(groups) > settings.max_types:
        logger.warning(
            "The data has about %d types, so some are joined. Raise --max-types to keep them all.",
            len(groups),
        )
    wanted = settings.n_types or min(len(groups), settings.max_types)
    return groups if wanted == len(groups) else resize(cells, groups, wanted, rng)


def _features_of(measured: Measured, rows: np.ndarray, settings: Settings) -> np.ndarray:
    candidates = candidate_genes(measured, rows, settings.n_genes)
    if len(candidates) <= settings.n_genes:
        return candidates
    cells = read_expression(measured, rows[measured.present[rows]], candidates, None)
    return candidates[highly_variable_genes(cells, [], settings.n_genes)]


def _with_given(
    points: np.ndarray,
    found: np.ndarray,
    given: np.ndarray,
    used: np.ndarray,
    held_out: np.ndarray,
    settings: Settings,
) -> np.ndarray:
    labels = np.where(held_out, -1, given).astype(np.int32)
    if settings.start.enabled and labels[used].max() >= 0:
        n_spare = (settings.n_types or settings.max_types) - (given.max() + 1)
        groups = to_groups(found[used])
        labels[used] = spread_labels(points, labels[used], groups, given.max() + 1, n_spare)
    return labels
