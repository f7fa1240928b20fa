"""Extending a reference, and mapping gene panels onto it. docs/references.md has the figures.

python benchmarks/references.py --data DIR [--tasks left_out known panels] [--seeds N]
"""

from pathlib import Path

import numpy as np
from anndata import AnnData
from confidence import LEFT_OUT, Rows, calibration_error, calls, run
from harness import unlabelled
from inclust import read
from sklearn.linear_model import LogisticRegression

import mmidax as mx

BY_BATCH = ["baron2016_human_pancreas", "pbmc_three_chemistries", "tian2019_cell_lines"]


def left_out(folder: Path, seed: int) -> Rows:
    """A fit on 70% of the cells, less one class. The query is that class and the other 30%."""
    for name, (key, classes) in LEFT_OUT.items():
        (cells, obs), rng = unlabelled(read(folder, name)), np.random.default_rng(seed)
        absent = classes[seed % len(classes)]
        new, trained = (obs[key] == absent).to_numpy(), rng.random(len(obs)) < 0.7
        reference, query, new = cells[trained & ~new], cells[~trained | new], new[~trained | new]
        model = mx.fit(reference, seed=seed)
        grown = model.extend(query)
        added = ~np.isin(calls(grown, query)[0], model.type_names)

        def n_groups(cells: AnnData, model: mx.Model = model) -> int:
            return len(model.predict(cells).uns["mmidax"].get("new_groups", []))

        yield {
            "case": f"{name}, {absent}",
            "added": len(grown.types) - len(model.types),
            "F1": 2 * (added & new).sum() / (added.sum() + new.sum()),
            "told of with it": n_groups(query),
            "told of without it": n_groups(query[~new]),
            "reference unchanged": (
                calls(grown, reference)[0] == calls(model, reference)[0]
            ).mean(),
        }


def known(folder: Path, seed: int) -> Rows:
    """A fit on one batch. Each other batch is a query, less the types that the first lacks."""
    for name in BY_BATCH:
        cells, obs = unlabelled(read(folder, name))
        batches = sorted(set(obs["batch"]))
        first = (obs["batch"] == batches.pop(seed % len(batches))).to_numpy()
        model = mx.fit(cells[first], seed=seed)
        shared = obs["cell_type"].isin(obs["cell_type"][first])
        for batch in batches:
            grown = model.extend(cells[(shared & (obs["batch"] == batch)).to_numpy()])
            yield {"case": f"{name}, {batch}", "added": len(grown.types) - len(model.types)}


def panels(folder: Path, seed: int) -> Rows:
    """A fit to the labels of 70% of the cells, and random genes of the others."""
    for name in LEFT_OUT:
        adata, rng = read(folder, name), np.random.default_rng(seed)
        cells, obs = unlabelled(adata[adata.obs["cell_type"].notna()])
        trained, truth = rng.random(len(obs)) < 0.7, obs["cell_type"].to_numpy(str)
        labelled = AnnData(cells.X[trained], obs.loc[trained, ["cell_type"]], cells.var)
        model = mx.fit(labelled, label_key="cell_type", seed=seed)
        for n_genes in (100, 300, 1000):
            panel = cells[:, np.sort(rng.permutation(cells.n_vars)[:n_genes])].copy()
            types, confidence = calls(model, panel[~trained])
            x = panel.X.toarray()
            x = np.log1p(x / np.maximum(x.sum(1, keepdims=True), 1) * np.median(x.sum(1)))
            baseline = LogisticRegression(max_iter=500).fit(x[trained], truth[trained])
            yield {
                "case": f"{n_genes} genes, {name}",
                "right": (types == truth[~trained]).mean(),
                "logistic regression": baseline.score(x[~trained], truth[~trained]),
                "ECE": calibration_error(confidence, types == truth[~trained]),
            }


if __name__ == "__main__":
    run(__doc__, left_out, known, panels)
