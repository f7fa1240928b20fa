"""inClust as a run sees it: from opened cells to a model and its tables."""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax.data.cells import Cells
from mmidax.data.features import FeatureSpace
from mmidax.data.labels import training_labels
from mmidax.engine import Devices
from mmidax.inclust.covariates import Design, Keys, describe, expression
from mmidax.inclust.metadata import Metadata
from mmidax.inclust.model import Model
from mmidax.inclust.predictor import Predictor
from mmidax.inclust.recipe import Fit, check_fit, fit_arrays, hash_metadata
from mmidax.inclust.settings import Settings
from mmidax.preprocess.normalise import normalised
from mmidax.run.fit import Method
from mmidax.run.memory import refuse_beyond_memory
from mmidax.run.model import label_hashes, name_types

logger = logging.getLogger(__name__)

NOVEL = 0.5
"""A cell of higher novelty is counted as new."""
_N_MARKERS = 10


class Annotations(NamedTuple):
    """All that a fit reads of the cells besides their expression."""

    labels: np.ndarray
    label_names: list[str]
    design: Design
    metadata: Metadata

    def to_bytes(self) -> bytes:
        names = json.dumps([self.label_names, [asdict(column) for column in self.design]])
        return names.encode() + hash_metadata(self.labels, self.metadata)


def inclust_method(keys: Keys, settings: Settings, devices: Devices) -> Method[Model]:
    read = partial(read_annotations, keys=keys, settings=settings)
    return Method(
        Model,
        choices={"settings": asdict(settings), **asdict(keys)},
        check=lambda cells: read(cells).to_bytes(),
        fit=lambda cells, folder: fit_cells(cells, read(cells), keys, settings, devices, folder),
        comparable=on_shared_genes,
        reads_panels=True,
    )


def read_annotations(cells: Cells, keys: Keys, settings: Settings) -> Annotations:
    """Refuses at once what `fit_cells` would, so that no earlier run is touched for it."""
    design = keys.design(cells)
    metadata = keys.metadata(design, cells, settings.spatial.window)
    known = Annotations(*training_labels(cells.obs, keys.label_key), design, metadata)
    check_fit(expression(cells).counts, known.labels, metadata, settings)
    refuse_beyond_memory(_needed_bytes(settings, expression(cells).counts.shape))
    return known


def _needed_bytes(settings: Settings, shape: tuple[int, ...]) -> dict[str, float]:
    """A lower bound in float32. Each weight has a gradient and Adam's two moments."""
    a, training, genes = settings.architecture, settings.training, min(shape[1], settings.n_genes)
    weights = a.hidden * (2 * genes + a.narrow + a.latent) + 2 * a.latent * (a.narrow or a.hidden)
    cells = training.batch_size / jax.device_count()
    return {
        "training.sample_size or n_genes": 4 * min(shape[0], training.sample_size) * genes,
        "the architecture's sizes or n_genes": 16 * weights,
        "training.batch_size": 4 * cells * (3 * genes + 2 * a.hidden),
    }


def fit_cells(
    cells: Cells,
    known: Annotations,
    keys: Keys,
    settings: Settings,
    devices: Devices,
    checkpoint_folder: Path | None = None,
) -> tuple[Model, AnnData]:
    """The model, and what its `predict` would give for these cells."""
    began, modality, labels = time.monotonic(), expression(cells), known.labels
    mode = _mode(labels, modality.counts.present, settings.n_new)
    removing = f", removing {describe(known.design)}" if known.design else ""
    logger.info("Fitting inClust in %s mode%s.", mode, removing)
    if len(cells.modalities) > 1:
        logger.warning("inClust reads only the modality %r.", next(iter(cells.modalities)))
    fit = fit_arrays(
        modality.counts,
        settings,
        labels=labels,
        metadata=known.metadata,
        devices=devices,
        checkpoint_folder=checkpoint_folder,
    )
    space, found = FeatureSpace.of(modality), fit.assignment
    types = _types_table(fit, labels, known.label_names, space.names)
    n_novel = int((found.novelty[labels < 0] > NOVEL).sum())
    if mode == "semi-supervised" and n_novel > 0.15 * (labels < 0).sum():
        logger.warning(
            "%s cells look like no labelled type. --n-new gives them clusters.", f"{n_novel:,}"
        )
    summary = {
        "mode": mode,
        "n_types": len(types),
        "n_new_types": int(types["new"].sum()),
        "n_cells": len(labels),
        "n_empty_cells": int((found.cluster < 0).sum()),
        "n_labelled": int((labels >= 0).sum()),
        "n_novel_cells": n_novel,
        "n_features": len(fit.selection.genes.columns),
        "n_auxiliary": sum(x.shape[1] for x in known.metadata.auxiliary),
        "n_devices": devices.count,
        "seconds": round(time.monotonic() - began, 1),
    }
    clusters, types = types.index.to_numpy(), types.reset_index(drop=True)
    results = {"summary": summary, "types": types, "history": pd.DataFrame(fit.history)}
    hashes = label_hashes(cells.obs.index, labels, known.label_names)
    parts = settings, keys, known.design, space, fit.predictor, clusters
    model = Model(*parts, results=results, labelled_cells=hashes)
    annotated = model.describe(cells.identified_obs, found)
    if keys.adds and (place := keys.spatial_key or "spatial") in cells.obsm:  # For the report.
        annotated.obsm[place] = np.asarray(cells.obsm[place])
    return model, annotated


def on_shared_genes(model: Model, cells: Cells) -> Cells:
    """Without the genes that a panel lacks, which would pass for markers of the other cells."""
    modality, genes = expression(cells), model.predictor.genes
    if genes.shared.all():
        return cells
    logs = normalised(modality.counts, genes).columns(np.flatnonzero(genes.shared))
    shared = replace(modality, counts=logs, features=modality.features[genes.shared])
    return replace(cells, modalities={next(iter(cells.modalities)): shared})


def _mode(labels: np.ndarray, present: np.ndarray, n_new: int) -> str:
    if labels.max() < 0:
        return "unsupervised"
    if (labels[present] >= 0).all():
        return "supervised"
    return "guided" if n_new else "semi-supervised"


def _types_table(
    fit: Fit, labels: np.ndarray, label_names: list[str], features: Sequence[str]
) -> pd.DataFrame:
    """A row for each cluster that is shown, largest first, with the cluster as its index."""
    found, shown = fit.assignment, fit.predictor.clusters.shown
    sizes, n_labelled, novelty = (
        np.bincount(found.cluster + 1, weights, len(shown) + 1)[1:]
        for weights in (None, labels >= 0, np.nan_to_num(found.novelty))
    )
    clusters = np.flatnonzero(shown)[np.argsort(-sizes[shown], kind="stable")]
    markers = _markers(fit.predictor, clusters)
    columns = {
        "type": name_types(clusters, label_names),
        "new": clusters >= len(label_names),
        "n_cells": sizes[clusters],
        "n_labelled": n_labelled[clusters].astype(int),
        "novelty": (novelty / np.maximum(sizes, 1))[clusters],
        "markers": [", ".join(features[i] for i in best) for best in markers],
    }
    return pd.DataFrame(columns, clusters)


def _markers(predictor: Predictor, clusters: np.ndarray) -> list[np.ndarray]:
    """The genes that are most above the other types' mean, and above their highest."""
    prototypes = predictor.prototypes
    if prototypes is None or len(clusters) < 2:
        return [np.arange(0)] * len(clusters)
    weights = (prototypes.y[:, clusters] * prototypes.sizes[:, None]).T + 1e-9
    shared = np.flatnonzero(predictor.genes.shared)
    profiles = np.log1p(prototypes.profiles[:, shared] * predictor.genes.means[shared])
    means = weights @ profiles / weights.sum(1, keepdims=True)
    second, highest = np.sort(means, axis=0)[-2:]
    others = (means.sum(0) - means) / (len(means) - 1)
    scores = 2 * means - others - np.where(means == highest, second, highest)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :_N_MARKERS]
    return [shared[genes[score[genes] > 0]] for genes, score in zip(best, scores, strict=True)]
