import json
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

from mmidax import pl
from mmidax.cli import main

MMIDAS = Path(__file__).parents[1] / "mmidas" / "saved" / "format-1"


def mmidax(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def folder(cells, tiny_settings, tmp_path_factory):
    """The input and a run of the same fit as `guided`."""
    folder = tmp_path_factory.mktemp("inclust")
    cells.copy().write_h5ad(folder / "cells.h5ad")
    lines = [f"{t}.{k} = {v}" for t, table in tiny_settings.items() for k, v in table.items()]
    (folder / "tiny.toml").write_text("\n".join(lines))
    assert mmidax(*fit_command(folder)) == 0
    return folder


def fit_command(folder):
    flags = "--covariate batch --covariate condition --covariate age --label-key label --n-new 3"
    files = [folder / "cells.h5ad", "--out", folder / "run", "--config", folder / "tiny.toml"]
    return ["inclust", *files, *flags.split(), "--n-genes", 90, "--devices", 1]


def test_a_run_holds_what_the_same_fit_in_python_gives(folder, guided, cells):
    run, expected = folder / "run", guided.predict(cells)
    found = anndata.read_h5ad(run / "cells.h5ad")
    np.testing.assert_array_equal(found.obsm["X_inclust"], expected.obsm["X_inclust"])
    table = pd.read_csv(run / "cells.csv", index_col="cell")
    assert table["inclust_type"].to_dict() == expected.obs["inclust_type"].to_dict()
    assert "new_0" in set(pd.read_csv(run / "markers.csv")["type"])
    assert json.loads((run / "summary.json").read_text())["n_new_types"] == 1
    page = (run / "report.html").read_text("utf-8")
    assert all(text in page for text in ("guided mode", "Each type by batch", "<td>new_0</td>"))


def test_an_earlier_run_is_kept(folder, capsys):
    assert mmidax(*fit_command(folder)) == 1
    assert "holds an earlier run" in capsys.readouterr().err
    assert mmidax(*fit_command(folder), "--resume") == 0
    assert "1 of them new" in capsys.readouterr().out
    assert mmidax(*fit_command(folder), "--resume", "--seed", 1) == 1


def test_predict_adapts_to_a_new_batch_when_asked(folder, planted, tmp_path, capsys):
    planted(60, 4, "later").write_h5ad(tmp_path / "later.h5ad")
    command = ["predict", folder / "run", tmp_path / "later.h5ad", "--out", tmp_path / "out.h5ad"]
    assert mmidax(*command) == 1
    assert "'later'" in capsys.readouterr().err
    assert mmidax(*command, "--n-types", 2) == 1
    assert "--n-types is for a model from mmidax fit" in capsys.readouterr().err
    assert mmidax(*command, "--adapt") == 0
    obs = anndata.read_h5ad(tmp_path / "out.h5ad").obs
    assert list(obs["inclust_type"][:4]) == ["B", "T/NK", "mono", "new_0"]
    assert mmidax(*command[:-1], tmp_path / "mapped", "--adapt") == 0
    assert "<td>new_0</td>" in (tmp_path / "mapped" / "report.html").read_text("utf-8")


def test_generate_writes_what_python_gives(folder, guided, cells, tmp_path, capsys):
    rest = [folder / "cells.h5ad", "--out", tmp_path / "out.h5ad", "--set"]
    for run, change, message in [(folder / "run", "stim", "--set"), (MMIDAS, "a=b", "cannot gen")]:
        assert mmidax("generate", run, *rest, change) == 1
        assert message in capsys.readouterr().err
    assert mmidax("generate", folder / "run", *rest, "condition=stim", "--set", "age=61.5") == 0
    found = anndata.read_h5ad(tmp_path / "out.h5ad")
    expected = guided.generate(cells, {"condition": "stim", "age": 61.5})
    np.testing.assert_array_equal(found.X.toarray(), expected.X)
    assert list(found.var_names) == list(cells.var_names)
    assert set(found.obs["age"]) == {61.5}


def test_the_report_refuses_what_needs_a_state(folder, capsys):
    assert mmidax("report", folder / "run", "--metadata-key", "age") == 1
    assert "which inClust lacks" in capsys.readouterr().err


def test_the_plots_show_each_section_and_each_types_batches():
    obs = {"inclust_type": list("aaab"), "batch": ["$x", "_y", "_y", "$x"]}
    places = np.arange(8.0).reshape(4, 2)
    adata = anndata.AnnData(obs=pd.DataFrame(obs, list("pqrs")), obsm={"spatial": places})
    bars = pl.composition(adata, "batch", key="inclust")
    assert [bar.get_height() for bar in bars.patches] == pytest.approx([1 / 3, 1, 2 / 3, 0])
    assert [text.get_text() for text in bars.get_legend().get_texts()] == [r"\$x", "_y"]
    spots = pl.spatial(adata, cells=adata.obs["batch"] == "$x").collections[0]
    np.testing.assert_array_equal(spots.get_offsets(), places[[0, 3]])
    assert len(np.unique(spots.get_facecolors(), axis=0)) == 2
    plt.close("all")
