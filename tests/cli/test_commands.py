import inspect
import json
import logging
import signal
import subprocess
import sys
from dataclasses import fields, replace

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.cli import flags
from mmidax.data.counts import Counts
from mmidax.mmidas import method
from mmidax.mmidas.parts import Parts
from mmidax.report import results
from mmidax.run.fit import ReadOptions

FILES = {"cells.csv", "cells.h5ad", "markers.csv", "programmes.csv", "report.html", "summary.json"}
FILES |= {"model/arrays.npz", "model/model.json"}


@pytest.fixture
def untrained(tiny, monkeypatch):
    """Hand back the tiny run's fit in place of training, where only the folder is tested."""
    monkeypatch.setattr(
        method, "fit_cells", lambda *_, **__: (mx.load(tiny.run), tiny.cells.copy())
    )


def test_the_run_folder_holds_every_cell_and_the_planted_types(tiny, contents):
    assert set(contents(tiny.run)) == FILES
    obs, given = tiny.cells.obs, anndata.read_h5ad(tiny.data).obs
    assert tiny.cells.n_vars == 0 and list(obs.index) == list(given.index)
    assert adjusted_rand_score(obs["cell_type"], obs["mmidax_type"]) > 0.9
    table = pd.read_csv(tiny.run / "cells.csv", index_col="cell", dtype={"mmidax_type": str})
    assert table["mmidax_type"].to_dict() == obs["mmidax_type"].to_dict()
    states = table[[f"mmidax_state_{axis}" for axis in range(1, 11)]]
    np.testing.assert_allclose(states, tiny.cells.obsm["X_mmidax_state"], rtol=1e-6)
    markers = pd.read_csv(tiny.run / "markers.csv", dtype={"type": str})
    assert set(markers["type"]) == set(obs["mmidax_type"])
    assert set(tiny.cells.uns["mmidax"]["marker_profiles"]["feature"]) < set(markers["feature"])
    summary = json.loads((tiny.run / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["n_types"] == obs["mmidax_type"].nunique()
    assert (summary["n_cells"], summary["n_devices"]) == (450, 1)
    assert (summary["platform"], summary["device_kind"]) == ("cpu", "cpu")
    stages = summary["stage_seconds"]
    assert {"Reading", "Refining", "Drawing the report"} < set(stages)
    assert 0 < sum(stages.values()) < summary["seconds"] + 0.1
    assert summary["seconds"] > tiny.cells.uns["mmidax"]["summary"]["seconds"]


def test_predict_reproduces_the_training_types(tiny, mmidax, tmp_path):
    out = tmp_path / "new" / "predicted.h5ad"
    assert mmidax("predict", tiny.run, tiny.data, "--out", out).status == 0
    predicted = anndata.read_h5ad(out)
    assert predicted.obs["mmidax_type"].equals(tiny.cells.obs["mmidax_type"])
    assert set(predicted.obsm) == set(tiny.cells.obsm)
    coarse = mmidax("predict", tiny.run, tiny.data, "--out", out, "--overwrite", "--n-types", 1)
    assert "450 cells 1 type." in coarse.out


def test_predict_adapts_to_new_batches(tiny, mmidax, tmp_path):
    query, out = anndata.read_h5ad(tiny.data), tmp_path / "predicted.h5ad"
    query.obs["lane"] = np.arange(query.n_obs) % 2
    query.write_h5ad(tmp_path / "query.h5ad")
    flags = ["--out", out, "--adapt", "--batch-key", "lane"]
    assert mmidax("predict", tiny.run, tmp_path / "query.h5ad", *flags).status == 0
    expected = mx.load(tiny.run).adapt(query, batch_key="lane").predict(query)
    found = anndata.read_h5ad(out)
    np.testing.assert_array_equal(found.obsm["X_mmidax"], expected.obsm["X_mmidax"])
    assert found.uns["mmidax"]["batch_key"] == "lane"


def test_report_adds_the_sections_asked_for(tiny, run, mmidax, tmp_path):
    donors = np.arange(450) % 9
    metadata = pd.DataFrame({"donor": donors, "stage": donors // 3}, tiny.cells.obs_names)
    metadata.to_csv(tmp_path / "metadata.csv")
    (tmp_path / "sets.gmt").write_text("\t".join(["first", "", *mx.load(run).features()[:30]]))
    headings = ["Clusterability", "Abundance", "Predicting gradient", "Gene sets that follow"]
    assert not any(heading in (run / "report.html").read_text("utf-8") for heading in headings)
    done = mmidax(
        *["report", run, "--input", tiny.data, "--obs", tmp_path / "metadata.csv"],
        *["--reference-key", "cell_type", "--metadata-key", "gradient", "--donor-key", "donor"],
        *["--progression-key", "stage", "--gene-sets", tmp_path / "sets.gmt"],
    )
    assert done.status == 0, done.err
    assert all(heading in (run / "report.html").read_text("utf-8") for heading in headings)


def test_report_compares_conditions_in_the_fits_own_input(tiny, run, mmidax, contents, tmp_path):
    donors = np.arange(450) % 4
    metadata = pd.DataFrame({"donor": donors, "group": donors // 2}, tiny.cells.obs_names)
    metadata.to_csv(tmp_path / "metadata.csv")
    markers = pd.read_csv(run / "markers.csv").query("comparison == 'rest' and rank <= 3")
    markers.assign(type="kind " + markers["type"].astype(str)).to_csv(tmp_path / "lists.csv")
    before = contents(run)
    done = mmidax(
        *["report", run, "--obs", tmp_path / "metadata.csv", "--root", "0"],
        *["--condition-key", "group", "--sample-key", "donor", "--reference", "1"],
        *["--marker-lists", tmp_path / "lists.csv"],
    )
    assert done.status == 0, done.err
    assert "Volcano plots" in (run / "report.html").read_text("utf-8")
    genes = pd.read_csv(run / "report_tables/differential_expression.csv")
    assert set(genes["reference"]) == {1} and genes["type"].nunique() == 3
    names = pd.read_csv(run / "report_tables/suggested_names.csv")
    assert list(names["name"]) == [f"kind {name}" for name in names["type"]]
    assert len(pd.read_csv(run / "report_tables/pseudotime.csv")) == 450
    assert {name for name, held in before.items() if contents(run)[name] != held} == {"report.html"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("{fit} --out {run}", "--overwrite"),
        ("{fit} --out {run} --resume --seed 1", "other data or settings"),
        ("{fit} --out {run} --resume --overwrite", "not both"),
        ("{fit} --out {run} --overwrite --label-key absent", "absent"),
        ("{fit} --out {run} --overwrite --n-types 200", "needs at least"),
        ("{fit} --out {run} --overwrite --obs {run}/cells.csv", "replace the input"),
        ("{fit} --out {run} --overwrite --processes 2", "--distributed"),
        ("{fit} --out {run} --sed 1", "--sed"),
        ("{fit} --out {run}/cells.csv", "is a file"),
        ("fit {run}/absent.h5ad --out {run} --overwrite", "does not exist"),
        ("fit {run}/cells.h5ad --out {run}/model/.. --overwrite", "replace the input"),
        ("demo --out {run}", "other data or settings"),
        ("predict {run} {data} --out {run}/cells.h5ad", "--overwrite"),
        ("predict {run} {run}/cells.h5ad --out {run}/cells.h5ad --overwrite", "replace the input"),
        ("predict {run} {data} --out {run}/cells.h5ad --overwrite", "replace the input"),
        ("predict {run} {data} --out {run}/types.csv", ".h5ad"),
        ("report {run} --reference-key absent", "absent"),
        ("report {run}/absent", "holds no model"),
        ("simulate --out {run}/cells.h5ad", "--overwrite"),
    ],
)
def test_a_refusal_is_one_message_and_changes_nothing(
    tiny, run, mmidax, contents, command, message
):
    words = command.replace("{fit}", "fit {data} --config {config}").split()
    refused = mmidax(*[word.format(run=run, data=tiny.data, config=tiny.config) for word in words])
    assert refused.status != 0 and refused.err.count("Error: ") == 1
    assert message in refused.err.partition("Error: ")[2]
    assert contents(run) == contents(tiny.run)


def test_a_finished_run_answers_only_for_its_own_data(tiny, run, mmidax, contents):
    done = mmidax(*tiny.fit, "--out", run, "--resume")
    assert done.status == 0 and "already finished" in done.err
    adata = anndata.read_h5ad(tiny.data)
    assert mx.fit(adata, config=tiny.config, out=run, resume=True).summary["n_cells"] == 450
    adata.X.data[-1] += 1
    with pytest.raises(mx.InputError, match="other data"):
        mx.fit(adata, config=tiny.config, out=run, resume=True)
    assert contents(run) == contents(tiny.run)


@pytest.mark.parametrize("name", ["summary.json", "cells.csv", "checkpoints/1"])
def test_a_users_file_is_not_taken_for_a_run(tiny, mmidax, contents, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert "not from a run" in mmidax(*tiny.fit, "--out", tmp_path, "--overwrite").err
    assert contents(tmp_path) == {name: b"{}"}


def test_a_second_run_in_one_folder_is_refused(tiny, run, mmidax):
    with FileLock(run / ".mmidax.lock"):
        assert "Another run" in mmidax(*tiny.fit, "--out", run, "--overwrite").err


def test_a_failed_report_leaves_the_rest(tiny, run, mmidax, contents, monkeypatch, untrained):
    monkeypatch.setattr(results, "write_report", lambda *_, **__: 1 / 0)
    (run / "model" / "notes.txt").write_text("mine")
    failed = mmidax(*tiny.fit, "--out", run, "--overwrite")
    assert failed.status == 1 and "mmidax report" in failed.err
    assert set(contents(run)) == FILES - {"report.html"} | {"model/notes.txt"}


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (signal.SIGINT, 130, "--resume"),
        (signal.SIGTERM, 143, "--resume"),
        (OSError(28, "No space left on device"), 1, "No space"),
        (MemoryError(), 1, "Out of memory"),
        (RuntimeError("RESOURCE_EXHAUSTED: 9 GiB"), 1, "Out of memory"),
    ],
)
def test_an_earlier_run_outlives_a_fault_in_writing_the_next(
    tiny, run, mmidax, contents, monkeypatch, untrained, fault, status, message
):
    def fail(*_, **__):
        if isinstance(fault, Exception):
            raise fault
        if signal.getsignal(fault) == signal.SIG_IGN:
            pytest.skip("this process ignores the signal")
        signal.raise_signal(fault)

    monkeypatch.setattr(results, "write_csv", fail)
    failed = mmidax(*tiny.fit, "--out", run, "--overwrite", "--seed", 1)
    assert failed.status == status and message in failed.err
    assert contents(run).items() >= contents(tiny.run).items()
    assert "unfinished" in mmidax(*tiny.fit, "--out", run).err


@pytest.mark.parametrize("configured", [False, True])
def test_python_shows_each_line_once(tiny, run, monkeypatch, capsys, caplog, configured):
    caplog.set_level(logging.INFO if configured else logging.WARNING)
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [logging.StreamHandler()] if configured else [])
        mx.fit(tiny.data, config=tiny.config, out=run, resume=True)
        assert len(logging.root.handlers) == configured
    assert capsys.readouterr().err.count("Read 450 cells") == 1


def test_every_keyword_of_fit_is_a_flag():
    groups = flags.Fitting, flags.Modelling, flags.Reading, flags.Hardware
    names = {field.name for group in groups for field in fields(group)}
    keywords = set(inspect.signature(mx.fit).parameters) - {"reading"}
    assert ReadOptions.__annotations__.keys() <= names
    only_in_python = set(Parts._fields) - {"augmenter", "likelihood"}
    assert keywords - names == {"data", "out", "resume", "overwrite", *only_in_python}


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "mmidax", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--distributed" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported and not imported & {"jax", "numpy", "pandas"}


def test_fitting_and_adapting_each_read_the_input_once(tiny, tmp_path, mmidax, monkeypatch):
    rows_read, of_csr = [], Counts.of_csr

    def spied(data, *others):
        counts = of_csr(data, *others)

        def fetch(rows):
            rows_read.extend(rows.tolist())
            return counts.fetch(rows)

        return replace(counts, fetch=fetch) if isinstance(data, h5py.Dataset) else counts

    monkeypatch.setattr(Counts, "of_csr", spied)
    adapt = "predict", tiny.run, tiny.data, "--adapt", "--out", tmp_path / "found.h5ad"
    for command in ([*tiny.fit, "--out", tmp_path / "run"], adapt):
        rows_read.clear()
        assert mmidax(*command).status == 0
        assert sorted(rows_read) == list(range(450))
