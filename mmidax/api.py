"""`mmidax.fit`, `mmidax.inclust.fit` and `mmidax.load`: from cells or a folder to a model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

import flax.linen as nn
import optax

from mmidax.engine import Devices
from mmidax.errors import InputError
from mmidax.inclust import model as inclust_model
from mmidax.inclust import settings as inclust_settings
from mmidax.inclust.covariates import Keys
from mmidax.inclust.method import inclust_method
from mmidax.mmidas import model as mmidas_model
from mmidax.mmidas import settings as mmidas_settings
from mmidax.mmidas.method import mmidas_method
from mmidax.mmidas.objective import Distance, ExtraLoss, StatePrior
from mmidax.mmidas.parts import Parts
from mmidax.nn.likelihoods import Likelihood
from mmidax.run.fit import ReadOptions, run_fit
from mmidax.run.folder import run_folder
from mmidax.run.saved import model_kind
from mmidax.run.settings import Config, without_none


def fit(
    data: Any,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    preset: str | None = None,
    config: Config | mmidas_settings.Settings | None = None,
    seed: int | None = None,
    max_types: int | None = None,
    n_types: int | None = None,
    likelihood: str | Likelihood | None = None,
    arms: int | None = None,
    n_genes: int | None = None,
    augmenter: str | Callable[..., Any] | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    label_key: str | None = None,
    batch_key: str | None = None,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    distance: Distance | None = None,
    extra_loss: ExtraLoss | None = None,
    state_prior: StatePrior | None = None,
    optimiser: optax.GradientTransformation | None = None,
    devices: int | None = None,
    **reading: Unpack[ReadOptions],
) -> mmidas_model.Model:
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
            Or an object, as for `mmidas.algorithm`.
        arms: The number of coupled autoencoders for each modality.
        n_genes: The most genes that the model uses.
        augmenter: How the arms' copies of a cell are made: "neighbour", "gan", "none", or a
            function `(key, cell, neighbour) -> copy`.
        batch_size: Cells in a step, over all devices.
        learning_rate: Adam's learning rate.
        label_key: A column of `obs` with the known types of some or all cells.
        batch_key: A column of `obs` whose differences are taken out before types are found.
        encoder, decoder, distance, extra_loss, state_prior, optimiser: Parts of your own, as for
            `mmidas.algorithm`. Code is not saved: give `load` the encoder, decoder and likelihood.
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
    either: dict[str, Any] = without_none(likelihood=likelihood, augmenter=augmenter)
    own = {keyword: part for keyword, part in either.items() if not isinstance(part, str)}
    parts = Parts(encoder, decoder, None, None, distance, extra_loss, optimiser, state_prior)
    if optimiser is not None and learning_rate is not None:
        raise InputError("An optimiser has its own learning rate. Leave out learning_rate.")
    chosen = without_none(seed=seed, max_types=max_types, n_types=n_types, arms=arms)
    chosen |= without_none(n_genes=n_genes) | {k: v for k, v in either.items() if k not in own}
    chosen["training"] = without_none(batch_size=batch_size, learning_rate=learning_rate)
    settings, hardware = mmidas_settings.load_settings(preset, config, chosen), Devices.use(devices)
    method = mmidas_method(settings, hardware, label_key, batch_key, parts._replace(**own))
    folder = run_folder(out, resume, overwrite)
    return run_fit(method, data, reading, hardware, folder, config, _write_results)


def fit_inclust(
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
    config: Config | inclust_settings.Settings | None = None,
    seed: int | None = None,
    n_genes: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    devices: int | None = None,
    **reading: Unpack[ReadOptions],
) -> inclust_model.Model:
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
    chosen = without_none(seed=seed, n_new=n_new, n_genes=n_genes)
    chosen["training"] = without_none(batch_size=batch_size, learning_rate=learning_rate)
    settings = inclust_settings.load_settings(preset, config, chosen)
    hardware = Devices.use(devices)
    columns: Any = () if covariates is None else covariates
    keys = Keys(columns, label_key, spatial_key, section_key, auxiliary_key, histology)
    method = inclust_method(keys, settings, hardware)
    folder = run_folder(out, resume, overwrite)
    return run_fit(method, data, reading, hardware, folder, config, _write_results)


def load(folder: str | Path, **parts: Any) -> Any:
    """Open a saved model, or the model of a run folder: a `Model` or an `inclust.Model`.

    `parts` are the `encoder`, `decoder` or `likelihood` of your own that it was fitted with.
    """
    method = inclust_model if model_kind(folder) == "inclust" else mmidas_model
    return method.Model.load(folder, **parts)


def _write_results(*results: Any) -> None:
    from mmidax.report.results import write_results  # The report is slow to import.

    write_results(*results)
