"""From opened cells to an inClust model and its results."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax.data.cells import Cells
from mmidax.data.features import FeatureSpace
from mmidax.data.given import label_hashes
from mmidax.data.labels import training_labels
from mmidax.data.rows import select_columns
from mmidax.engine import Devices
from mmidax.inclust import findings
from mmidax.inclust.covariates import Design, describe
from mmidax.inclust.genes import normalised
from mmidax.inclust.keys import Keys, expression
from mmidax.inclust.model import Model
from mmidax.inclust.recipe import check_fit, fit_arrays
from mmidax.inclust.settings import Settings
from mmidax.inclust.side import Side
from mmidax.memory import refuse_beyond_memory

logger = logging.getLogger(__name__)


class Given(NamedTuple):
    """All that a fit reads of the cells besides their expression."""

    labels: np.ndarray
    label_names: list[str]
    design: Design
    side: Side


def read_given(cells: Cells, source: Any, keys: Keys, settings: Settings) -> Given:
    """Refuses at once what `fit_cells` would, so that no earlier run is touched for it."""
    design = keys.design(cells)
    side = keys.side(design, cells, source, settings.spatial.window)
    given = Given(*training_labels(cells.obs, keys.label_key), design, side)
    check_fit(expression(cells).measured, given.labels, side, settings)
    shape = expression(cells).measured.rows.shape
    refuse_beyond_memory(_needed_bytes(settings, shape))
    return given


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
    given: Given,
    keys: Keys,
    settings: Settings,
    devices: Devices,
    checkpoint_folder: Path | None = None,
) -> tuple[Model, AnnData]:
    """The model, and what its `predict` would give for these cells."""
    began, modality, labels = time.monotonic(), expression(cells), given.labels
    mode = findings.mode(labels, modality.measured.present, settings.n_new)
    removing = f", removing {describe(given.design)}" if given.design else ""
    logger.info("Fitting inClust in %s mode%s.", mode, removing)
    if len(cells.modalities) > 1:
        logger.warning("inClust reads only the modality %r.", next(iter(cells.modalities)))
    fit = fit_arrays(
        modality.measured,
        settings,
        labels=labels,
        side=given.side,
        devices=devices,
        checkpoint_folder=checkpoint_folder,
    )
    space = FeatureSpace.of(modality)
    types = findings.types_table(fit, labels, given.label_names, space.names)
    summary = {"mode": mode, **findings.counts(fit, types, labels)}
    summary["n_auxiliary"] = sum(x.shape[1] for x in given.side.auxiliary)
    summary |= {"n_devices": devices.count, "seconds": round(time.monotonic() - began, 1)}
    if mode == "semi-supervised" and summary["n_novel_cells"] > 0.15 * (labels < 0).sum():
        n_novel = f"{summary['n_novel_cells']:,}"
        logger.warning("%s cells look like no labelled type. --n-new gives them clusters.", n_novel)
    model = Model(
        settings,
        keys,
        given.design,
        space,
        fit.fitted,
        findings.by_size(fit),
        {"summary": summary, "types": types, "history": pd.DataFrame(fit.history)},
        label_hashes(cells.obs.index[labels >= 0], labels[labels >= 0], given.label_names),
    )
    annotated = model.describe(cells.obs, fit.assignment)
    if keys.adds and (place := keys.spatial_key or "spatial") in cells.obsm:  # For the report.
        annotated.obsm[place] = np.asarray(cells.obsm[place])
    return model, annotated


def on_shared_genes(model: Model, cells: Cells) -> Cells:
    """Without the genes that a panel lacks, which would pass for markers of the other cells."""
    modality, genes = expression(cells), model.fitted.genes
    if genes.shared.all():
        return cells
    rows = select_columns(normalised(modality.measured, genes), np.flatnonzero(genes.shared))
    measured = replace(modality.measured, rows=rows, scale="log")
    shared = replace(modality, measured=measured, features=modality.features[genes.shared])
    return replace(cells, modalities={next(iter(cells.modalities)): shared})
