"""Find the matrix in a pipeline's output, and choose the reader for a file."""

import csv
import logging
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile

import anndata
import h5py
from isal import isal_zlib

from mmidax.data.delimited import TEXT_SUFFIXES
from mmidax.data.layouts import read_10x, read_loom
from mmidax.data.mtx import is_list, read_mtx, refuse_list_of_names
from mmidax.data.names import examples
from mmidax.data.splicing import added, other_parts, warn_of_part
from mmidax.data.stored import Choices, Stored, from_group, from_object
from mmidax.data.tables import read_table
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_HDF5 = (".h5ad", ".h5mu", ".h5", ".hdf5", ".loom")
_SUPPORTED = "h5ad, zarr, h5mu, loom, CSV or TSV, a 10x h5 file, or a pipeline's output folder"
_FROM_R = "In R, save its counts with DropletUtils::write10xCounts and its metadata with write.csv."
_REMEDIES = {
    **dict.fromkeys((*_HDF5, ".zip", ".tar", ".tgz", ".bz2", ".xz"), "Unpack it first."),
    **dict.fromkeys((".rds", ".rda", ".rdata", ".robj", ".qs", ".h5seurat"), _FROM_R),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV in UTF-8."),
}
_MATRIX_FILE = re.compile(
    r"(?!\.).*(\.mtx|(feature_bc|feature_cell|cell_feature)_matrix\.h5)(\.gz)?"
    r"|(?!\.).*(exprMat_file|cell_by_gene|_MolsPerCell).*(\.csv(\.gz)?|MEX\.zip)"
)
_PREFERRED = (
    r"^[^/]*\.mtx",  # An mtx folder itself.
    r"^(?!(.*[^a-z])?(raw|unfiltered))",
    r"^(?!.*(UniqueAndMult|Velocyto/|SJ/|_tier_|_(peak|tf)_bc_))",
    r"^(?!.*(unspliced|ambiguous))",
    # kallisto | bustools, with its copies in Cell Ranger's layout and its partial sums.
    r"^(?!.*(counts_(un)?filtered/.+/|\.(nascent|nucleus|cell)\.mtx))",
    r"\.total\.mtx",
    r"_RSEC_",  # BD Rhapsody
    r"all-(sample|well)/",  # Parse
    r"square_008um/",  # Visium HD
)
"""Of several matrices in a folder, each pattern in turn keeps those that match it, if any do."""
_PACKING = re.compile(r"(_MEX)?(\.h5|\.csv|\.zip|/matrix\.mtx)?(\.gz)?$")
"""A matrix is the same one packed or unpacked, and as a file or a folder."""
_DAMAGE: Any = (OSError, EOFError, KeyError, ValueError, RuntimeError)
_DAMAGE += (zlib.error, isal_zlib.error, csv.Error, BadZipFile)
_SAMPLE = re.compile(r"(.*)per_sample_outs/([^/]+)/")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into one message."""
    try:
        with warnings.catch_warnings():
            # Repeated names are handled, and an old layout is not the user's fault.
            warnings.filterwarnings("ignore", message=".*names are not unique")
            warnings.simplefilter("ignore", anndata.OldFormatWarning)
            warnings.simplefilter("ignore", anndata.ImplicitModificationWarning)
            yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"Could not read {name}: {error}. It may be truncated or damaged; copy or export it "
            "again."
        ) from error


def open_path(path: Path, choices: Choices) -> list[Stored]:
    """Open a file, or each sample in a folder. Zarr and HDF5 other than loom stay on disk."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir() and not ((path / "zarr.json").exists() or (path / ".zgroup").exists()):
        return [part for files in _find_matrices(path) for part in _open_sample(files, choices)]
    if path.suffix.lower() == ".zip":
        return _open_zip(path, choices)
    warn_of_part(path)
    return [_open_file(path, choices)]


def _open_sample(files: list[Path], choices: Choices) -> list[Stored]:
    if len(files) > 1:
        with reading(" or ".join(map(str, files))):
            summed = added({file: read_mtx(file, choices) for file in files})
        return [from_object(summed, str(files[0].parent))]
    parts = open_path(files[0], choices)
    if (sample := _SAMPLE.match(files[0].as_posix())) and "sample" not in parts[0].obs:
        parts[0].obs["sample"] = sample[2]
    return parts


def _open_zip(path: Path, choices: Choices) -> list[Stored]:
    """As the folder that it holds. A matrix that stays on disk lasts while its file is open."""
    scratch = TemporaryDirectory(ignore_cleanup_errors=True)
    with reading(str(path)), ZipFile(path) as archive, scratch as folder:
        members = archive.namelist()
        if not (matrices := [each for each in members if _MATRIX_FILE.fullmatch(Path(each).name)]):
            raise InputError(
                f"{path} holds no pipeline's matrix. Unpack it, and name a file in it."
            )
        archive.extractall(copy := Path(folder, path.name), {*matrices, *filter(is_list, members)})
        try:
            parts = open_path(copy, choices)
        except InputError as error:
            raise InputError(str(error).replace(str(copy), str(path))) from error
    return [replace(part, name=part.name.replace(str(copy), str(path))) for part in parts]


def _find_matrices(folder: Path) -> list[list[Path]]:
    """The files of the one matrix in a folder, or of each sample of `cellranger multi`."""
    files = [path for depth in range(6) for path in sorted(folder.glob("*/" * depth + "*"))]
    names = [p.relative_to(folder).as_posix() for p in files if _MATRIX_FILE.fullmatch(p.name)]
    alike = {_PACKING.sub("", name): name for name in reversed(names)}
    offered = sorted(alike.values())
    # Beside its samples, `cellranger multi` writes the pool that they were parted from.
    pools = tuple({sample[1] for sample in map(_SAMPLE.match, offered) if sample})
    found = [name for name in offered if _SAMPLE.match(name) or not name.startswith(pools)]
    if not found:
        raise InputError(
            f"{folder} is neither a zarr store nor a pipeline's folder with a matrix, such as "
            "matrix.mtx. Name a file in it."
        )
    for pattern in _PREFERRED:
        found = [name for name in found if re.search(pattern, name, re.IGNORECASE)] or found
    samples = [_SAMPLE.match((folder / name).as_posix()) for name in found]
    one_run = all(samples) and len({sample[1] for sample in samples if sample}) == 1
    if len(found) > (len({sample[2] for sample in samples if sample}) if one_run else 1):
        raise InputError(f"{folder} holds several matrices: {examples(found)}. Name those to read.")
    chosen = [[name, *other_parts(name, offered)] for name in found]
    read = [name for parts in chosen for name in parts]
    if passed := [name for name in offered if name not in read]:
        logger.info("Reading %s in %s, and not %s.", examples(read), folder, examples(passed))
    return [[folder / name for name in parts] for parts in chosen]


def _open_file(path: Path, choices: Choices) -> Stored:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with reading(str(path)):
        if path.is_dir():
            import zarr

            return from_group(zarr.open_group(path, mode="r"), str(path))
        if suffix == ".mtx":
            return from_object(read_mtx(path, choices), str(path))
        if suffix in TEXT_SUFFIXES:
            refuse_list_of_names(path)
            return from_object(read_table(path, choices), str(path))
        if path.suffix.lower() in _HDF5 or (suffix not in _REMEDIES and h5py.is_hdf5(path)):
            return _open_hdf5(path, choices.genome)
    remedy = _REMEDIES.get(suffix, f"Use {_SUPPORTED}.")
    raise InputError(f"The format of {path} is not one that can be read. {remedy}")


def _open_hdf5(path: Path, genome: str | None) -> Stored:
    # HDF5 refuses to open a file twice with different locking, unless the drivers differ too.
    # With this one the file can still be opened in the usual way while it is read.
    # Each chunk is read once, so a cache of them would only add a copy.
    file = h5py.File(path, "r", driver="stdio", locking=False, rdcc_nbytes=0)
    if isinstance(file.get("obs"), h5py.Group):
        return from_group(file, str(path))
    groups = [k for k, v in file.items() if isinstance(v, h5py.Group) and "barcodes" in v]
    if groups and "obs" not in file and "row_attrs" not in file:
        return read_10x(file, groups, genome)
    with file:
        if "obs" in file:  # The layout before anndata 0.7.
            return from_object(anndata.read_h5ad(path), str(path))
        if "row_attrs" in file:
            return from_object(read_loom(path), str(path))
    raise InputError(f"{path} holds no cells in a known layout. Use {_SUPPORTED}.")
