"""The data behind the page's map of cells, its tree, and its panel about one type."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax.analysis.annotations import as_labels, members, types_of
from mmidax.analysis.traversal import directions
from mmidax.data.cells import CHECKSUM
from mmidax.report.charts import numbers
from mmidax.report.parts import Table
from mmidax.report.summaries import N_LEVELS, quantised
from mmidax.threads import in_order

MOST_COLUMNS = 40
MOST_MAKE_UPS = 8
MOST_SECTIONS = 50
MOST_LABELS = 2_000
MAIN_AXIS = "State: main axis"
_RESULTS = {
    "type": "Type",
    "class": "Class",
    "confidence": "Confidence",
    "novelty": "Novelty",
    "doublet": "Doublet score",
    "pseudotime": "Pseudotime",
}

Column: TypeAlias = pd.Categorical | np.ndarray


def packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def explorer(
    cells: AnnData, record: dict[str, Any], panel: Iterable[Table], named: Sequence[str], key: str
) -> dict[str, Any]:
    """The tables of the `panel` start with a type. The `named` columns of `obs` are labels."""
    rows, types = record["umap"]["rows"], types_of(cells, key)
    results = {
        title: _column(cells.obs[f"{key}_{name}"], name in ("type", "class"))
        for name, title in _RESULTS.items()
        if f"{key}_{name}" in cells.obs
    }
    metadata = dict(_metadata(cells, named, key))
    groups = {
        "Results": results | {"Type": types},
        "State": _states(cells, types, key),
        "Columns of obs": metadata,
    }
    labels = {name: x for name, x in metadata.items() if isinstance(x, pd.Categorical)}
    return {
        "cells": list(record["umap"]["cells"]),
        "sizes": types.value_counts().tolist(),
        "columns": [
            {"group": group, "name": name} | _encoded(values[rows])
            for group, columns in groups.items()
            for name, values in columns.items()
        ],
        "views": _views(cells, record),
        "makeUp": {name: _make_up(types, labels[name]) for name in list(labels)[:MOST_MAKE_UPS]},
        "panel": [_by_type(table) for table in panel],
        "leaves": list(record["types"]["type"].astype(str)),
        "tree": numbers(np.reshape(record.get("tree", []), (-1, 4))[:, :3]),
    }


def _column(values: pd.Series, are_labels: bool) -> Column:
    if are_labels or not pd.api.types.is_any_real_numeric_dtype(values):
        return as_labels(values).remove_unused_categories()
    return values.to_numpy(float, na_value=np.nan)


def _metadata(cells: AnnData, named: Sequence[str], key: str) -> Iterator[tuple[str, Column]]:
    """The columns that can colour a map, which leaves out constants and identifiers."""
    own = {f"{key}_{name}" for name in (*_RESULTS, "agree")} | {CHECKSUM}
    names = [name for name in dict.fromkeys([*named, *cells.obs]) if name not in own]
    n_found = 0
    for name in names:
        values = cells.obs[name]
        n_values = len(pd.factorize(values.astype(str) if values.dtype == object else values)[1])
        few = n_values <= min(MOST_LABELS, cells.n_obs // 2)
        if n_values > 1 and (few or pd.api.types.is_any_real_numeric_dtype(values)):
            yield str(name), _column(values, few and name in named)
            if (n_found := n_found + 1) == MOST_COLUMNS:
                return


def _states(cells: AnnData, types: pd.Categorical, key: str) -> dict[str, Column]:
    if f"X_{key}_state" not in cells.obsm:
        return {}
    states, main = np.asarray(cells.obsm[f"X_{key}_state"]), np.full(cells.n_obs, np.nan)
    for own in members(types, np.isfinite(states).all(axis=1)).values():
        along = states[own] @ directions(states[own], ["main"])[0]
        main[own] = (along - along.mean()) / (along.std() or 1)
    return {MAIN_AXIS: main} | {f"State: axis {i}": x for i, x in enumerate(states.T, 1)}


def _encoded(values: Column) -> dict[str, Any]:
    if isinstance(values, pd.Categorical):
        return {"labels": list(values.categories), "values": values.codes.tolist()}
    return {"values": numbers(values)}


def _views(cells: AnnData, record: dict[str, Any]) -> list[dict[str, Any]]:
    """Where each cell is drawn: on the UMAP, and in each section of a tissue."""
    rows, xy = record["umap"]["rows"], record["umap"]["xy"]
    views = [{"name": "UMAP", "x": numbers(xy[:, 0]), "y": numbers(xy[:, 1])}]
    keys = json.loads(record.get("keys", "{}"))
    if (spatial_key := keys.get("spatial_key") or "spatial") not in cells.obsm:
        return views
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
    return views


def _make_up(types: pd.Categorical, labels: pd.Categorical) -> dict[int, list[list[float]]]:
    """The codes of each type's commonest labels, with their shares of all its cells."""
    counts = pd.DataFrame({"type": types.codes, "label": labels.codes}).value_counts()
    shares = counts / counts.groupby("type").transform("sum")
    found: dict[int, list[list[float]]] = {}
    for (code, label), share in shares.groupby("type").head(8).items():
        found.setdefault(int(code), []).append([int(label), round(share, 3)])
    return found


def _by_type(table: Table) -> dict[str, Any]:
    rows: dict[str, list[tuple[str, ...]]] = {}
    for row in table.rows:
        rows.setdefault(row[0], []).append(row[1:])
    return vars(table) | {"header": table.header[1:], "numeric": table.numeric[1:], "rows": rows}


def genes(cells: AnnData, record: dict[str, Any], key: str, n_bytes: int) -> dict[str, Any]:
    """As many genes as fit, each packed alone so that the page opens only those it shows."""
    umap, kept = record["umap"], []

    def with_text(gene: tuple[str, Any]) -> tuple[str, Any, str]:
        name, (limits, levels) = gene
        return name, limits, packed(levels.tobytes())

    for name, limits, text in in_order(with_text, _gene_levels(cells, record, key)):
        if (n_bytes := n_bytes - len(text)) < 0:
            break
        kept.append({"name": str(name), "limits": numbers(limits), "levels": text})
    note = "" if "genes" in umap else " (mean of the type)"
    return {"genes": kept, "nLevels": N_LEVELS, "note": note}


def _gene_levels(cells: AnnData, record: dict[str, Any], key: str) -> Iterator[tuple[str, Any]]:
    umap = record["umap"]
    if "genes" in umap:
        yield from zip(umap["genes"], zip(umap["limits"], umap["levels"], strict=True), strict=True)
    elif "marker_profiles" in record:
        types = np.asarray(types_of(cells, key)[umap["rows"]])
        for name, rows in record["marker_profiles"].groupby("feature", observed=True, sort=False):
            means = rows["mean"].groupby(rows["type"].astype(str)).first()
            yield name, quantised(means.reindex(types).to_numpy(float))
