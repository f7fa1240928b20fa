"""However the same cells are ordered, cut and stored, each gets the same prediction."""

import anndata
import loompy
import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

import mmidax as mx

pytestmark = pytest.mark.filterwarnings("ignore:.*zarr", "ignore:.*not unique")


@pytest.fixture(scope="module")
def model(cells, batches):
    """A default fit that does not know the last nine genes."""
    return mx.fit(cells[:, :-9].copy(), obs=batches, batch_key="batch", devices=1)


@pytest.fixture(scope="module")
def cells():
    simulated = mx.simulate(600, 129, 6, depth=1000)
    return anndata.AnnData(simulated.X, simulated.obs[[]], simulated.var[[]])


@pytest.fixture(scope="module")
def batches(cells):
    """Kept apart from the cells, since most formats have no place for it."""
    return pd.DataFrame({"batch": np.resize(["a", "b"], cells.n_obs)}, cells.obs_names)


@pytest.fixture(scope="module")
def expected(model, cells, batches):
    found = model.predict(cells, obs=batches)
    assert found.obs["mmidax_type"].nunique() > 1
    return found


def in_memory(form):
    return lambda adata, _: anndata.AnnData(form(adata.X), adata.obs, adata.var)


def view(adata, _):
    return anndata.concat([adata, adata[:1]])[:-1]


def h5ad(adata, folder):
    adata.write_h5ad(folder / "a.h5ad")
    return folder / "a.h5ad"


def backed(adata, folder):
    return anndata.read_h5ad(h5ad(adata, folder), backed="r")


def zarr(adata, folder):
    adata.write_zarr(folder / "a.zarr")
    return folder / "a.zarr"


def loom(adata, folder):
    names = {"Gene": np.array(adata.var_names)}, {"CellID": np.array(adata.obs_names)}
    loompy.create(str(folder / "a.loom"), adata.X.T.toarray(), *names)
    return folder / "a.loom"


def mtx(adata, folder):
    scipy.io.mmwrite(folder / "matrix.mtx", adata.X.T)
    (folder / "genes.tsv").write_text("\n".join(adata.var_names))
    (folder / "barcodes.tsv").write_text("\n".join(adata.obs_names))
    return folder


def csv(adata, folder):
    adata.to_df().to_csv(folder / "a.csv")
    return folder / "a.csv"


def tsv_from_r(adata, folder):
    adata.to_df().T.to_csv(folder / "a.tsv.gz", sep="\t", index_label=False)
    return folder / "a.tsv.gz"


STORES = {
    "csc": in_memory(sparse.csc_matrix),
    "float64": in_memory(lambda x: x.toarray().astype(float)),
    "integer": in_memory(lambda x: sparse.csr_array(x, dtype=np.uint16)),
    **{store.__name__: store for store in (view, h5ad, backed, zarr, loom, mtx, csv, tsv_from_r)},
}


@pytest.mark.parametrize(("seed", "store"), list(enumerate(STORES)))
def test_order_and_storage_do_not_change_a_prediction(
    model, cells, batches, expected, tmp_path, seed, store
):
    rng = np.random.default_rng(seed)
    for n in (1, rng.integers(2, 513), 513):
        rows = rng.permutation(cells.n_obs)[:n]
        (folder := tmp_path / str(n)).mkdir()
        query = cells[rows, rng.permutation(cells.n_vars)].copy()
        found, wanted = model.predict(STORES[store](query, folder), obs=batches), expected[rows]
        assert list(found.obs_names) == list(wanted.obs_names)
        assert list(found.obs["mmidax_type"]) == list(wanted.obs["mmidax_type"])
        for key in ("X_mmidax", "X_mmidax_state"):
            np.testing.assert_allclose(found.obsm[key], wanted.obsm[key], atol=1e-4)
