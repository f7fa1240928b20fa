"""The tables and matrices of one AnnData, in memory or in a file, and which matrix to read."""

import logging
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, get_args

import anndata
import pandas as pd
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from mmidax.data.counts import Counts
from mmidax.data.genes import SYMBOL_HEADING, GeneList, KnownGenes
from mmidax.data.hdf5 import for_threads
from mmidax.data.names import are_ids, examples, numbered_cells
from mmidax.data.scale import Scale, StoredScale, is_scaled, recognise
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MAIN = "X"
RAW = "raw"
_LARGE_BYTES = 2**29

Orientation = Literal["cells-by-genes", "genes-by-cells"]
"""What is in the rows, by what is in the columns."""
Preference = Literal["counts", "unscaled", "X"]
"""What to read by default: counts that are kept beside logs; X unless it was scaled; or X unless it
has negative values, and with no doubt about how it was made."""


@dataclass(frozen=True)
class Choices:
    """What the user said about the input (see `mmidax.fit`), and what a model expects of it."""

    layer: str | None = None
    scale: Scale | None = None
    genes: GeneList | None = None
    exclude_genes: GeneList | None = None
    orientation: Orientation | None = None
    genome: str | None = None
    known: KnownGenes = field(default_factory=dict)
    """A model's genes. The input's genes take these names."""
    default_layer: str | None = None
    """A model's layer, read if the source has it and `layer` is not given."""
    default_scale: Scale | None = None
    """The scale named for a model's input, taken unless the values rule it out."""
    prefer: Preference = "counts"
    panels: bool = False
    """Read NaN as 0 where it marks the genes that a whole group of cells lacks."""
    distinct: bool = False
    """Refuse cells of which many are exact repeats, as a fit must."""

    def __post_init__(self) -> None:
        if self.orientation not in (None, *(ways := get_args(Orientation))):
            raise InputError(f"Unknown orientation {self.orientation!r}. Use {examples(ways)}.")


class OnDemand(UserDict[str, Any]):
    """Made of a function for each key, which reads its value only when that is asked for."""

    def __getitem__(self, key: str) -> Any:
        return self.data[key]()


@dataclass(frozen=True)
class Matrix:
    """X, a layer or `.raw`, and the table of its features."""

    open: Callable[[], Any]
    var: pd.DataFrame

    def counts(self) -> Counts:
        """Unchecked, and still on disk if they are there, unless the matrix is stored by gene."""
        matrix = self.open()
        if isinstance(matrix, Counts):
            return matrix
        if isinstance(matrix, CSRDataset):
            return sparse_rows(matrix.group, matrix.shape[1])
        if isinstance(matrix, CSCDataset):
            if 8 * matrix.group["data"].shape[0] > _LARGE_BYTES:
                logger.warning(
                    "The matrix is CSC, so it is loaded whole. Save it as CSR to stream."
                )
            matrix = matrix.to_memory()
            matrix.check_format()  # SciPy's compiled code would crash on a damaged index.
        if isinstance(matrix, pd.DataFrame):
            return Counts.of(matrix.to_numpy())
        return Counts.of(for_threads(matrix))

    @cached_property
    def sample(self) -> sparse.csr_array:
        """Enough values to judge the scale by, read cheaply."""
        matrix = self.open()
        if getattr(matrix, "format", None) != "csc":
            return self.counts().spaced_sample()
        on_disk = isinstance(matrix, CSCDataset)
        genes = sparse_rows(matrix.group, matrix.shape[0]) if on_disk else Counts.of(matrix.T)
        return Counts.of(genes.take(range(min(500, len(genes)))).T).spaced_sample()

    @cached_property
    def reading(self) -> StoredScale:
        return recognise(self.sample)


def sparse_rows(group: Any, length: int) -> Counts:
    """The rows of a CSR matrix on disk, or the columns of a CSC one, each of this `length`."""
    data, indices = for_threads(group["data"]), for_threads(group["indices"])
    return Counts.of_csr(data, indices, group["indptr"], length)


@dataclass(frozen=True)
class Stored:
    """One set of cells, or with `modalities` the frame of a MuData."""

    name: str
    """What messages call it."""
    obs: pd.DataFrame
    obsm: Mapping[str, Any]
    matrices: dict[str, Matrix] = field(default_factory=dict)
    modalities: dict[str, "Stored"] = field(default_factory=dict)

    def choose(self, choices: Choices, is_rna: bool) -> str:
        """The key of the matrix to read."""
        offered = f"Choose with --layer from: {', '.join(self.matrices)}."
        if not self.matrices:
            raise InputError(f"There is no expression matrix in {self.name}. Give the counts file.")
        if not len(self.obs):
            raise InputError(f"There are no cells in {self.name}. Check how it was filtered.")
        if choices.layer is not None:
            if choices.layer not in self.matrices:
                raise InputError(f"There is no layer {choices.layer!r} in {self.name}. {offered}")
            return choices.layer
        if choices.default_layer in self.matrices:
            return str(choices.default_layer)
        if MAIN in self.matrices and (choices.scale or not is_rna or len(self.matrices) == 1):
            return MAIN
        state, others = self._better_than_x(choices.prefer)
        if others:
            logger.warning(
                "X of %s %s, so %s is used. %s", self.name, state, place(others[0]), offered
            )
            return others[0]
        if MAIN not in self.matrices:
            raise InputError(f"There is no X in {self.name}. {offered}")
        return MAIN

    def _better_than_x(self, prefer: Preference) -> tuple[str, Sequence[str]]:
        """What is amiss with X, and the matrices to read in its place."""
        if MAIN not in self.matrices:
            return "is empty", self.holding("counts") or self.holding("log")
        main = self.matrices[MAIN]
        if (main.sample.data < 0).any() or (prefer != "X" and is_scaled(main.sample)):
            return "holds scaled values", self.holding("counts") or self.holding("log")
        if prefer != "counts" or main.reading.scale != "log":
            return "", ()
        # CELLxGENE keeps the counts in .raw. Values that only may be logs yield to a layer too.
        return "holds normalised values", [
            key
            for key in self.holding("counts")
            if self.matrices[key].reading.certain
            and (key == RAW or ("count" in key.lower() and not main.reading.certain))
        ]

    def holding(self, scale: Scale, apart_from: str = MAIN) -> tuple[str, ...]:
        """The other matrices on this scale, the likeliest to hold whole-cell expression first."""
        keys = [
            key
            for key, matrix in self.matrices.items()
            if key not in (apart_from, "unspliced", "nascent", "ambiguous")
            and matrix.sample.nnz
            and matrix.reading.scale == scale
            and not is_scaled(matrix.sample)
        ]
        return tuple(sorted(keys, key=lambda key: ("count" not in key.lower(), key != RAW, key)))


def place(key: str) -> str:
    """What messages call a matrix."""
    return {MAIN: "X", RAW: ".raw"}.get(key, f"layer {key!r}")


def from_object(data: Any, name: str) -> Stored:
    """Of an AnnData, which may be a view or backed, or of a MuData."""
    obsm = OnDemand({key: partial(data.obsm.__getitem__, key) for key in data.obsm})
    if hasattr(data, "mod"):
        parts = {key: from_object(part, f"modality {key!r}") for key, part in data.mod.items()}
        return Stored(name, data.obs.copy(), obsm, modalities=parts)
    has_main = "X" in data.file if data.isbacked else data.X is not None
    matrices = {MAIN: Matrix(lambda: data.X, data.var)} if has_main else {}
    if data.raw is not None:
        matrices[RAW] = Matrix(lambda: data.raw.X, _with_names(data.raw.var, data.var))
    for key in filter(None, data.layers):
        if key != MAIN or not has_main:
            matrices[key] = Matrix(partial(data.layers.__getitem__, key), data.var)
    return Stored(name, data.obs.copy(), obsm, matrices)


def from_group(group: Any, name: str) -> Stored:
    """Of the HDF5 or zarr group that an AnnData or MuData was written to."""
    read = anndata.io.read_elem
    obs = _table(group["obs"])
    if isinstance(obs.index, pd.RangeIndex):
        obs.index = numbered_cells(name, len(obs))
    obsm = OnDemand({key: partial(read, group["obsm"][key]) for key in group.get("obsm", ())})
    if "mod" in group:
        keys = dict.fromkeys([*group["mod"].attrs.get("mod-order", ()), *group["mod"]])
        parts = {
            key: from_group(group["mod"][key], f"modality {key!r} of {name}")
            for key in keys
            if key in group["mod"]
        }
        return Stored(name, obs, obsm, modalities=parts)
    var = _table(group["var"])
    matrices = {MAIN: Matrix(partial(_on_disk, group["X"]), var)} if _holds(group, "X") else {}
    if _holds(group, "raw") and _holds(group["raw"], "X"):
        raw_var = _with_names(_table(group["raw/var"]), var)
        matrices[RAW] = Matrix(partial(_on_disk, group["raw/X"]), raw_var)
    for key in group.get("layers", ()):
        if key != MAIN or not _holds(group, "X"):
            matrices[key] = Matrix(partial(_on_disk, group["layers"][key]), var)
    return Stored(name, obs, obsm, matrices)


def _with_names(raw: pd.DataFrame, var: pd.DataFrame) -> pd.DataFrame:
    """The genes of `.raw`, with any symbols that were given to the same ids afterwards."""
    if not var.index.is_unique or not are_ids(raw.index.astype(str)):
        return raw
    added = [key for key in var if key not in raw and SYMBOL_HEADING.fullmatch(str(key))]
    return raw.assign(**{key: var[key].reindex(raw.index).array for key in added})


def _table(element: Any) -> pd.DataFrame:
    """Converters from R leave out the marks of a table, which then reads as a dict."""
    table = anndata.io.read_elem(element)
    if isinstance(table, pd.DataFrame):
        return table
    frame = pd.DataFrame(table)
    key = next((k for k in (element.attrs.get("_index"), "_index", "index") if k in frame), None)
    return frame if key is None else frame.set_index(key).rename_axis(None)


def _holds(group: Any, key: str) -> bool:
    return key in group and group[key].attrs.get("encoding-type") != "null"


def _on_disk(element: Any) -> Any:
    if hasattr(element, "shape"):
        return element
    # Zarr reads a missing chunk as zeros, but a sparse matrix stores no chunk of zeros.
    for part in (element["data"], element["indices"]):
        if part.size > 1 and getattr(part, "nchunks_initialized", 0) < getattr(part, "nchunks", 0):
            raise ValueError(f"files are missing from {part.path}")
    return anndata.io.sparse_dataset(element)
