"""The data behind the page's map of cells, its tree, and its panel about one type."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax.analysis.annotations import as_labels, in_use, members, types_of
from mmidax.analysis.traversal import directions
from mmidax.data.cells import CHECKSUM, N_GENES
from mmidax.report.charts import numbers
from mmidax.report.state import axis_names

MOST_COLUMNS = 40
MOST_MAKE_UPS = 8
MOST_SECTIONS = 50
MOST_LABELS = 2_000
_RESULTS = {
    "type": ("Type", ""),
    "class": ("Class", "A class is a group of similar types, and has a number of its own."),
    "confidence": ("Confidence", "Confidence is the chance that the cell's type is right."),
    "class_confidence": ("Class confidence", "This is the chance that the cell's class is right."),
    "novelty": ("Novelty", "A novelty above 0.5 marks a cell that is unlike every type."),
    "doublet": ("Doublet score", "A doublet score above 0.5 marks what is probably two cells."),
    "pseudotime": ("Pseudotime", "Pseudotime is the distance from the root along similar cells."),
}

Column: TypeAlias = pd.Categorical | np.ndarray


def explorer(
    cells: AnnData, record: dict[str, Any], named: Sequence[str], key: str
) -> dict[str, Any]:
    """The `named` columns of `obs` are labels."""
    rows, types = record["umap"]["rows"], types_of(cells, key)
    results = {
        title: _column(cells.obs[f"{key}_{name}"], name in ("type", "class"))
        for name, (title, _) in _RESULTS.items()
        if f"{key}_{name}" in cells.obs
    }
    if N_GENES in cells.obs:
        results["Genes detected"] = _column(cells.obs[N_GENES], are_labels=False)
    metadata, programmes = dict(_metadata(cells, named, key)), axis_names(record)
    groups = {
        "Results": results | {"Type": types},
        "State": _states(cells, types, programmes is None, key),
        "Your columns": metadata,
    }
    labels = {name: x for name, x in metadata.items() if isinstance(x, pd.Categorical)}
    return {
        "cells": list(record["umap"]["cells"]),
        "nCells": cells.n_obs,
        "sizes": types.value_counts().tolist(),
        "columns": [
            {"group": group, "name": name} | _encoded(values[rows])
            for group, columns in groups.items()
            for name, values in columns.items()
        ],
        "views": _views(cells, record),
        "makeUp": {name: _make_up(types, labels[name]) for name in list(labels)[:MOST_MAKE_UPS]},
        "meanings": dict(_RESULTS.values()),
        "programmes": None if programmes is None else list(programmes.items()),
        "leaves": list(record["types"]["type"].astype(str)),
        "tree": numbers(np.reshape(record.get("tree", []), (-1, 4))[:, :3]),
    }


def _column(values: pd.Series, are_labels: bool) -> Column:
    if are_labels or not pd.api.types.is_any_real_numeric_dtype(values):
        return in_use(as_labels(values))
    return values.to_numpy(float, na_value=np.nan)


def _metadata(cells: AnnData, named: Sequence[str], key: str) -> Iterator[tuple[str, Column]]:
    """The columns that can colour a map, which leaves out constants and identifiers."""
    own = {f"{key}_{name}" for name in (*_RESULTS, "agree")} | {CHECKSUM, N_GENES}
    names = [name for name in dict.fromkeys([*named, *cells.obs]) if name not in own]
    n_found = 0
    for name in names:
        values = cells.obs[name]
        if name not in named and values.equals(cells.obs.get(str(name).partition(":")[2])):
            continue  # A MuData repeats its columns, as "rna:donor".
        n_values = len(pd.factorize(values.astype(str) if values.dtype == object else values)[1])
        few = n_values <= min(MOST_LABELS, cells.n_obs // 2)
        if n_values > 1 and (few or pd.api.types.is_any_real_numeric_dtype(values)):
            yield str(name), _column(values, few and name in named)
            if (n_found := n_found + 1) == MOST_COLUMNS:
                return


def _states(cells: AnnData, types: pd.Categorical, with_main: bool, key: str) -> dict[str, Column]:
    if f"X_{key}_state" not in cells.obsm:
        return {}
    states, main = np.asarray(cells.obsm[f"X_{key}_state"]), np.full(cells.n_obs, np.nan)
    axes: dict[str, Column] = {f"State: axis {i}": x for i, x in enumerate(states.T, 1)}
    if not with_main:
        return axes
    for own in members(types, np.isfinite(states).all(axis=1)).values():
        along = states[own] @ directions(states[own], ["main"])[0]
        main[own] = (along - along.mean()) / (along.std() or 1)
    return {"State: main axis": main} | axes


def _encoded(values: Column) -> dict[str, Any]:
    if isinstance(values, pd.Categorical):
        return {"labels": list(values.categories), "values": values.codes.tolist()}
    return {"values": numbers(values)}


def _views(cells: AnnData, record: dict[str, Any]) -> list[dict[str, Any]]:
    """Where each cell is drawn: in each section of a tissue, and on the UMAP."""
    rows, xy = record["umap"]["rows"], record["umap"]["xy"]
    umap, views = {"name": "UMAP", "x": numbers(xy[:, 0]), "y": numbers(xy[:, 1])}, []
    keys = json.loads(record.get("keys", "{}"))
    if (spatial_key := keys.get("spatial_key") or "spatial") not in cells.obsm:
        return [umap]
    places = np.asarray(cells.obsm[spatial_key], float)[rows, :2]
    places -= np.nanmin(places, axis=0)
    sections = {"Space": np.arange(len(rows))}
    if keys.get("section_key") in cells.obs:
        groups = members(as_labels(cells.obs[keys["section_key"]])[rows])
        sections = {f"Section {name}": own for name, own in groups.items()}
    for name, own in list(sections.items())[:MOST_SECTIONS]:
        x, y = places[own].T
        # Downwards, as in an image.
        views.append({"name": name, "cells": own.tolist(), "x": numbers(x), "y": numbers(-y)})
    return [*views, umap]


def _make_up(types: pd.Categorical, labels: pd.Categorical) -> dict[int, list[list[float]]]:
    """The codes of each type's commonest labels, with their shares of all its cells."""
    counts = pd.DataFrame({"type": types.codes, "label": labels.codes}).value_counts()
    shares = counts / counts.groupby("type").transform("sum")
    found: dict[int, list[list[float]]] = {}
    for (code, label), share in shares.groupby("type").head(8).items():
        found.setdefault(int(code), []).append([int(label), round(share, 3)])
    return found
