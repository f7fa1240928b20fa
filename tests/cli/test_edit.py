"""`mmidax edit`, and the table that it reads."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest

import mmidax as mx
from mmidax.data.edits import read_edits
from mmidax.data.write import write_csv


def forget_input(run):
    summary = json.loads((run / "summary.json").read_text())
    del summary["input"]
    (run / "summary.json").write_text(json.dumps(summary))


def test_an_edit_is_a_new_run_and_leaves_the_old_one(mmidax, tiny, run, contents, tmp_path):
    table, out, before = tmp_path / "names.csv", tmp_path / "edited", contents(run)
    table.write_text("type,name,split\n0,T,\n1,T,\n2,B,2\n")
    result = mmidax("edit", run, "--names", table, "--out", out)
    assert result.status == 0 and "Now 3 types" in result.out
    assert contents(run) == before and contents(out).keys() == before.keys()
    found = pd.read_csv(out / "cells.csv")["mmidax_type"]
    expected = tiny.cells.obs["mmidax_type"].map({"0": "T", "1": "T", "2": "B"})
    assert list(found.str[0]) == list(expected)
    assert set(pd.read_csv(out / "markers.csv")["type"]) == set(found) == {"T", "B_1", "B_2"}
    assert list(mx.load(out).predict(tiny.data).obs["mmidax_type"]) == list(found)
    assert "B_2" in (out / "report.html").read_text("utf-8")
    assert "other data or settings" in mmidax(*tiny.fit, "--out", out, "--resume").err


def test_a_join_without_the_expression_gives_what_predict_would(mmidax, tiny, run, tmp_path):
    forget_input(run)
    steps = [("0,T\n1,T\n2,=B\n", {"T", "'=B"}), ("T,all\n'=B,all\n", {"all"})]
    for step, (rows, names) in enumerate(steps):
        table, out = tmp_path / "names.csv", tmp_path / str(step)
        table.write_text(f"type,name\n{rows}")
        result = mmidax("edit", run, table, "--out", out)
        assert result.status == 0 and "members' markers" in result.err
        cells, expected = anndata.read_h5ad(out / "cells.h5ad"), mx.load(out).predict(tiny.data)
        assert list(cells.obs["mmidax_type"]) == list(expected.obs["mmidax_type"])
        np.testing.assert_allclose(
            *(c.obs["mmidax_confidence"] for c in (cells, expected)), atol=1e-4
        )
        np.testing.assert_allclose(
            *(c.obsm["X_mmidax_state"] for c in (cells, expected)), atol=1e-4
        )
        assert set(pd.read_csv(out / "markers.csv")["type"]) == names
        run = out


def test_edits_that_cannot_be_made_write_nothing(mmidax, tiny, run, contents, tmp_path):
    forget_input(run)
    table, out, before = tmp_path / "names.csv", tmp_path / "edited", contents(run)
    table.write_text("type,split\n0,2\n")
    cells = anndata.read_h5ad(tiny.data)
    cells[:100].write_h5ad(tmp_path / "some.h5ad")
    cells.X = cells.X[::-1]
    cells.write_h5ad(tmp_path / "other.h5ad")
    for flags, message in [
        (["--out", out], "A split needs the cells' expression"),
        (["--out", run, "--overwrite"], "another folder"),
        (["--out", out, "--input", tmp_path / "some.h5ad"], "lacks 350 of the annotated cells"),
        (["--out", out, "--input", tmp_path / "other.h5ad"], "with other values"),
    ]:
        result = mmidax("edit", run, table, *flags)
        assert result.status == 1 and message in result.err
    assert contents(run) == before and not out.exists()


def test_suggested_names_are_read_as_they_were_written(tiny, tmp_path):
    markers = pd.read_csv(tiny.run / "markers.csv").query("type == 1 and comparison == 'rest'")
    lists = {"-B, naïve": list(markers["feature"][:6])}
    suggested = mx.analysis.suggest_names(tiny.cells, lists, source=tiny.data)
    write_csv(suggested, tmp_path / "names.csv", index=False)
    assert read_edits(tmp_path / "names.csv", ["0", "1", "2"]) == ({"1": "-B, naïve"}, {})


@pytest.mark.parametrize(
    "text",
    [
        "type,name,split\n0,T cell,\n1,T cell,3\n2,,\n",
        '"","type","name","split"\n"1",0,"T cell",NA\n"2",1,"T cell",3\n"3",2,NA,NA\n',
        "\ufeffCluster;New name;Split\r\n0,0; T  cell;1\r\n\r\n1,0;T\xa0cell;3,0\r\n",
    ],
)
def test_tables_from_r_and_spreadsheets_say_the_same(text, tmp_path):
    (tmp_path / "names.csv").write_text(text, "utf-8")
    edits = read_edits(tmp_path / "names.csv", ["0", "1", "2"])
    assert edits == ({"0": "T cell", "1": "T cell"}, {"T cell": 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,B\n1,T\n", "has the headings '0', 'B'"),
        ("type,name\n0,B\n5,T\n", "has the type '5'"),
        ("type,name\n0,B\n,T\n", "no type beside 'T'"),
        ("type,name\n0,B\n0,T\n", "both 'B' and 'T'"),
        ("type,name,split\n0,T,2\n1,T,3\n", "both 2 and 3"),
        ("type,name\n0,#REF!\n1,#REF!\n", "the error #REF!"),
        ("type,split\n0,yes\n", "into 'yes'"),
        ("type,name\n0,0\n1,\n", "changes nothing"),
    ],
)
def test_an_unclear_table_is_refused(text, message, tmp_path):
    (tmp_path / "names.csv").write_text(text)
    with pytest.raises(mx.InputError, match=message):
        read_edits(tmp_path / "names.csv", ["0", "1", "2"])
