"""Small planted data, and the few fits that all tests share."""

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import mmidax as mx

N_GENES = 120
TYPES = np.array(["B", "T/NK", "mono", "stranger"])
TINY = {
    "architecture": {"hidden": 96, "latent": 16},
    "training": {"length": 600, "batch_size": 64, "learning_rate": 3e-3},
}


def plant(n_cells, seed, batch="query", stimulated=None, n_types=4):
    """Counts of four types, with effects of the batch and of a condition on genes 100 to 109."""
    genes, rng = np.random.default_rng(0), np.random.default_rng(seed)
    profiles = genes.normal(0, 0.7, N_GENES) + 2.0 * (genes.random((4, N_GENES)) < 0.15)
    shifts = dict(
        zip(["reference", "query", "later"], genes.normal(0, 0.4, (3, N_GENES)), strict=True)
    )
    kind = np.arange(n_cells) % n_types
    treated = rng.random(n_cells) < 0.5 if stimulated is None else np.full(n_cells, stimulated)
    logs = profiles[kind] + shifts[batch]
    logs[:, 100:110] += 1.5 * treated[:, None]
    rates = np.exp(logs) / np.exp(logs).sum(1, keepdims=True) * rng.uniform(400, 900, (n_cells, 1))
    obs = {"truth": TYPES[kind], "batch": batch, "condition": np.where(treated, "stim", "ctrl")}
    obs["age"] = rng.normal(50, 10, n_cells)
    return AnnData(
        sparse.csr_matrix(rng.poisson(rates), dtype=np.float32),
        pd.DataFrame(obs, [f"{batch}-{seed}-{i}" for i in range(n_cells)]),
        pd.DataFrame(index=[f"gene{i}" for i in range(N_GENES)]),
    )


@pytest.fixture(scope="session")
def planted():
    return plant


@pytest.fixture(scope="session")
def tiny_settings():
    return TINY


@pytest.fixture(scope="session")
def cells():
    """A labelled reference that lacks the stranger, and a query. No B cell is stimulated."""
    reference = plant(240, 1, "reference", n_types=3)
    reference.obs["label"] = reference.obs["truth"]
    joined = anndata.concat([reference, plant(240, 2)], join="outer")
    return joined[(joined.obs["truth"] != "B") | (joined.obs["condition"] == "ctrl")].copy()


@pytest.fixture(scope="session")
def guided_options():
    """A quarter of the genes are left to the readout."""
    covariates = ["batch", "condition", "age"]
    return {"covariates": covariates, "label_key": "label", "n_new": 3, "n_genes": 90}


@pytest.fixture(scope="session")
def guided(cells, guided_options):
    return mx.inclust.fit(cells, **guided_options, config=TINY, devices=1)
