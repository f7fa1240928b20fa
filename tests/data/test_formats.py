import gzip
import logging

import anndata
import h5py
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_array_equal
from scipy import sparse

from mmidax.data import packed
from mmidax.data.cells import open_cells
from mmidax.errors import InputError


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray])
@pytest.mark.parametrize("kind", ["h5ad", "zarr", "backed"])
@pytest.mark.filterwarnings("ignore:.*zarr")
def test_stores(adata, values, tmp_path, monkeypatch, kind, form, on_disk):
    monkeypatch.setattr(packed, "MEMORY_BYTES", 0 if on_disk else 2**29)
    expected, path = adata.X.toarray(), tmp_path / ("a.zarr" if kind == "zarr" else "a.h5ad")
    adata.X, adata.layers["double"] = form(adata.X), form(2 * adata.X)
    adata.obsm["spatial"] = expected[:, :2]
    adata.write_zarr(path) if kind == "zarr" else adata.write_h5ad(path)
    source = anndata.read_h5ad(path, backed="r") if kind == "backed" else path
    cells = open_cells(source)
    assert_array_equal(values(cells), expected)
    assert_array_equal(cells.obsm["spatial"], expected[:, :2])
    assert cells.obs.equals(adata.obs)
    assert_array_equal(values(open_cells(source, layer="double")), 2 * expected)
    if kind == "backed":
        assert_array_equal(values(open_cells(source[10:30])), expected[10:30])


def test_a_streamed_file_is_not_locked_or_loaded(adata, values, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "MEMORY_BYTES", 0)
    monkeypatch.setattr("anndata._core.sparse_dataset.BaseCompressedSparseDataset.to_memory", None)
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    before = path.read_bytes()
    cells = open_cells(path)
    assert path.read_bytes() == before
    assert_array_equal(values(cells), adata.X.toarray())
    h5py.File(path, "r+").close()


def test_several_files_join_on_shared_genes(adata, logged, values, tmp_path):
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    adata[:20].write_h5ad(paths[0])
    adata[20:, :4:-1].write_h5ad(paths[1])
    cells = open_cells(paths)
    assert_array_equal(values(cells), adata.X[:, 5:].toarray())
    assert cells.obs["file"].tolist() == [str(paths[0])] * 20 + [str(paths[1])] * 40
    logged(adata).write_h5ad(paths[1])
    with pytest.raises(InputError, match="different scales"):
        open_cells(paths)


@pytest.mark.parametrize(("prefix", "gz"), [("", ".gz"), ("", ""), ("GSM1_", ".gz")])
def test_mtx_folder_without_its_antibodies(adata, values, tmp_path, prefix, gz):
    kinds = ["Gene Expression"] * 148 + ["Antibody Capture"] * 2
    genes = [f"id{i}\t{name}\t{kinds[i]}" for i, name in enumerate(adata.var_names)]
    opener = gzip.open if gz else open
    with opener(tmp_path / f"{prefix}matrix.mtx{gz}", "wb") as file:
        scipy.io.mmwrite(file, adata.X.T)
    for name, lines in ("features", genes), ("barcodes", adata.obs_names):
        with opener(tmp_path / f"{prefix}{name}.tsv{gz}", "wt") as file:
            file.write("\n".join(lines))
    cells = open_cells(tmp_path)
    assert_array_equal(values(cells), adata.X[:, :148].toarray())
    assert list(cells.modalities["rna"].features) == list(adata.var_names[:148])
    if not prefix:
        with pytest.raises(InputError, match="Give its folder"):
            open_cells(sorted(tmp_path.iterdir()))
    (tmp_path / f"{prefix}barcodes.tsv{gz}").unlink()
    with pytest.raises(InputError, match=r"no .*barcodes\.tsv"):
        open_cells(tmp_path)


def test_10x_h5_of_two_genomes(adata, values, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for genome, factor in ("hg19", 1), ("mm10", 2):
            group = file.create_group(genome)
            group["data"] = adata.X.data.astype(np.int32) * factor
            group["indices"], group["indptr"] = adata.X.indices, adata.X.indptr
            group["shape"], group["barcodes"] = adata.shape[::-1], np.array(adata.obs_names, "S")
            group["genes"] = group["gene_names"] = np.array(adata.var_names, "S")
    with pytest.raises(InputError, match=r"hg19, mm10.*--genome"):
        open_cells(path)
    assert_array_equal(values(open_cells(path, genome="mm10")), 2 * adata.X.toarray())


def test_genomes_named_by_the_features(adata, values, caplog):
    adata.var["genome"] = ["GRCh38"] * 100 + ["mm10"] * 50
    assert values(open_cells(adata)).shape == (60, 150)
    assert "GRCh38, mm10" in caplog.text
    assert_array_equal(values(open_cells(adata, genome="mm10")), adata.X[:, 100:].toarray())


def test_an_mtx_of_two_genomes_as_geo_names_it(values, tmp_path, caplog):
    scipy.io.mmwrite(tmp_path / "GSM1_matrix_day2.mtx", sparse.coo_matrix([[1, 2], [3, 4]]))
    (tmp_path / "GSM1_barcodes_day2.txt").write_text("a\nb\n")
    (tmp_path / "GSM1_genes_day2.txt").write_text("hg19_ENSG1\thg19_A\nmm10___ENSMUSG1\tmm10___A")
    assert values(open_cells(tmp_path)).tolist() == [[1, 3], [2, 4]]
    assert "hg19, mm10" in caplog.text
    assert values(open_cells(tmp_path, genome="mm10")).tolist() == [[3], [4]]


def test_genes_that_a_converter_has_numbered_keep_their_names(adata, values, tmp_path):
    names = list(adata.var_names)
    adata.raw = adata
    adata.var["feature_name"], adata.var_names = names, list(map(str, range(150)))
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:  # As SeuratDisk leaves it.
        del file["raw/var"]
        file["raw/var/_index"] = np.array(names, h5py.string_dtype())
    for layer in ("X", "raw"):
        assert list(open_cells(path, layer=layer).modalities["rna"].features) == names


def test_the_layout_before_anndata_0_7(adata, values, tmp_path):
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        for key in ("data", "indices", "indptr"):
            file[f"X/{key}"] = getattr(adata.X, key)
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=adata.shape)
        codes = np.arange(60) % 2
        file["obs"] = np.rec.fromarrays([np.array(adata.obs_names, "S"), codes], names="index,kind")
        file["var"] = np.rec.fromarrays([np.array(adata.var_names, "S")], names="index")
        file["uns/kind_categories"] = np.array(["B", "T"], "S")
    cells = open_cells(path)
    assert_array_equal(values(cells), adata.X.toarray())
    assert cells.obs["kind"].iloc[:2].to_dict() == {"cell_0": "B", "cell_1": "T"}
    assert list(cells.modalities["rna"].features) == list(adata.var_names)


@pytest.mark.filterwarnings("ignore:.*zarr")
def test_a_zarr_store_that_was_copied_in_part_is_refused(adata, tmp_path):
    adata.write_zarr(path := tmp_path / "a.zarr")
    max((path / "X/data").rglob("*0"), key=lambda chunk: chunk.stat().st_size).unlink()
    with pytest.raises(InputError, match="files are missing"):
        open_cells(path)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("part", ["indices", "indptr"])
@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix])
def test_a_damaged_index_is_refused(adata, tmp_path, monkeypatch, form, part, on_disk):
    monkeypatch.setattr(packed, "MEMORY_BYTES", 0 if on_disk else 2**29)
    adata.X = form(adata.X)
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        file["X"][part][5] = 2**30
    with pytest.raises(InputError, match="damaged"):
        open_cells(path)


@pytest.mark.parametrize(
    ("genes", "cells"),
    [("Gene", "CellID"), ("var_names", "obs_names"), ("target_name", "barcode"), ("g", "cell_id")],
)
def test_loom(adata, values, tmp_path, genes, cells):
    import loompy

    names = (
        {"Chromosome": np.array(["X"] * 150), genes: np.array(adata.var_names)},
        {"Age": np.arange(60), cells: np.array(adata.obs_names)},
    )
    counts = adata.X.T.toarray()
    layers = {"": counts, "spliced": counts // 2, "unspliced": counts // 3}
    loompy.create(str(path := tmp_path / "a.loom"), layers, *names)
    assert_array_equal(values(open_cells(path, layer="spliced")), counts.T // 2)
    read = open_cells(path)
    assert_array_equal(values(read), adata.X.toarray())
    assert list(read.obs.index) == list(adata.obs_names)
    assert list(read.modalities["rna"].features) == list(adata.var_names)


def test_a_loom_without_names_is_not_numbered_in_silence(adata, tmp_path, caplog):
    import loompy

    counts, path = adata.X.T.toarray(), tmp_path / "a.loom"
    loompy.create(str(path), counts, {"Gene": np.array(adata.var_names)}, {"Age": np.arange(60)})
    assert open_cells(path).obs.index[-1] == "59"
    assert "does not name its cells" in caplog.text
    loompy.create(str(path), counts, {"Start": np.arange(150)}, {"CellID": np.arange(60)})
    with pytest.raises(InputError, match=r"does not name its genes.*'Start'"):
        open_cells(path)


def test_numbered_genes_take_any_names_that_there_are(adata, caplog):
    numbered = anndata.AnnData(adata.X)
    open_cells(adata)
    assert "numbers in place of names" not in caplog.text
    open_cells(numbered)
    assert "numbers in place of names" in caplog.text
    numbered.var["target_name"] = adata.var_names
    assert list(open_cells(numbered).modalities["rna"].features) == list(adata.var_names)


def test_files_that_cannot_be_read(adata, tmp_path):
    adata.write_h5ad(cut := tmp_path / "cut.h5ad")
    cut.write_bytes(cut.read_bytes()[:20_000])
    table = gzip.compress(adata.to_df().to_csv().encode())
    (tmp_path / "cut.csv.gz").write_bytes(table[:-200])
    (tmp_path / "a.rds").write_bytes(b"X")
    (tmp_path / "a.png").write_bytes(b"X")
    (mtx := tmp_path / "mtx").mkdir()
    (mtx / "cut.mtx").write_text("%%MatrixMarket matrix coordinate integer general\n1 2 2\n1 1 5\n")
    (mtx / "barcodes.tsv").write_text("a\nb")
    (mtx / "genes.tsv").write_text("A")
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("cut.h5ad", "truncated"),
        ("cut.csv.gz", "Could not read"),
        ("a.rds", "write10xCounts"),
        ("a.png", "Use h5ad"),
        ("mtx/cut.mtx", "truncated"),
        ("absent.h5ad", "does not exist"),
        ("empty", "neither a zarr store"),
    ]:
        with pytest.raises(InputError, match=message):
            open_cells(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "shape", "scale"),
    [
        ("formats/10x_v3_filtered_feature_bc_matrix.h5", (1107, 507), "counts"),
        ("formats/xenium_outs", (6, 4), "counts"),
        ("formats/kb_default.loom", (29, 17), "counts"),
        ("formats/kb_nac_sum_nucleus", (278, 17), "counts"),
        ("formats/10x_v3_mtx", (1107, 507), "counts"),
        ("formats/10x_v2_mtx_tiny", (12, 343), "counts"),
        ("formats/genes_by_cells_r_header.csv.gz", (225, 15127), "counts"),
        ("formats/old_pbmc10k_protein_subset.h5ad", (200, 16727), "counts"),
        ("data/pancreas_xin_wang.h5ad", (1175, 219), "log"),
        ("data/mnist_5k.h5ad", (5000, 784), "real"),
    ],
)
def test_real_files(shared, caplog, name, shape, scale):
    caplog.set_level(logging.INFO)
    measured = open_cells(shared / name).modalities["rna"].counts
    assert (measured.shape, measured.scale) == (shape, scale)
    assert f"Read {shape[0]:,} cells and {shape[1]:,}" in caplog.text
