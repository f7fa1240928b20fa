"""An inClust model to and from the plain values and arrays that are saved."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from mmidax.data.features import FeatureSpace
from mmidax.inclust.clusters import Clusters
from mmidax.inclust.config import load_settings
from mmidax.inclust.covariates import Column
from mmidax.inclust.findings import TABLES
from mmidax.inclust.fitted import Fitted
from mmidax.inclust.generation import Generator
from mmidax.inclust.genes import Genes
from mmidax.inclust.keys import Keys
from mmidax.inclust.model import Model
from mmidax.inclust.network import Network, Sizes, build_objective
from mmidax.inclust.objective import Context
from mmidax.inclust.prototypes import Prototypes
from mmidax.inclust.side import Projection
from mmidax.nn.normalise import Normaliser
from mmidax.saved import read_model, write_model

_PARTS: dict[str, Any] = {
    "genes": Genes,
    "projection": Projection,
    "clusters": Clusters,
    "generator": Generator,
    "prototypes": Prototypes,
}
_NORMALISERS = ("normaliser", "encoder", "auxiliary")


def save(model: Model, folder: Path, overwrite: bool) -> None:
    network, findings = model.fitted.network, model.findings
    arrays = {name: part._asdict() for name in _PARTS if (part := getattr(model.fitted, name))}
    for name in _NORMALISERS:
        centre, spread, _ = getattr(network.context, name)
        arrays[name] = {"centre": centre, "spread": spread}
    arrays |= {"params": network.params, "types": model.clusters, "labelled": model.labelled_cells}
    description = {
        "settings": asdict(model.settings),
        "keys": asdict(model.keys),
        "design": [asdict(column) for column in model.design],
        "space": model.space.to_dict(),
        "depth": network.context.depth,
        "sizes": network.sizes._asdict(),
        "summary": findings["summary"],
        "tables": {name: findings[name].to_dict("list") for name in TABLES},
    }
    write_model(folder, "inclust", description, arrays, overwrite)


def load(folder: str | Path) -> Model:
    """Open a saved inClust model, or the model of a run folder."""
    description, arrays = read_model(folder, "inclust")
    settings = load_settings(None, description["settings"])
    space = FeatureSpace.from_dict(description["space"])
    objective = build_objective(settings, space.scale, Sizes(**description["sizes"]))
    scalers: dict[str, Any] = {name: Normaliser(**arrays[name]) for name in _NORMALISERS}
    network = Network(objective, arrays["params"], Context(**scalers, depth=description["depth"]))
    parts: dict[str, Any] = {
        name: kind(**arrays[name]) if name in arrays else None for name, kind in _PARTS.items()
    }
    tables = {name: pd.DataFrame(table) for name, table in description["tables"].items()}
    return Model(
        settings,
        Keys(**description["keys"]),
        tuple(Column(**column) for column in description["design"]),
        space,
        Fitted(network, n_neighbours=settings.spatial.neighbours, **parts),
        arrays["types"],
        {"summary": description["summary"], **tables},
        arrays["labelled"],
    )
