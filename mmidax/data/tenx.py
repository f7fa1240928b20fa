"""What Cell Ranger writes: mtx folders and h5 files, of version 2 and later."""

import logging
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_EXPRESSION = ["Gene Expression", "GEX"]
_MATRIX_PATTERNS = (
    "*.mtx*",
    "*filtered_feature_bc_matrix.h5",
    "*filtered_feature_bc_matrix/*.mtx*",
    "filtered_gene_bc_matrices/*/*.mtx*",
    "outs/filtered_feature_bc_matrix.h5",
    "outs/filtered_feature_bc_matrix/*.mtx*",
    "*/matrix.mtx*",
)


def find_matrix(folder: Path) -> Path:
    """The matrix in an mtx folder, or the filtered one in Cell Ranger's output folder."""
    for pattern in _MATRIX_PATTERNS:
        # A matrix that was unpacked beside its archive is the same matrix.
        found = {str(path).removesuffix(".gz"): path for path in sorted(folder.glob(pattern))}
        if len(found) > 1:
            names = examples(path.relative_to(folder) for path in found.values())
            raise InputError(f"{folder} holds several matrices: {names}. Name those to read.")
        if found:
            return found.popitem()[1]
    raise InputError(
        f"{folder} is neither a zarr store nor a 10x folder with a matrix.mtx. Name a file in it."
    )


def refuse_list_of_names(path: Path) -> None:
    """A shell's `folder/*` gives all three files of a matrix."""
    is_list = path.name.removesuffix(".gz") in ("barcodes.tsv", "features.tsv", "genes.tsv")
    if is_list and any(path.parent.glob("matrix.mtx*")):
        raise InputError(f"{path} is one part of a 10x matrix. Give its folder, {path.parent}.")


def read_mtx(path: Path) -> anndata.AnnData:
    """A matrix of genes by cells and the lists beside it, with any prefix, gzipped or not."""
    barcodes, genes = _list_beside(path, "barcodes"), _list_beside(path, "features", "genes")
    matrix = anndata.io.read_mtx(path).X
    if matrix.shape != (len(genes), len(barcodes)):
        raise InputError(
            f"{path} has {matrix.shape[0]:,} rows and {matrix.shape[1]:,} columns, but there are "
            f"{len(genes):,} genes and {len(barcodes):,} barcodes beside it. Use the three files "
            "of one sample, with genes in rows and no header in the lists."
        )
    var = pd.DataFrame(index=genes[min(1, genes.shape[1] - 1)].to_numpy())
    if genes.shape[1] > 2:
        var["feature_types"] = genes[2].to_numpy()
    # With several genomes, Cell Ranger puts each one's name before its ids.
    if (genomes := genes[0].str.extract(r"^(.+?)_+ENS")[0]).nunique() > 1:
        var["genome"] = genomes.fillna("other").to_numpy()
    return anndata.AnnData(matrix.T.tocsr(), pd.DataFrame(index=barcodes[0].to_numpy()), var)


def _list_beside(matrix: Path, *kinds: str) -> pd.DataFrame:
    stem = matrix.name.rpartition(".mtx")[0]
    before, _, after = stem.rpartition("matrix") if "matrix" in stem else (stem, "", "")
    stems = [f"{a}{kind}{b}" for a, b in ((before, after), ("", "")) for kind in kinds]
    names = [stem + suffix for stem in stems for suffix in (".tsv", ".tsv.gz", ".txt", ".txt.gz")]
    for path in map(matrix.with_name, names):
        if path.exists():
            return pd.read_csv(path, sep="\t", header=None, dtype=str, keep_default_na=False)
    raise InputError(f"There is no {names[0]} or {names[1]} beside {matrix}. Put it there.")


def matrix_groups(file: h5py.File) -> list[str]:
    """The groups that hold a matrix: "matrix", or in version 2 one for each genome."""
    return [
        key for key, item in file.items() if isinstance(item, h5py.Group) and "barcodes" in item
    ]


def read_h5(path: Path, groups: list[str], genome: str | None) -> anndata.AnnData:
    """A 10x h5 file with all its features."""
    import scanpy

    if "matrix" in groups:
        return scanpy.read_10x_h5(path, gex_only=False)
    if genome not in groups and (genome is not None or len(groups) > 1):
        raise InputError(f"{path} holds the genomes {', '.join(groups)}. Choose one with --genome.")
    return scanpy.read_10x_h5(path, genome=genome or groups[0])


def expression_columns(var: pd.DataFrame, genome: str | None) -> np.ndarray:
    """The columns that are gene expression, and of `genome` if the features name theirs."""
    kept = np.ones(len(var), bool)
    if "feature_types" in var and (is_gene := var["feature_types"].isin(_EXPRESSION)).any():
        kept = is_gene.to_numpy(copy=True)
        if not kept.all():
            kinds = ", ".join(map(str, var["feature_types"][~kept].unique()))
            logger.info("Leaving out %d features that are not genes: %s.", (~kept).sum(), kinds)
    genomes = [str(name) for name in var["genome"][kept].unique()] if "genome" in var else []
    if genome is not None and genomes:
        if genome not in genomes:
            raise InputError(f"There is no genome {genome!r}. Choose from {', '.join(genomes)}.")
        kept &= var["genome"].isin([genome]).to_numpy()
    elif len(genomes) > 1:
        logger.warning("Using all the genomes: %s. Choose one with --genome.", ", ".join(genomes))
    return np.flatnonzero(kept)
