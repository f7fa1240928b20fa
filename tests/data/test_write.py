import csv

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mmidax.data import simulate as simulation
from mmidax.data.write import write_csv, write_h5ad


@pytest.mark.filterwarnings("ignore:.*not unique")
def test_awkward_annotations_read_back(tmp_path):
    obs = pd.DataFrame(
        {
            "mixed": [1, "a", None],
            "CD4/CD8": pd.array(["L2/3", None, "x"], dtype="string"),
            "nothing": [None] * 3,
            "when": pd.to_datetime(["2020-01-02"] * 3),
            "n": pd.array([1, None, 3], dtype="Int64"),
        },
        index=pd.Index(["a", "a", "b"], name="mixed"),
    )
    adata = anndata.AnnData(obs=obs, uns={"run": {"layer": None, "sizes": (1, 2)}})
    write_h5ad(adata, path := tmp_path / "cells.h5ad")
    back = anndata.read_h5ad(path)
    assert list(back.obs_names) == ["a", "a", "b"]
    assert back.obs["mixed"].dropna().tolist() == ["1", "a"]
    assert back.obs["CD4_CD8"].dropna().tolist() == ["L2/3", "x"]
    assert back.obs["n"].dropna().tolist() == [1, 3]
    assert adata.obs.equals(obs)
    encodings = set()
    with h5py.File(path) as file:
        file.visititems(lambda _, item: encodings.add(item.attrs.get("encoding-type")))
    assert not encodings & {"null", "nullable-string-array"}


def test_text_cannot_become_a_formula(tmp_path):
    frame = pd.DataFrame(
        {"=h": pd.Categorical(["+a", "'+a"]), "x": [-1.5, 2], "y": ["a\r=1", " @b"]},
        index=pd.Index(["-c", "d"], name="@i"),
    )
    write_csv(frame, path := tmp_path / "cells.csv")
    with path.open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'@i", "'=h", "x", "y"],
            ["'-c", "'+a", "-1.5", "a\r=1"],
            ["d", "'+a", "2.0", "' @b"],
        ]


def test_a_written_simulation_is_the_one_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "_BLOCK_VALUES", 1000)
    simulation.write_simulation(tmp_path / "a.h5ad", 90, 40, 7, sort=True)
    written, held = (
        anndata.read_h5ad(tmp_path / "a.h5ad"),
        simulation.simulate(90, 40, 7, sort=True),
    )
    np.testing.assert_array_equal(written.X.toarray(), held.X.toarray())
    assert written.obs["cell_type"].cat.codes.is_monotonic_increasing


def test_simulated_counts_have_the_planted_moments():
    plan = simulation.plan_simulation(4000, 100, 1, depth=1000)
    counts = plan.counts().toarray()
    means = np.exp(plan.log_means + np.outer(plan.gradient, plan.gradient_effect))
    means *= (plan.depths / means.sum(1))[:, None]
    residuals = (counts - means) / np.sqrt(means + means**2 / 5)
    assert (residuals.mean(), residuals.var()) == pytest.approx((0, 1), abs=0.02)
    assert np.count_nonzero(plan.gradient_effect) == 10


@pytest.mark.parametrize(("n_genes", "index_type"), [(3, "int32"), (2**20, "int64")])
def test_blocks_are_written_with_offsets_that_fit_and_can_be_sliced(tmp_path, n_genes, index_type):
    block = sparse.eye_array(1024, n_genes, format="csr", dtype="f4")
    write_h5ad(anndata.AnnData(shape=(2048, n_genes)), tmp_path / "a.h5ad", blocks=[block, block])
    with h5py.File(tmp_path / "a.h5ad") as file:
        assert file["X/indptr"].dtype == file["X/indices"].dtype == index_type
        values = anndata.io.read_elem(file["X"])
    assert (values[::1024] != block[[0, 0]]).nnz == 0
