"""The features that are specifically high in each type."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from mmidax.analysis.annotations import as_labels, members
from mmidax.analysis.expression import Moments, locate, read_features
from mmidax.analysis.sampling import at_most
from mmidax.data.cells import Modality
from mmidax.data.measured import Measured
from mmidax.data.rows import blocks, log_normalised

N_CANDIDATES = 500
# Ranking ignores this much of a difference in log expression. Otherwise genes that are high
# everywhere, such as ribosomal ones, would win on small differences by their low variance.
MARGIN = 0.5
PROFILE_MARKERS = 4
PROFILE_CELLS = 200

COLUMNS = ["type", "modality", "comparison", "nearest", "rank", "feature", "effect_size"]
COLUMNS += ["mean_in", "mean_out", "share_in", "share_out"]


def markers(
    source: Any,
    types: pd.Series,
    *,
    layer: str | None = None,
    n_markers: int = 20,
    nearest: Mapping[str, str] | pd.Series | None = None,
) -> pd.DataFrame:
    """Each type's markers in every modality, from one pass over all the cells and features.

    `source` is an AnnData, a MuData, a path or opened `Cells`, and `types` is indexed by cell name.
    Rows whose `comparison` is "rest" set the type against all other cells. They are ranked by how
    well they tell it from each other type in turn, so a gene shared with a rare sister type comes
    after one of its own. `nearest` maps a type to another, and adds rows against that one alone.

    `effect_size` is Cohen's d. Means are of log-normalised values. Shares are of cells above zero,
    and NaN for values that are not expression. A single type has no markers.
    """
    cells, rows = locate(source, types.index, layer)
    labels = as_labels(types)
    codes = np.full(len(cells.obs), -1)
    codes[rows] = labels.codes
    nearest = {} if nearest is None else dict(nearest)
    tables = [
        table.assign(modality=name)
        for name, modality in cells.modalities.items()
        for table in _markers_in(modality, codes, labels.categories, nearest, n_markers)
        if len(table)
    ]
    return (
        pd.concat(tables, ignore_index=True)[COLUMNS] if tables else pd.DataFrame(columns=COLUMNS)
    )


def _markers_in(
    modality: Modality, codes: np.ndarray, names: pd.Index, nearest: Mapping[str, str], n: int
) -> Iterator[pd.DataFrame]:
    measured = modality.measured
    codes = np.where(measured.present, codes, -1)
    moments = Moments.zeros(len(names), len(modality.features))
    for start, block in blocks(measured.rows):
        moments.add(log_normalised(block, measured.scale), codes[start : start + block.shape[0]])
    rest = moments.rest()
    margin = MARGIN if _is_expression(measured) else 0
    for code, name in enumerate(names):
        effect = _cohens_d(moments[code], rest[code])
        candidates = _highest(effect, max(n, N_CANDIDATES))
        specificity = _specificity(moments[:, candidates], code, margin)
        best = candidates[np.argsort(-specificity, kind="stable")[:n]]
        table = _table(modality, best, moments[code], rest[code])
        yield table.assign(type=name, comparison="rest", nearest="")
        if (other := nearest.get(name)) in names:
            outside = moments[names.get_loc(other)]
            best = _highest(_cohens_d(moments[code], outside), n)
            table = _table(modality, best, moments[code], outside)
            yield table.assign(type=name, comparison="nearest", nearest=other)


def _cohens_d(inside: Moments, outside: Moments, margin: float = 0) -> np.ndarray:
    difference = inside.mean - outside.mean
    difference = difference - difference.clip(-margin, margin)
    spread = np.sqrt((inside.variance + outside.variance) / 2)
    # The floor keeps d finite where neither side varies, and rounding error from counting as one.
    floor = 1e-6 * (np.abs(inside.mean) + np.abs(outside.mean)) + 1e-30
    return difference / np.maximum(spread, np.maximum(floor, 0.01 * np.abs(difference)))


def _highest(effect: np.ndarray, n: int) -> np.ndarray:
    order = np.argsort(-effect, kind="stable")[:n]
    return order[effect[order] > 1e-3]


def _specificity(moments: Moments, code: int, margin: float) -> np.ndarray:
    """The mean over other types of the chance that a cell of this one is higher, if normal."""
    others = moments[np.arange(len(moments.n)) != code]
    return np.nansum(ndtr(_cohens_d(moments[code], others, margin) / np.sqrt(2)) - 0.5, axis=0)


def _is_expression(measured: Measured) -> bool:
    return measured.scale in ("counts", "log")


def _share(moments: Moments, measured: Measured) -> np.ndarray:
    return moments.share if _is_expression(measured) else moments.share * np.nan


def _table(modality: Modality, best: np.ndarray, inside: Moments, outside: Moments) -> pd.DataFrame:
    inside, outside = inside[best], outside[best]
    return pd.DataFrame(
        {
            "rank": np.arange(len(best)) + 1,
            "feature": modality.features[best],
            "effect_size": _cohens_d(inside, outside),
            "mean_in": inside.mean,
            "mean_out": outside.mean,
            "share_in": _share(inside, modality.measured),
            "share_out": _share(outside, modality.measured),
        }
    )


def marker_profiles(
    source: Any, types: pd.Series, markers: pd.DataFrame, *, layer: str | None = None
) -> pd.DataFrame:
    """The `mean` and `share` in every type of each type's four best `markers`, for a dot plot.

    They are measured on up to 200 cells a type. `marks` is the type that has the feature at `rank`.
    """
    cells, rows = locate(source, types.index, layer)
    labels, rng = as_labels(types), np.random.default_rng(0)
    top = markers[(markers["comparison"] == "rest") & (markers["rank"] <= PROFILE_MARKERS)]
    top = top.astype({"type": str, "feature": str}).sort_values("rank", kind="stable")
    top = top.rename(columns={"type": "marks"})[["modality", "feature", "marks", "rank"]]
    tables = []
    for name, modality in cells.modalities.items():
        measured = modality.measured
        best = top[(top["modality"] == name) & top["feature"].isin(modality.features)]
        best = best.drop_duplicates("feature")
        groups = members(labels, measured.present[rows])
        if best.empty or not groups:
            continue
        sample = np.sort(np.concatenate([at_most(g, PROFILE_CELLS, rng) for g in groups.values()]))
        moments = Moments.zeros(len(labels.categories), len(best))
        columns = modality.features.get_indexer(best["feature"])
        moments.add(read_features(measured, rows[sample], columns), labels.codes[sample])
        table = pd.DataFrame({"type": labels.categories}).merge(best, how="cross")
        tables.append(
            table.assign(mean=moments.mean.ravel(), share=_share(moments, measured).ravel())
        )
    if not tables:
        return pd.DataFrame(columns=["type", *top.columns, "mean", "share"])
    return pd.concat(tables, ignore_index=True).dropna(subset="mean").reset_index(drop=True)
