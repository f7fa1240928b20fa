import logging

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mmidax.data.cells import open_cells
from mmidax.data.labels import read_labels
from mmidax.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*not unique", "ignore::FutureWarning")


def rna(source, **options):
    return open_cells(source, **options).modalities["rna"]


@pytest.mark.parametrize("base", [np.e, 2, 10])
@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[:, :60], np.s_[:1, :]])
def test_logs_of_any_base_become_natural(adata, logged, values, base, part):
    modality = rna(logged(adata, base=base)[part])
    assert (modality.counts.scale, modality.log_base) == ("log", base)
    assert modality.log_total == (1e4 if part == np.s_[:, :] else None)
    assert_allclose(values(modality.counts), logged(adata).X[part], rtol=1e-5)


def test_counts_per_million_are_logged_once(adata, logged, values):
    expected = logged(adata).X
    adata.X = np.expm1(logged(adata, total=1e6).X)
    modality = rna(adata)
    assert (modality.counts.scale, modality.log_total) == ("log", 1e4)
    assert_allclose(values(modality.counts), expected, rtol=1e-5)


@pytest.mark.parametrize("cap", [8, 1000])
def test_ambient_corrected_counts_are_counts(adata, cap):
    adata.X.data = np.minimum(adata.X.data, cap)
    adata.X.data -= np.random.default_rng(0).uniform(0, 0.3, adata.X.nnz).astype(np.float32)
    assert rna(adata).counts.scale == "counts"


@pytest.mark.parametrize("top", [1, 255])
def test_pixels_are_real(top):
    pixels = np.random.default_rng(0).choice([0, 0, 30, 200, 253, 255], (40, 64)) * top / 255
    assert rna(anndata.AnnData(pixels)).counts.scale == "real"


def test_scaled_values_give_way_to_unscaled_ones(adata, logged, values, caplog):
    scaled = logged(adata)
    scaled.raw = scaled.copy()
    scaled.X = scaled.X - scaled.X.mean(axis=0)
    scaled = scaled[:, :50].copy()
    assert_allclose(values(open_cells(scaled)), logged(adata).X, rtol=1e-6)
    assert ".raw is used" in caplog.text
    scaled.layers["umi"] = adata.X[:, :50].tocsc()
    assert rna(scaled).layer == "umi"
    assert rna(scaled, default_layer="raw").layer == "raw"
    assert rna(scaled, layer="X").counts.scale == "real"
    assert rna(scaled, layer="raw").counts_layers == ("umi",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "nope"}, "no layer 'nope'.*from: X"),
        ({"scale": "log"}, "no logged expression"),
        ({"scale": "raw"}, "Unknown scale"),
        ({"genes": ["CD4"]}, "No gene is left.*gene_0"),
        ({"genes": "absent.txt"}, "Could not read absent.txt"),
    ],
)
def test_mistaken_options(adata, options, message):
    with pytest.raises(InputError, match=message):
        open_cells(adata, **options)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_located(adata, bad):
    adata.X = adata.X.toarray()
    adata.X[17, 4] = bad
    with pytest.raises(InputError, match="cell 'cell_17', gene 'gene_4'"):
        open_cells(adata)


def test_empty_cells_are_counted(adata, caplog):
    adata.X = adata.X.toarray()
    adata.X[[3, 9], 1:] = 0
    adata.X[[3, 9], 0] = 0, 5
    assert np.flatnonzero(~rna(adata, exclude_genes="gene_0").counts.present).tolist() == [3, 9]
    assert "2 empty cell(s)" in caplog.text


def test_unfiltered_droplets_are_refused(adata):
    rng = np.random.default_rng(0)
    raw = anndata.AnnData(sparse.vstack([adata.X, rng.poisson(0.01, (900, 150))], format="csr"))
    raw.obs_names = ["".join(letters) + "-1" for letters in rng.choice(list("ACGT"), (960, 16))]
    with pytest.raises(InputError, match="unfiltered Cell Ranger"):
        open_cells(raw)
    assert len(open_cells(raw, scale="counts").obs) == 960


def test_genes_in_the_place_of_cells_are_refused(adata):
    with pytest.raises(InputError, match=r"named like genes.*adata\.T"):
        open_cells(adata.T)


def test_genes_without_names_of_their_own_are_not_pooled(adata):
    adata.var_names = ["Gene Expression"] * 150
    with pytest.raises(InputError, match="only 1 different names"):
        open_cells(adata)


def test_repeated_names(adata, values, caplog):
    caplog.set_level(logging.INFO)
    counts = adata.X.toarray()
    adata.var_names = [*adata.var_names[:-1], "gene_0"]
    adata.obs_names = ["same"] * 60
    cells = open_cells(adata)
    assert list(cells.obs.index) == ["same"] * 60
    assert_array_equal(values(cells), np.c_[counts[:, 0] + counts[:, -1], counts[:, 1:-1]])
    assert "Read 60 cells and 150 genes" in caplog.text


@pytest.mark.parametrize("scale", ["log", "real"])
def test_repeated_logs_are_added_as_counts_and_other_values_are_averaged(adata, values, scale):
    adata.var_names = [f"gene_{i % 70}" for i in range(150)]
    groups = adata.to_df().T.groupby(level=0, sort=False)
    expected = np.log1p(groups.sum()) if scale == "log" else groups.mean()
    adata.X = adata.X.log1p() if scale == "log" else adata.X
    assert_allclose(values(open_cells(adata, scale=scale)), expected.T, rtol=1e-6)


def test_gene_lists(adata, tmp_path, values, caplog):
    path = tmp_path / "genes.txt"
    path.write_bytes(b'\xef\xbb\xbfgene_7\r\n\r\n# note\r\n"gene_2" \r\ngene_11,Xist\r\n')
    cells = open_cells(adata, genes=path, exclude_genes=["gene_1*"])
    assert list(cells.modalities["rna"].features) == ["gene_2", "gene_7"]
    assert_array_equal(values(cells), adata.X[:, [2, 7]].toarray())
    assert "1 name(s) in --genes match no gene: 'Xist'" in caplog.text
    assert list(rna(adata, genes='"gene_2" "gene_7"').features) == ["gene_2", "gene_7"]


@pytest.mark.parametrize("from_file", [False, True])
def test_modalities_are_matched_by_name(adata, tmp_path, values, from_file):
    ephys = anndata.AnnData(np.random.default_rng(0).normal(50, 9, (40, 3)).astype(np.float32))
    ephys.obs_names = [*adata.obs_names[::-1][:39], "extra"]
    ephys.obs["depth"] = np.arange(40.0)
    ephys.X[0, 1] = np.nan
    mdata = mudata.MuData({"rna": adata, "ephys": ephys})
    if from_file:
        mdata.write(tmp_path / "both.h5mu")
    cells = open_cells(tmp_path / "both.h5mu" if from_file else mdata)
    assert list(cells.obs.index) == list(mdata.obs_names)
    for name, part in mdata.mod.items():
        measured, at = cells.modalities[name].counts, mdata.obs_names.get_indexer(part.obs_names)
        assert_array_equal(values(measured)[at], part.to_df())
        assert np.flatnonzero(measured.present).tolist() == sorted(at)
    assert cells.modalities["ephys"].counts.scale == "units"
    assert cells.obs.loc["cell_58", "depth"] == 1
    assert cells.obs.loc["cell_5", "cell_type"] == adata.obs["cell_type"]["cell_5"]
    adata.X.data[0] = np.nan
    with pytest.raises(InputError, match="NaN"):
        open_cells(mudata.MuData({"rna": adata, "ephys": ephys}))


def test_labels():
    obs = pd.DataFrame(
        {"text": ["T", "Unknown", None, "B", ""], "number": [10, 2, np.nan, -1, 2]}
    ).astype({"text": "category"})
    codes, names = read_labels(obs, "text")
    assert (codes.tolist(), names, codes.dtype) == ([1, -1, -1, 0, -1], ["B", "T"], np.int32)
    codes, names = read_labels(obs, "number")
    assert (codes.tolist(), names) == ([1, 0, -1, -1, 0], ["2", "10"])
    assert read_labels(pd.DataFrame({"looked up": ["#N/A", "T"]}), "looked up")[1] == ["T"]
    with pytest.raises(InputError, match="text, number"):
        read_labels(obs, "type")
