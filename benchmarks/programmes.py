"""Whether the state's supported axes are the programmes that are there, and can be read."""

from typing import Any

import anndata
import numpy as np
import pandas as pd
from harness import Results, arguments, unlabelled
from scipy import stats

import mmidax as mx
from mmidax.preprocess.programmes import named_programmes

N_GENES, SIZES, PLANTED = 1500, (200, 300, 600, 1500), (0, 1, 3)
KINDS = {
    "two-sided": (60, 0.5, False),
    "weak": (60, 0.3, False),
    "strong": (100, 0.9, False),
    "one-sided": (30, 0.8, True),
}
"""A programme's genes, the size of their effects, and whether it only raises them."""


def planted_cells(kind: str, seed: int) -> tuple[anndata.AnnData, np.ndarray, np.ndarray]:
    """The counts, each cell's type, and each type's number of programmes, which are its own."""
    rng, (n_genes, size, raises) = np.random.default_rng(seed), KINDS[kind]
    sizes, numbers = np.repeat(SIZES, len(PLANTED)), np.tile(PLANTED, len(SIZES))
    base, blocks = rng.normal(0, 1.2, N_GENES), []
    for n_cells, number in zip(sizes, numbers, strict=True):
        logs = base + (rng.random(N_GENES) < 0.1) * rng.normal(0, 1.5, N_GENES)
        for _ in range(number):
            effects = np.zeros(N_GENES)
            effects[rng.choice(N_GENES, n_genes, replace=False)] = rng.normal(0, size, n_genes)
            usage = rng.gamma(2, 0.7, n_cells) if raises else rng.normal(size=n_cells)
            logs = logs + np.outer(usage, np.abs(effects) if raises else effects)
        shares = np.exp(logs) / np.exp(logs).sum(-1, keepdims=True)
        means = shares * rng.lognormal(np.log(3000), 0.35, (n_cells, 1))
        blocks.append(rng.poisson(rng.gamma(5, means / 5)))
    types = np.repeat(np.arange(len(sizes)), sizes)
    return anndata.AnnData(np.vstack(blocks).astype("f4")), types, numbers


def planted(kind: str, seed: int) -> dict[str, Any]:
    cells, truth, numbers = planted_cells(kind, seed)
    model = mx.fit(cells, seed=seed)
    found = model.predict(cells).obs["mmidax_type"].astype(str)
    axes = model.programmes.drop_duplicates(["type", "axis"]).astype({"type": str})
    counted = axes.groupby("type")["supported"].sum()[
        found.groupby(truth).agg(lambda x: x.mode()[0])
    ]
    print("# planted", *numbers, "supported", *counted)
    return {"types": len(model.types), "number right": np.mean(counted.to_numpy() == numbers)}


def interferon(adata: anndata.AnnData, seed: int, batch_key: str | None) -> dict[str, Any]:
    """An axis is led by interferon if three of its first ten genes are of that response."""
    cells, obs = unlabelled(adata)
    cells.obs["condition"] = obs["condition"]
    model = mx.fit(cells, seed=seed, batch_key=batch_key)
    result, table = model.predict(cells), model.programmes
    types, kinds = result.obs["mmidax_type"].astype(str), named_programmes(cells.var_names)
    t_cells = types[obs["cell_type"].str.startswith("CD4")].mode()[0]
    leading = table[table["type"] == t_cells].groupby("axis").head(10)
    led = (
        leading["feature"].isin(cells.var_names[kinds["interferon"]]).groupby(leading["axis"]).sum()
    )
    print(
        leading.groupby(["axis", "supported", "programme"], observed=True)["feature"]
        .agg(" ".join)
        .to_string()
    )
    depth = cells.X.sum(1).A1
    measures = {"depth": depth, "ribosomal share": cells.X @ kinds["ribosomal"] / depth}
    first = pd.Series(result.obsm["X_mmidax_state"][:, 0])
    follows = {
        f"first axis follows {name}": np.mean(
            [
                abs(stats.spearmanr(first[rows], values[rows])[0]) > 0.5
                for rows in types.groupby(types).indices.values()
            ]
        )
        for name, values in measures.items()
    }
    return {"interferon axes in T cells": int((led >= 3).sum()), **follows}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", default=[*KINDS, "kang", "kang by batch"])
    options = parser.parse_args()
    for case in options.cases:
        results = Results()
        for seed in range(options.seeds):
            if case in KINDS:
                row = planted(case, seed)
            else:
                adata = anndata.read_h5ad(options.data / "kang2018_ifnb.h5ad")
                row = interferon(adata, seed, "condition" if "batch" in case else None)
            results.add(case=case, seed=seed, **row)
        results.show("case")


if __name__ == "__main__":
    main()
