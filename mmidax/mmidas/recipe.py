"""A whole fit on plain arrays. It needs neither AnnData nor pandas."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.groups import group_sizes
from mmidax.data.survey import measure
from mmidax.engine import Checkpoints, Devices, Progress
from mmidax.engine.local import using_devices
from mmidax.engine.resident import keeping_cells
from mmidax.errors import InputError
from mmidax.mmidas.all_genes import AllGenes, fit_all_genes
from mmidax.mmidas.augmenters import choose_augmenters, train_generator
from mmidax.mmidas.calibrating import calibrated
from mmidax.mmidas.consensus import held_out_agreement, view_agreement
from mmidax.mmidas.evidence import Layout, type_layout
from mmidax.mmidas.initialise import build_network, choose_likelihood, feature_spread
from mmidax.mmidas.network import Assignment, Network
from mmidax.mmidas.objective import Augmenter
from mmidax.mmidas.panels import on_shared_genes
from mmidax.mmidas.parts import Parts
from mmidax.mmidas.pruning import Agreement
from mmidax.mmidas.settings import OPEN_CATEGORIES, Settings
from mmidax.mmidas.start import Milestones, StartingPoint, find_start
from mmidax.mmidas.state_axes import technical_genes
from mmidax.mmidas.trained_axes import trained_axes
from mmidax.mmidas.training import Record, Stages
from mmidax.mmidas.training_set import TrainingSet
from mmidax.nn.layers import Tree
from mmidax.preprocess.pca import one_thread
from mmidax.preprocess.programmes import state_genes
from mmidax.run.checks import MIN_CELLS, hash_arrays, quick_fingerprint, require_cells


class Fit(NamedTuple):
    """The result of `fit_arrays`."""

    network: Network
    categories: np.ndarray
    """[types] the network's category for each type, by falling size."""
    assignment: Assignment
    """Of every cell, in the network's categories."""
    start: StartingPoint
    record: Record
    held_out: Agreement
    across_views: Agreement
    layout: Layout
    spreads: dict[str, np.ndarray]
    """Each feature's standard deviation on the scale that the network decodes to."""
    generators: dict[str, Tree]
    """The GAN augmenters, if there are any."""
    flags: np.ndarray
    """[types] one of `FLAGS`, or an empty string."""
    all_genes: AllGenes | None
    """The types on every gene of the first modality, if that is expression."""
    all_columns: np.ndarray
    """Those genes."""


def fit_arrays(
    data: Any,
    settings: Settings | None = None,
    *,
    labels: np.ndarray | None = None,
    batches: np.ndarray | None = None,
    genes: Sequence[str] | None = None,
    start: StartingPoint | None = None,
    devices: Devices | None = None,
    checkpoint_folder: str | Path | None = None,
    **own_parts: Any,
) -> Fit:
    """Fit MMIDAS, going on from the checkpoints in `checkpoint_folder` if there are any.

    Args:
        data: A dense or sparse matrix of cells by features, or a `Counts`, or a mapping from
            modalities to those. Types start from the first modality.
        labels: [cells] known categories from 0 up, with -1 for an unlabelled cell.
        batches: [cells] each cell's batch from 0 up, if batches are to be taken out.
        genes: The first modality's names, by which the cell cycle and the like are known.
        start: The start of an earlier fit to the same data, to use in place of a new one.
        own_parts: An `augmenter`, `encoder` or other of the `Parts`, in place of the settings'.
    """
    settings, devices = settings or Settings(), devices or Devices.use()
    data = data if isinstance(data, Mapping) else {"rna": data}
    data = {name: x if isinstance(x, Counts) else measure(x) for name, x in data.items()}
    first = next(iter(data.values()))
    given = np.full(len(first.present), -1, np.int32) if labels is None else labels.astype(np.int32)
    check_fit(data, given, settings)
    parts = Parts(**own_parts)
    parts.check()
    augmenter = parts.augmenter
    if batches is not None:
        batches = np.asarray(batches, np.int32)
        if batches.shape != given.shape or batches.min() < 0:
            raise InputError("The batches must be one number from 0 up for each cell.")
    programmes = None if genes is None else state_genes(genes)
    choices = settings, parts.names(), hash_arrays([given, batches, programmes])
    fingerprint = quick_fingerprint(data, *choices) if checkpoint_folder else ""
    checkpoints = Checkpoints(checkpoint_folder, fingerprint)
    latest: tuple[dict[str, Any], dict[str, Any]] = checkpoints.latest() or ({}, {})
    extras, saved = latest
    with Progress() as progress, using_devices(devices.mesh.local_devices), keeping_cells():
        if "start" not in extras:
            progress.stage("Searching for types")
            steps = Milestones(extras, lambda d: checkpoints.save(None, d, {}), devices.broadcast)
            with one_thread():
                start = start or _start_on_shared_genes(
                    data, given, settings, batches, programmes, progress, steps
                )
            extras = {"start": devices.broadcast(start)._asdict()}
            checkpoints.save(None, extras, {})
        start = StartingPoint(**extras["start"])
        near = augmenter is not None or settings.augmenter == "neighbour"
        with closing(
            TrainingSet(data, given, start, settings, devices, near, batches)
        ) as training_set:
            network = build_network(training_set, settings, parts)
            network = replace(network, variables=devices.broadcast(network.variables))
            if augmenter is None and settings.augmenter == "gan" and "generators" not in extras:
                extras["generators"] = {
                    name: train_generator(name, network, training_set, settings, progress)
                    for name in data
                }
                checkpoints.save(None, extras, {})
            generators = extras.get("generators", {})
            augmenters = choose_augmenters(network, settings, generators, augmenter)
            record = Record(**saved) if saved else Record(network.variables.active.tolist())
            stages = Stages(
                network,
                training_set,
                augmenters,
                settings,
                record,
                progress,
                checkpoints,
                extras,
                parts,
            )
            with checkpoints:
                network = stages.run(resuming=bool(saved))
        columns = next(iter(start.columns.values()))
        technical = {} if genes is None else technical_genes(np.asarray(genes)[columns])
        return _finish(
            network, training_set, first, augmenters, record, generators, progress, technical
        )


def _start_on_shared_genes(
    data: Mapping[str, Counts],
    given: np.ndarray,
    settings: Settings,
    batches: np.ndarray | None,
    programmes: np.ndarray | None,
    *watchers: Any,
) -> StartingPoint:
    data, shared = on_shared_genes(data, batches)
    programmes = None if programmes is None else programmes[next(iter(shared.values()))]
    start = find_start(data, given, settings, batches, programmes, *watchers)
    return start._replace(columns={name: shared[name][own] for name, own in start.columns.items()})


def _finish(
    network: Network,
    training_set: TrainingSet,
    whole: Counts,
    augmenters: Mapping[str, Augmenter | None],
    record: Record,
    generators: dict[str, Tree],
    progress: Progress,
    technical: Mapping[str, np.ndarray],
) -> Fit:
    progress.stage("Calibrating confidence")
    seed, n_categories = training_set.settings.seed, len(network.variables.active)
    held_out = held_out_agreement(network, training_set)
    across_views = view_agreement(network, training_set, augmenters, jax.random.key(seed))
    spreads = {name: feature_spread(training_set, name) for name in training_set.data}
    network, flags = calibrated(network, training_set, technical.get("mitochondrial"))
    progress.stage("Assigning cells")
    del training_set.sample  # Make room for the results of every cell.
    assignment = network.assign(
        training_set.data, fixed=training_set.given, batches=training_set.batches
    )
    sizes = group_sizes(assignment.category, n_categories)
    categories = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    types = places(categories, n_categories)[assignment.category]
    start, trusted = training_set.start, types.copy()
    given = training_set.given[start.rows]
    trusted[start.rows[(given >= 0) & (start.labels >= 0) & (start.labels != given)]] = -1
    progress.stage("Testing the types and their programmes")
    with one_thread(), ThreadPoolExecutor(1) as aside:  # The host is idle while the devices test.
        all_genes = aside.submit(fit_all_genes, whole, trusted, training_set.batches)
        axes = aside.submit(trained_axes, network, training_set, assignment, technical)
        layout = type_layout(network, training_set, types, len(categories))
        state_axes = training_set.devices.broadcast(axes.result())
    network = replace(network, variables=network.variables._replace(state_axes=state_axes))
    return Fit(
        network,
        categories,
        network.turned(assignment),
        training_set.start,
        record,
        held_out,
        across_views,
        layout,
        spreads,
        generators,
        flags[categories],
        *all_genes.result(),
    )


def places(categories: np.ndarray, n_categories: int) -> np.ndarray:
    """A table from category to type, which gives -1 for an unused category and for -1."""
    table = np.full(n_categories + 1, -1)
    table[categories] = np.arange(len(categories))
    return table


def check_fit(data: Mapping[str, Counts], given: np.ndarray, settings: Settings) -> None:
    """Refuse data and settings that cannot be fitted together."""
    first = next(iter(data.values()))
    choose_likelihood(settings, first.scale)
    require_cells(first, settings.n_types or 0)
    if {len(m.present) for m in data.values()} != {len(given)}:
        raise InputError("Every modality, and the labels, must have one row for each cell.")
    leader = next(iter(data))
    for name, other in data.items():
        if (n_shared := int((other.present & first.present).sum())) < MIN_CELLS:
            raise InputError(
                f"Only {n_shared} cells have both {name!r} and {leader!r}, too few to compare "
                "them. Name the cells alike in every modality, or fit one modality alone."
            )
    if given.max() >= 0 and given[first.present].max() < 0:
        raise InputError(
            f"No labelled cell has any {leader!r} data, which types start from. "
            "Label some that do, or leave out --label-key."
        )
    # Without a limit, a column of barcodes or measurements would pass for labels.
    most_labels = max(OPEN_CATEGORIES, len(given) // 20 * settings.start.enabled)
    if given.max() >= (capacity := settings.n_types or settings.max_types or most_labels):
        raise InputError(
            f"There are {given.max() + 1} different labels, but room for only {capacity} types. "
            "Raise --max-types, or check that the column holds cell types."
        )
