"""The docs' `python` blocks run as they stand."""

import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import mmidax as mx
from mmidax.mmidas.config import to_dict
from mmidax.mmidas.settings import Settings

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


def test_the_tutorial_finds_the_planted_gradients_genes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("guide.md")
    effects = names["adata"].var["gradient_effect"]
    assert (effects[names["varying"]["feature"]] != 0).all()
    assert names["cells"].obs["mmidax_type"].equals(names["adata"].obs["mmidax_type"])
    adapted = names["query"].obs["mmidax_type"].astype(str)
    assert (adapted == names["adata"].obs["mmidax_type"][:200].astype(str)).mean() > 0.9


def test_the_analyses_run_on_a_file_with_their_columns(adata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    donor = np.arange(len(adata)) % 6
    adata.obs = adata.obs.assign(donor=donor.astype(str), age=donor * 10.0, stage=donor // 2)
    adata.write_h5ad("counts.h5ad")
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


def test_the_cores_example_gives_every_arm_a_gradient():
    kernel = run("architecture.md")["gradient"]["rna"]["encoder"]["dense0"]["kernel"]
    assert np.abs(kernel).max(axis=(1, 2)).min() > 0


def test_every_setting_is_documented():
    page = (DOCS / "settings.md").read_text("utf-8")
    paths = jax.tree.leaves_with_path(to_dict(Settings()), is_leaf=lambda value: value is None)
    assert [path[-1].key for path, _ in paths if f"{path[-1].key}`" not in page] == []
