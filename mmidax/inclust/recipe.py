"""A whole inClust fit on plain arrays. It needs neither AnnData nor pandas."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from mmidax.data.measured import Measured, measure
from mmidax.data.rows import as_rows, select_rows, spaced_sample
from mmidax.engine import Checkpoints, Devices, Progress
from mmidax.errors import InputError
from mmidax.inclust.clusters import Assignment, measure_clusters
from mmidax.inclust.fitted import Fitted
from mmidax.inclust.generation import Generator, fit_readout, fit_responses
from mmidax.inclust.genes import is_expression, normalised
from mmidax.inclust.network import Network
from mmidax.inclust.plan import Plan, make_plan
from mmidax.inclust.prototypes import find_prototypes
from mmidax.inclust.settings import Settings
from mmidax.inclust.side import Side
from mmidax.inclust.sources import Table
from mmidax.inclust.supply import Supply
from mmidax.inclust.training import History, train

MIN_CELLS = 20
MOST_CLUSTERS = 1000


class Fit(NamedTuple):
    """The result of `fit_arrays`."""

    fitted: Fitted
    assignment: Assignment
    """Of every cell. The first clusters are the given labels."""
    plan: Plan
    history: History


def fit_arrays(
    data: Any,
    settings: Settings | None = None,
    *,
    labels: np.ndarray | None = None,
    side: Side | None = None,
    devices: Devices | None = None,
    checkpoint_folder: str | Path | None = None,
) -> Fit:
    """Fit inClust, going on from the checkpoints in `checkpoint_folder` if there are any.

    Args:
        data: A dense or sparse matrix of cells by features, or a `Measured`.
        labels: [cells] known types from 0 up, with -1 for an unlabelled cell.
        side: The covariates to remove and the information to add.
    """
    settings, devices = settings or Settings(), devices or Devices.use()
    data = data if isinstance(data, Measured) else measure(data)
    side = side or Side.none(len(data.present))
    given = np.full(len(data.present), -1, "i4") if labels is None else np.asarray(labels, "i4")
    check_fit(data, given, side, settings)
    fingerprint = _fingerprint(data, given, side, settings) if checkpoint_folder else ""
    checkpoints = Checkpoints(checkpoint_folder, fingerprint)
    with Progress() as progress:
        progress.stage("Finding first clusters")
        extras: dict[str, Any] = (checkpoints.latest() or ({}, {}))[0]
        if not extras:
            extras["plan"] = devices.broadcast(make_plan(data, given, side, settings).to_arrays())
        plan = Plan.from_arrays(extras["plan"])
        supply = Supply(data, given, side, plan, settings)
        if "labels" not in extras:
            extras["labels"] = devices.broadcast(supply.first_labels())
            checkpoints.save(None, extras, {})
        network, history = train(supply, extras, devices, progress, checkpoints)
        progress.stage("Assigning cells")
        fitted = _measure(network, data, supply.sample, plan, settings)
        del supply  # Make room for the results of every cell.
        everything = np.ones(data.rows.shape[1], bool)
        return Fit(fitted, fitted.assign(data, side, everything, given), plan, history)


def _measure(
    network: Network, data: Measured, sample: Table, plan: Plan, settings: Settings
) -> Fitted:
    """Measure on the sample all that prediction and generation need besides the weights."""
    logs = select_rows(normalised(data, plan.genes), plan.rows)
    covariates = sparse.csr_array(sample.covariates)
    mean, unified = network.encode(as_rows(sample.values), covariates, sample.auxiliary)
    y, n_known = network.classify(unified), network.objective.n_known
    clusters, chosen = measure_clusters(unified, y, sample.labels, n_known, settings.n_new > 0)
    responses = fit_responses(unified, sample.covariates, chosen, clusters.means)
    generator = Generator(fit_readout(network, mean, logs, plan), responses)
    if settings.as_published:
        generator = generator._replace(responses=0 * responses)
    prototypes = None
    if is_expression(data.scale):
        with threadpool_limits(1):
            y[sample.labels >= 0] = np.eye(y.shape[1])[sample.labels[sample.labels >= 0]]
            prototypes = find_prototypes(logs, mean, unified, y, plan, settings.seed)
    parts = plan.genes, plan.projection, clusters, generator, prototypes
    return Fitted(network, *parts, settings.spatial.neighbours)


def check_fit(data: Measured, labels: np.ndarray, side: Side, settings: Settings) -> None:
    """Refuse data and settings that cannot be fitted together."""
    if {x.shape[0] for x in (labels, *_arrays(side))} != {len(data.present)}:
        raise InputError("The labels and all side information must have one row for each cell.")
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
    n_cells = int(data.present.sum())
    if n_cells < (needed := max(MIN_CELLS, 3 * settings.n_new)):
        raise InputError(
            f"Only {n_cells} cells have any data, and this fit needs at least {needed}. "
            "Check that cells are in rows and that the right matrix was read."
        )
    if settings.training.sample_size < needed:
        raise InputError(f"{settings.n_new} clusters need a training.sample_size of {needed}.")


def _arrays(side: Side) -> list[Any]:
    arrays = side.covariates, side.groups, *side.auxiliary, side.coordinates, side.sections
    return [x for x in arrays if x is not None]


def side_bytes(labels: np.ndarray, side: Side) -> bytes:
    """A hash of everything that a fit reads besides the expression."""
    covariates, *others = _arrays(side)
    digest = hashlib.sha256()
    for array in (labels, covariates.data, covariates.indices, covariates.indptr, *others):
        digest.update(repr(array.shape).encode() + np.asarray(array, np.float32).tobytes())
    return digest.digest()


def _fingerprint(data: Measured, labels: np.ndarray, side: Side, settings: Settings) -> str:
    some = spaced_sample(data.rows)
    digest = hashlib.sha256(repr((settings, data.scale, data.rows.shape, data.n_nonzero)).encode())
    digest.update(data.present.tobytes() + some.data.tobytes() + some.indices.tobytes())
    digest.update(side_bytes(labels, side))
    return digest.hexdigest()
