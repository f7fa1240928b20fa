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
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def run(page, **names):
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
        exec(block, names)
    return names


@pytest.fixture
def adata():
    """A hundred cells of each of three types."""
    cells = mx.simulate(5000, 400, 3, seed=3)
    return cells[cells.obs.groupby("cell_type", observed=True).cumcount() < 100].copy()


def test_the_guides_reader_sees_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("guide.md")
    types = names["model"].types.set_index("type")
    assert len(types) == 8 and not types["flag"].any()
    assert types["failed"][~types["supported"]].to_dict() == {"T": "markers", "NK": "markers"}

    cells = anndata.read_h5ad("annotated.h5ad").obs
    labels = pd.crosstab(cells["bulk_labels"], cells["mmidax_type"])
    assert labels["Progenitor"]["CD34+"] == labels["Progenitor"].sum() == labels.loc["CD34+"].sum()
    assert set(labels.loc["CD19+ B"].nlargest(2).index) == {"B", "Plasma"}
    assert set(labels["NK"].nlargest(2).index) == {"CD56+ NK", "CD8+ Cytotoxic T"}
    assert set(labels["Monocyte"].nlargest(2).index) == {"CD14+ Monocyte", "Dendritic"}
    assert labels[labels.index.str.match(r"CD[48]\+")].sum().idxmax() == "T"

    suggested = names["suggested"].set_index("type")["name"]
    markers = names["markers"].groupby("type", observed=True).head(6).groupby("type")["feature"]
    left = {suggested[name]: set(genes) for name, genes in markers if name not in names["known"]}
    assert left.keys() == {""} and left[""] >= {"IRF8", "CPVL"}
    assert (len(names["lumped"].types), len(names["finer"].types)) == (7, 9)
    assert names["finer"].types.set_index("type")["failed"][["T_1", "T_2"]].eq("valley").all()

    leading = names["programmes"].groupby("axis").head(3).groupby("axis")["feature"].agg(set)
    cytotoxic = {"CCL5", "GZMK", "NKG7"}
    assert leading[1] >= {"STMN1", "HMGB2"} and leading[2] == cytotoxic and names["axis"] == 2
    assert set(names["varying"].query("change > 0")["feature"]) >= cytotoxic
    technical = names["technical"].set_index("axis").rename(str).abs()
    assert technical.loc[str(names["axis"])].max() < 0.4 < technical.loc["1"].min()
    assert names["by_label"].idxmax() == "CD8+ Cytotoxic T"
    assert "bulk_labels" in Path("report.html").read_text("utf-8")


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


def test_the_analyses_find_what_a_treatment_did(tmp_path, monkeypatch):
    """It moves the largest type along its gradient, and makes the other two more frequent."""
    monkeypatch.chdir(tmp_path)
    adata, rng = mx.simulate(1800, 400, 3), np.random.default_rng(0)
    truth = adata.obs["cell_type"]
    treated = np.where(truth == truth.mode()[0], adata.obs["gradient"], 0.7) > rng.normal(size=1800)
    donor = 3 * treated + rng.integers(3, size=1800)
    adata.obs = adata.obs.assign(donor=donor.astype(str), age=donor * 10.0, stage=donor // 2)
    adata.obs["group"] = np.where(treated, "treated", "control")
    adata.write_h5ad("counts.h5ad")
    Path("markers.csv").write_text("cell_type,gene\nfirst,gene_0\n")
    Path("pathways.gmt").write_text("first\t\tgene_0\tgene_1\tgene_2\n")
    nodes = {"label": ["root", "type_0", "type_1", "type_2"], "parent": [None, *["root"] * 3]}
    pd.DataFrame(nodes | {"height": [1, 0, 0, 0]}).to_csv("tree.csv", index=False)
    names = run("analyses.md")
    assert set(names["markers"]["type"]) == {"0", "1", "2"}
    assert adjusted_rand_score(truth, names["types"]) > 0.95
    more, shift = (names[table].set_index("type") for table in ("abundance", "shift"))
    assert more["log2_odds_ratio"]["1"] > 0 and more["q_value"]["1"] < 0.05
    assert shift["q_value"]["0"] < 0.05 < shift["q_value"]["1"]
    varying = names["changes"].query("type == '0' and confirmed")["feature"].head(10)
    changed = names["genes"].query("type == '0' and q_value < 0.05")["feature"]
    assert len(varying) == 10 and varying.isin(changed).all()
    assert (adata.var["gradient_effect"][varying] != 0).all()
    parts = names["model"].split(adata, "0").types.set_index("type")
    assert not parts["supported"][["0_1", "0_2"]].any()
    assert varying.iloc[0] in Path("report.html").read_text("utf-8")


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file
