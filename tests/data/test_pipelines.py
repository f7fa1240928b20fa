"""Every pipeline's files give the same cells and genes."""

import gzip
import logging
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_array_equal
from scipy import sparse

from mmidax.data.cells import open_cells
from mmidax.data.counts import Counts
from mmidax.errors import InputError


def save(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
            if sparse.issparse(content):
                scipy.io.mmwrite(file, content)
            else:
                file.write((content if isinstance(content, str) else "\n".join(content)).encode())
    return folder


def tenx(cells, prefix="", other="Antibody Capture", gz=".gz"):
    genes = [f"{i}\t{name}\tGene Expression" for name, i in cells.var["gene_ids"].items()]
    return {
        f"{prefix}matrix.mtx{gz}": sparse.vstack([cells.X.T, np.ones((1, cells.n_obs))]),
        f"{prefix}features.tsv{gz}": [*genes, f"other\tACTB\t{other}"],
        f"{prefix}barcodes.tsv{gz}": cells.obs_names,
    }


def parse(cells, prefix=""):
    genes = {"gene_id": cells.var["gene_ids"], "gene_name": cells.var_names, "genome": "hg38"}
    notes = pd.DataFrame({"bc_wells": cells.obs_names, "sample": "s1"})
    return {
        f"{prefix}count_matrix.mtx": cells.X,
        f"{prefix}all_genes.csv": pd.DataFrame(genes).to_csv(index=False),
        f"{prefix}cell_metadata.csv": notes.to_csv(index=False),
    }


def from_r(names, delimiter=","):
    return [f'""{delimiter}"x"' if delimiter == "," else '"x"'] + [
        f'"{i}"{delimiter}"{name}"' for i, name in enumerate(names, 1)
    ]


def alevin(cells, matrix, genes):
    return {
        "alevin/quants_mat.mtx": matrix,
        "alevin/quants_mat_rows.txt": cells.obs_names,
        "alevin/quants_mat_cols.txt": genes,
    }


def thirds(cells):
    """Three matrices that add up to the counts."""
    first = cells.X.sign()
    second = (cells.X - first).sign()
    return first, second, cells.X - first - second


def nac(cells, *sums, folder="counts_unfiltered"):
    mature, nascent, ambiguous = thirds(cells)
    parts = {"mature": mature, "nascent": nascent, "ambiguous": ambiguous}
    partial = {"cell": mature + ambiguous, "nucleus": nascent + ambiguous}
    parts |= {name: partial[name] for name in sums}
    return {f"{folder}/cells_x_genes.{name}.mtx": part for name, part in parts.items()} | {
        f"{folder}/cells_x_genes.barcodes.txt": cells.obs_names,
        f"{folder}/cells_x_genes.genes.txt": cells.var_names,
    }


def lamanno(cells):
    """Each matrix has its own barcodes: the first ten cells are all spliced, the last unspliced."""
    spliced = sparse.vstack([cells.X[:10], cells.X[10:50].sign(), 0 * cells.X[50:]], "csr")
    parts = {
        "spliced": (spliced, np.arange(50)),
        "unspliced": (cells.X - spliced, np.arange(10, 60)),
    }
    files = {}
    for name, (matrix, rows) in parts.items():
        files[f"{name}.mtx"], files[f"{name}.genes.txt"] = matrix[rows], cells.var_names
        files[f"{name}.barcodes.txt"] = cells.obs_names[rows]
    return files


def velocyto(cells):
    files = {name: content for name, content in tenx(cells, gz="").items() if ".tsv" in name}
    files["features.tsv"] = files["features.tsv"][:-1]
    files |= {
        f"{name}.mtx": part.T
        for name, part in zip(("spliced", "unspliced", "ambiguous"), thirds(cells), strict=True)
    }
    return {f"Velocyto/filtered/{name}": content for name, content in files.items()}


def tenx_h5(cells, path, dtype=np.int32):
    with h5py.File(path, "w") as file:
        for key in ("data", "indices", "indptr"):
            file[f"matrix/{key}"] = getattr(cells.X, key).astype(dtype)
        file["matrix/shape"] = np.array(cells.shape[::-1], dtype)
        file["matrix/barcodes"] = np.array(cells.obs_names, "S")
        features = {"name": cells.var_names, "id": cells.var["gene_ids"]}
        features |= {"feature_type": ["Gene Expression"] * 150, "genome": ["GRCh38"] * 150}
        for key, names in features.items():
            file[f"matrix/features/{key}"] = np.array(names, "S")
        file["matrix/features/target_sets/probes"] = np.arange(150)


FOLDERS = {
    "Parse": parse,
    "Parse's whole output": lambda c: (
        parse(c, "all-sample/DGE_filtered/")
        | parse(c[:9], "all-sample/DGE_unfiltered/")
        | parse(c[:8], "s1/DGE_filtered/")
    ),
    "STARsolo": lambda c: (
        tenx(c, "Solo.out/Gene/filtered/", gz="")
        | tenx(c[:9], "Solo.out/Gene/raw/")
        | tenx(c[:8], "Solo.out/SJ/raw/")
    ),
    "kallisto": lambda c: {
        "counts_unfiltered/cells_x_genes.total.mtx": c.X,
        "counts_unfiltered/cells_x_genes.mature.mtx": 2 * c.X,
        "counts_unfiltered/cells_x_genes.barcodes.txt": c.obs_names,
        "counts_unfiltered/cells_x_genes.genes.txt": c.var["gene_ids"] + ".2",
        "counts_unfiltered/cells_x_genes.genes.names.txt": c.var_names,
    },
    "kallisto's nac": nac,
    "nac, summed for nuclei": lambda c: nac(c, "nucleus"),
    "nac, summed for cells": lambda c: nac(c, "cell"),
    "nac, filtered and copied for Seurat": lambda c: (
        nac(c[:9])
        | nac(c, folder="counts_filtered")
        | tenx(c[:8], "counts_filtered/cellranger_processed/")
    ),
    "kallisto's lamanno": lamanno,
    "STARsolo's Velocyto": velocyto,
    "alevin": lambda c: alevin(c, c.X, c.var_names),
    "alevin-fry": lambda c: alevin(
        c,
        sparse.hstack([c.X - c.X.sign(), c.X.sign(), 0 * c.X]),
        [name + state for state in ("", "-U", "-A") for name in c.var_names],
    ),
    "GEO, from R": lambda c: {
        "GSE1_counts.mtx.gz": c.X.T,
        "GSE1_gene_names.csv.gz": from_r(c.var_names),
        "GSE1_cell_names.txt.gz": from_r(c.obs_names, " "),
    },
    "GEO, from pandas": lambda c: {
        "X.mtx": c.X,
        "var.csv": c.var.to_csv(),
        "obs.csv": c.obs.to_csv(),
    },
    "any names": lambda c: {"a.mtx": c.X, "b.txt": c.var_names, "c.txt": c.obs_names},
    "Expression Atlas": lambda c: {
        "E-1.counts.mtx": c.X.T,
        "E-1.counts.mtx_rows": c.var["gene_ids"] + "\t" + c.var_names,
        "E-1.counts.mtx_cols": c.obs_names,
    },
    "Xenium": lambda c: (
        tenx(c, "cell_feature_matrix/", "Negative Control Probe") | {"cells.csv.gz": "cell_id\na"}
    ),
    "multi": lambda c: (
        tenx(c[:20], "outs/per_sample_outs/a/count/sample_filtered_feature_bc_matrix/")
        | tenx(c[20:], "outs/per_sample_outs/b/count/sample_filtered_feature_bc_matrix/")
        | tenx(c, "outs/per_sample_outs/b/count/sample_raw_feature_bc_matrix/")
        | tenx(c, "outs/multi/count/raw_feature_bc_matrix/")
    ),
    "Cell Ranger 10's multi": lambda c: (
        tenx(c[:20], "outs/per_sample_outs/a/sample_filtered_feature_bc_matrix/")
        | tenx(c[20:], "outs/per_sample_outs/b/sample_filtered_feature_bc_matrix/")
        | tenx(c[::-1], "outs/filtered_feature_bc_matrix/")
        | tenx(c[:9], "outs/raw_feature_bc_matrix/")
    ),
    "Visium HD": lambda c: (
        tenx(c, "outs/binned_outputs/square_008um/filtered_feature_bc_matrix/")
        | tenx(c[:9], "outs/binned_outputs/square_002um/filtered_feature_bc_matrix/")
        | tenx(c[:8], "outs/binned_outputs/square_016um/filtered_feature_bc_matrix/")
    ),
}


def check(cells, expected, values):
    assert_array_equal(values(cells), expected.to_df())
    assert list(cells.obs.index) == list(expected.obs_names)
    assert list(cells.modalities["rna"].features) == list(expected.var_names)


@pytest.mark.parametrize("pipeline", FOLDERS)
def test_a_pipelines_folder(blood, values, tmp_path, pipeline):
    cells = open_cells(save(tmp_path, FOLDERS[pipeline](blood)))
    check(cells, blood, values)
    if pipeline == "Parse" or "multi" in pipeline:
        assert set(cells.obs["sample"]) == ({"a", "b"} if "multi" in pipeline else {"s1"})


@pytest.mark.parametrize(
    "pipeline",
    ["Parse", "alevin", "kallisto", "kallisto's nac", "STARsolo's Velocyto", "Expression Atlas"],
)
def test_as_many_cells_as_genes(blood, values, tmp_path, pipeline):
    check(open_cells(save(tmp_path, FOLDERS[pipeline](blood[:, :60]))), blood[:, :60], values)


@pytest.mark.parametrize("pipeline", FOLDERS)
def test_a_zip_is_read_as_its_folder(blood, values, tmp_path, pipeline):
    folder = save(tmp_path / "outs", FOLDERS[pipeline](blood))
    check(open_cells(shutil.make_archive(str(folder), "zip", folder)), blood, values)


def test_a_10x_file_is_read_in_blocks_even_from_a_zip(blood, values, tmp_path, monkeypatch):
    (folder := tmp_path / "outs").mkdir()
    tenx_h5(blood, folder / "filtered_feature_bc_matrix.h5")
    sizes, read = [], h5py.Dataset.__getitem__

    def spied(dataset, *rows, **options):
        sizes.append(np.size(found := read(dataset, *rows, **options)))
        return found

    monkeypatch.setattr(h5py.Dataset, "__getitem__", spied)
    monkeypatch.setattr(Counts, "block_size", 10)
    check(open_cells(shutil.make_archive(str(folder), "zip", folder)), blood, values)
    assert 0 < max(sizes) < blood.X.nnz / 4


def test_a_square_matrix_of_no_known_pipeline_is_asked_about(blood, values, tmp_path):
    save(tmp_path, FOLDERS["GEO, from pandas"](blood[:, :60]))
    with pytest.raises(InputError, match="--orientation"):
        open_cells(tmp_path)
    check(open_cells(tmp_path, orientation="cells-by-genes"), blood[:, :60], values)


def test_each_of_geos_samples_takes_its_own_lists(blood, values, tmp_path):
    save(tmp_path, tenx(blood[:30], "GSM1_a_") | tenx(blood[30:], "GSM2_a_"))
    with pytest.raises(InputError, match=r"several matrices.*GSM1.*GSM2"):
        open_cells(tmp_path)
    check(open_cells(sorted(tmp_path.glob("*.mtx.gz"))), blood, values)
    (tmp_path / "GSM2_a_barcodes.tsv.gz").unlink()
    with pytest.raises(InputError, match="no list of 30 names"):
        open_cells(tmp_path / "GSM2_a_matrix.mtx.gz")


def test_a_list_with_a_name_too_many_is_not_taken_to_have_a_header(blood, tmp_path):
    files = tenx(blood) | {"barcodes.tsv.gz": [*blood.obs_names, "AAAC-1"]}
    with pytest.raises(InputError, match=r"no list of 60 names.*barcodes.tsv.gz: 61"):
        open_cells(save(tmp_path, files))


def test_flex_gives_an_h5_file_beside_each_folder(blood, values, tmp_path):
    stem = "per_sample_outs/a/count/sample_filtered_feature_bc_matrix"
    save(
        tmp_path, tenx(blood, f"{stem}/") | {"per_sample_outs/a/sample_raw_probe_bc_matrix.h5": ""}
    )
    tenx_h5(blood, tmp_path / f"{stem}.h5")
    for source in (tmp_path, tmp_path / f"{stem}.h5"):
        check(open_cells(source), blood, values)


def test_xeniums_h5_file_with_floats_for_its_shape(blood, values, tmp_path):
    tenx_h5(blood, tmp_path / "cell_feature_matrix.h5", float)
    check(open_cells(save(tmp_path, {"cell_feature_matrix.zarr.zip": ""})), blood, values)


def test_another_run_beside_multi_is_not_passed_over(blood, tmp_path):
    files = tenx(blood, "one/outs/per_sample_outs/a/sample_filtered_feature_bc_matrix/")
    files |= tenx(blood, "two/outs/filtered_feature_bc_matrix/")
    with pytest.raises(InputError, match=r"several matrices.*one/.*two/"):
        open_cells(save(tmp_path, files))


def test_one_part_of_the_counts_is_read_only_when_it_is_named(blood, values, tmp_path, caplog):
    save(tmp_path, nac(blood))
    mature = open_cells(tmp_path / "counts_unfiltered/cells_x_genes.mature.mtx")
    assert_array_equal(values(mature), blood.X.sign().toarray())
    assert "only a part of each cell's counts" in caplog.text


def test_parts_with_different_genes_are_not_added(blood, tmp_path):
    save(tmp_path, lamanno(blood) | {"unspliced.genes.txt": blood.var_names[::-1]})
    with pytest.raises(InputError, match="different genes"):
        open_cells(tmp_path)


def test_bds_zipped_matrices(blood, values, tmp_path):
    parts = {"RSEC_MolsPerCell": 60, "RSEC_MolsPerCell_Unfiltered": 9, "DBEC_MolsPerCell": 8}
    for name, n_cells in parts.items():
        loose = save(tmp_path / name, tenx(blood[:n_cells]))
        shutil.make_archive(str(tmp_path / f"out/S_{name}_MEX"), "zip", loose)
    path = tmp_path / "out/S_RSEC_MolsPerCell_MEX.zip"
    for source in (path.parent, path):
        check(open_cells(source), blood, values)
    assert set(open_cells([path, path]).obs["file"]) == {f"{path}/matrix.mtx.gz"}
    shutil.unpack_archive(path, path.with_suffix(""))
    check(open_cells(path.parent), blood, values)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"MEX\.zip.*truncated"):
        open_cells(path)


@pytest.mark.parametrize(
    "line",
    [
        "{id} \t{name}\xa0\t Gene Expression ",
        "{name}\t{id}\tGene Expression",
        "Gene Expression\t{name}\t{id}",
        "{id},{name},Gene Expression",
        "{id};{name};gene expression",
        '"{id}"\t"{name}"\n\t',
    ],
)
def test_lists_that_have_been_saved_again(blood, values, tmp_path, line):
    genes = [line.format(id=i, name=name) for name, i in blood.var["gene_ids"].items()]
    cells = pd.DataFrame(
        {"score": np.arange(60) / 7, "note": "a, b", "barcode": blood.obs_names + " "}
    )
    files = {"matrix.mtx": blood.X.T, "features.tsv": genes, "cells.csv": cells.to_csv(index=False)}
    check(open_cells(save(tmp_path, files)), blood, values)


def test_a_gene_of_no_stated_type_is_kept(blood, values, tmp_path):
    files = tenx(blood)
    files["features.tsv.gz"][3] = files["features.tsv.gz"][3].removesuffix("Gene Expression")
    check(open_cells(save(tmp_path, files)), blood, values)


def test_a_list_without_names_is_not_numbered_in_silence(blood, tmp_path, caplog):
    unnamed = pd.DataFrame({"gene_id": "", "score": np.arange(150) / 7})
    files = parse(blood) | {"all_genes.csv": unnamed.to_csv(index=False)}
    with pytest.raises(InputError, match="does not name its genes"):
        open_cells(save(tmp_path, files))
    files = parse(blood) | {"cell_metadata.csv": ["bc_wells,sample", *[",s1"] * 60]}
    assert open_cells(save(tmp_path, files)).obs.index[-1] == "59"
    assert "does not name its cells" in caplog.text


@pytest.mark.parametrize("with_names", [False, True])
def test_cosmx(blood, values, tmp_path, caplog, with_names):
    caplog.set_level(logging.INFO)
    counts = blood.to_df().astype(int).assign(NegPrb1=1, SystemControl2=0)
    ids = pd.DataFrame({"fov": np.repeat([1, 41, 81], 21), "cell_ID": np.tile(range(21), 3)})
    names = "c_1_" + ids["fov"].astype(str) + "_" + ids["cell_ID"].astype(str)
    blood.obs_names = names[ids["cell_ID"] > 0].tolist()
    counts = counts.set_axis(blood.obs_names).reindex(names, fill_value=99).reset_index(drop=True)
    flat = (ids.assign(cell=names) if with_names else ids).join(counts)
    notes = ids.assign(Area=range(63))[::-1].to_csv(index=False)
    save(tmp_path, {"a_exprMat_file.csv": flat.to_csv(index=False), "a_metadata_file.csv": notes})
    cells = open_cells(tmp_path, obs=tmp_path / "a_metadata_file.csv")
    check(cells, blood, values)
    assert cells.obs.iloc[20].to_dict() == {"fov": 41, "cell_ID": 1, "Area": 22}
    assert "3 rows with cell_ID 0" in caplog.text and "'NegPrb1', 'SystemControl2'" in caplog.text


@pytest.mark.parametrize(
    ("name", "title", "heading", "first", "others"),
    [
        ("cell_by_gene.csv", "", "cell", 10**30, {"Blank-1": 1}),
        ("cell_by_gene.csv", "", "", 0, {"Blank-1": 1, "center_x": 7.5, "center_y": 3, "fov": 2}),
        ("a.csv", "", "EntityID", 10**18, {"x": 700, "y": 20, "volume": 900}),
        (
            "a_RSEC_MolsPerCell.csv",
            "####################\n## BD Rhapsody, version 1.9\n## Reference: a, b\n####\n",
            "Cell_Index",
            5000,
            {"CD3|CD3E|AHS0033|pAbO": 800},
        ),
    ],
    ids=["MERSCOPE", "with places", "with whole places", "BD Rhapsody"],
)
def test_a_flat_table_of_numbered_cells(
    blood, values, tmp_path, name, title, heading, first, others
):
    blood.obs_names = [str(first + 7 * i % 60) for i in range(60)]
    table = blood.to_df().astype(int).assign(**others)
    check(
        open_cells(save(tmp_path, {name: title + table.to_csv(index_label=heading)}) / name),
        blood,
        values,
    )
