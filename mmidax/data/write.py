"""Write results so that a file is either whole or not there, and opens in older readers."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.errors import InputError, local_path

_ROWS_AT_ONCE = 50_000
_FORMULA, _QUOTED = re.compile(r"[ \n]*[-=+@\t\r]"), re.compile(r'[,"\r\n]')


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` if the block ends without error."""
    path = local_path(path)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("r+b") as file:  # Or a power cut could leave an empty file in place.
            os.fsync(file)
        temporary.replace(path)
    except OSError as error:
        raise InputError(
            f"Could not write {path}: {error.strerror or error}. "
            "Check that the folder can be written to and that the disk has room."
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_h5ad(
    adata: anndata.AnnData,
    path: str | Path,
    *,
    blocks: Iterable[sparse.csr_array] = (),
    most_values: int | None = None,
    compress: bool = False,
) -> None:
    """Write an h5ad file that anndata 0.10 and newer can read. `adata` is not changed.

    `blocks` gives X a few rows at a time, for a matrix that is too large for memory. It has
    `most_values` that are not zero, if that is known, and is stored under gzip with `compress`.
    """
    elements = {
        "X": adata.X,
        "obs": _storable(adata.obs),
        "var": _storable(adata.var),
        "uns": _plain(adata.uns),
        **{key: dict(getattr(adata, key)) for key in ("obsm", "varm", "obsp")},
        "layers": {name: layer for name, layer in adata.layers.items() if name is not None},
    }
    # HDF5 can crash the process when a write fails, so it is never the one to meet a full disk.
    image = BytesIO()
    with (
        anndata.settings.override(allow_write_nullable_strings=False),
        h5py.File(image, "w") as file,
    ):
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        for key, element in elements.items():
            if element is not None:
                anndata.io.write_elem(file, key, element)
    with replacing(path) as temporary:
        # A view of the buffer, held by a failed write, crashes the collector of Python 3.12.1.
        temporary.write_bytes(image.getvalue())
        # The whole matrix may pass 2**31 values, and SciPy needs one type for offsets and columns.
        index_type = "int64" if (most_values or adata.n_obs * adata.n_vars) >= 2**31 else "int32"
        for block in blocks:
            _append_rows(temporary, block, index_type, compress)


def write_csv(frame: pd.DataFrame, path: str | Path, *, index: bool = True) -> None:
    """Write a table whose text a spreadsheet cannot take for a formula.

    Each line is formatted at once, since pandas's writer is slow over a million cells.
    """
    columns = [frame.index.to_series(name=frame.index.name or "")] * index
    columns += [column for _, column in frame.items()]
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(_field(column.name) for column in columns) + "\r\n")
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            parts = (_fields(column.iloc[start : start + _ROWS_AT_ONCE]) for column in columns)
            forms, values = zip(*parts, strict=True)
            line = ",".join(forms) + "\r\n"
            file.writelines(line % row for row in zip(*values, strict=True))


def _fields(column: pd.Series) -> tuple[str, list[Any]]:
    """A format, and the values for it. A float32 has seven digits."""
    if (is_narrow := column.dtype == np.float32) and not column.hasnans:
        return "%.7g", column.tolist()
    values = column if column.dtype == "category" else column.astype(object)
    texts = values.map("{:.7g}".format if is_narrow else _field, na_action="ignore")
    return "%s", np.where(column.isna(), "", texts).tolist()


def _field(value: Any) -> str:
    text = f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else str(value)
    return '"' + text.replace('"', '""') + '"' if _QUOTED.search(text) else text


def _append_rows(path: Path, block: sparse.csr_array, index_type: str, compress: bool) -> None:
    block = block.copy()
    block.indices, block.indptr = block.indices.astype(index_type), block.indptr.astype(index_type)
    with path.open("ab") as room:  # HDF5 writes over this, and cuts off what is left.
        room.write(bytes(block.data.nbytes + 8 * (block.nnz + block.shape[0]) + 2**21))
    with h5py.File(path, "r+") as file:
        if "X" in file:
            anndata.io.sparse_dataset(file["X"]).append(block)
            return
        options = {
            "indptr_dtype": index_type,
            "chunks": (2**16,),
            "compression": "gzip" if compress else None,
        }
        anndata.io.write_elem(file, "X", block, dataset_kwargs=options)


def _storable(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with names that HDF5 accepts and one storable type for each column."""
    columns: dict[str, Any] = {}
    for name, column in frame.items():
        key = str(name).replace("/", "_") or "unnamed"
        while key in columns or key in ("_index", "."):
            key += "_"
        columns[key] = _storable_column(column)
    label = frame.index.name
    keep_label = isinstance(label, str) and label and "/" not in label and label not in columns
    index = pd.Index(frame.index.astype(str), dtype=object).rename(label if keep_label else None)
    return pd.DataFrame(columns, index=index)


def _storable_column(column: pd.Series) -> Any:
    column = column.infer_objects()
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.Float32Dtype | pd.Float64Dtype):
        return column.to_numpy(float, na_value=np.nan)
    if pd.api.types.is_numeric_dtype(column.dtype):
        return column.array
    if not isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object).map(str, na_action="ignore").astype("category")
    values = column.array
    if pd.api.types.is_numeric_dtype(values.categories.dtype) and len(values.categories):
        return values
    # Two categories can share a spelling, such as 1 and "1".
    codes, names = pd.factorize(np.array([str(name) for name in values.categories], dtype=object))
    return pd.Categorical.from_codes(
        np.append(codes, -1)[values.codes], pd.Index(names, dtype=object), ordered=values.ordered
    )


def _plain(value: Any) -> Any:
    """`uns` without the None, tuples and paths that older readers fail on."""
    if isinstance(value, dict):
        return {str(k).replace("/", "_"): _plain(v) for k, v in value.items() if v is not None}
    if isinstance(value, pd.DataFrame):
        return _storable(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
