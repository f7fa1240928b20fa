"""A run of two files whose barcodes recur: what it says of them, and how it finds them again."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import mmidax as mx
from mmidax.cli import main
from mmidax.run.inputs import input_record, recorded_input

DESIGN = ["--condition-key", "group", "--sample-key", "donor", "--reference", "control"]
SWAPPED = ["--input", "treated.h5ad", "--input", "control.h5ad"]
BARCODES = [f"{i:03}" for i in range(225)]


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    """The first gene is up fourfold in the treated cells."""
    cells = anndata.read_h5ad(tiny.data)
    with chdir(folder := tmp_path_factory.mktemp("two_files")):
        for first, group in enumerate(["control", "treated"]):
            counts = cells.X[first::2].toarray()
            counts[:, 0] = np.random.default_rng(first).poisson(3 * 4**first, 225)
            obs = {"group": group, "donor": [f"{group}{i % 3}" for i in range(225)]}
            part = anndata.AnnData(counts, pd.DataFrame(obs, BARCODES), cells.var[[]])
            part.write_h5ad(f"{group}.h5ad")
        files = ["control.h5ad", "treated.h5ad", "--config", str(tiny.config)]
        assert main(["fit", *files, "--out", "run", "--devices", "1"]) == 0
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path / "moved"))


def rewrite(name, change):
    """Under the same name and time."""
    cells, then = anndata.read_h5ad(name), Path(name).stat()
    change(cells)
    cells.write_h5ad(name)
    os.utime(name, ns=(then.st_atime_ns, then.st_mtime_ns))


def planted_changes():
    genes = pd.read_csv("run/report_tables/differential_expression.csv")
    return genes.query("feature == 'gene_0'")["log2_fold_change"]


def test_every_cell_has_a_name_of_its_own_and_its_file():
    table, cells = pd.read_csv("run/cells.csv", dtype=str), anndata.read_h5ad("run/cells.h5ad")
    assert table["cell"].is_unique and list(table["cell"]) == list(cells.obs_names)
    assert list(table["barcode"]) == list(cells.obs["mmidax_barcode"]) == 2 * BARCODES
    assert list(table["file"]) == list(cells.obs["file"])
    assert list(table["file"]) == [f"{group}.h5ad" for group in cells.obs["group"]]
    # CELLxGENE slices X, and refuses integers beyond 32 bits.
    assert cells.X[0, :1].size == 0 and cells.obs.select_dtypes("integer").max().max() < 2**31


def test_files_in_another_order_give_the_same_findings(mmidax):
    assert mmidax("report", "run", *DESIGN, *SWAPPED).status == 0
    assert len(planted_changes()) and planted_changes().between(1.5, 2.5).all()


def test_an_edit_takes_files_in_another_order(mmidax):
    Path("names.csv").write_text("type,name\n0,T\n1,T\n")
    assert mmidax("edit", "run", "names.csv", "--out", "new", *SWAPPED).status == 0
    old, new = (pd.read_csv(f"{run}/cells.csv", dtype=str) for run in ("run", "new"))
    assert new[["cell", "file", "barcode"]].equals(old[["cell", "file", "barcode"]])
    assert list(new["mmidax_type"]) == list(old["mmidax_type"].replace({"0": "T", "1": "T"}))


def test_a_changed_input_is_refused_and_a_touched_one_is_not(mmidax):
    Path("names.csv").write_text("type,name\n0,T\n1,T\n")
    os.utime("control.h5ad", (0, 0))
    assert mmidax("report", "run", "--root", "0").status == 0
    rewrite("treated.h5ad", lambda cells: cells.X.__setitem__((9, 0), 99))
    for command in (["report", "run", *DESIGN], ["edit", "run", "names.csv", "--out", "new"]):
        refused = mmidax(*command)
        assert refused.status == 1 and "has changed" in refused.err and "'009#2'" in refused.err
    Path("treated.h5ad").unlink()
    refused = mmidax("report", "run", "--root", "0")
    assert refused.status == 1 and "treated.h5ad has moved" in refused.err


def test_a_run_without_checksums_is_checked_by_its_model(mmidax):
    rewrite("run/cells.h5ad", lambda cells: cells.obs.pop("mmidax_checksum"))
    assert mmidax("report", "run", *DESIGN, *SWAPPED).status == 0
    assert (planted_changes() > 1.5).all()
    rewrite("treated.h5ad", lambda cells: setattr(cells, "X", np.roll(cells.X, 7, axis=0)))
    assert "not those that were fitted" in mmidax("report", "run", *DESIGN).err


@pytest.mark.parametrize("column", ["cell", "barcode"])
def test_metadata_joins_by_the_runs_names_or_in_the_inputs_order(mmidax, column):
    table = pd.read_csv("run/cells.csv", dtype=str)
    table["arm"] = table["file"].str[:7]
    table[[column, "arm"]][:: -1 if column == "cell" else 1].to_csv("arms.csv", index=False)
    design = ["--condition-key", "arm", *DESIGN[2:]]
    assert mmidax("report", "run", "--obs", "arms.csv", *design).status == 0
    assert (planted_changes() > 1.5).all()


def test_annotated_cells_carry_their_checksums():
    cells = anndata.read_h5ad("treated.h5ad")
    mx.load("run").annotate(cells)
    with pytest.raises(mx.InputError, match="with other values"):
        mx.analysis.quality(cells, source="control.h5ad")


def test_annotating_files_is_refused():
    with pytest.raises(mx.InputError, match=r"use model\.predict"):
        mx.load("run").annotate(("control.h5ad", "treated.h5ad"))


def test_the_summary_names_no_folder_that_it_need_not(monkeypatch, tmp_path):
    files = json.loads(Path("run/summary.json").read_text())["input"]["files"]
    assert files == ["../control.h5ad", "../treated.h5ad"]
    Path("results").mkdir()
    moved = Path("run").rename("results/run")
    assert recorded_input(moved)[0] == [Path("control.h5ad"), Path("treated.h5ad")]
    monkeypatch.setenv("HOME", str(tmp_path))
    record = input_record(Path("control.h5ad").resolve(), {}, moved)
    assert record["input"]["files"] == ["~/moved/control.h5ad"]


def test_an_edit_keeps_its_own_input_and_what_was_typed(mmidax, contents):
    Path("names.csv").write_text("type,name\n0,T\n")
    edit = ["edit", "run", "--out", "new", "--overwrite"]
    assert mmidax(*edit, "names.csv").status == 0
    Path("new/report_tables").mkdir()
    names = shutil.copy("names.csv", "new/report_tables/suggested_names.csv")
    Path("new/markers.csv").write_text("my notes")
    before = contents(Path("new"))
    assert "replace the input" in mmidax(*edit, names).err and contents(Path("new")) == before
    assert mmidax(*edit, "names.csv").status == 0
    kept = {"markers.csv": b"my notes", "suggested_names.csv": b"type,name\n0,T\n"}
    assert contents(Path("new/edited_tables")) == kept and not Path(names).exists()
