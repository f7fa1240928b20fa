"""The genes that can colour the map, each packed alone so that the page opens only one."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mmidax.analysis.expression import read_features, type_moments
from mmidax.data.cells import Cells, Modality
from mmidax.report.charts import numbers
from mmidax.report.parts import spoken
from mmidax.threads import in_order

N_LEVELS = 32
N_GENES = 1_200, 6_000
"""For the most cells that are drawn, and for few."""
_MOST_VALUES = 24_000_000
_CELLS_FOR_RANKING = 3_000
_GENES_AT_ONCE = 100

Gene = tuple[str, tuple[float, float], str]
"""Its name, its least and greatest value, and each cell's packed level between them."""


def packed(data: bytes, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> str:
    packer = zlib.compressobj(strategy=strategy)
    return base64.b64encode(packer.compress(data) + packer.flush()).decode()


def gene_levels(
    source: Cells, rows: np.ndarray, types: pd.Categorical, named: Sequence[str]
) -> dict[str, np.ndarray]:
    """The `named` genes in the cells `rows`, and then those that differ most between `types`."""
    most = int(np.clip(_MOST_VALUES // len(rows), *N_GENES))
    names = pd.Index(named, dtype=object).unique()
    if len(names) < most:
        ranks = pd.concat(_ranks(each, types) for each in source.modalities.values())
        names = names.append(ranks.sort_values(kind="stable").index).unique()
    names, taken = names[:most], set[str]()
    found: list[tuple[int, Gene]] = []
    for name, modality in source.modalities.items():
        own = names[names.isin(modality.features)]
        # A protein may bear its gene's name.
        labels = [f"{gene} ({spoken(name)})" if gene in taken else gene for gene in own]
        found += zip(names.get_indexer(own), _read(modality, rows, own, labels), strict=True)
        taken |= set(own)
    genes = pd.DataFrame([gene for _, gene in sorted(found)], columns=["genes", "limits", "levels"])
    limits = np.array(list(genes.pop("limits")), float).reshape(-1, 2)
    return {name: np.array(list(genes[name]), object) for name in genes} | {"limits": limits}


def _ranks(modality: Modality, types: pd.Categorical) -> pd.Series:
    """The features that vary, by the share of their variance that lies between types."""
    most = max(_CELLS_FOR_RANKING // len(types.categories), 3)
    moments = type_moments(modality.counts, types, most)
    pooled = moments.pooled()
    between = np.nansum(moments.n * (moments.mean - pooled.mean) ** 2, axis=0)
    varies = pooled.variance > 0
    return pd.Series(between[varies] / -pooled.variance[varies], modality.features[varies]).rank()


def _read(modality: Modality, rows: np.ndarray, own: pd.Index, labels: list[str]) -> list[Gene]:
    values = read_features(modality.counts, rows, modality.features.get_indexer(own)).T.tocsr()
    absent = ~modality.counts.present[rows]

    def block(start: int) -> list[Gene]:
        here = slice(start, start + _GENES_AT_ONCE)
        return list(map(_quantised, labels[here], np.where(absent, np.nan, values[here].toarray())))

    return [gene for part in in_order(block, range(0, len(own), _GENES_AT_ONCE)) for gene in part]


def _quantised(name: str, values: np.ndarray) -> Gene:
    """In even steps. `N_LEVELS` marks a missing value."""
    known = np.isfinite(values)
    low, high = (values[known].min(), values[known].max()) if known.any() else (0, 0)
    steps = np.where(known, np.round((values - low) * (N_LEVELS - 1) / (high - low or 1)), N_LEVELS)
    # Levels are noise but for runs of zeros, so a search for other repeats would only take time.
    return name, (low, high), packed(steps.astype(np.uint8).tobytes(), zlib.Z_RLE)


def for_the_page(record: dict[str, Any], types: pd.Categorical, n_bytes: int) -> dict[str, Any]:
    """As many genes as fit. A run that kept no cell's values has each type's mean."""
    kept = []
    for name, limits, levels in _known(record, types):
        gene = {"name": str(name), "limits": numbers(limits), "levels": levels}
        if (n_bytes := n_bytes - len(str(gene))) < 0:
            break
        kept.append(gene)
    note = "" if "genes" in record["umap"] else " (mean of the type)"
    return {"genes": kept, "nLevels": N_LEVELS, "note": note}


def _known(record: dict[str, Any], types: pd.Categorical) -> Iterator[Gene]:
    umap = record["umap"]
    if "genes" in umap:
        for name, limits, levels in zip(umap["genes"], umap["limits"], umap["levels"], strict=True):
            yield name, limits, levels if isinstance(levels, str) else packed(levels.tobytes())
    elif "marker_profiles" in record:
        for name, rows in record["marker_profiles"].groupby("feature", observed=True, sort=False):
            means = rows["mean"].groupby(rows["type"].astype(str)).first()
            yield _quantised(name, means.reindex(np.asarray(types[umap["rows"]])).to_numpy(float))
