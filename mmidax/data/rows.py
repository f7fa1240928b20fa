"""A matrix of cells by features, read a block of rows at a time wherever it is kept."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy import sparse

from mmidax.data.scale import Scale
from mmidax.errors import InputError

LOG_TOTAL = 10_000.0


@runtime_checkable
class Rows(Protocol):
    """Rows that any number of threads may read at once."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def read(self, start: int, stop: int) -> sparse.csr_array:
        """A new float32 array with sorted indices, no stored zeros and NaN stored explicitly."""


@dataclass(frozen=True)
class _Lazy:
    shape: tuple[int, int]
    fetch: Callable[[int, int], sparse.csr_array]

    def read(self, start: int, stop: int) -> sparse.csr_array:
        stop = min(int(stop), self.shape[0])
        if start >= stop:
            return sparse.csr_array((0, self.shape[1]), dtype=np.float32)
        block = self.fetch(int(start), stop)
        block.sum_duplicates()
        if (block.data == 0).any():  # Looking is several times faster than eliminating none.
            block.eliminate_zeros()
        return block


def as_rows(matrix: Any) -> Rows:
    """Rows of a dense or sparse matrix of any numeric type, which is never changed."""
    if isinstance(matrix, Rows):
        return matrix
    if len(matrix.shape) != 2:
        raise InputError(
            f"Expected a matrix of cells by features, but its shape is {matrix.shape}."
        )
    if sparse.issparse(matrix):
        csr = matrix.tocsr()
        return compressed_rows(csr.data, csr.indices, csr.indptr, csr.shape[1])
    return _Lazy(matrix.shape, lambda a, b: sparse.csr_array(np.asarray(matrix[a:b], np.float32)))


def compressed_rows(data: Any, indices: Any, indptr: Any, n_columns: int) -> Rows:
    """Rows of the three arrays of a CSR matrix, in memory or on disk."""
    offsets = np.asarray(indptr[:], dtype=np.int64)
    if (np.diff(offsets) < 0).any() or offsets[-1] > min(data.shape[0], indices.shape[0]):
        raise ValueError("the matrix's row offsets do not fit its values")

    def fetch(start: int, stop: int) -> sparse.csr_array:
        span = slice(int(offsets[start]), int(offsets[stop]))
        local = offsets[start : stop + 1] - span.start
        index = np.int32 if local[-1] < 2**31 else np.int64
        arrays = (
            _own(data[span], np.float32),
            _own(indices[span], index),
            local.astype(index),
        )
        return sparse.csr_array(arrays, shape=(stop - start, n_columns))

    return _Lazy((len(offsets) - 1, int(n_columns)), fetch)


def _own(array: np.ndarray, dtype: Any) -> np.ndarray:
    """What came from a file is new already. A view of the user's matrix must be copied."""
    return np.array(array, dtype, copy=None if array.base is None else True)


def transformed(
    rows: Rows, change: Callable[[sparse.csr_array], sparse.csr_array], n_columns: int | None = None
) -> Rows:
    """Rows that pass through `change` as they are read."""
    shape = rows.shape[0], rows.shape[1] if n_columns is None else n_columns
    return _Lazy(shape, lambda start, stop: change(rows.read(start, stop)))


def select_columns(rows: Rows, columns: Sequence[int] | np.ndarray) -> Rows:
    """These columns in this order. -1 gives a column of zeros."""
    columns = np.array(columns, dtype=np.int64)
    if np.array_equal(columns, np.arange(rows.shape[1])):
        return rows

    def select(block: sparse.csr_array) -> sparse.csr_array:
        block.resize(block.shape[0], block.shape[1] + 1)
        return block[:, columns]

    return transformed(rows, select, len(columns))


def select_rows(rows: Rows, indices: np.ndarray) -> Rows:
    """These rows in this order. -1 gives a row of zeros."""
    if np.array_equal(indices, np.arange(rows.shape[0])):
        return rows

    def fetch(start: int, stop: int) -> sparse.csr_array:
        found = indices[start:stop] >= 0
        block = take(rows, indices[start:stop][found])
        block.resize(block.shape[0] + 1, block.shape[1])
        return block[np.where(found, np.cumsum(found) - 1, -1)]

    return _Lazy((len(indices), rows.shape[1]), fetch)


def concatenate(parts: Sequence[Rows]) -> Rows:
    """The rows of several matrices with the same columns, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])

    def fetch(start: int, stop: int) -> sparse.csr_array:
        pieces = [
            part.read(max(start - first, 0), stop - first)
            for part, first in zip(parts, starts, strict=False)
            if first < stop and start < first + part.shape[0]
        ]
        return _stacked(pieces)

    return _Lazy((int(starts[-1]), parts[0].shape[1]), fetch)


def block_size(rows: Rows) -> int:
    """A number of rows that is small in memory even when made dense."""
    return int(np.clip(2**23 // max(rows.shape[1], 1), 1, 2048))


def blocks(rows: Rows, size: int | None = None) -> Iterator[tuple[int, sparse.csr_array]]:
    """Every (start, block) in order, while a thread reads the next."""
    size = size or block_size(rows)
    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(rows.read, 0, size)
        for start in range(0, rows.shape[0], size):
            current, ahead = ahead, reader.submit(rows.read, start + size, start + 2 * size)
            yield start, current.result()


def take(rows: Rows, indices: Sequence[int] | np.ndarray, max_gap: int = 256) -> sparse.csr_array:
    """The rows at `indices`, by block reads that skip any gap longer than `max_gap`."""
    wanted, order = np.unique(np.asarray(indices, dtype=np.int64), return_inverse=True)
    if not len(wanted):
        return rows.read(0, 0)
    breaks = (np.diff(wanted) > max_gap) | (np.diff(wanted // block_size(rows)) > 0)
    pieces = []
    for run in np.split(wanted, np.flatnonzero(breaks) + 1):
        block = rows.read(run[0], run[-1] + 1)
        pieces.append(block if block.shape[0] == len(run) else block[run - run[0]])
    taken = _stacked(pieces)
    return taken if np.array_equal(wanted, indices) else taken[order]


def spaced_sample(rows: Rows) -> sparse.csr_array:
    """At most 256 rows, in short runs from all over the matrix."""
    starts = np.linspace(0, rows.shape[0], 16, endpoint=False, dtype=np.int64)
    indices = np.unique(starts[:, None] + np.arange(16))
    return take(rows, indices[indices < rows.shape[0]])


def _stacked(pieces: list[sparse.csr_array]) -> sparse.csr_array:
    return pieces[0] if len(pieces) == 1 else sparse.vstack(pieces, format="csr")


def with_values(block: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """A block with other values in the same places."""
    arrays = values.astype(np.float32, copy=False), block.indices.copy(), block.indptr.copy()
    return sparse.csr_array(arrays, shape=block.shape)


def log_normalised(
    block: sparse.csr_array, scale: Scale, total: float = LOG_TOTAL
) -> sparse.csr_array:
    """Counts scaled to `total` in each cell, then log1p. Other scales are left as they are."""
    if scale != "counts":
        return block
    totals = block.sum(axis=1)
    scaled = np.repeat(total / np.where(totals > 0, totals, 1), np.diff(block.indptr)) * block.data
    return with_values(block, np.log1p(scaled, out=scaled))


def dense_blocks(rows: Rows, size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Every block in order, with the rows that it holds."""
    for start, block in blocks(rows, size):
        yield slice(start, start + block.shape[0]), block.toarray()


def padded(x: Any, size: int) -> Any:
    """With rows of zeros up to `size`, so that a short block needs no new compiled program."""
    if x.shape[0] == size:
        return x
    if sparse.issparse(x):
        offsets = np.pad(x.indptr, (0, size - x.shape[0]), mode="edge")
        return sparse.csr_array((x.data, x.indices, offsets), (size, x.shape[1]))
    longer = np.zeros((size, *x.shape[1:]), x.dtype)
    longer[: len(x)] = x
    return longer
