"""The features that are specifically high in each type."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr
from sklearn.neighbors import NearestNeighbors

from mmidax.analysis.annotations import Annotated, as_labels, largest, types_of
from mmidax.analysis.expression import N_VARIABLE, Moments, type_moments
from mmidax.analysis.sampling import at_most
from mmidax.data.cells import Cells, Modality
from mmidax.data.matching import locate
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.threads import in_order

N_CANDIDATES = 500
N_RIVALS = 60
# Ranking ignores this much of a difference in log expression. Otherwise genes that are high
# everywhere, such as ribosomal ones, would win on small differences by their low variance.
MARGIN = 0.5
PROFILE_MARKERS = 4
PROFILE_CELLS = 200
PROFILE_TYPES = 100

COLUMNS = ["type", "modality", "comparison", "nearest", "rank", "feature", "effect_size"]
COLUMNS += ["mean_in", "mean_out", "share_in", "share_out"]


def markers(
    source: Any,
    types: pd.Series | Annotated,
    *,
    layer: str | None = None,
    n_markers: int = 20,
    nearest: Mapping[str, str] | pd.Series | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """Each type's markers in every modality, from one pass over all the cells and features.

    `source` is an AnnData, a MuData, a path or opened `Cells`, and `types` is indexed by cell name.
    Annotated cells may stand for `types`, and are then found in `source` by their values.

    Rows whose `comparison` is "rest" set the type against all other cells. They are ranked by how
    well they tell it from each other type in turn, so a gene shared with a rare sister type comes
    after one of its own. Of many types, its 30 closest and 30 others stand for them all. `nearest`
    maps a type to another, and adds rows against that one alone.

    `effect_size` is Cohen's d. Means are of log-normalised values. Shares are of cells above zero,
    and NaN for values that are not expression. A single type has no markers.
    """
    cells, labels = _located(source, types, layer, key)
    nearest = {} if nearest is None else dict(nearest)
    tables = [
        _markers_in(modality, labels, nearest, n_markers).assign(modality=name)
        for name, modality in cells.modalities.items()
    ]
    return pd.concat(tables, ignore_index=True)[COLUMNS]


def _located(
    source: Any, types: pd.Series | Annotated, layer: str | None, key: str
) -> tuple[Cells, pd.Categorical]:
    if isinstance(types, pd.Series):
        obs, labels = types.to_frame(), as_labels(types)
    else:
        obs, labels = types.obs, types_of(types, key)
    opened, rows = locate(source, obs, layer)
    return opened.as_cells_of(obs, rows), labels


def _markers_in(
    modality: Modality, labels: pd.Categorical, nearest: Mapping[str, str], n: int
) -> pd.DataFrame:
    moments, names = type_moments(modality.counts, labels), labels.categories
    pooled, margin = moments.pooled(), MARGIN * modality.counts.is_expression
    rounding = 1e-3 * (modality.counts.scale == "counts")  # Their logs are summed as float32.
    rivals, others = _rivals(moments, pooled), names.get_indexer([nearest.get(x) for x in names])

    def ranked(code: int) -> np.ndarray:
        """[4, markers] each one's type, the other type or -1, its rank and its feature."""
        own, other = moments[code], others[code]
        candidates = _highest(cohens_d(own, pooled - own, rounding), max(n, N_CANDIDATES))
        specificity = _specificity(own[candidates], moments.block(rivals[code], candidates), margin)
        best = {-1: candidates[np.argsort(-specificity, kind="stable")[:n]]}
        if other >= 0:
            best[other] = _highest(cohens_d(own, moments[other], rounding), n)
        return np.hstack(
            [np.broadcast_arrays(code, i, np.arange(len(x)) + 1, x) for i, x in best.items()]
        )

    found = [np.empty((4, 0), int), *in_order(ranked, range(len(names)))]
    types, against, ranks, features = np.hstack(found)
    inside = moments[types, features]
    rest, neighbour = pooled[features] - inside, moments[against, features]
    outside = Moments(*np.where(against < 0, rest.sums, neighbour.sums))
    columns = {
        "type": names[types],
        "comparison": np.where(against < 0, "rest", "nearest"),
        "nearest": np.append(names, "")[against],
        "rank": ranks,
        "feature": modality.features[features],
        "effect_size": cohens_d(inside, outside),
        "mean_in": inside.mean,
        "mean_out": outside.mean,
        "share_in": _share(inside, modality),
        "share_out": _share(outside, modality),
    }
    return pd.DataFrame(columns)


def _rivals(moments: Moments, pooled: Moments) -> list[np.ndarray]:
    """For each type, the others that its markers should tell it from."""
    everyone = np.arange(len(moments.n))
    if len(everyone) <= N_RIVALS + 1:
        return [np.delete(everyone, code) for code in everyone]
    variable = np.argsort(-pooled.variance)[:N_VARIABLE]
    centres = np.nan_to_num(moments[:, variable].mean).astype(np.float32)
    closest = NearestNeighbors(n_neighbors=N_RIVALS // 2).fit(centres).kneighbors()[1]
    spread = at_most(everyone, N_RIVALS // 2, np.random.default_rng(0))
    return [np.union1d(near, spread[spread != code]) for code, near in enumerate(closest)]


def cohens_d(inside: Moments, outside: Moments, margin: float = 0) -> np.ndarray:
    difference = inside.mean - outside.mean
    difference = difference - difference.clip(-margin, margin)
    spread = np.sqrt((inside.variance + outside.variance) / 2)
    # The floor keeps d finite where neither side varies, and rounding error from counting as one.
    floor = 1e-6 * (np.abs(inside.mean) + np.abs(outside.mean)) + 1e-30
    return difference / np.maximum(spread, np.maximum(floor, 0.01 * np.abs(difference)))


def _highest(effect: np.ndarray, n: int) -> np.ndarray:
    above = np.flatnonzero(effect > 1e-3)
    return above[np.argsort(-effect[above], kind="stable")[:n]]


def _specificity(inside: Moments, rivals: Moments, margin: float) -> np.ndarray:
    """The sum over rivals of the chance that a cell of this type is higher, if normal."""
    return np.nansum(ndtr(cohens_d(inside, rivals, margin) / np.sqrt(2)) - 0.5, axis=0)


def _share(moments: Moments, modality: Modality) -> np.ndarray:
    return moments.share if modality.counts.is_expression else moments.share * np.nan


def marker_profiles(
    source: Any,
    types: pd.Series | Annotated,
    markers: pd.DataFrame,
    *,
    among: Sequence[str] | None = None,
    layer: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """The `mean` and `share` in every type of each type's four best `markers`, for a dot plot.

    Only the types `among` take part, by default the 100 largest, with up to 200 cells each.
    `marks` is the type that has the feature at `rank`.
    """
    cells, labels = _located(source, types, layer, key)
    among = largest(labels, PROFILE_TYPES) if among is None else among
    if unknown := [name for name in among if name not in labels.categories]:
        raise InputError(f"No type {examples(unknown)}. There are {examples(labels.categories)}.")
    labels = labels.set_categories(labels.categories[labels.categories.isin(among)])
    top = markers[(markers["comparison"] == "rest") & (markers["rank"] <= PROFILE_MARKERS)]
    top = top.astype({"type": str, "feature": str}).sort_values("rank", kind="stable")
    top = top[top["type"].isin(among)].rename(columns={"type": "marks"})
    top = top[["modality", "feature", "marks", "rank"]]
    tables = []
    for name, modality in cells.modalities.items():
        best = top[(top["modality"] == name) & top["feature"].isin(modality.features)]
        best = best.drop_duplicates("feature")
        if best.empty:
            continue
        columns = modality.features.get_indexer(best["feature"])
        moments = type_moments(modality.counts, labels, PROFILE_CELLS, columns)
        table = pd.DataFrame({"type": labels.categories}).merge(best, how="cross")
        shares = _share(moments, modality)
        tables.append(table.assign(mean=moments.mean.ravel(), share=shares.ravel()))
    if not tables:
        return pd.DataFrame(columns=["type", *top.columns, "mean", "share"])
    return pd.concat(tables, ignore_index=True).dropna(subset="mean").reset_index(drop=True)


def dot_table(
    profiles: pd.DataFrame, order: Sequence[str] | None, modality: str, max_features: int
) -> tuple[pd.DataFrame, pd.Index, pd.Index]:
    """A dot plot's rows of `profiles`, with each `level` from 0 to 1; its types; its features."""
    table = profiles[profiles["modality"] == modality].astype(
        dict.fromkeys(["type", "marks", "feature"], str)
    )
    present = pd.Index(table["type"].unique())
    types = present if order is None else pd.Index(order).intersection(present, sort=False)
    best = table.drop_duplicates(["feature", "marks"]).sort_values("rank", kind="stable")
    best = best[best["marks"].isin(types)].drop_duplicates("feature")
    best = best.groupby("marks").head(int(np.clip(max_features // 2 // len(types), 1, 4)))
    best = best.head(max_features).sort_values("marks", key=types.get_indexer, kind="stable")
    features = pd.Index(best["feature"])
    table = table[table["feature"].isin(features) & table["type"].isin(types)]
    table = table.drop_duplicates(["type", "feature"])
    means = table.groupby("feature")["mean"]
    low, high = means.transform("min"), means.transform("max")
    return table.assign(level=(table["mean"] - low) / (high - low).clip(1e-9)), types, features
