"""Genes are found however ids, R and letter case have changed their names."""

import re

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mmidax.data.cells import open_cells
from mmidax.data.features import FeatureSpace
from mmidax.data.names import match_genes
from mmidax.errors import InputError


def as_r_does(name):
    return re.sub(r"^(?=\d)", "X", re.sub(r"[^\w.]", ".", name))


def named(cells, names):
    return anndata.AnnData(cells.X, cells.obs, pd.DataFrame(index=list(names)))


@pytest.mark.parametrize(
    "respell",
    [as_r_does, str.lower, str.upper, str.capitalize, lambda name: name.replace("_", "-")],
)
def test_respelt_symbols_match_either_way(blood, as_query, respell):
    other = named(blood, map(respell, blood.var_names))
    assert_array_equal(as_query(blood, other[:, ::-1]), blood.to_df())
    assert_array_equal(as_query(other, blood), blood.to_df())


@pytest.mark.parametrize("form", ["{id}", "{id}.12", "{id}_{symbol}", "{symbol}|{id}"])
def test_ids_match_a_model_whose_file_had_them(blood, as_query, form):
    names = [form.format(id=i, symbol=symbol) for symbol, i in blood.var["gene_ids"].items()]
    assert_array_equal(as_query(blood, named(blood, names)), blood.to_df())


def test_versions_of_ids_do_not_matter(blood, as_query):
    ids = blood.var["gene_ids"]
    assert_array_equal(as_query(named(blood, ids + ".3"), named(blood, ids + ".4")), blood.to_df())


def test_a_mouse_is_not_a_human_in_other_letters(blood, as_query):
    names = [*blood.var_names[:9], *(f"Abc{i}" for i in range(141))]
    mouse = ["H2-Aa", "Gm1992", "0610007P14Rik", *(name.capitalize() for name in names[4:]), "Xist"]
    with pytest.raises(InputError, match="same species"):
        as_query(named(blood, map(str.upper, names)), named(blood, mouse))


def test_names_are_never_matched_on_a_guess():
    assert match_genes(["A.1", "A-1", "B.1"], ["A_1", "B-1", "B_1"]) == {}
    assert match_genes(["dl", "h", "H"], ["Dl", "H"]) == {"H": "H"}


@pytest.fixture
def cellxgene(blood, logged):
    symbols = ["ACTB" if name == "LYZ" else name for name in blood.var_names]
    var = pd.DataFrame({"feature_name": pd.Categorical(symbols)}, blood.var["gene_ids"].values)
    cells = anndata.AnnData(logged(blood).X, blood.obs, var)
    cells.raw = anndata.AnnData(blood.X, var=var[[]])
    return cells


def test_cellxgenes_layout_gives_counts_under_symbols(blood, cellxgene, values, tmp_path):
    cellxgene.write_h5ad(path := tmp_path / "a.h5ad")
    rna = open_cells(path, exclude_genes=["mt-*", "ENSG00000000007", "ENSG00000000008"])
    kept = blood[:, ~blood.var_names.isin(["MT-CO1", "ACTB", "LYZ"])]
    assert list(rna.modalities["rna"].features) == list(kept.var_names)
    assert_array_equal(values(rna), kept.to_df())


def test_cellxgenes_layout_as_a_query(blood, cellxgene, as_query):
    assert_array_equal(as_query(blood, cellxgene), blood.to_df())


def test_a_model_of_format_1_reads_the_ids_and_logs_that_it_learnt(cellxgene, as_query):
    saved = {"names": list(cellxgene.var_names), "scale": "log", "log_total": 1e4, "log_base": np.e}
    cellxgene.raw = anndata.AnnData(cellxgene.raw.X[::-1], var=cellxgene.var)
    assert_allclose(as_query(FeatureSpace(**saved), cellxgene), cellxgene.X, rtol=1e-6)


def test_files_that_spell_their_genes_differently_are_joined(blood, values):
    others = named(blood, map(as_r_does, blood.var_names)), named(blood, blood.var["gene_ids"])
    cells = open_cells([blood, *others])
    assert list(cells.modalities["rna"].features) == list(blood.var_names)
    assert_array_equal(values(cells), np.tile(blood.to_df(), (3, 1)))


def test_a_gene_list_finds_names_that_r_has_changed(blood):
    cells = open_cells(named(blood, map(as_r_does, blood.var_names)), genes="HLA-DRA,MT-*,7SK")
    assert list(cells.modalities["rna"].features) == ["HLA.DRA", "MT.CO1", "X7SK"]


def test_controls_are_left_out_unless_a_model_learnt_them(blood, values, as_query):
    controls = ["NegPrb3", "Negative1", "SystemControl12", "Blank-7", "NegControlProbe_00042"]
    controls += ["UnassignedCodeword_0003", "CD3_TotalSeqB", "CD4|CD4|AHS0032|pAbO"]
    blood.var_names = [*blood.var_names[:-8], *controls]
    assert_array_equal(values(open_cells(blood)), blood.to_df().iloc[:, :-8])
    assert_array_equal(as_query(FeatureSpace(blood.var_names, "counts"), blood), blood.to_df())


SPIKE_INS = ["ERCC-00002", "ERCC.00130", "ERCC_ERCC-00003", "ERCC-00004 (spike-in control)"]
SPIKE_INS += ["SIRV101", "Spike4", "RNA_SPIKE_1"]


def test_spike_ins_are_left_out_unless_a_model_learnt_them(blood, values, as_query):
    genes = ["ERCC1", "Ercc6l2", "ERCC6.PGBD3", "SIRT1", "spike"]
    blood.var_names = [*blood.var_names[:-12], *genes, *SPIKE_INS]
    assert_array_equal(values(open_cells(blood)), blood.to_df().iloc[:, :-7])
    assert_array_equal(as_query(FeatureSpace(blood.var_names, "counts"), blood), blood.to_df())
    assert values(open_cells(blood, genes=SPIKE_INS)).shape[1] == 7


def test_spike_ins_count_towards_the_total_that_shows_a_logs_base(blood, values, logged):
    blood.var_names = [*blood.var_names[:-7], *SPIKE_INS]
    blood.X = blood.X.multiply(np.random.default_rng(0).uniform(1, 2, 150)).tocsr()  # As TPM.
    read = values(open_cells(logged(blood, 1e6, base=2)))
    assert_allclose(read, logged(blood, 1e6).X[:, :-7], rtol=1e-4)


@pytest.mark.parametrize(
    ("form", "genome"),
    [("{}_hg38", None), ("{}-hg38", None), ("GRCh38_{}", None), ("{}_my_build", "my_build")],
)
def test_a_genomes_name_is_no_part_of_a_genes(blood, as_query, form, genome):
    other = named(blood, map(form.format, blood.var_names))
    if genome:
        other.var["genome"] = genome
    assert list(open_cells(other).modalities["rna"].features) == list(blood.var_names)
    assert_array_equal(as_query(blood, other[:, ::-1]), blood.to_df())
    assert_array_equal(as_query(FeatureSpace(other.var_names, "counts"), other), blood.to_df())


def test_the_genes_of_two_genomes_stay_apart(blood, as_query):
    human = blood[:, :75].copy()
    mixed = named(
        blood, [*(human.var_names + "_hg38"), "C3_mm10", *(f"Gm{i}_mm10" for i in range(74))]
    )
    assert list(open_cells(mixed).modalities["rna"].features) == list(mixed.var_names)
    assert_array_equal(as_query(human, mixed), human.to_df())
    assert match_genes(["ACTB"], ["ACTB_hg38", "Actb_mm10"]) == {"ACTB": "ACTB_hg38"}
