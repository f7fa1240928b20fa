"""A stand-in for a fit: the true types of simulated cells, with linear embeddings and decoder."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy.cluster import hierarchy
from sklearn.decomposition import PCA

from mmidax.data.simulate import simulate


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


@pytest.fixture
def fitted():
    """Makes annotated cells and their model, for given type names and a prefix of the genes."""

    def make(names, gene_prefix="", n_cells=150):
        adata = simulate(n_cells, 100, len(names), seed=0)
        adata.var_names = gene_prefix + adata.var_names
        return adata, stand_in(adata, adata.obs["cell_type"].array.rename_categories(names))

    yield make
    plt.close("all")
