"""Choose the reader for a path."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anndata
import h5py

from mmidax.data import tenx
from mmidax.data.stored import Stored, from_group, from_object
from mmidax.data.tables import Orientation, read_table
from mmidax.errors import InputError

_TABLES = (".csv", ".tsv", ".txt", ".tab")
_HDF5 = (".h5ad", ".h5mu", ".h5", ".hdf5", ".loom")
_SUPPORTED = "h5ad, zarr, h5mu, loom, CSV or TSV, or a 10x h5 file or mtx folder"
_LOOM_CELLS = ("CellID", "obs_names", "cell_names")
_FROM_R = "In R, save its counts with DropletUtils::write10xCounts and its metadata with write.csv."
_REMEDIES = {
    **dict.fromkeys((*_HDF5, ".zip", ".tar", ".tgz", ".bz2", ".xz"), "Unpack it first."),
    **dict.fromkeys((".rds", ".rda", ".rdata", ".robj", ".qs", ".h5seurat"), _FROM_R),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV in UTF-8."),
}


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into one message."""
    try:
        with warnings.catch_warnings():
            # Repeated names are handled, and an old layout is not the user's fault.
            warnings.filterwarnings("ignore", message=".*names are not unique")
            warnings.simplefilter("ignore", anndata.OldFormatWarning)
            yield
    except InputError:
        raise
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zlib.error) as error:
        raise InputError(
            f"Could not read {name}: {error}. It may be truncated or damaged; copy or export it "
            "again."
        ) from error


def open_path(
    path: Path, orientation: Orientation | None, genome: str | None, known_genes: frozenset[str]
) -> Stored:
    """Open a file or folder. Only h5ad, h5mu and zarr are left on disk."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with reading(str(path)):
        if (path / "zarr.json").exists() or (path / ".zgroup").exists():
            import zarr

            return from_group(zarr.open_group(path, mode="r"), str(path))
        if path.is_dir():
            return open_path(tenx.find_matrix(path), orientation, genome, known_genes)
        if suffix == ".mtx":
            return from_object(tenx.read_mtx(path), str(path))
        if suffix in _TABLES:
            tenx.refuse_list_of_names(path)
            return from_object(read_table(path, orientation, known_genes), str(path))
        if path.suffix.lower() in _HDF5 or (suffix not in _REMEDIES and h5py.is_hdf5(path)):
            return _open_hdf5(path, genome)
    remedy = _REMEDIES.get(suffix, f"Use {_SUPPORTED}.")
    raise InputError(f"The format of {path} is not one that can be read. {remedy}")


def _open_hdf5(path: Path, genome: str | None) -> Stored:
    # HDF5 refuses to open a file twice with different locking, unless the drivers differ too.
    # With this one the file can still be opened in the usual way while it is streamed.
    file = h5py.File(path, "r", driver="stdio", locking=False)
    if isinstance(file.get("obs"), h5py.Group):
        return from_group(file, str(path))
    with file:
        if "obs" in file:
            adata = anndata.read_h5ad(path)  # The layout before anndata 0.7.
        elif "row_attrs" in file:
            names = next((key for key in _LOOM_CELLS if key in file["col_attrs"]), "CellID")
            adata = anndata.io.read_loom(path, obs_names=names, validate=False)
        elif genomes := tenx.matrix_groups(file):
            adata = tenx.read_h5(path, genomes, genome)
        else:
            raise InputError(f"{path} holds no cells in a known layout. Use {_SUPPORTED}.")
    return from_object(adata, str(path))
