"""A matrix of cells by features, read a block of rows at a time wherever it is kept."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, get_args, runtime_checkable

import numpy as np
from scipy import sparse

from mmidax.data.scale import LARGEST_LOG, Extent, Reading, Scale, recognise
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
            np.array(data[span], np.float32),
            np.array(indices[span], index),
            local.astype(index),
        )
        return sparse.csr_array(arrays, shape=(stop - start, n_columns))

    return _Lazy((len(offsets) - 1, int(n_columns)), fetch)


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
    totals = np.repeat(block.astype(np.float64).sum(axis=1), np.diff(block.indptr))
    return with_values(block, np.log1p(block.data * total / np.where(totals > 0, totals, 1)))


@dataclass(frozen=True)
class Measured:
    """A checked matrix and what its values mean."""

    rows: Rows
    scale: Scale
    present: np.ndarray
    """[cells] false for a cell with no counts, or one that lacks the modality."""
    n_nonzero: int
    """How many values are stored, at most."""


@dataclass(frozen=True)
class Survey:
    """What one pass over a matrix finds."""

    extent: Extent
    totals: np.ndarray
    """[cells] the sum of all features."""
    n_stored: np.ndarray
    """[cells] the number of kept features that are not zero."""
    n_missing: np.ndarray
    """[cells] the number of kept features that are NaN."""


def survey(
    rows: Rows,
    *,
    allow_nan: bool = False,
    kept: np.ndarray | None = None,
    locate: Callable[[int, int], str] = "row {}, column {}".format,
) -> Survey:
    """Check every value. `kept` marks the features in use; `locate` names a place in errors."""
    extent, totals = Extent(), np.zeros(rows.shape[0], np.float32)
    n_stored, n_missing = np.zeros((2, rows.shape[0]), np.int32)
    for start, block in blocks(rows):
        block.check_format()
        cells = slice(start, start + block.shape[0])
        extent = extent.including(block.data)
        totals[cells] = block.sum(axis=1)
        finite = np.isfinite(block.data).all()
        if not finite:
            _refuse_non_finite(block, allow_nan, lambda r, c, s=start: locate(s + r, c))  # type: ignore[misc]
        if kept is not None and not kept.all():
            block = block[:, np.flatnonzero(kept)]
        n_stored[cells] = np.diff(block.indptr)
        if not finite:
            n_missing[cells] = with_values(block, np.isnan(block.data)).sum(axis=1)
    return Survey(extent, totals, n_stored, n_missing)


def _refuse_non_finite(
    block: sparse.csr_array, allow_nan: bool, locate: Callable[[int, int], str]
) -> None:
    bad = np.flatnonzero(np.isinf(block.data) if allow_nan else ~np.isfinite(block.data))
    if len(bad):
        row = int(np.searchsorted(block.indptr, bad[0], side="right")) - 1
        value = "NaN" if np.isnan(block.data[bad[0]]) else "an infinite value"
        raise InputError(
            f"The matrix holds {value} at {locate(row, int(block.indices[bad[0]]))}. "
            "Remove such cells or genes, or use the counts from before the step that made it."
        )


def read_scale(rows: Rows, extent: Extent, scale: Scale | None) -> Reading:
    """The scale of the values, or a check that they can be on the `scale` that is given."""
    if scale not in (None, *get_args(Scale)):
        raise InputError(f"Unknown scale {scale!r}. Choose from {', '.join(get_args(Scale))}.")
    if scale in ("counts", "log") and extent.lowest < 0:
        raise InputError(
            f"The scale is given as {scale}, but values go down to {extent.lowest:.3g}. "
            "Use --scale real, or choose unscaled values with --layer."
        )
    if scale == "log" and extent.highest > LARGEST_LOG:
        raise InputError(
            f"The scale is given as log, but values reach {extent.highest:,.0f}, which no logged "
            "expression does. Leave out --scale, or use --scale counts."
        )
    if scale not in (None, "log"):
        return Reading(scale)
    reading = recognise(spaced_sample(rows), extent)
    if scale is None:
        return reading
    return reading if reading.base else Reading("log", np.e, certain=False)


def on_scale(rows: Rows, reading: Reading) -> Rows:
    """The rows with any kind of normalised value turned into a natural log."""
    if reading.scale != "log" or reading.base == np.e:
        return rows
    if reading.base is None:
        return transformed(rows, lambda block: log_normalised(block, "counts"))
    factor = float(np.log(reading.base))
    return transformed(rows, lambda block: with_values(block, block.data * factor))


def present_cells(found: Survey, scale: Scale, n_features: int) -> np.ndarray:
    """[cells] true where anything was measured."""
    if scale in ("counts", "log"):
        return found.n_stored > found.n_missing
    return found.n_missing < n_features


def measure(matrix: Any, scale: Scale | None = None) -> Measured:
    """Check a plain matrix of cells by features and find its scale. `units` may hold NaN."""
    rows = as_rows(matrix)
    found = survey(rows, allow_nan=scale == "units")
    reading = read_scale(rows, found.extent, scale)
    present = present_cells(found, reading.scale, rows.shape[1])
    return Measured(on_scale(rows, reading), reading.scale, present, int(found.n_stored.sum()))
