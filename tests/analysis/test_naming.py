import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from mmidax import analysis
from mmidax.analysis.naming import read_marker_lists
from mmidax.errors import InputError

GENES = ["CD3D", "CD8A", "MS4A1", "CD79A", "LYZ", "HBB", "HLA-DRA", *(f"g{i}" for i in range(30))]
LISTS = {"T, any": ["CD3D", "CD8A"], "B": ["MS4A1", "CD79A", "HLA-DRA"]}


@pytest.fixture
def cells():
    """Three of five types are T cells, and no list is of the monocytes."""
    codes = np.repeat(np.arange(5), 60)
    rates = np.full((5, len(GENES)), 2.0)
    rates[:, :7] = 0.05
    rates[:3, 0] = rates[2, 1] = rates[3, 2:4] = rates[4, 4] = 6
    counts = np.random.default_rng(0).poisson(rates[codes]).astype(np.float32)
    return AnnData(counts, {"mmidax_type": codes}, pd.DataFrame(index=GENES))


def test_a_type_gets_the_list_that_fits_it_or_none(cells, caplog):
    lists = {"T": ["Cd3d"], "CD8 T": ["CD3D", "CD8A"], "B": LISTS["B"], "red": ["HBB", "HBA1"]}
    before = cells.obs.copy()
    table = analysis.suggest_names(cells, lists).set_index("type")
    assert list(table["name"][["0", "1", "3", "4"]]) == ["T", "T", "B", ""]
    assert set(table.loc["2", ["name", "runner_up"]]) == {"CD8 T", "T"}
    assert set(table["genes_high"]["3"].split(", ")) == {"MS4A1", "CD79A"}
    assert table["genes_low"]["3"] == "HLA-DRA" and "'HBA1'" in caplog.text
    pd.testing.assert_frame_equal(cells.obs, before)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.gmt", "T, any\t\tCD3D\tCD8A\nB\tblood\tMS4A1\tCD79A\tHLA-DRA\n"),
        (
            "long.tsv",
            "Gene\tCell type\tp\nCD3D\tT, any\t1\nCD8A\tT,\u00a0any\t1\n"
            "MS4A1\tB\t1\ncd79a\tB\t1\nHLA.DRA\tB\t1",
        ),
        ("joined.csv", 'name;markers\nT, any;"CD3D, CD8A"\nB;MS4A1 CD79A HLA-DRA\n'),
        (
            "rows.csv",
            'type,marker 1,marker 2,marker 3\n"T, any",CD3D,CD8A,\nB,MS4A1,CD79A,HLA-DRA\n',
        ),
        ("wide.csv", ',"T, any",B\n1,CD3D,MS4A1\n2,CD8A,CD79A\n3,NA,HLA-DRA\n'),
    ],
)
def test_lists_as_people_write_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_marker_lists(tmp_path / name, pd.Index(GENES)) == LISTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("T,CD3D,CD8A\nB,MS4A1,CD79A\n", "Head the names"),
        ("B,B\nMS4A1,CD79A\n", "each name once"),
        ("Zelltyp,Gen\nT,CD3D\nB,MS4A1\n", "Head the names"),
        ("cell_type,gene\nT,CD3D\n,CD8A\n", "'CD8A' has no name"),
        ("cell_type,gene\nT,ENSG00000167286\n", "share no gene"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, message):
    (tmp_path / "lists.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_marker_lists(tmp_path / "lists.csv", pd.Index(GENES))
