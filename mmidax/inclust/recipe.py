"""A whole inClust fit on plain arrays. It needs neither AnnData nor pandas."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.survey import measure
from mmidax.engine import Checkpoints, Devices, Progress
from mmidax.engine.local import using_devices
from mmidax.errors import InputError
from mmidax.inclust.generation import Generator, fit_readout, fit_responses
from mmidax.inclust.metadata import Metadata
from mmidax.inclust.network import Network
from mmidax.inclust.predictor import Assignment, Predictor, measure_clusters
from mmidax.inclust.prototypes import find_prototypes
from mmidax.inclust.settings import Settings
from mmidax.inclust.start import first_labels
from mmidax.inclust.training import History, train
from mmidax.inclust.training_set import Selection, TrainingSet, select_cells_and_genes
from mmidax.preprocess.normalise import Genes, normalised
from mmidax.preprocess.pca import Projection, one_thread
from mmidax.run.checks import hash_arrays, quick_fingerprint, require_cells

MOST_CLUSTERS = 1000


class Fit(NamedTuple):
    """The result of `fit_arrays`."""

    predictor: Predictor
    assignment: Assignment
    """Of every cell. The first clusters are the given labels."""
    selection: Selection
    history: History


def fit_arrays(
    data: Any,
    settings: Settings | None = None,
    *,
    labels: np.ndarray | None = None,
    metadata: Metadata | None = None,
    devices: Devices | None = None,
    checkpoint_folder: str | Path | None = None,
) -> Fit:
    """Fit inClust, going on from the checkpoints in `checkpoint_folder` if there are any.

    Args:
        data: A dense or sparse matrix of cells by features, or a `Counts`.
        labels: [cells] known types from 0 up, with -1 for an unlabelled cell.
        metadata: The covariates to remove and the information to add.
    """
    settings, devices = settings or Settings(), devices or Devices.use()
    data = data if isinstance(data, Counts) else measure(data)
    metadata = metadata or Metadata.none(len(data.present))
    given = np.full(len(data.present), -1, "i4") if labels is None else np.asarray(labels, "i4")
    check_fit(data, given, metadata, settings)
    choices = settings, hash_metadata(given, metadata)
    fingerprint = quick_fingerprint({"": data}, *choices) if checkpoint_folder else ""
    checkpoints = Checkpoints(checkpoint_folder, fingerprint)
    with Progress() as progress, using_devices(devices.mesh.local_devices):
        progress.stage("Finding first clusters")
        extras: dict[str, Any] = (checkpoints.latest() or ({}, {}))[0]
        if saved := extras.get("selection"):
            genes, projection = Genes(**saved["genes"]), Projection(**saved["projection"])
            selection = Selection(**saved | {"genes": genes, "projection": projection})
        else:
            selection = devices.broadcast(select_cells_and_genes(data, given, metadata, settings))
        training_set = TrainingSet(data, given, metadata, selection, settings)
        if not extras:
            with one_thread():
                labels = devices.broadcast(first_labels(training_set))
            checkpoints.save(None, extras := {"selection": selection, "labels": labels}, {})
        network, history = train(training_set, extras, devices, progress, checkpoints)
        progress.stage("Assigning cells")
        predictor = _measure(network, training_set)
        del training_set  # Make room for the results of every cell.
        assignment = predictor.assign(data, metadata, np.ones(data.shape[1], bool), given)
        return Fit(predictor, assignment, selection, history)


def _measure(network: Network, sample: TrainingSet) -> Predictor:
    """Measure on the sample all that prediction and generation need besides the weights."""
    selection, settings, labels = sample.selection, sample.settings, sample.labels
    logs = normalised(sample.data, selection.genes).cells(selection.rows)
    cells = sample.values, sample.covariates, sample.auxiliary[selection.rows]
    mean, unified = network.encode(cells, np.ones(sample.values.shape[1], bool))
    y, n_known = network.classify(unified), network.objective.n_known
    clusters, chosen = measure_clusters(unified, y, labels, n_known, settings.n_new > 0)
    responses = fit_responses(unified, sample.covariates, chosen, clusters.means)
    responses *= not settings.as_published  # The paper has one E for all types.
    generator, prototypes = Generator(fit_readout(network, mean, logs, selection), responses), None
    if sample.data.is_expression:
        with one_thread():
            y[labels >= 0] = np.eye(y.shape[1])[labels[labels >= 0]]
            prototypes = find_prototypes(logs, mean, unified, y, selection, settings.seed)
    parts = selection.genes, selection.projection, clusters, generator, prototypes
    return Predictor(network, *parts, settings.spatial.neighbours)


def check_fit(data: Counts, labels: np.ndarray, metadata: Metadata, settings: Settings) -> None:
    """Refuse data and settings that cannot be fitted together."""
    if {x.shape[0] for x in (labels, *jax.tree.leaves(metadata))} != {len(data.present)}:
        raise InputError("The labels and all metadata must have one row for each cell.")
    if labels.max() < 0 and not settings.n_new:
        raise InputError(
            "With no labels, inClust needs the number of clusters. Give --n-new, or --label-key."
        )
    if labels.max() >= 0 and labels[data.present].max(initial=-1) < 0:
        raise InputError("Every labelled cell is empty. Check the matrix, or choose another.")
    if (n_clusters := int(labels.max()) + 1 + settings.n_new) > MOST_CLUSTERS:
        raise InputError(
            f"The labels and --n-new come to {n_clusters:,} clusters, and at most "
            f"{MOST_CLUSTERS:,} are possible. Check that the column holds cell types."
        )
    if settings.training.sample_size < (needed := require_cells(data, settings.n_new)):
        raise InputError(f"{settings.n_new} clusters need a training.sample_size of {needed}.")


def hash_metadata(labels: np.ndarray, metadata: Metadata) -> bytes:
    """A hash of everything that a fit reads besides the expression."""
    covariates, *others = jax.tree.leaves(metadata)
    return hash_arrays([labels, covariates.data, covariates.indices, covariates.indptr, *others])
