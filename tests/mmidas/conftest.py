import anndata
import pytest

import mmidax as mx


@pytest.fixture(scope="session")
def quick():
    """Settings for fits whose point is not the quality of the answer."""
    sizes = {"hidden": 32, "embedding": 8}
    return {
        "start": {"repeats": 3},
        "architecture": sizes,
        "other_architecture": sizes,
        "training": {"coupling": 150, "refining": 150, "pruning_round": 50, "batch_size": 64},
    }


@pytest.fixture(scope="session")
def planted():
    """Three types and a gradient."""
    simulated = mx.simulate(5000, 400, 3, seed=3)
    return simulated[simulated.obs.groupby("cell_type", observed=True).cumcount() < 400].copy()


@pytest.fixture(scope="session")
def counts(planted):
    """The same cells with nothing that gives the answer away."""
    return anndata.AnnData(planted.X.copy(), obs=planted.obs[[]], var=planted.var[[]])
