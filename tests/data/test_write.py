import csv

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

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


@pytest.mark.parametrize(("n_genes", "index_type"), [(3, "int32"), (2**20, "int64")])
def test_blocks_are_written_with_offsets_that_fit_and_can_be_sliced(tmp_path, n_genes, index_type):
    block = sparse.eye_array(1024, n_genes, format="csr", dtype="f4")
    write_h5ad(anndata.AnnData(shape=(2048, n_genes)), tmp_path / "a.h5ad", blocks=[block, block])
    with h5py.File(tmp_path / "a.h5ad") as file:
        assert file["X/indptr"].dtype == file["X/indices"].dtype == index_type
        values = anndata.io.read_elem(file["X"])
    assert (values[::1024] != block[[0, 0]]).nnz == 0


def test_a_long_table_keeps_seven_digits_and_its_blanks(tmp_path):
    values = np.random.default_rng(0).lognormal(0, 9, 50_002).astype("f4")
    values[[0, -1]] = np.nan, -np.inf
    write_csv(pd.DataFrame({"name": "banana", "x": values}), tmp_path / "a.csv", index=False)
    table = pd.read_csv(tmp_path / "a.csv")
    np.testing.assert_allclose(table["x"], values, rtol=1e-6)
    assert set(table["name"]) == {"banana"}


def test_a_table_of_any_columns_is_written_as_pandas_would(tmp_path):
    columns = {
        'say "a,b"': pd.Categorical(['1,"2"', None, "nan\nx"]),
        "codes": pd.Categorical([1, None, 1]),
        "count": pd.array([2**60 + 1, None, -3], dtype="Int64"),
        "text": pd.array(["é", None, ""], dtype="string"),
        "flag": [True, False, True],
        "p": [1e-300, np.nan, 1 / 3],
        "nothing": None,
    }
    for frame in (whole := pd.DataFrame(columns, ["a", "a", "b"]), whole[:0]):
        write_csv(frame, tmp_path / "a.csv")
        assert (tmp_path / "a.csv").read_bytes().decode() == frame.to_csv(lineterminator="\r\n")
