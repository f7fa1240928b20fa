"""From opened cells to a model and its results."""

import time
from pathlib import Path

import numpy as np
from anndata import AnnData

from mmidax.data.cells import Cells
from mmidax.data.features import FeatureSpace
from mmidax.data.given import label_hashes
from mmidax.data.labels import training_labels
from mmidax.data.names import examples
from mmidax.engine import Devices
from mmidax.errors import InputError
from mmidax.memory import refuse_beyond_memory
from mmidax.mmidas.batches import Batches, read_batches
from mmidax.mmidas.findings import findings, name_types
from mmidax.mmidas.footprint import needed_bytes
from mmidax.mmidas.model import Model
from mmidax.mmidas.objective import Augmenter
from mmidax.mmidas.recipe import check_fit, fit_arrays
from mmidax.mmidas.settings import Settings


def check_cells(
    cells: Cells, settings: Settings, label_key: str | None, batch_key: str | None = None
) -> None:
    """Refuse at once what `fit_cells` would refuse, so that no earlier run is touched for it."""
    first = next(iter(cells.modalities.values()))
    if settings.likelihood in ("nb", "zinb") and first.counts_layers:
        raise InputError(
            f"The {settings.likelihood} likelihood needs counts, but the values are on the "
            f"{first.measured.scale} scale. Use --layer with {examples(first.counts_layers)}."
        )
    data = {name: modality.measured for name, modality in cells.modalities.items()}
    check_fit(data, training_labels(cells.obs, label_key)[0], settings)
    if batch_key is not None and batch_key == label_key:
        raise InputError(f"The column {batch_key!r} cannot hold both the types and the batches.")
    shapes = [measured.rows.shape for measured in data.values()]
    refuse_beyond_memory(needed_bytes(settings, shapes, len(_batches(cells, batch_key)[1].names)))


def fit_cells(
    cells: Cells,
    settings: Settings,
    devices: Devices,
    *,
    label_key: str | None = None,
    batch_key: str | None = None,
    augmenter: Augmenter | None = None,
    checkpoint_folder: Path | None = None,
) -> tuple[Model, AnnData]:
    """The model, and what its `predict` would give for these cells."""
    began = time.monotonic()
    check_cells(cells, settings, label_key, batch_key)
    codes, label_names = training_labels(cells.obs, label_key)
    batch_codes, batches = _batches(cells, batch_key)
    fit = fit_arrays(
        {name: modality.measured for name, modality in cells.modalities.items()},
        settings,
        labels=codes,
        batches=batch_codes,
        augmenter=augmenter,
        devices=devices,
        checkpoint_folder=checkpoint_folder,
    )
    names, labelled = name_types(fit.categories, label_names), codes >= 0
    model = Model(
        settings,
        fit.network,
        {name: FeatureSpace.of(m, fit.plan.columns[name]) for name, m in cells.modalities.items()},
        fit.categories,
        findings(fit, names, devices.count, time.monotonic() - began),
        fit.spreads,
        fit.generators,
        label_key,
        label_hashes(cells.obs.index[labelled], codes[labelled], label_names),
        batches,
        fit.type_means,
    )
    return model, model.describe(cells.obs, fit.assignment)


def _batches(cells: Cells, key: str | None) -> tuple[np.ndarray | None, Batches]:
    if key is None:
        return None, Batches()
    codes, names = read_batches(cells.obs, key)
    return codes, Batches(key, tuple(names))
