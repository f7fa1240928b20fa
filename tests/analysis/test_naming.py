import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData, read_h5ad

from mmidax import analysis
from mmidax.analysis.marker_lists import read_marker_lists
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
    lists = read_marker_lists(tmp_path / name, pd.Index(GENES))
    assert {name: own.positive for name, own in lists.items()} == LISTS
    assert not any(own.negative for own in lists.values())


@pytest.mark.parametrize(
    "text",
    [
        "p_val,avg_log2FC,pct.1,cluster,gene\n0,2.5,0.9,B,MS4A1\n0,-1.5e0,0.1,B,CD3D\n",
        "group,names,scores,logfoldchanges\nB,MS4A1,9,2\nB,CD3D,-9,-2\n",
        "type;gene;fold change\nB;MS4A1;4,5\nB;CD3D;0,2\n",
        "type,gene,log2FC,direction\nB,MS4A1,2,Up\nB,CD3D,2,down-regulated\n",
        "type,gene,marker type\nB,MS4A1,positive\nB,CD3D,Negative\n",
        "type,gene,sign\nB,MS4A1,1\nB,CD3D,-1\n",
        "type,gene,expression\nB,MS4A1,+\nB,CD3D,−\n",
        "type,gene,is_negative\nB,MS4A1,FALSE\nB,CD3D,TRUE\n",
        "type,gene,pct.1,pct.2\nB,MS4A1,0.9,0.1\nB,CD3D,0.1,0.6\n",
        "type,positive_markers,negative_markers\nB,MS4A1,CD3D\n",
        "cellName,geneSymbolmore1,geneSymbolmore2\nB,MS4A1,CD3D\n",
        "type,markers\nB,MS4A1+ CD3D-\n",
    ],
)
def test_signs_as_people_write_them(tmp_path, text):
    (tmp_path / "lists.csv").write_text(text, "utf-8")
    lists = read_marker_lists(tmp_path / "lists.csv", pd.Index(GENES))
    assert lists == {"B": (["MS4A1"], ["CD3D"], 1)}


def test_negative_markers_count_against_a_name(cells):
    rows = [("B", "MS4A1", 2), ("B", "CD79A", 2), ("B", "CD3D", -2), ("B", "CD8A", -2)]
    rows += [("CD4 T", "CD3D", 2), ("CD4 T", "CD8A", -2), ("not T", "CD3D", -1)]
    table = analysis.suggest_names(cells, pd.DataFrame(rows, columns=["cluster", "gene", "logFC"]))
    assert list(table["name"]) == ["CD4 T", "CD4 T", "", "B", ""]
    alone = analysis.suggest_names(cells, {"CD4 T": ["CD3D", "CD8A-"]})
    assert list(alone["genes_against"]) == ["", "", "CD8A", "", ""]


def test_one_gene_left_of_a_list_names_nothing(cells, caplog):
    table = analysis.suggest_names(cells, {"neutrophil": ["LYZ", "FCGR3B", "CSF3R"]})
    assert set(table["name"]) == {""} and "left of 'neutrophil'" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("T,CD3D,CD8A\nB,MS4A1,CD79A\n", "Head the names"),
        ("B,B\nMS4A1,CD79A\n", "each name once"),
        ("Zelltyp,Gen\nT,CD3D\nB,MS4A1\n", "Head the names"),
        ("cell_type,gene\nT,CD3D\n,CD8A\n", "'CD8A' has no name"),
        ("cell_type,gene\nT,ENSG00000167286\n", "share no gene"),
        ("type,gene,sign\nT,CD3D,+\nT,CD8A,maybe\n", "'sign' has 'maybe'"),
        ("type,gene,mine\nT,CD3D,2\nT,CD8A,-2\n", "'mine' has both signs"),
        ("type,gene,logFC\nT,CD3D,2\nT,CD3D,-2\n", "both a positive and a negative"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, message):
    (tmp_path / "lists.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_marker_lists(tmp_path / "lists.csv", pd.Index(GENES))


@pytest.mark.parametrize("effect", ["-1,200", "(1.5)", "1.5-", "#NUM!"])
def test_an_effect_whose_sign_is_not_clear_is_refused(effect, tmp_path):
    (tmp_path / "m.tsv").write_text(f"cluster\tgene\tavg_log2FC\nB\tCD19\t2.5\nB\tCD3D\t{effect}\n")
    with pytest.raises(InputError, match="sign is not clear"):
        read_marker_lists(tmp_path / "m.tsv", pd.Index(GENES))


def test_a_table_of_all_significant_genes_names_other_cells_rightly(shared):
    """The many weak genes of each list must not outvote its strong ones."""
    cells = read_h5ad(shared / "data" / "pbmc3k.h5ad")
    cells.obs["mmidax_type"] = cells.obs["cell_type"]
    known, others = cells[::2].copy(), cells[1::2].copy()
    sc.pp.normalize_total(known, target_sum=1e4)
    sc.pp.log1p(known)
    sc.tl.rank_genes_groups(known, "cell_type")
    table = sc.get.rank_genes_groups_df(known, None, pval_cutoff=0.01)
    names = analysis.suggest_names(others, table)
    assert list(names["name"]) == list(names["type"])


def test_a_long_list_is_cut_only_if_its_order_can_be_a_ranking(caplog):
    genes = [f"{letter}{i}" for letter in "ABC" for i in range(30)]
    lists = read_marker_lists({"sorted": genes, "ranked": genes[::-1]}, pd.Index(genes))
    assert lists["sorted"].positive == genes and lists["ranked"].positive == genes[::-1][:50]
    assert "'ranked'" in caplog.text and "'sorted'" not in caplog.text
