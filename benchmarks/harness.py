"""What the quality benchmarks share: data sets, scores and tables."""

import argparse
import logging
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score

from mmidax.engine import enable_compilation_cache

REAL_SETS = [
    "yao2021_mop",
    "zeisel2015_cortex",
    "pbmc3k",
    "zheng2017_pbmc_sorted",
    "baron2016_mouse_pancreas",
    "chen2019_cortex_nuclei",
    "lohoff2022_embryo_seqfish",
    "baron2016_human_pancreas",
    "bastidasponce2019_pancreas",
    "stoeckius2017_cbmc_citeseq",
    "stoeckius2018_hashed_cell_lines",
    "pollen2014_cell_lines",
    "zilionis2019_mouse_lung",
    "tian2019_cell_lines",
]


def arguments(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    logging.basicConfig(level=logging.WARNING)
    enable_compilation_cache()
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--seeds", type=int, default=3)
    return parser


def unlabelled(adata: anndata.AnnData) -> tuple[anndata.AnnData, pd.DataFrame]:
    """The cells with no metadata at all, so that no label can reach a fit, and the metadata."""
    return anndata.AnnData(adata.X, obs=adata.obs[[]], var=adata.var[[]]), adata.obs


def scores(truth: Any, found: Any) -> dict[str, float]:
    """Cells without a label, or labelled Ambiguous, are fitted but not scored."""
    truth = np.where(np.asarray(truth, object) == "Ambiguous", -1, pd.Categorical(truth).codes)
    found = pd.Categorical(found).codes
    known = truth >= 0
    return {
        "ARI": adjusted_rand_score(truth[known], found[known]),
        "AMI": adjusted_mutual_info_score(truth[known], found[known]),
        "types": len(np.unique(found[found >= 0])),
    }


def recovered(truth: Any, found: Any, most_cells: float = np.inf) -> int:
    """The true types of at most `most_cells` that some type matches at an F1 of 0.8 or more."""
    table = pd.crosstab(np.asarray(truth), np.asarray(found)).to_numpy()
    best = (2 * table / np.add.outer(table.sum(1), table.sum(0))).max(1)
    return int(((best >= 0.8) & (table.sum(1) <= most_cells)).sum())


def least_agreement(partitions: Iterable[Any]) -> float:
    """The lowest ARI between any two partitions."""
    codes = [pd.Categorical(partition).codes for partition in partitions]
    return min((adjusted_rand_score(a, b) for a, b in combinations(codes, 2)), default=np.nan)


def linear_r2(states: np.ndarray, target: Any) -> float:
    return float(LinearRegression().fit(states, target).score(states, target))


class Results:
    """Prints each row as it comes, since the benchmarks are long."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        parts = (f"{k}={v:.3f}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
        print("#", *parts, flush=True)

    def means(self, *by: str) -> pd.DataFrame:
        table = pd.DataFrame(self.rows).drop(columns="seed", errors="ignore")
        return table.groupby(list(by), sort=False).mean(numeric_only=True)

    def show(self, *by: str) -> None:
        print(self.means(*by).round(3).to_string(na_rep=""), end="\n\n")
