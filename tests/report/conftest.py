"""A stand-in for a fit: the true types of simulated cells, with linear embeddings and decoder."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy.cluster import hierarchy
from sklearn.decomposition import PCA

from mmidax import analysis
from mmidax.data.simulate import simulate
from mmidax.report import write_report


def stand_in(adata, types):
    """Annotate `adata` in place as a model would, and return that model."""
    names, codes = list(types.categories), types.codes
    counts = adata.X.toarray()
    x = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    means = pd.DataFrame(x).groupby(codes).mean().to_numpy()
    within = PCA(2, random_state=0).fit(x - means[codes])
    z = PCA(30, random_state=0).fit_transform(x)
    centres = pd.DataFrame(z).groupby(codes).mean()
    sizes = np.bincount(codes)
    adata.obs["mmidax_type"] = types
    adata.obs["donor"] = np.arange(adata.n_obs) % 9
    adata.obs["stage"] = adata.obs["donor"] / 8
    adata.obsm["X_mmidax"] = z
    adata.obsm["X_mmidax_state"] = within.transform(x - means[codes])
    several = len(names) > 1
    steps = np.arange(0, 1000, 25)
    adata.uns["mmidax"] = {
        "settings": '{"seed": 0}',
        "summary": {"consensus": 0.937 if several else np.nan, "seconds": 42.0},
        "types": pd.DataFrame(
            {
                "type": names,
                "n_cells": sizes,
                "consensus": np.linspace(1, 0.75, len(names)),
                "n_held_out": sizes // 10,
                "nearest": np.roll(names, 1) if several else "",
                "separation": 5.0 if several else np.nan,
                "valley": 0.1 if several else np.nan,
            }
        ),
        "tree": hierarchy.linkage(centres, "average") if several else np.empty((0, 4)),
        "consensus_matrix": np.diag(sizes) + np.eye(len(names), k=1),
        "pruning": pd.DataFrame(
            {
                "step": [500, 750, 975],
                "n_types": len(names) + np.array([3, 1, 0]),
                "min_consensus": [0.2, 0.5, 0.75],
                "mean_consensus": [0.8, 0.9, 0.94],
            }
        ),
        "history": pd.DataFrame(
            {"step": steps, "stage": np.where(steps < 500, "train", "prune")}
            | dict.fromkeys(["loss", "reconstruction", "kl", "distance"], 900 + 1e4 / (steps + 50))
            | dict.fromkeys(["entropy", "agreement", "view_consensus"], steps / (steps + 50))
        ),
    }
    return SimpleNamespace(
        type_names=names,
        features=lambda modality=None: list(adata.var_names),
        feature_spread=lambda modality=None: x.std(axis=0),
        decode=lambda types, states, modality=None: (
            means[[names.index(name) for name in types]] + within.inverse_transform(states)
        ),
    )


@pytest.fixture(scope="session")
def fitted():
    """Makes annotated cells and their model, for given type names and a prefix of the genes."""

    def make(names, gene_prefix="", n_cells=150):
        adata = simulate(n_cells, 100, len(names), seed=0)
        adata.var_names = gene_prefix + adata.var_names
        return adata, stand_in(adata, adata.obs["cell_type"].array.rename_categories(names))

    return make


@pytest.fixture(scope="session")
def programmes():
    """Makes a model's table of programmes from rows of a type, an axis, a name and its genes."""

    def make(*axes):
        rows = [
            (name, axis, programme, gene, 1 / rank, "rna")
            for name, axis, programme, genes in axes
            for rank, gene in enumerate(genes, 1)
        ]
        return pd.DataFrame(
            rows, None, ["type", "axis", "programme", "feature", "loading", "modality"]
        )

    return make


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def full_report(fitted, tmp_path_factory):
    """A page with every section, of cells whose names look like markup or mathematics."""
    names = ["<b>T & NK</b>", r"$\nope^{$ %{x}", "__proto__", "树突 L2/3 </script>"]
    cells, model = fitted(names, gene_prefix="_$<i>$", n_cells=900)
    rng, types = np.random.default_rng(0), cells.uns["mmidax"]["types"]
    types["supported"], types["flag"] = [True, True, False, True], ["", "", "", "doublets"]
    types["class"], types["later_column"] = ["<u>x", "<u>x", "y", "y"], [0.125, 2, 3, 4]
    classes = types.set_index("type")["class"]
    cells.obs["mmidax_class"] = cells.obs["mmidax_type"].map(classes)
    for name in ("confidence", "novelty", "doublet"):
        cells.obs[f"mmidax_{name}"] = rng.random(cells.n_obs)
    cells.obs["<u>group"] = np.where(cells.obs["donor"] < 4, "control", "<u>case")
    cells.uns["mmidax"]["batch_key"] = "stage"
    markers = analysis.markers(cells, cells.obs["mmidax_type"])
    best = markers.groupby("type")["feature"].first()
    leaves = list(cells.obs["cell_type"].cat.categories)
    path = tmp_path_factory.mktemp("report") / "report.html"
    tables = write_report(
        path,
        cells,
        markers,
        model=model,
        condition_key="<u>group",
        sample_key="donor",
        marker_lists={"<u>first": [best[names[0]]]},
        root=names[0],
        reference_key="cell_type",
        taxonomy=pd.DataFrame(
            {"label": ["root", *leaves], "parent": [None] + ["root"] * 4, "height": [1, 0, 0, 0, 0]}
        ),
        metadata_keys=["gradient"],
        donor_key="donor",
        progression_key="stage",
        gene_sets={"_set $a$": cells.var_names[:9]},
    )
    return SimpleNamespace(path=path, cells=cells, names=names, best=best, tables=tables)
