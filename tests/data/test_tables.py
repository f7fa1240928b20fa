from itertools import permutations

import anndata
import numpy as np
import pandas as pd
import pytest

from mmidax.data.cells import open_cells
from mmidax.data.delimited import numbers, open_delimited
from mmidax.data.labels import training_labels
from mmidax.data.metadata import join_metadata
from mmidax.errors import InputError

CLEAN = "gene,cell_1,cell_2,cell_3\nACTB,1,0,12\nGAPDH,0,3,4\nNA,5,6,0\nLYZ,0,0,7\n"
COUNTS = [[1, 0, 5, 0], [0, 3, 6, 0], [12, 4, 0, 7]]
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return tmp_path / "table.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", " , "),
        CLEAN.removeprefix("gene,"),
        CLEAN.removeprefix("gene,").replace("cell_3", "cell_3,"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n\n,,,\n"),
        "Counts, by donor\n" + CLEAN,
        "sep=;\nCounts;;;\n" + SEMICOLONS.removeprefix("gene;"),
        SEMICOLONS.replace("12", "12,0"),
        "cell_1,cell_2,cell_3,gene\n1,0,12,ACTB\n0,3,4,GAPDH\n5,6,0,NA\n0,0,7,LYZ\n",
        "cell_1,cell_2,cell_3,\n1,0,12,ACTB\n0,3,4,GAPDH\n5,6,0,NA\n0,0,7,LYZ\n",
        CLEAN + "Total,6,9,23\n",
        ",ACTB,GAPDH,NA,LYZ,kind\ncell_1,1,0,5,0,T\ncell_2,0,3,6,0,B\ncell_3,12,4,0,7,T\n",
        "of,ACTB,GAPDH,NA,LYZ,id\nT,1,0,5,0,cell_1\ndonor,0,3,6,0,cell_2\nT,12,4,0,7,cell_3\n",
        "#1.2\n4,3\nName,Description,cell_1,cell_2,cell_3\n"
        "ACTB,na,1,0,12\nGAPDH,na,0,3,4\nNA,na,5,6,0\nLYZ,na,0,0,7\n",
        CLEAN + "__no_feature,900,800,700\nN_multimapping,5,5,5\n",
        CLEAN.replace("ACTB", "kind,T,B,T\nACTB"),
        "Geneid,Chr,Length,cell_1,cell_2,cell_3\n"
        "ACTB,7,1812,1,0,12\nGAPDH,12,1285,0,3,4\nNA,X,90,5,6,0\nLYZ,12,1490,0,0,7\n",
        '"","gene","cell_1","cell_2","cell_3"\n'
        '"1","ACTB",1,0,12\n"2","GAPDH",0,3,4\n"3","NA",5,6,0\n"4","LYZ",0,0,7\n',
    ],
)
def test_a_table_as_people_save_it(saved, values, text):
    cells = open_cells(saved(text))
    assert values(cells).tolist() == COUNTS
    assert list(cells.obs.index) == ["cell_1", "cell_2", "cell_3"]
    assert list(cells.modalities["rna"].features) == ["ACTB", "GAPDH", "NA", "LYZ"]


@pytest.mark.parametrize(
    "text",
    [
        ",cluster,ACTB,GAPDH,NA,LYZ,nCount_RNA\n0,2,1,0,5,0,6\n1,NA,0,3,6,0,9\n2,2,12,4,0,7,23\n",
        "cluster,ACTB,GAPDH,NA,LYZ\n2,1,0,5,0\n,0,3,6,0\n2,12,4,0,7\n",
        CLEAN + "cluster,2,NA,2\n",
    ],
)
def test_numbered_labels_in_a_table_are_not_a_gene(saved, values, text):
    cells = open_cells(saved(text))
    assert values(cells).tolist() == COUNTS and cells.obs.index.is_unique
    np.testing.assert_array_equal(cells.obs["cluster"], [2, np.nan, 2])


@pytest.fixture
def counts():
    drawn = np.random.default_rng(0).poisson(np.geomspace(0.1, 50, 60), (40, 60))
    return pd.DataFrame(drawn, [f"cell_{i}" for i in range(40)], [f"g{i}" for i in range(60)])


@pytest.mark.parametrize("genes_in_rows", [False, True])
def test_scores_and_totals_under_any_heading_are_not_genes(saved, values, counts, genes_in_rows):
    depth, rng = counts.sum(axis=1), np.random.default_rng(1)
    notes = {"PC_1": rng.normal(size=40), "mito": rng.random(40), "lib": depth, "reads": 7 * depth}
    table = counts.assign(**notes)
    cells = open_cells(saved((table.T if genes_in_rows else table).to_csv()))
    assert cells.modalities["rna"].counts.scale == "counts"
    np.testing.assert_array_equal(values(cells), counts)
    np.testing.assert_allclose(cells.obs[list(notes)], table[list(notes)], rtol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.assign(g1=x["g1"] + 0.5, g2=x["g2"] + 0.5 * (x["g30"] > 3)),
        lambda x: x.assign(g1=2000 * (np.arange(40) > 0)),
        lambda x: x.assign(Ins2=2000),
        np.log1p,
    ],
    ids=["estimated counts", "dominant in nearly all cells", "a known gene", "logged"],
)
def test_unusual_genes_stay_genes(saved, counts, change):
    table = change(counts)
    assert list(open_cells(saved(table.to_csv())).modalities["rna"].features) == list(table)


def test_a_model_chooses_between_ids_and_symbols(saved):
    path = saved("gene_id,symbol,cell_1,cell_2\nENSG01,ACTB,1,2\nENSG02,LYZ,3,4\n")
    for known in (["ACTB", "LYZ"], ["ENSG01", "ENSG02"]):
        cells = open_cells(path, known=dict.fromkeys(known, ""))
        assert list(cells.modalities["rna"].features) == known


def test_what_a_spreadsheet_spoils_is_reported(saved, caplog):
    header = "".join(f",cell_{i}" for i in range(2**14 - 1))
    open_cells(saved(header + "".join(f"\n{g}{',1' * (2**14 - 1)}" for g in ("ACTB", "2-Sep"))))
    assert "into dates: '2-Sep'" in caplog.text and "columns may be lost" in caplog.text


def test_a_table_without_cell_names_keeps_its_first_gene(saved, values, caplog):
    assert (
        values(open_cells(saved("ACTB,GAPDH,NA,LYZ\n1,0,5,0\n0,3,6,0\n12,4,0,7"))).tolist()
        == COUNTS
    )
    assert "does not name its cells" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("12", '"1,200"'), "Line 2.*'1,200'.*thousand"),
        (SEMICOLONS.replace("12", "1.200"), "1.200.*thousand"),
        (SEMICOLONS.replace("12", "-1,200"), "Line 2.*'-1,200'.*thousand"),
        (SEMICOLONS.replace("12", "-1.200"), "1.200.*thousand"),
        (CLEAN.replace(",cell_3", ""), "first or the last column"),
        (CLEAN.replace("3,4", "NA,4"), "Line 3.*'NA' under 'cell_2'.*GAPDH"),
        (CLEAN[:-3], "Line 5.*'' under 'cell_3'"),
        (CLEAN + "VIM,1,2,3,4\n", "Line 6.*5 fields"),
        (CLEAN.partition("\n")[2].replace("12", "1"), "no header"),
        ("cell_1,cell_2\n1,2\n3,4\n", "does not name its genes"),
        ("", "not a table"),
        ("a,b\nx,y\nz,w\n", "no column of numbers"),
        (",,a,b,c,d,e,f,g,h\n" + "x,1,2,3,4,5,6,7,8,9\n" * 3, "no heading"),
        ("gene,cell_1,cell_2,\nACTB,1,2,3\nLYZ,4,5,9\n", "first or the last column"),
        (CLEAN + '"VIM,1,2,3\nSST,1,2,3\n', "quote.*never closed.*VIM"),
        pytest.param(CLEAN + '"VIM' + ",1" * 70_000, "Line 6.*quotes", id="an overlong field"),
        ("gene,cell,n\nACTB,cell_1,3\nLYZ,cell_1,2\nACTB,cell_2,1\nLYZ,cell_2,5\n", "Pivot"),
    ],
)
def test_a_doubtful_table_is_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        open_cells(saved(text))


def test_orientation(saved, values):
    path = saved(",p,q,r\nx,1,2,3\ny,4,5,6\n")
    with pytest.raises(InputError, match="--orientation"):
        open_cells(path)
    assert values(open_cells(path, orientation="cells-by-genes")).shape == (2, 3)
    assert values(open_cells(path, known=dict.fromkeys("xyz", ""))).shape == (3, 2)


@pytest.fixture
def three():
    return anndata.AnnData(np.ones((3, 2)), pd.DataFrame(index=["AA-1", "CC-1", "GG-1"]))


@pytest.mark.parametrize(
    "text",
    [
        "barcode,donor,age\nGG-1,007,2.5\nAA-1,7,30\nTT-1,8,1\n",
        '"donor","age"\n"GG.1","007",2.5\n"AA.1","7",30\n"TT.1","8",1\n',
        "Study one\n\ndonor;id;age\n007;GG;2,5\n7;AA;30\n8;TT;\n",
    ],
)
def test_metadata_joins_by_barcode(three, saved, caplog, text):
    obs = open_cells(three, obs=saved(text)).obs
    assert obs.dropna().to_dict("index") == {
        "AA-1": {"donor": "7", "age": 30},
        "GG-1": {"donor": "007", "age": 2.5},
    }
    assert "1 cell(s) have no metadata: 'CC-1'" in caplog.text
    assert "1 row(s) of the metadata match no cell" in caplog.text
    assert three.obs.columns.empty


@pytest.mark.parametrize("header", ["kind", "barcode,kind", "Study\nbarcode,kind", "Study\nkind"])
def test_metadata_of_one_column(three, saved, header):
    obs = open_cells(three, obs=saved(f"{header}\nCC-1,B\nAA-1,T\nGG-1,T\n")).obs
    assert obs.to_dict("list") == {"kind": ["T", "B", "T"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,kind\nx,T\ny,B\n", "No barcode.*AA-1.*'x'"),
        ("id,kind\nAA-1,T\nAA-1,B\n", "repeated: 'AA-1'"),
        ("AA-1,T\nCC-1,B\n", "needs a header"),
        ("CB,kind,\nAA-1,T,\nCC-1,B,check this\nGG-1,T,\n", "first or the last column"),
    ],
)
def test_metadata_that_cannot_be_joined(three, saved, text, message):
    with pytest.raises(InputError, match=message):
        open_cells(three, obs=saved(text))


def test_metadata_that_matches_by_chance_is_refused(adata):
    names = [*adata.obs_names[:2], *(f"other_{i}" for i in range(50))]
    with pytest.raises(InputError, match="Only 2 barcode"):
        open_cells(adata, obs=pd.DataFrame({"kind": "T"}, names))
    assert open_cells(adata, obs=pd.DataFrame({"kind": "T"}, names[:2])).obs["kind"].count() == 2


def test_rows_numbered_by_r_do_not_slip_by_one(saved):
    with pytest.raises(InputError, match="from 0 and the other from 1"):
        open_cells(anndata.AnnData(np.ones((3, 2))), obs=saved('"",kind\n1,T\n2,B\n3,T\n'))


def test_metadata_joins_names_that_r_has_changed(three, saved):
    three.obs_names = ["X10X.A.1", "X10X.B.1", "X2.C"]
    obs = open_cells(three, obs=saved("id;umis\n2:C;980\n10X-B-1;1.200\n10X-A-1;15\n")).obs
    assert obs["umis"].tolist() == ["15", "1.200", "980"]


def test_metadata_with_two_kinds_of_decimal_mark_stays_text(three, saved, caplog):
    obs = open_cells(three, obs=saved("id;age;none\nAA-1;31,5\nCC-1;1.200\nGG-1;50\n")).obs
    assert obs["age"].tolist() == ["31,5", "1.200", "50"]
    assert obs["none"].isna().all()
    assert "'age' is read as text" in caplog.text


def test_a_column_of_metadata_may_be_mostly_empty(tmp_path):
    cells = [f"cell{i}" for i in range(40)]
    labels = pd.DataFrame({"given label": [None] * 39 + ["T cell"]}, cells)
    labels.to_csv(tmp_path / "labels.csv", index_label="cell")
    joined = join_metadata(labels[[]], tmp_path / "labels.csv")
    assert joined["given label"].dropna().to_dict() == {"cell39": "T cell"}


@pytest.mark.parametrize("genes_in_rows", [False, True])
def test_names_that_look_like_notes_are_kept(saved, values, blood, genes_in_rows):
    like_notes = ["cluster", "sample", "leiden_1", "percent.a", "day", "n_genes_2", "umap1"]
    blood.obs_names = [*like_notes, *(f"PCT_{i}" for i in range(blood.n_obs - len(like_notes)))]
    blood.var_names = [*blood.var_names[:-4], "PCT_1a", "y", "Length", "start"]
    table = blood.to_df().astype(int)
    cells = open_cells(saved((table.T if genes_in_rows else table).to_csv()))
    np.testing.assert_array_equal(values(cells), table)
    assert list(cells.obs.index) == list(table.index) and cells.obs.columns.empty
    assert list(cells.modalities["rna"].features) == list(table)


def test_a_gene_that_the_model_knows_is_no_note(saved, blood, as_query):
    blood.var_names = [*blood.var_names[:-2], "Volume", "class"]
    np.testing.assert_array_equal(as_query(blood, saved(blood.to_df().to_csv())), blood.to_df())


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", " ", "'"])
def test_spaced_thousands_are_counts(saved, values, counts, space):
    counts[["g3", "g40", "g59"]] += 1000
    text = counts.map(lambda n: f"{n:,}".replace(",", space)).to_csv(sep=";")
    np.testing.assert_array_equal(values(open_cells(saved(text))), counts)


def test_what_may_be_a_total_is_asked_about(saved, values, counts):
    path = saved(counts.assign(reads=3 * counts.sum(axis=1) + 1).to_csv())
    with pytest.raises(InputError, match=r"'reads' could be.*--exclude-genes.*--scale counts"):
        open_cells(path)
    np.testing.assert_array_equal(values(open_cells(path, exclude_genes="reads")), counts)
    assert values(open_cells(path, scale="counts")).shape == (40, 61)


def test_what_may_be_ids_is_asked_about(saved, counts):
    ids = pd.Index(np.random.default_rng(0).permutation(40), name="object")
    with pytest.raises(InputError, match="'object' could be"):
        open_cells(saved(counts.set_axis(ids).to_csv()), orientation="cells-by-genes")


@pytest.mark.parametrize(
    "headings",
    [
        ["Unnamed: 0", "index", "id"],
        ["in_tissue", "array_row", "pxl_col_in_fullres", "row", "col"],
        ["CenterX_global_px", "y_coord", "X_um", "Width", "Mean.DAPI", "control_probe_counts"],
    ],
)
def test_ids_and_places_are_not_genes(saved, values, counts, headings):
    notes = pd.DataFrame(7, counts.index, headings)
    cells = open_cells(saved(notes.join(counts).to_csv()))
    np.testing.assert_array_equal(values(cells), counts)
    assert cells.obs[headings].to_dict() == notes.to_dict()


def test_a_table_of_many_blocks(saved, values, counts, monkeypatch):
    monkeypatch.setattr("mmidax.data.delimited._BLOCK_VALUES", 500)
    text = counts.to_csv()
    np.testing.assert_array_equal(values(open_cells(saved(text))), counts)
    for fault, message in ("cell_32,x", "'x.*' under 'g0'"), ("cell_32,1,1,1,", "64 fields"):
        with pytest.raises(InputError, match=f"Line 34.*{message}"):
            open_cells(saved(text.replace("cell_32,", fault)))


@pytest.mark.parametrize("rows", [range(1, 60), range(1, 41), [5, 60]])
def test_metadata_numbered_from_one_is_refused_even_in_part(saved, adata, rows):
    adata.obs_names = list(map(str, range(60)))
    with pytest.raises(InputError, match="from 0 and the other from 1"):
        open_cells(adata, obs=saved(pd.DataFrame({"kind": "T"}, rows).to_csv()))
    some = open_cells(adata, obs=saved(pd.DataFrame({"kind": "T"}, [5, 59]).to_csv())).obs
    assert list(some["kind"].dropna().index) == ["5", "59"]


@pytest.mark.parametrize("empty", [",,", ""])
@pytest.mark.parametrize("first", [0, 3])
def test_partly_filled_metadata_is_joined(saved, blood, empty, first):
    labelled = blood.obs_names[first::4]
    lines = [name + (",T,d1" if name in labelled else empty) for name in blood.obs_names]
    obs = open_cells(blood, obs=saved("\n".join(["barcode,label,donor", *lines]))).obs
    assert obs[["label", "donor"]].dropna(how="all").to_dict("index") == {
        name: {"label": "T", "donor": "d1"} for name in labelled
    }


@pytest.mark.parametrize("corner", ["gene", "", False])
@pytest.mark.parametrize("numbered", [False, True])
def test_tables_joined_end_to_end(saved, values, counts, corner, numbered):
    table = (counts.reset_index(drop=True) if numbered else counts).T

    def joined(second):
        halves = (half.to_csv(index_label=corner) for half in (table[:30], second))
        return open_cells(saved("\ufeff".join(halves)), orientation="genes-by-cells")

    if corner is False and numbered:
        table = table.rename(columns=lambda i: i + 1)  # R counts from 1.
    np.testing.assert_array_equal(values(joined(table[30:])), counts)
    others = table[30:].rename(columns=lambda name: name + (100 if numbered else "b"))
    for second in (others,) if numbered else (others, table[30:].iloc[:, ::-1]):
        with pytest.raises(InputError, match="Line 32"):
            joined(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("barcode,kind,donor", "barcode,donor,kind"),
        ("barcode,kind,donor", "cell,Donor,Kind"),
        ("barcode,kind,donor", "barcode,batch,sex"),
        ("kind,donor", "donor,kind"),
    ],
)
def test_metadata_joined_end_to_end(three, saved, caplog, first, second):
    text = "{}\nAA-1,T,d1\nCC-1,B,d1\n{}\nGG-1,T,d2\n"
    obs = open_cells(three, obs=saved(text.format(first, first))).obs
    assert obs.to_dict("list") == {"kind": ["T", "B", "T"], "donor": ["d1", "d1", "d2"]}
    assert "match no cell" not in caplog.text
    with pytest.raises(InputError, match=r"Line 4.*second header"):
        open_cells(three, obs=saved(text.format(first, second)))


COLUMNS = {"orig.ident": ["s1", "s1", "s2"], "age": [30, 41, 52], "score": [0.5, 1.5, 2.5]}


@pytest.mark.parametrize("cells", [["AA-1", "CC-1", "GG-1"], ["0", "1", "2"]])
@pytest.mark.parametrize("headings", list(permutations(COLUMNS, 2)))
def test_a_short_header_never_moves_a_column_of_metadata(saved, cells, headings):
    """R's header with a spreadsheet's padding looks like one whose last column has no name."""
    first, last = headings
    table = pd.DataFrame(COLUMNS, cells)[[first, last]]
    rows = table.to_csv(header=False)
    refused = [f"CB,{first},", f"barcode,{first},"]
    if first == "score":
        refused += [f"{first},{last},"]
    else:
        joined = join_metadata(table[[]], saved(f"{first},{last},\n{rows}"))
        assert joined.to_dict() == table.to_dict()
    if not cells[0].isdecimal():
        refused += [f"barcode,{first}"]
    for header in refused:
        with pytest.raises(InputError, match="first or the last column"):
            join_metadata(table[[]], saved(f"{header}\n{rows}"))


@pytest.mark.parametrize("sign", ["-", "+", "\u2212"])
def test_a_sign_does_not_make_a_fraction_of_a_thousand(three, saved, caplog, sign):
    text = f"id\tdepth\tscore\nAA-1\t{sign}1,200\t{sign}0.5\nCC-1\t980\t1\nGG-1\t15\t2\n"
    obs = open_cells(three, obs=saved(text)).obs
    assert obs["depth"].tolist() == [f"{sign}1,200", "980", "15"]
    assert obs["score"].tolist() == [0.5 if sign == "+" else -0.5, 1, 2]
    assert "'depth' is read as text" in caplog.text


def test_points_beside_decimal_commas_may_mark_thousands(three, saved):
    obs = open_cells(three, obs=saved("id\tumis\tage\nAA-1\t1.200\t2,5\nCC-1\t980\t3\n")).obs
    assert obs.dropna().to_dict("list") == {"umis": ["1.200", "980"], "age": [2.5, 3]}


def test_numbers_are_read_only_where_their_marks_are_plain():
    read = numbers(pd.Series(["1,200", "-1,200", "1 200", "0.5"]))
    np.testing.assert_array_equal(read, [np.nan, np.nan, 1200, 0.5])
    assert numbers(pd.Series(["-1,200", "0,5"])).tolist() == [-1.2, 0.5]


def test_rs_row_names_may_come_from_the_first_column(saved):
    table = open_delimited(saved("gene,cluster\nLYZ,LYZ,1\nLYZ.1,LYZ,2\nVIM,VIM,2\n")).text()
    assert table["gene"].tolist() == ["LYZ", "LYZ", "VIM"]


def test_labels_that_differ_by_a_slip_are_reported(caplog):
    kinds = ["T cell", "t cell", "B cell", "B cell.", "CD4+", "CD4-"]
    assert len(training_labels(pd.DataFrame({"kind": kinds}), "kind")[1]) == 6
    assert "labels 'B cell', 'B cell.', 'T cell', 't cell' in 'kind'" in caplog.text
