"""What the report needs of the expression. A run keeps it in `uns`, since it holds no matrix."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax import analysis
from mmidax.analysis.annotations import fit_record, is_other_level
from mmidax.analysis.expression import locate, read_features
from mmidax.data.cells import Cells

N_LEVELS = 32
MOST_GENES = 1_200
MARKERS_ON_THE_MAP = 10


def summaries(
    cells: AnnData, markers: pd.DataFrame, source: Cells | None, model: Any, key: str
) -> dict[str, Any]:
    """`uns[key]` with what it lacks of these, as far as `source` and `model` can give it."""
    record = dict(fit_record(cells, key))
    if source is not None:
        has_state = f"X_{key}_state" in cells.obsm
        given: dict[str, Any] = {"source": source, "key": key}
        if "marker_profiles" not in record:
            types = cells.obs[f"{key}_type"]
            record["marker_profiles"] = analysis.marker_profiles(source, types, markers)
        if "connectivity" not in record:
            record["connectivity"] = analysis.connectivity(cells, **given)
        if "quality" not in record and has_state:
            record["quality"] = analysis.quality(cells, **given)
        if "leading_genes" not in record and has_state and model and not is_other_level(cells, key):
            record["leading_genes"] = analysis.leading_genes(cells, model, **given)
    # The map of a run is of no use for some of its cells, or for them in another order.
    if "umap" not in record or not _is_of(record["umap"], cells):
        numbered = AnnData(obs=cells.obs[[f"{key}_type"]].set_axis(map(str, range(cells.n_obs))))
        numbered.obsm[f"X_{key}"] = np.asarray(cells.obsm[f"X_{key}"])
        points = analysis.embedding_map(numbered, key=key)
        rows = points.index.astype(int).to_numpy()
        names = cells.obs_names[rows].to_numpy(object)
        record["umap"] = {"rows": rows, "cells": names, "xy": points[["x", "y"]].to_numpy("f4")}
    if source is not None and "genes" not in record["umap"]:
        genes = _genes_for_the_map(markers, record.get("leading_genes"))
        record["umap"] = record["umap"] | _levels(cells, record["umap"]["rows"], source, genes)
    return record


def _is_of(umap: dict[str, Any], cells: AnnData) -> bool:
    rows = umap["rows"]
    return rows.max() < cells.n_obs and np.array_equal(cells.obs_names[rows], umap["cells"])


def _genes_for_the_map(markers: pd.DataFrame, leading: pd.DataFrame | None) -> pd.Index:
    """Every type's first gene comes before any type's second."""
    ranked = [markers[["feature", "rank"]][markers["rank"] <= MARKERS_ON_THE_MAP]]
    if leading is not None:
        rank = leading.groupby(["type", "axis"], observed=True).cumcount() + 2
        ranked.append(leading[["feature"]].assign(rank=rank + 4 * (leading["axis"] != "main")))
    ranked = [part for part in ranked if len(part)] or ranked
    genes = pd.concat(ranked).sort_values("rank", kind="stable")["feature"]
    return pd.Index(genes.astype(str).unique()[:MOST_GENES])


def _levels(cells: AnnData, rows: np.ndarray, source: Cells, genes: pd.Index) -> dict[str, Any]:
    """The `genes` that `source` has, their `limits` [genes, 2], and `levels` [genes, cells]."""
    places = locate(source, cells.obs_names, None)[1][rows]
    found: dict[str, tuple[tuple[float, float], np.ndarray]] = {}
    for modality in source.modalities.values():
        own = genes[genes.isin(modality.features) & ~genes.isin(list(found))]
        values = read_features(modality.measured, places, modality.features.get_indexer(own))
        values, absent = values.T.tocsr(), ~modality.measured.present[places]
        for i, gene in enumerate(own):
            found[gene] = quantised(np.where(absent, np.nan, values[[i]].toarray()[0]))
    genes = genes[genes.isin(list(found))]
    return {
        "genes": genes.to_numpy(object),
        "limits": np.array([found[gene][0] for gene in genes], float).reshape(-1, 2),
        "levels": np.array([found[gene][1] for gene in genes], np.uint8).reshape(-1, len(rows)),
    }


def quantised(values: np.ndarray) -> tuple[tuple[float, float], np.ndarray]:
    """The least and the greatest, and even steps between them. `N_LEVELS` marks a missing value."""
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if len(known) else (0, 0)
    steps = np.round((values - low) * (N_LEVELS - 1) / (high - low or 1))
    return (low, high), np.nan_to_num(steps, nan=N_LEVELS).astype(np.uint8)
