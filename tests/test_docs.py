"""The docs' `python` blocks run as they stand."""

import re
from pathlib import Path

import anndata
import jax
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.mmidas.settings import Settings, to_dict

DOCS = Path(__file__).parents[1] / "docs"


def run(page, **names):
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
        exec(block, names)
    return names


@pytest.fixture
def adata():
    """A hundred cells of each of three types."""
    cells = mx.simulate(5000, 400, 3, seed=3)
    return cells[cells.obs.groupby("cell_type", observed=True).cumcount() < 100].copy()


def test_the_guides_study_ends_with_the_planted_finding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("guide.md")
    cells = anndata.read_h5ad("annotated.h5ad")
    assert adjusted_rand_score(cells.obs["cell_type"], cells.obs["mmidax_type"]) > 0.95
    assert set(names["suggested"]["name"]) == set(cells.obs["cell_type"])
    assert not names["finer"].types.set_index("type")["supported"][["T_1", "T_2"]].any()
    more, shift = (names[table].set_index("type") for table in ("abundance", "shift"))
    assert more["log2_odds_ratio"]["B"] > 0 and more["q_value"]["B"] < 0.05
    assert shift["q_value"]["T"] < 0.05 < shift["q_value"]["B"]
    varying = names["varying"]["feature"]
    assert len(varying) == 10 and varying.isin(names["changed"]["feature"]).all()
    assert (cells.var["gradient_effect"][varying] != 0).all()
    assert varying.iloc[0] in Path("report.html").read_text("utf-8")


def test_the_other_fits_adapt_and_find_digits(adata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, kinds = np.random.default_rng(0), adata.obs["cell_type"].cat.codes
    ephys = anndata.AnnData(8 * np.eye(3, 6)[kinds] + rng.normal(size=(300, 6)), adata.obs[[]])
    mudata.MuData({"rna": adata, "ephys": ephys}).write("patchseq.h5mu")
    small = load_digits()
    images = ndimage.zoom(small.images[:300], (1, 3.5, 3.5), order=1).reshape(300, -1)
    names = run("fitting.md", mx=mx, adata=adata, digits=anndata.AnnData(images / 16))
    digits = names["model"].predict(names["digits"]).obs["mmidax_type"]
    assert adjusted_rand_score(small.target[:300], digits) > 0.5
    adapted = names["query"].obs
    assert adjusted_rand_score(adapted["cell_type"], adapted["mmidax_type"]) > 0.9


def test_a_reference_gains_the_type_that_it_lacked(adata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new = adata.obs["cell_type"] == "type_2"
    query = run("references.md", mx=mx, reference=adata[~new].copy(), query=adata)["query"]
    assert (query.obs["mmidax_type"].eq("new_0") == new).mean() > 0.97


def test_the_analyses_run_on_a_file_with_their_columns(adata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    donor = np.arange(len(adata)) % 6
    adata.obs = adata.obs.assign(donor=donor.astype(str), age=donor * 10.0, stage=donor // 2)
    adata.obs["group"] = np.where(donor < 3, "control", "treated")
    adata.write_h5ad("counts.h5ad")
    Path("markers.csv").write_text("cell_type,gene\nfirst,gene_0\n")
    Path("pathways.gmt").write_text("first\t\tgene_0\tgene_1\tgene_2\n")
    nodes = {"label": ["root", "type_0", "type_1", "type_2"], "parent": [None, *["root"] * 3]}
    pd.DataFrame(nodes | {"height": [1, 0, 0, 0]}).to_csv("tree.csv", index=False)
    assert set(run("analyses.md")["markers"]["type"]) == {"0", "1", "2"}
    assert "gene_" in Path("report.html").read_text("utf-8")


def test_inclusts_examples_end_with_seven_domains(adata):
    rng = np.random.default_rng(0)
    adata.obs["batch"] = adata.obs["study"] = rng.choice(["A", "B"], len(adata))
    adata.obs["condition"] = rng.choice(["control", "stimulated"], len(adata))
    adata.obsm["spatial"] = rng.random((len(adata), 2))
    cells = {
        "control_cells_of_b": adata[adata.obs.eval("study == 'B' and condition == 'control'")],
        "stimulated_cells_of_a": adata[adata.obs.eval("study == 'A' and condition != 'control'")],
    }
    assert len(run("inclust.md", mx=mx, adata=adata, **cells)["net"].types) == 7
    assert list(adata.obs["inclust_type"]) == list(adata.obs["cell_type"])


def test_the_cores_examples_fit_and_give_every_arm_a_gradient(adata):
    names = run("architecture.md", counts=adata.X)
    assert adjusted_rand_score(adata.obs["cell_type"], names["fit"].assignment.category) > 0.95
    kernel = names["gradient"]["rna"]["encoder"]["dense0"]["kernel"]
    assert np.abs(kernel).max(axis=(1, 2)).min() > 0


def test_the_functional_cores_experiments_learn():
    rng, truth, batches = np.random.default_rng(0), np.arange(256) % 3, np.arange(256) % 2
    counts = rng.poisson(np.exp(rng.normal(size=50) + rng.normal(size=(3, 50)))[truth])
    labels = np.where(np.arange(256) < 60, truth, -1)
    names = run("core.md", counts=counts, labels=labels, batches=np.eye(2)[batches])
    assert names["penalty"][-1] < 0.2 * names["penalty"][0]
    assert adjusted_rand_score(truth[names["seen"]], names["first"][names["seen"]]) > 0.9
    assert 0 < abs(names["gain"]) < 10
    for found in ("types", "spread_types", "transferred"):
        assert adjusted_rand_score(truth, names[found]) > 0.9, found


def test_every_setting_is_documented():
    page = (DOCS / "settings.md").read_text("utf-8")
    paths = jax.tree.leaves_with_path(to_dict(Settings()), is_leaf=lambda value: value is None)
    assert [path[-1].key for path, _ in paths if f"{path[-1].key}`" not in page] == []
