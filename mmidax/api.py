"""`mmidax.fit` and `mmidax.load`: from cells or a folder to a model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmidax.data.cells import Cells, Orientation
from mmidax.data.gene_lists import GeneList
from mmidax.data.labels import read_labels
from mmidax.data.scale import Scale
from mmidax.engine import Devices
from mmidax.mmidas import fitting, storage
from mmidax.mmidas.batches import read_batches
from mmidax.mmidas.config import Config, load_settings, to_dict
from mmidax.mmidas.model import Model
from mmidax.run.fitting import given, run_fit
from mmidax.run.method import Method


def fit(
    data: Any,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    preset: str | None = None,
    config: Config | None = None,
    seed: int | None = None,
    max_types: int | None = None,
    n_types: int | None = None,
    likelihood: str | None = None,
    arms: int | None = None,
    n_genes: int | None = None,
    augmenter: str | Callable[..., Any] | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    label_key: str | None = None,
    batch_key: str | None = None,
    layer: str | None = None,
    scale: Scale | None = None,
    genes: GeneList | None = None,
    exclude_genes: GeneList | None = None,
    obs: Any = None,
    orientation: Orientation | None = None,
    genome: str | None = None,
    devices: int | None = None,
) -> Model:
    """Find the types of the cells in `data`, and the state within each. `data` is not changed.

    A keyword overrides `config`, which overrides `preset`, which overrides the defaults of
    `mmidax.Settings`. Progress goes to stderr, or to your own handlers if logging has any.

    Args:
        data: An AnnData, a MuData, a path, or a list of paths whose cells are joined.
        out: A folder for checkpoints, the model, tables and the report. By default nothing is
            written.
        resume: Go on with the run in `out` if there is one. A finished run's model is returned.
        overwrite: Replace the run in `out`. A finished one stays until the new one is complete.
        preset: The name of a published recipe, such as "paper-10x".
        config: A TOML file, a nested dict or a `Settings`.
        seed: Fixes every random choice.
        max_types: The most types to find.
        n_types: Find exactly this many types, whatever the evidence.
        likelihood: "gaussian", "nb" or "zinb". "auto" takes "nb" for counts, else "gaussian".
        arms: The number of coupled autoencoders for each modality.
        n_genes: The most genes that the model uses.
        augmenter: How the arms' copies of a cell are made: "neighbour", "gan", "none", or a
            function `(key, cell, neighbour) -> copy`.
        batch_size: Cells in a step, over all devices.
        learning_rate: Adam's learning rate.
        label_key: A column of `obs` with the known types of some or all cells.
        batch_key: A column of `obs` whose differences are taken out before types are found.
        layer: The layer to read in place of X, or "raw" for `.raw`.
        scale: "counts", "log", "real" or "units", if that should not be judged from the values.
        genes: The only genes to use: names, shell patterns, or a text file of them.
        exclude_genes: Genes to leave out, given in the same way.
        obs: A table of metadata, or its path, to join by barcode.
        orientation: "cells-by-genes" or "genes-by-cells", for a CSV or TSV table.
        genome: Which genome of a 10x file to read.
        devices: How many devices to train on. By default, all.

    Returns:
        The model. `model.annotate(data)` writes each cell's type and state into `data`.

    Raises:
        InputError: The data, the settings or `out` cannot be used. Nothing has been lost.
    """
    custom = augmenter if callable(augmenter) else None
    chosen = given(seed=seed, max_types=max_types, n_types=n_types, likelihood=likelihood)
    chosen |= given(arms=arms, n_genes=n_genes, augmenter=None if custom else augmenter)
    chosen["training"] = given(batch_size=batch_size, learning_rate=learning_rate)
    settings, hardware = load_settings(preset, config, chosen), Devices.use(devices)
    keys = {"label_key": label_key, "batch_key": batch_key}
    named = None if custom is None else getattr(custom, "__name__", "custom")
    method = Method(
        key="mmidax",
        choices={"settings": to_dict(settings), "augmenter": named, **keys},
        side_information=lambda cells: _columns(cells, label_key, batch_key),
        check=lambda cells: fitting.check_cells(cells, settings, label_key, batch_key),
        fit=lambda cells, folder: fitting.fit_cells(
            cells, settings, hardware, **keys, augmenter=custom, checkpoint_folder=folder
        ),
        load=storage.load,
    )
    return run_fit(
        method,
        data,
        hardware,
        out=out,
        resume=resume,
        overwrite=overwrite,
        config=config,
        layer=layer,
        scale=scale,
        genes=genes,
        exclude_genes=exclude_genes,
        obs=obs,
        orientation=orientation,
        genome=genome,
    )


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
