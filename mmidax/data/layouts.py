"""The HDF5 layouts other than AnnData's: 10x's, which stays on disk, and loom."""

import logging
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

from mmidax.data.genes import SYMBOL_HEADING
from mmidax.data.names import NAME_HEADING, are_distinct, examples, numbered_cells
from mmidax.data.stored import MAIN, Matrix, Stored, sparse_rows
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_10X_HEADINGS = {"id": "gene_ids", "gene_id": "gene_ids", "feature_type": "feature_types"}
_LOOM_CELLS = ("CellID", "obs_names", "cell_names", "barcode")
_LOOM_GENES = ("Gene", "var_names", "target_name")


def read_10x(file: h5py.File, groups: list[str], genome: str | None) -> Stored:
    """With all its features. The group is "matrix", or in version 2 one for each genome."""
    if "matrix" in groups:
        group = file["matrix"]
    elif genome in groups or (genome is None and len(groups) == 1):
        group = file[genome or groups[0]]
    else:
        raise InputError(
            f"{file.filename} holds the genomes {', '.join(groups)}. Choose one with --genome."
        )
    counts = sparse_rows(group, int(group["shape"][0]))  # R writes it as floats.
    features = group.get("features") or {"name": group["gene_names"], "id": group["genes"]}
    # In a matrix of probes `gene_id` comes after `id`, and takes its place.
    keys = [key for key in ("id", "gene_id", "feature_type", "genome") if key in features]
    columns = {_10X_HEADINGS.get(key, key): _text(features[key]) for key in keys}
    obs = pd.DataFrame(index=_text(group["barcodes"]))
    var = pd.DataFrame(columns, _text(features["name"]))
    return Stored(file.filename, obs, {}, {MAIN: Matrix(lambda: counts, var)})


def _text(dataset: h5py.Dataset) -> np.ndarray:
    return dataset.asstr("utf-8")[:] if dataset.dtype.kind in "SO" else dataset[:].astype(str)


def read_loom(path: Path) -> anndata.AnnData:
    """The format leaves it to each writer which attributes hold the names."""
    adata = anndata.io.read_loom(path, X_name="", obs_names="", var_names="", validate=False)
    cells, genes = _names(path, adata.obs, _LOOM_CELLS), _names(path, adata.var, _LOOM_GENES)
    if genes is None:
        raise InputError(
            f"{path} does not name its genes. Its row attributes are "
            f"{examples(adata.var, 10) or 'none'}. Add the names as the attribute 'Gene'."
        )
    adata.obs_names = numbered_cells(path, adata.n_obs) if cells is None else cells
    adata.var_names = genes
    return adata


def _names(path: Path, attributes: pd.DataFrame, usual: tuple[str, ...]) -> pd.Index | None:
    """Take out a usual attribute, or else the distinct text that is headed most like names."""
    text = attributes.select_dtypes(["object", "string"])
    others = [key for key, column in text.items() if are_distinct(column)]
    others.sort(
        key=lambda key: (not SYMBOL_HEADING.fullmatch(key), not NAME_HEADING.fullmatch(key))
    )
    if not (keys := [key for key in usual if key in attributes] or others):
        return None
    logger.info("Taking names from the attribute %r of %s.", keys[0], path)
    return pd.Index(list(map(str, attributes.pop(keys[0]))))
