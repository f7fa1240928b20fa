"""`mmidax.inclust.fit`: from cells to a model."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmidax.data.cells import Cells, Orientation
from mmidax.data.gene_lists import GeneList
from mmidax.data.scale import Scale
from mmidax.engine import Devices
from mmidax.inclust import storage
from mmidax.inclust.config import Config, load_settings
from mmidax.inclust.fitting import Given, fit_cells, on_shared_genes, read_given
from mmidax.inclust.keys import Keys
from mmidax.inclust.model import Model
from mmidax.inclust.recipe import side_bytes
from mmidax.run.fitting import given, run_fit
from mmidax.run.method import Method


def fit(
    data: Any,
    *,
    covariates: Sequence[str] | str | None = None,
    label_key: str | None = None,
    n_new: int | None = None,
    spatial_key: str | None = None,
    section_key: str | None = None,
    auxiliary_key: str | None = None,
    histology: bool = False,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    preset: str | None = None,
    config: Config | None = None,
    seed: int | None = None,
    n_genes: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    layer: str | None = None,
    scale: Scale | None = None,
    genes: GeneList | None = None,
    exclude_genes: GeneList | None = None,
    obs: Any = None,
    orientation: Orientation | None = None,
    genome: str | None = None,
    devices: int | None = None,
) -> Model:
    """Cluster the cells of `data` with covariates removed and information added. It is unchanged.

    The mode follows from the labels: every cell has one (supervised), some do (semi-supervised),
    some do and there are clusters to spare (guided), or none does (unsupervised). The arguments
    not listed here are those of `mmidax.fit`.

    Args:
        data: An AnnData, a path, or a list of paths whose cells are joined.
        covariates: Columns of `obs`, categorical or numeric, whose effect is removed.
        label_key: A column of `obs` with the known types of some or all cells.
        n_new: With labels, the most clusters for types that they lack. Without, how many to find.
        spatial_key: An entry of `obsm` with coordinates. Adds the mean of each cell's neighbours.
        section_key: A column of sections. Neighbours stay within one, and its effect is removed.
        auxiliary_key: Any other matrix of `obsm` to add.
        histology: Add the colour of the Visium image in `uns["spatial"]` around each spot.
        preset: "paper-inclust" for the published recipe.
        config: A TOML file, a nested dict or an `inclust.Settings`.

    Returns:
        The model. `model.annotate(data)` writes each cell's type into `data`.

    Raises:
        InputError: The data, the settings or `out` cannot be used. Nothing has been lost.
    """
    chosen = given(seed=seed, n_new=n_new, n_genes=n_genes)
    chosen["training"] = given(batch_size=batch_size, learning_rate=learning_rate)
    settings, hardware = load_settings(preset, config, chosen), Devices.use(devices)
    columns: Any = () if covariates is None else covariates
    keys = Keys(columns, label_key, spatial_key, section_key, auxiliary_key, histology)

    def read(cells: Cells) -> Given:
        return read_given(cells, data, keys, settings)

    method = Method(
        key="inclust",
        choices={"settings": asdict(settings), **asdict(keys)},
        side_information=lambda cells: _as_bytes(read(cells)),
        check=read,
        fit=lambda cells, folder: fit_cells(cells, read(cells), keys, settings, hardware, folder),
        load=storage.load,
        comparable=on_shared_genes,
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
        panels=True,
    )


def _as_bytes(known: Given) -> bytes:
    names = json.dumps([known.label_names, [asdict(column) for column in known.design]])
    return names.encode() + side_bytes(known.labels, known.side)
