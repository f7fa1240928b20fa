"""Confidence, novelty, doublets and missing genes. docs/confidence.md has the figures.

python benchmarks/confidence.py --data DIR [--tasks left_out calibration doublets transfer]
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from harness import Results, arguments, unlabelled
from inclust import guided, read
from scipy import sparse
from sklearn.metrics import roc_auc_score

import mmidax as mx

LEFT_OUT = {
    "pbmc3k": ("cell_class", ["B", "Mono", "NK"]),
    "zheng2017_pbmc_sorted": ("cell_class", ["B cell", "CD34+", "CD14+"]),
    "baron2016_human_pancreas": ("cell_type", ["alpha", "ductal", "acinar"]),
    "zeisel2015_cortex": ("cell_class", ["interneurons", "oligodendrocytes", "microglia"]),
}
"""Each seed leaves out the next of these."""
Rows = Iterator[dict[str, Any]]


def calibration_error(confidence: pd.Series, right: np.ndarray) -> float:
    """The expected calibration error, over ten bins of equal width."""
    bins = np.minimum(confidence * 10, 9).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(bins))


def thinned(cells: AnnData, rate: float, rng: np.random.Generator) -> AnnData:
    counts = sparse.csr_matrix(cells.X, copy=True)
    counts.data = rng.binomial(counts.data.astype(int), rate).astype(np.float32)
    return AnnData(counts, cells.obs, cells.var)


def with_half_the_genes(cells: AnnData, rng: np.random.Generator) -> AnnData:
    """The others are zero, as after an outer join."""
    kept = sparse.diags((rng.random(cells.n_vars) < 0.5).astype(np.float32))
    return AnnData(sparse.csr_matrix(cells.X @ kept), cells.obs, cells.var)


def calls(model: mx.Model, cells: AnnData) -> tuple[np.ndarray, pd.Series]:
    obs = model.predict(cells).obs
    return obs["mmidax_type"].to_numpy(str), obs["mmidax_confidence"].fillna(0)


def left_out(folder: Path, seed: int) -> Rows:
    """A fit without labels on 70% of the cells, less one class."""
    for name, (key, classes) in LEFT_OUT.items():
        (cells, obs), rng = unlabelled(read(folder, name)), np.random.default_rng(seed)
        absent = classes[seed % len(classes)]
        new, trained = (obs[key] == absent).to_numpy(), rng.random(len(obs)) < 0.7
        model, known = mx.fit(cells[trained & ~new], seed=seed), cells[~trained & ~new]
        types, confidence = calls(model, known)
        shallow = calls(model, thinned(known, 0.25, rng))
        sizes = model.types.set_index("type")["n_cells"]
        rare = np.isin(types, sizes.index[sizes < 0.025 * sizes.sum()])
        yield {
            "case": name,
            "class": absent,
            "new under 0.5": (calls(model, cells[new])[1] < 0.5).mean(),
            "known under 0.5": (confidence < 0.5).mean(),
            "rare under 0.5": (confidence[rare] < 0.5).mean(),
            "unchanged, half the genes": (
                calls(model, with_half_the_genes(known, rng))[0] == types
            ).mean(),
            "ECE, quarter depth": calibration_error(shallow[1], shallow[0] == types),
        }


def calibration(folder: Path, seed: int) -> Rows:
    """A fit to the authors' labels of 70% of the cells, scored against those of the others."""
    for name in LEFT_OUT:
        adata, rng = read(folder, name), np.random.default_rng(seed)
        adata = adata[adata.obs["cell_type"].notna()]
        cells, obs = unlabelled(adata)
        trained, truth = rng.random(len(obs)) < 0.7, obs["cell_type"].to_numpy(str)
        labelled = AnnData(cells.X[trained], obs.loc[trained, ["cell_type"]], cells.var)
        model, unseen = mx.fit(labelled, label_key="cell_type", seed=seed), cells[~trained]
        for condition, query in [
            ("whole", unseen),
            ("quarter depth", thinned(unseen, 0.25, rng)),
            ("half the genes", with_half_the_genes(unseen, rng)),
        ]:
            types, confidence = calls(model, query)
            right = types == truth[~trained]
            yield {
                "case": f"{condition}, {name}",
                "right": right.mean(),
                "confidence": float(confidence.mean()),
                "ECE": calibration_error(confidence, right),
            }


def doublets(folder: Path, seed: int) -> Rows:
    """Both methods see the doublets among the other cells, with no labels."""
    lines, obs = unlabelled(read(folder, "stoeckius2018_hashed_cell_lines"))
    mixed = obs["lines"].str.contains("+", regex=False).to_numpy(bool)
    scored = mixed | (obs["doublet"] == "Singlet").to_numpy()
    blood, rng = read(folder, "pbmc3k"), np.random.default_rng(seed)
    first, second = rng.integers(blood.n_obs, size=(2, blood.n_obs // 20))
    counts = sparse.vstack([blood.X, blood.X[first] + blood.X[second]], format="csr")
    added = np.arange(counts.shape[0]) >= blood.n_obs
    for case, cells, truth, kept in [
        ("two hashed lines", lines, mixed, scored),
        ("simulated in blood", AnnData(counts, var=blood.var[[]]), added, slice(None)),
    ]:
        ours = mx.fit(cells, seed=seed).predict(cells).obs["mmidax_doublet"]
        sc.pp.scrublet(cells, random_state=seed, threshold=0.25, use_approx_neighbors=False)
        scores = {"mmidax": ours, "Scrublet": cells.obs["doublet_score"]}
        yield {"case": case} | {
            name: roc_auc_score(truth[kept], score.fillna(0).to_numpy()[kept])
            for name, score in scores.items()
        }


def transfer(folder: Path, seed: int) -> Rows:
    """inClust from `xin` to `wang`, with each of five seeds once."""
    for own in range(5) if seed == 0 else []:
        for row in guided(folder, partial(mx.inclust.fit, seed=own), own):
            yield {"case": f"seed {own}"} | row


def run(description: str | None, *functions: Callable[[Path, int], Rows]) -> None:
    parser, tasks = arguments(description), {task.__name__: task for task in functions}
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    options = parser.parse_args()
    for name in options.tasks:
        results = Results()
        for seed in range(options.seeds):
            for row in tasks[name](options.data, seed):
                results.add(task=name, seed=seed, **row)
        results.show("task", "case")
        results.show("task")


if __name__ == "__main__":
    run(__doc__, left_out, calibration, doublets, transfer)
