import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

GENES = [f"MT-{i}" for i in range(8)] + [f"G{i}" for i in range(492)]


@pytest.fixture(scope="session")
def blood():
    """Draws cells of named types, each with markers of its own. DC is close to Mono."""
    rng = np.random.default_rng(0)
    base = rng.normal(0, 1.2, len(GENES))
    logs = {name: base + 2.5 * (rng.random(len(GENES)) < 0.06) for name in ("T", "B", "NK", "Mono")}
    logs["DC"] = logs["Mono"] + 2.5 * (rng.random(len(GENES)) < 0.04)
    shares = {name: np.exp(x[8:]) / np.exp(x[8:]).sum() for name, x in logs.items()}
    shares = {name: np.append(np.full(8, 0.03 / 8), 0.97 * x) for name, x in shares.items()}

    def draw(seed, **sizes):
        rng, truth = np.random.default_rng(seed), np.repeat(list(sizes), list(sizes.values()))
        means = np.array([shares[name] for name in truth]) * rng.lognormal(7, 0.3, (len(truth), 1))
        counts = sparse.csr_matrix(
            rng.poisson(means * rng.gamma(5, 1 / 5, means.shape)), dtype="f4"
        )
        obs = pd.DataFrame({"truth": truth}, [f"{seed}_{i}" for i in range(len(truth))])
        return anndata.AnnData(counts, obs, pd.DataFrame(index=GENES))

    return draw


@pytest.fixture(scope="session")
def dying():
    """Makes cells lose most of their counts, but not the mitochondrial ones."""

    def leak(counts):
        counts = counts.toarray().astype(int)
        counts[:, 8:] = np.random.default_rng(0).binomial(counts[:, 8:], 0.15)
        return sparse.csr_matrix(counts * np.where(np.arange(len(GENES)) < 8, 2, 1), dtype="f4")

    return leak
