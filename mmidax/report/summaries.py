"""What the report needs of the expression. A run keeps it in `uns`, since it holds no matrix."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax import analysis
from mmidax.analysis.annotations import fit_record, is_other_level, largest, types_of
from mmidax.analysis.expression import expression_of, type_moments
from mmidax.analysis.markers import PROFILE_TYPES, cohens_d
from mmidax.data.cells import Cells
from mmidax.mmidas.model import Model
from mmidax.report.genes import gene_levels
from mmidax.threads import in_order

N_MARKERS = 10
N_LOW = 5
GENES_OF_A_PROGRAMME = 8
_MOST_MEASUREMENTS = 1_000


def summaries(
    cells: AnnData,
    markers: pd.DataFrame,
    source: Cells | None,
    model: Any,
    key: str,
    genes: Sequence[str] = (),
) -> dict[str, Any]:
    """`uns[key]` with what it lacks of these, as far as `source` and `model` can give it.

    `genes` come first on the map, before the markers and the genes of the state.
    """
    record, types = dict(fit_record(cells, key)), types_of(cells, key)
    source = source and expression_of(cells, source, None)
    jobs: dict[str, Callable[[], Any]] = {"umap": partial(_map, cells, key)}
    model = None if is_other_level(cells, key) else model  # It knows only its own types.
    if has_programmes(model):
        jobs["programmes"] = partial(model.programme_table, only_supported=True)
    if source is not None:
        given: dict[str, Any] = {"source": source, "key": key}
        has_state = f"X_{key}_state" in cells.obsm
        if has_state and model:
            # The page shows these only where it has no programmes.
            among = largest(types, PROFILE_TYPES) if "programmes" in jobs else None
            jobs["leading_genes"] = partial(
                analysis.leading_genes, cells, model, among=among, **given
            )
        jobs["connectivity"] = partial(analysis.connectivity, cells, **given)
        jobs["marker_profiles"] = partial(analysis.marker_profiles, source, cells, markers, key=key)
        jobs["low_features"] = partial(_low_features, source, types)
        if has_state:
            record.pop("quality", None)  # The cells at hand have the last word.
            jobs["quality"] = partial(analysis.quality, cells, **given)
    # What a run kept is of no use for some of its cells, or for them in another order.
    if "umap" not in record or _is_of(record["umap"], cells):
        jobs = {name: job for name, job in jobs.items() if name not in record}
    # Side by side, so that the host works on one while the devices find another's neighbours.
    record.update(zip(jobs, in_order(lambda job: job(), jobs.values()), strict=True))
    if source is not None and ("genes" not in record["umap"] or genes):
        rows, named = record["umap"]["rows"], [*genes, *_listed_genes(markers, record)]
        record["umap"] = record["umap"] | gene_levels(source, rows, types, named)
    return record


def has_programmes(model: Any) -> bool:
    """An earlier version's model has none, and its page gives the genes along every axis."""
    return isinstance(model, Model) and model.settings.architecture.programmes > 0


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


def _low_features(source: Cells, types: pd.Categorical) -> pd.DataFrame:
    """In measurements such as electrophysiology, a low value marks a type as a high one does."""
    found = []
    for name, modality in source.modalities.items():
        if modality.counts.is_expression or len(modality.features) > _MOST_MEASUREMENTS:
            continue
        inside = type_moments(modality.counts, types)
        effects = cohens_d(inside, inside.pooled() - inside)
        for label, row in zip(types.categories, effects, strict=True):
            lowest = np.argsort(row)[:N_LOW]
            found += [(label, name, modality.features[i], row[i]) for i in lowest if row[i] < 0]
    table = pd.DataFrame(found, columns=["type", "modality", "feature", "effect_size"])
    return table.astype(dict.fromkeys(table, "category") | {"effect_size": float})


def _listed_genes(markers: pd.DataFrame, record: dict[str, Any]) -> list[str]:
    """Every type's first gene comes before any type's second."""
    ranked = [markers[["feature", "rank"]][markers["rank"] <= N_MARKERS]]
    if (state := record.get("programmes", record.get("leading_genes"))) is not None:
        rank = state.groupby(["type", "axis"], observed=True).cumcount() + 2
        ranked.append(state[["feature"]].assign(rank=rank)[rank < 2 + 2 * GENES_OF_A_PROGRAMME])
    ranked = [part for part in ranked if len(part)] or ranked
    return list(pd.concat(ranked).sort_values("rank", kind="stable")["feature"].astype(str))
