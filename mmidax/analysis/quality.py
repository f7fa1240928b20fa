"""How far the state follows what is seldom the biology in question: depth, damage and batch."""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats

from mmidax.analysis.annotations import Annotated, batch_keys, labels_of, states_by_type
from mmidax.analysis.expression import expression_of, first_modality
from mmidax.analysis.traversal import all_axes, bounded, directions, standard_ranks
from mmidax.data.cells import Modality
from mmidax.preprocess.programmes import programme_genes

PROGRAMMES = ("mitochondrial", "ribosomal", "cell_cycle", "stress")
METRICS = ("depth", *PROGRAMMES)
_FEWEST_GENES = {"mitochondrial": 1, "ribosomal": 5, "cell_cycle": 5, "stress": 5}
"""A few genes do not speak for a programme, though any mitochondrial gene does."""
_OF_DIVISION = re.compile(
    r"MKI67|TOP2A|CDK1|UBE2C|BIRC5|CCNA2|CCNB[12]|CDC(6|20|45)|CENP[AEF]|NUSAP1|TPX2|PLK1|AURKB"
    r"|RRM2|TYMS|TK1|PCLAF|KIAA0101|2810417H13RIK|GINS2|MCM[25]|PCNA|CDT1|UHRF1",
    re.IGNORECASE,
)
"""Many genes of the cycle, such as STMN1 and the tubulins, also serve cells that never divide."""
_GENES_OF_A_DIVIDING_CELL = 3, 4
"""In a panel that has no more of them, and otherwise."""
_FEWEST_DIVIDING = 0.01
_CHANCE = 0.003
"""Three standard errors. Among many batches of few cells, a lesser ratio is luck."""


def quality(
    adata: Annotated,
    *,
    batch_key: str | None = None,
    source: Any = None,
    layer: str | None = None,
    key: str = "mmidax",
    modality: str | None = None,
) -> pd.DataFrame:
    """How far each axis of each type's state follows depth, known programmes and the batch.

    Returns a row for each `type` and `axis`: "main", along which that type's cells vary most, and
    each column of the state from "1". `depth` is Spearman's correlation with a cell's total count,
    or for logs with its number of genes. `mitochondrial`, `ribosomal`, `cell_cycle` and `stress`
    are those with the share of such genes. `batch` is the correlation ratio, or 0 if it could be
    chance, for `batch_key` or else the fit's own. What the data cannot tell is NaN: a programme of
    which it has under five genes, or the cell cycle in a type that has no dividing cells.
    """
    states, groups = states_by_type(adata, key, modality)
    batch_key = batch_key or next(iter(batch_keys(adata, key)), None)
    batches = np.full(len(states), -1) if batch_key is None else labels_of(adata, batch_key).codes
    axes, sample = all_axes(states), bounded(groups)
    read = np.sort(np.concatenate(list(sample.values())))
    metrics, parts = _metrics(first_modality(expression_of(adata, source, layer)), read), []
    for name, rows in sample.items():
        along = standard_ranks(states[rows] @ directions(states[groups[name]], axes).T)
        own, dividing = np.hsplit(metrics[read.searchsorted(rows)], [-1])
        ranks = standard_ranks(own)
        ranks[:, METRICS.index("cell_cycle")] *= dividing.mean() >= _FEWEST_DIVIDING
        correlation = np.where(ranks.any(axis=0), along.T @ ranks / len(rows), np.nan)
        parts.append(np.column_stack([correlation, _correlation_ratio(along, batches[rows])]))
    index = pd.MultiIndex.from_product([sample, map(str, axes)], names=["type", "axis"])
    table = pd.DataFrame(np.concatenate(parts), index, [*METRICS, "batch"]).reset_index()
    return table.assign(n_cells=np.repeat([len(rows) for rows in sample.values()], len(axes)))


def _metrics(modality: Modality, rows: np.ndarray) -> np.ndarray:
    """[cells, METRICS and whether it divides], all zero for values that are not expression."""
    measured = modality.counts
    if not measured.is_expression:
        return np.zeros((len(rows), len(METRICS) + 1))
    genes = programme_genes(modality.features)
    masks = np.column_stack([genes[name] for name in PROGRAMMES]).astype(float)
    masks *= masks.sum(axis=0) >= [_FEWEST_GENES[name] for name in PROGRAMMES]
    hallmarks = np.flatnonzero([bool(_OF_DIVISION.fullmatch(str(x))) for x in modality.features])
    enough = np.clip(len(hallmarks), *_GENES_OF_A_DIVIDING_CELL)

    def of_block(_: slice, block: sparse.csr_array) -> np.ndarray:
        amounts = (block if measured.scale == "counts" else block.expm1()).astype(float)
        totals = amounts.sum(axis=1)
        depth = totals if measured.scale == "counts" else np.diff(block.indptr)
        dividing = (block[:, hallmarks] > 0).sum(axis=1) >= enough
        return np.column_stack([depth, amounts @ masks / totals.clip(1e-30)[:, None], dividing])

    return np.concatenate(list(measured.cells(rows).map(of_block)))


def _correlation_ratio(values: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """[columns] the root of the share of variance between batches, adjusted as R² is."""
    values, batches = values[batches >= 0], batches[batches >= 0]
    n_batches = len(np.unique(batches))
    if not 1 < n_batches < len(values):
        return np.full(values.shape[1], np.nan)
    residuals = values - pd.DataFrame(values).groupby(batches).transform("mean").to_numpy()
    within = (residuals**2).sum(axis=0) / (len(values) - n_batches)
    total = values.var(axis=0, ddof=1)
    freedom = n_batches - 1, len(values) - n_batches
    between = (sum(freedom) * total - freedom[1] * within) / freedom[0]
    is_clear = between > stats.f.isf(_CHANCE, *freedom) * within
    return np.sqrt(is_clear * (total - within).clip(0) / total.clip(1e-30))
