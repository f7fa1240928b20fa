"""MMIDAS as a run sees it: from opened cells to a model and its tables."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax.cluster.tree import branches, count_classes
from mmidax.data.cells import Cells
from mmidax.data.features import FeatureSpace
from mmidax.data.labels import read_labels, training_labels
from mmidax.data.names import examples
from mmidax.engine import Devices
from mmidax.errors import InputError
from mmidax.mmidas.batches import Batches, confined_types, note_confounding, read_batches
from mmidax.mmidas.disputes import disputed_labels
from mmidax.mmidas.model import Model
from mmidax.mmidas.parts import BUILT_IN, Parts
from mmidax.mmidas.recipe import Fit, check_fit, fit_arrays, places
from mmidax.mmidas.settings import OPEN_CATEGORIES, Settings, to_dict
from mmidax.run.fit import Method
from mmidax.run.memory import refuse_beyond_memory
from mmidax.run.model import label_hashes, name_types

_FLOAT = 4


def mmidas_method(
    settings: Settings,
    devices: Devices,
    label_key: str | None,
    batch_key: str | None,
    parts: Parts,
) -> Method[Model]:
    keys = {"label_key": label_key, "batch_key": batch_key}
    parts.check()
    return Method(
        Model,
        choices={"settings": to_dict(settings), "augmenter": None, **keys, **parts.names()},
        check=lambda cells: check_cells(cells, settings, label_key, batch_key),
        fit=lambda cells, folder: fit_cells(
            cells, settings, devices, **keys, parts=parts, checkpoint_folder=folder
        ),
        parts=parts.given(),
    )


def check_cells(
    cells: Cells, settings: Settings, label_key: str | None, batch_key: str | None = None
) -> bytes:
    """Refuse at once what `fit_cells` would refuse, so that no earlier run is touched for it."""
    first = next(iter(cells.modalities.values()))
    if settings.likelihood in ("nb", "zinb") and first.counts_layers:
        raise InputError(
            f"The {settings.likelihood} likelihood needs counts, but the values are on the "
            f"{first.counts.scale} scale. Use --layer with {examples(first.counts_layers)}."
        )
    data = {name: modality.counts for name, modality in cells.modalities.items()}
    check_fit(data, training_labels(cells.obs, label_key)[0], settings)
    if batch_key is not None and batch_key == label_key:
        raise InputError(f"The column {batch_key!r} cannot hold both the types and the batches.")
    shapes = [measured.shape for measured in data.values()]
    refuse_beyond_memory(_needed_bytes(settings, shapes, len(_batches(cells, batch_key)[1].names)))
    return _columns(cells, label_key, batch_key)


def fit_cells(
    cells: Cells,
    settings: Settings,
    devices: Devices,
    *,
    label_key: str | None = None,
    batch_key: str | None = None,
    parts: Parts = BUILT_IN,
    checkpoint_folder: Path | None = None,
) -> tuple[Model, AnnData]:
    """The model, and what its `predict` would give for these cells."""
    began = time.monotonic()
    check_cells(cells, settings, label_key, batch_key)
    codes, label_names = training_labels(cells.obs, label_key)
    batch_codes, batches = _batches(cells, batch_key)
    fit = fit_arrays(
        {name: modality.counts for name, modality in cells.modalities.items()},
        settings,
        labels=codes,
        batches=batch_codes,
        genes=next(iter(cells.modalities.values())).features,
        devices=devices,
        checkpoint_folder=checkpoint_folder,
        **parts.given(),
    )
    names = name_types(fit.categories, label_names)
    first = next(iter(cells.modalities.values()))
    genes = [] if fit.all_genes is None else map(str, first.features[fit.all_columns])
    to_type = places(fit.categories, len(fit.network.variables.active))
    confined = confined_types(cells.obs, to_type[fit.assignment.category], batch_key)
    results = _results(fit, settings, names, confined, devices.count, time.monotonic() - began)
    by_category = np.array([*names, ""], object)[to_type]
    disputed = disputed_labels(cells.obs.index, codes, fit.assignment.probabilities, by_category)
    model = Model(
        settings,
        fit.network,
        {name: FeatureSpace.of(m, fit.start.columns[name]) for name, m in cells.modalities.items()},
        fit.categories,
        fit.spreads,
        fit.generators,
        label_key,
        batches,
        fit.layout.subtypes,
        all_genes=fit.all_genes,
        gene_ids={gene: first.ids.get(gene, "") for gene in genes},
        disputed_labels=disputed,
        results=results,
        labelled_cells=label_hashes(cells.obs.index, codes, label_names),
    )
    described = model.describe(cells.identified_obs, fit.assignment)
    if len(disputed):
        described.uns[Model.KEY]["disputed_labels"] = disputed
    note_confounding(cells.obs, fit.assignment.category, batch_key)
    return model, described


def _batches(cells: Cells, key: str | None) -> tuple[np.ndarray | None, Batches]:
    if key is None:
        return None, Batches()
    codes, names = read_batches(cells.obs, key)
    return codes, Batches(key, tuple(names))


def _columns(cells: Cells, label_key: str | None, batch_key: str | None) -> bytes:
    """Each cell's label and batch."""
    columns = []
    if label_key is not None:
        columns.append(read_labels(cells.obs, label_key))
    if batch_key is not None:
        columns.append(read_batches(cells.obs, batch_key))
    return b"".join(
        json.dumps(names).encode() + codes.astype("<i4").tobytes() for codes, names in columns
    )


def _results(
    fit: Fit,
    settings: Settings,
    names: list[str],
    confined: list[str],
    n_devices: int,
    seconds: float,
) -> dict[str, Any]:
    """Everything for `uns` but the settings."""
    categories, record, layout = fit.categories, fit.record, fit.layout
    chosen = fit.assignment.category
    sizes, consensus = np.bincount(chosen[chosen >= 0])[categories], np.array(record.consensus)
    disputed = consensus[categories] < settings.pruning.bar(len(fit.network.modalities))
    types = {
        "type": names,
        "class": branches(layout.tree, count_classes(layout.tree), sizes),
        "n_cells": sizes,
        "supported": layout.apart & ~disputed,
        "flag": fit.flags,
        "confined_to": confined,
        "consensus": consensus[categories],
        "n_held_out": np.array(record.n_checked)[categories],
        "nearest": np.array([*names, ""])[layout.nearest],
        "separation": layout.separation,
        "valley": layout.valley,
    }
    summary = {
        "n_types": len(names),
        "n_supported": int(np.count_nonzero(types["supported"])),
        "n_classes": count_classes(layout.tree),
        "n_subtypes": len(names) + len(layout.subtypes.parents),
        "n_cells": len(chosen),
        "n_empty_cells": int((chosen < 0).sum()),
        "n_held_out": int(fit.start.held_out.sum()),
        "consensus": fit.held_out.overall,
        "view_consensus": fit.across_views.overall,
        "n_devices": n_devices,
        "seconds": round(seconds, 1),
    }
    return {
        "summary": summary,
        "types": pd.DataFrame(types),
        "tree": layout.tree,
        "gaps": layout.gaps,
        "consensus_matrix": fit.held_out.matrix[np.ix_(categories, categories)],
        "pruning": pd.DataFrame(record.path),
        "history": pd.DataFrame(record.history),
    }


def _needed_bytes(
    settings: Settings, shapes: Sequence[tuple[int, ...]], n_batches: int
) -> dict[str, float]:
    """By the settings that each part grows with, for modalities of `shapes` (cells, features)."""
    categories = settings.n_types or (
        1 if settings.start.enabled else settings.max_types or OPEN_CATEGORIES
    )
    cells = settings.training.batch_size / jax.device_count()
    sample = weights = activations = 0.0
    for i, (n_cells, n_features) in enumerate(shapes):
        a = settings.other_architecture if i else settings.architecture
        genes, layers = min(n_features, settings.n_genes), a.encoder_layers + a.decoder_layers
        wide = (a.hidden if a.encoder_layers else a.embedding) + n_batches + a.profiles * categories
        wide += a.hidden if a.decoder_layers else min(a.programmes, categories * a.state)
        narrow = max(layers - 2, 0) * a.hidden**2 + (a.embedding + a.hidden) * (
            categories + a.state
        )
        sample += min(n_cells, settings.training.sample_size) * genes
        weights += settings.arms * (genes * wide + narrow)
        activations += settings.arms * cells * (3 * genes + layers * a.hidden + categories)
    pairs = (settings.arms * len(shapes)) ** 2 * cells * categories
    return {
        "training.sample_size or n_genes": _FLOAT * sample,
        # With their gradient and Adam's two moments.
        "the architecture's sizes, max_types, arms or n_genes": 4 * _FLOAT * weights,
        "training.batch_size or arms": _FLOAT * (activations + pairs),
    }
