"""MMIDAS with `batch_key`, beside Harmony with default Leiden."""

import anndata
import baselines
import numpy as np
from harness import Results, arguments, scores, unlabelled
from sklearn.metrics import adjusted_rand_score

import mmidax as mx

BATCH_COLUMNS = {
    "kang2018_ifnb": "condition",
    "pbmc_three_chemistries": "batch",
    "baron2016_human_pancreas": "batch",
    "tian2019_cell_lines": "batch",
    "zilionis2019_mouse_lung": "batch",
}


def corrected(counts: anndata.AnnData, batches: np.ndarray, seed: int) -> np.ndarray:
    adata = anndata.AnnData(counts.X, obs=counts.obs.assign(batch=batches), var=counts.var)
    return mx.fit(adata, batch_key="batch", seed=seed).predict(adata).obs["mmidax_type"]


def uncorrected(counts: anndata.AnnData, batches: np.ndarray, seed: int) -> np.ndarray:
    return mx.fit(counts, seed=seed).predict(counts).obs["mmidax_type"]


def adapted(counts: anndata.AnnData, batches: np.ndarray, seed: int) -> np.ndarray:
    """Fit without the last batch, adapt to it, and type every cell."""
    adata = anndata.AnnData(counts.X, obs=counts.obs.assign(batch=batches), var=counts.var)
    model = mx.fit(adata[batches != max(batches)], batch_key="batch", seed=seed)
    return model.adapt(adata).predict(adata).obs["mmidax_type"]


METHODS = {
    "corrected": corrected,
    "uncorrected": uncorrected,
    "adapted": adapted,
    "harmony": baselines.harmony_leiden,
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["corrected", "harmony"])
    options, results = parser.parse_args(), Results()
    for name, column in BATCH_COLUMNS.items():
        counts, obs = unlabelled(anndata.read_h5ad(options.data / f"{name}.h5ad"))
        batches = obs[column].to_numpy(str)
        for method in options.methods:
            for seed in range(options.seeds):
                found = METHODS[method](counts, batches, seed)
                row = scores(obs["cell_type"], found)
                row["batch ARI"] = adjusted_rand_score(batches, found)
                results.add(data=name, method=method, seed=seed, **row)
    results.show("data", "method")
    results.show("method")


if __name__ == "__main__":
    main()
