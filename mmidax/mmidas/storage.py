"""An MMIDAS model to and from the plain values and arrays that are saved."""

from pathlib import Path

import numpy as np
import pandas as pd

from mmidax.data.features import FeatureSpace
from mmidax.mmidas.batches import Batches
from mmidax.mmidas.building import build_modalities
from mmidax.mmidas.config import load_settings, to_dict
from mmidax.mmidas.findings import ARRAYS, TABLES
from mmidax.mmidas.model import Model
from mmidax.mmidas.network import Network, Variables
from mmidax.nn.normalise import Normaliser
from mmidax.saved import read_model, write_model


def save(model: Model, folder: Path, overwrite: bool) -> None:
    variables, findings = model.network.variables, model.findings
    normalisers = {
        name: {field: value for field, value in normaliser._asdict().items() if value is not None}
        for name, normaliser in variables.normalisers.items()
    }
    arrays = {
        "variables": variables._replace(normalisers=normalisers)._asdict(),  # type: ignore[arg-type]
        "categories": model.categories,
        "spreads": model.spreads,
        "generators": model.generators,
        "labelled_cells": model.labelled_cells,
        "type_means": model.type_means,
        "findings": {name: findings[name] for name in ARRAYS},
    }
    description = {
        "settings": to_dict(model.settings),
        "label_key": model.label_key,
        "batches": model.batches._asdict(),
        "n_trained_batches": next(iter(model.network.modalities.values())).n_covariates,
        "summary": findings["summary"],
        "tables": {name: findings[name].to_dict("list") for name in TABLES},
        "modalities": {name: space.to_dict() for name, space in model.spaces.items()},
    }
    write_model(folder, "mmidas", description, arrays, overwrite)


def load(folder: str | Path) -> Model:
    """Open a saved model, or the model of a run folder."""
    description, arrays = read_model(folder, "mmidas")
    settings = load_settings(None, description["settings"])
    spaces = {name: FeatureSpace.from_dict(s) for name, s in description["modalities"].items()}
    variables = Variables(**arrays["variables"])
    normalisers = {name: Normaliser(**n) for name, n in arrays["variables"]["normalisers"].items()}
    shapes = {name: (space.scale, len(space.names)) for name, space in spaces.items()}
    n_batches, batches = description["n_trained_batches"], description["batches"]
    modalities = build_modalities(settings, shapes, len(variables.active), n_batches)
    tables = {name: pd.DataFrame(table) for name, table in description["tables"].items()}
    return Model(
        settings,
        Network(modalities, variables._replace(normalisers=normalisers)),
        spaces,
        np.asarray(arrays["categories"]),
        {"summary": description["summary"], **tables, **arrays["findings"]},
        arrays["spreads"],
        arrays["generators"],
        description["label_key"],
        arrays["labelled_cells"],
        Batches(batches["key"], tuple(batches["names"])),
        arrays["type_means"],
    )
