"""What the report needs of the expression. A run keeps it in `uns`, since it holds no matrix."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax import analysis
from mmidax.analysis.annotations import fit_record, is_other_level
from mmidax.analysis.expression import read_features
from mmidax.data.cells import Cells
from mmidax.data.matching import locate
from mmidax.mmidas.model import Model
from mmidax.threads import in_order

N_LEVELS = 32
MOST_GENES = 1_200
MARKERS_ON_THE_MAP = 10
GENES_OF_A_PROGRAMME = 8


def summaries(
    cells: AnnData, markers: pd.DataFrame, source: Cells | None, model: Any, key: str
) -> dict[str, Any]:
    """`uns[key]` with what it lacks of these, as far as `source` and `model` can give it."""
    record = dict(fit_record(cells, key))
    jobs: dict[str, Callable[[], Any]] = {}
    # The map of a run is of no use for some of its cells, or for them in another order.
    if "umap" in record and not _is_of(record["umap"], cells):
        del record["umap"]
    if isinstance(model, Model) and not is_other_level(cells, key):
        jobs["programmes"] = partial(model.programme_table, only_supported=True)
    if source is not None:
        given: dict[str, Any] = {"source": source, "key": key}
        types, has_state = cells.obs[f"{key}_type"], f"X_{key}_state" in cells.obsm
        if has_state and model and not is_other_level(cells, key):
            jobs["leading_genes"] = partial(analysis.leading_genes, cells, model, **given)
        jobs["connectivity"] = partial(analysis.connectivity, cells, **given)
        jobs["marker_profiles"] = partial(analysis.marker_profiles, source, types, markers)
        if has_state:
            jobs["quality"] = partial(analysis.quality, cells, **given)
    jobs = {
        name: job
        for name, job in ({"umap": partial(_map, cells, key)} | jobs).items()
        if name not in record
    }
    # Two at a time, so that the host works on one while the devices find another's neighbours.
    record.update(zip(jobs, in_order(lambda job: job(), jobs.values(), n_threads=2), strict=True))
    if source is not None and "genes" not in record["umap"]:
        genes = _genes_for_the_map(markers, record.get("leading_genes"), record.get("programmes"))
        record["umap"] = record["umap"] | _levels(cells, record["umap"]["rows"], source, genes)
    return record


def _map(cells: AnnData, key: str) -> dict[str, np.ndarray]:
    numbered = pd.RangeIndex(cells.n_obs)  # The cells' own names may repeat.
    obs, obsm = cells.obs[[f"{key}_type"]].set_axis(numbered), {f"X_{key}": cells.obsm[f"X_{key}"]}
    points = analysis.embedding_map(SimpleNamespace(obs=obs, obsm=obsm, uns={}), key=key)
    rows = points.index.to_numpy()
    names = cells.obs_names[rows].to_numpy(object)
    return {"rows": rows, "cells": names, "xy": points[["x", "y"]].to_numpy("f4")}


def _is_of(umap: dict[str, Any], cells: AnnData) -> bool:
    rows = umap["rows"]
    return rows.max() < cells.n_obs and np.array_equal(cells.obs_names[rows], umap["cells"])


def _genes_for_the_map(
    markers: pd.DataFrame, leading: pd.DataFrame | None, programmes: pd.DataFrame | None
) -> pd.Index:
    """Every type's first gene comes before any type's second."""
    ranked = [markers[["feature", "rank"]][markers["rank"] <= MARKERS_ON_THE_MAP]]
    if leading is not None:
        rank = leading.groupby(["type", "axis"], observed=True).cumcount() + 2
        ranked.append(leading[["feature"]].assign(rank=rank + 4 * (leading["axis"] != "main")))
    if programmes is not None:
        rank = programmes.groupby(["type", "axis"], observed=True).cumcount() + 2
        ranked.append(programmes[["feature"]].assign(rank=rank)[rank < 2 + GENES_OF_A_PROGRAMME])
    ranked = [part for part in ranked if len(part)] or ranked
    genes = pd.concat(ranked).sort_values("rank", kind="stable")["feature"]
    return pd.Index(genes.astype(str).unique()[:MOST_GENES])


def _levels(cells: AnnData, rows: np.ndarray, source: Cells, genes: pd.Index) -> dict[str, Any]:
    """The `genes` that `source` has, their `limits` [genes, 2], and `levels` [genes, cells]."""
    places = locate(source, cells.obs)[1][rows]
    found: dict[str, tuple[tuple[float, float], np.ndarray]] = {}
    for modality in source.modalities.values():
        own = genes[genes.isin(modality.features) & ~genes.isin(list(found))]
        values = read_features(modality.counts, places, modality.features.get_indexer(own))
        values, absent = values.T.tocsr(), ~modality.counts.present[places]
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
