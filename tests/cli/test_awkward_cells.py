"""One fit of few cells with everything wrong with them that is still valid."""

import csv

import anndata
import numpy as np
import pandas as pd
import pytest

import mmidax as mx
from mmidax.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*not unique")

LABELS = ["=1+1", "<script>L2/3 $\\x{$"]
EMPTY = [4, 30]


@pytest.fixture(scope="module")
def adata():
    rng, kind = np.random.default_rng(0), np.arange(67) % 2
    counts = rng.poisson(np.where(np.arange(30) % 2 == kind[:, None], 20, 2)).astype(float)
    counts[:, 0], counts[:, 1], counts[7, 2], counts[8] = 0, 3, 10**6, counts[8] * 0.97
    counts[EMPTY] = 0
    given = np.where(np.arange(67) < 50, np.array(LABELS)[kind], "Unknown")
    obs = {"given": given, "donor": ["alone"] + ["a", "a", "b", "b"] * 16 + ["a", "b"]}
    return anndata.AnnData(
        counts,
        pd.DataFrame(obs, [f"@cell{i % 60}" for i in range(67)]),
        pd.DataFrame(index=[f"+<i>{i % 28}" for i in range(30)]),
    )


@pytest.fixture(scope="module")
def fitted(adata, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    adata.copy().write_h5ad(folder / "in.h5ad")
    (folder / "short.toml").write_text("[training]\ncoupling = 50\nrefining = 50\nbatch_size = 64")
    flags = ["--label-key", "given", "--batch-key", "donor", "--devices", "3"]
    paths = [f"{folder}/in.h5ad", "--config", f"{folder}/short.toml", "--out", f"{folder}/run"]
    assert main(["fit", *paths, *flags]) == 0
    return folder / "run"


def test_results_are_finite_and_on_their_own_rows(adata, fitted):
    cells = anndata.read_h5ad(fitted / "cells.h5ad")
    assert list(cells.obs["mmidax_barcode"]) == list(adata.obs_names)
    assert list(cells.obs_names[[0, 7, 60]]) == ["@cell0#1", "@cell7", "@cell0#2"]
    types = cells.obs["mmidax_type"].to_numpy()
    assert np.flatnonzero(pd.isna(types)).tolist() == EMPTY
    assert list(np.delete(types, EMPTY)) == list(np.delete(np.resize(LABELS, 67), EMPTY))
    for key in ("X_mmidax", "X_mmidax_state"):
        assert np.isfinite(np.delete(cells.obsm[key], EMPTY, axis=0)).all()


@pytest.mark.parametrize("name", ["cells.csv", "markers.csv"])
def test_no_name_becomes_a_formula(fitted, name):
    with (fitted / name).open(newline="", encoding="utf-8") as file:
        fields = pd.Series([field for row in csv.reader(file) for field in row])
    text = fields[pd.to_numeric(fields, errors="coerce").isna()]
    assert "'=1+1" in set(text) and not text.str.match("[-=+@]").any()


def test_no_name_becomes_markup(fitted):
    page = (fitted / "report.html").read_text("utf-8")
    assert "&lt;script&gt;L2/3" in page and "&lt;i&gt;" in page
    markup = page.partition("plotly.js v")[0]
    assert "<script>L2/3" not in page and "<i>" not in markup


def test_annotated_cells_read_back_with_a_slash_in_a_name(adata, fitted, tmp_path):
    annotated = adata.copy()
    mx.load(fitted).annotate(annotated)
    annotated.write_h5ad(tmp_path / "annotated.h5ad")
    back = anndata.read_h5ad(tmp_path / "annotated.h5ad")
    assert set(back.obs["mmidax_type"].dropna()) == set(back.uns["mmidax"]["types"]["type"])
    assert set(back.obs["mmidax_type"].dropna()) == set(LABELS)


def test_an_edit_keeps_the_labels_of_cells_whose_names_recur(adata, fitted, tmp_path, monkeypatch):
    kept, kept_labels = [], mx.Model._kept_labels
    monkeypatch.setattr(
        mx.Model, "_kept_labels", lambda *x: kept.append(kept_labels(*x)) or kept[-1]
    )
    (tmp_path / "names.csv").write_text("type,name\n=1+1,T\n")
    flags = ["--input", f"{fitted.parent}/in.h5ad", "--out", f"{tmp_path}/new"]
    assert main(["edit", str(fitted), f"{tmp_path}/names.csv", *flags]) == 0
    assert (kept[-1] >= 0).sum() == (adata.obs["given"] != "Unknown").sum()
