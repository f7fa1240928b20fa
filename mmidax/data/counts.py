"""A matrix of cells by features, of which any rows can be read from any thread."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from scipy import sparse

from mmidax.data.scale import Scale, is_expression
from mmidax.errors import InputError
from mmidax.threads import in_order

Result = TypeVar("Result")
Indices = Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False)
class Counts:
    """Counts, or other values on a known `scale`. Choosing cells or features copies nothing.

    Rows come as new float32 arrays with sorted indices, no stored zeros and NaN stored explicitly.
    """

    fetch: Callable[[np.ndarray], sparse.csr_array]
    """Reads one or more rows, which are given in rising order."""
    n_features: int
    present: np.ndarray
    """[cells] false for a cell with no counts, or one that lacks the modality."""
    scale: Scale = "counts"
    dtype: type = np.float32
    """A type that holds every value exactly, in which cells are sent to the devices."""
    chosen: np.ndarray | None = None
    """[features] the columns of what `fetch` gives, or None for all of them."""

    @classmethod
    def of(cls, matrix: Any, scale: Scale = "counts") -> Self:
        """A dense or sparse matrix of any numeric type, which is neither checked nor changed."""
        if len(matrix.shape) != 2:
            raise InputError(
                f"Expected a matrix of cells by features, but its shape is {matrix.shape}."
            )
        if sparse.issparse(matrix):
            csr = matrix.tocsr()
            return replace(cls.of_csr(csr.data, csr.indices, csr.indptr, csr.shape[1]), scale=scale)

        def fetch(rows: np.ndarray) -> sparse.csr_array:
            pieces = [matrix[start:stop] for start, stop in runs(rows)]
            return sparse.csr_array(np.concatenate(pieces, dtype=np.float32, casting="unsafe"))

        return cls(fetch, matrix.shape[1], np.ones(matrix.shape[0], bool), scale)

    @classmethod
    def of_csr(cls, data: Any, indices: Any, indptr: Any, n_features: int) -> Self:
        """The three arrays of a CSR matrix, in memory or on disk."""
        offsets = np.asarray(indptr[:], dtype=np.int64)
        if (np.diff(offsets) < 0).any() or offsets[-1] > min(data.shape[0], indices.shape[0]):
            raise ValueError("the matrix's row offsets do not fit its values")

        def fetch(rows: np.ndarray) -> sparse.csr_array:
            spans = offsets[runs(rows)].tolist()
            values, columns = ([x[start:stop] for start, stop in spans] for x in (data, indices))
            block = joined_rows(values, columns, offsets[rows + 1] - offsets[rows], n_features)
            block.check_format()  # SciPy's compiled code would crash on a damaged index.
            return _canonical(block)

        return cls(fetch, int(n_features), np.ones(len(offsets) - 1, bool))

    def __len__(self) -> int:
        return len(self.present)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.n_features

    @property
    def is_expression(self) -> bool:
        return is_expression(self.scale)

    @property
    def block_size(self) -> int:
        """A number of rows that is small in memory even when made dense."""
        return int(np.clip(2**23 // max(self.n_features, 1), 1, 2048))

    def take(self, rows: Indices) -> sparse.csr_array:
        """These rows in this order."""
        rows = np.asarray(rows, dtype=np.int64)
        if not len(rows):
            return sparse.csr_array((0, self.n_features), dtype=np.float32)
        if (np.diff(rows) <= 0).any():
            rising, order = np.unique(rows, return_inverse=True)
            return self.take(rising)[order]
        if self.chosen is None:
            return self.fetch(rows)
        # A few at a time, since whole rows can be ten times the size of what is wanted of them.
        return stacked([self._narrowed(rows[i : i + 512]) for i in range(0, len(rows), 512)])

    def _narrowed(self, rows: np.ndarray) -> sparse.csr_array:
        block, columns = self.fetch(rows), np.asarray(self.chosen)
        block.resize(block.shape[0], block.shape[1] + 1)  # The column -1.
        block = block[:, columns]
        if (np.diff(columns[columns >= 0]) < 0).any():
            block.sort_indices()
        return block

    def dense(self, rows: Indices, shape: tuple[int, int] | None = None) -> np.ndarray:
        """These rows as an array of `dtype`, in the corner of zeros if a `shape` is given."""
        rows = np.asarray(rows, dtype=np.int64)
        array = _aligned_zeros(shape or (len(rows), self.n_features), self.dtype)

        def fill(start: int) -> None:
            block = self.take(rows[start : start + 512])
            parts = block.data.astype(self.dtype, copy=False), block.indices, block.indptr
            place = array[start : start + block.shape[0]]
            sparse.csr_array(parts, place.shape).toarray(out=place)

        list(in_order(fill, range(0, len(rows), 512)))
        return array

    def map(
        self, work: Callable[[slice, sparse.csr_array], Result], size: int | None = None
    ) -> Iterator[Result]:
        """`work(rows, block)` for every block in order. Threads both read and work."""

        def on_block(here: slice) -> Result:
            return work(here, self.take(np.arange(here.start, here.stop)))

        size = size or self.block_size
        starts = range(0, len(self), size)
        return in_order(on_block, (slice(i, min(i + size, len(self))) for i in starts))

    def blocks(self, size: int | None = None) -> Iterator[tuple[slice, sparse.csr_array]]:
        """Every block in order, with the rows that it holds."""
        return self.map(lambda here, block: (here, block), size)

    def spaced_sample(self) -> sparse.csr_array:
        """At most 256 rows, in short runs from all over the matrix."""
        starts = np.linspace(0, len(self), 16, endpoint=False, dtype=np.int64)
        rows = np.unique(starts[:, None] + np.arange(16))
        return self.take(rows[rows < len(self)])

    def columns(self, columns: Indices) -> Self:
        """These features in this order. -1 gives a column of zeros."""
        columns = np.array(columns, dtype=np.int64)
        if np.array_equal(columns, np.arange(self.n_features)):
            return self
        chosen = columns if self.chosen is None else np.append(self.chosen, -1)[columns]
        return replace(self, n_features=len(columns), chosen=chosen)

    def cells(self, rows: np.ndarray) -> Self:
        """These cells in this order. -1 gives a row of zeros, which is not `present`."""
        if np.array_equal(rows, np.arange(len(self))):
            return self

        def fetch(wanted: np.ndarray) -> sparse.csr_array:
            found = rows[wanted] >= 0
            block = self.take(rows[wanted][found])
            offsets = block.indptr[np.append(0, np.cumsum(found))]
            shape = len(found), self.n_features
            return sparse.csr_array((block.data, block.indices, offsets), shape)

        return replace(self, fetch=fetch, present=np.append(self.present, False)[rows], chosen=None)

    def transformed(
        self,
        change: Callable[[sparse.csr_array], sparse.csr_array],
        *,
        scale: Scale | None = None,
        n_features: int | None = None,
    ) -> "Counts":
        """Rows that pass through `change` as they are read."""
        return Counts(
            lambda rows: _canonical(change(self.take(rows))),
            self.n_features if n_features is None else n_features,
            self.present,
            scale or self.scale,
        )


def concatenate(parts: Sequence[Counts]) -> Counts:
    """The cells of several matrices with the same features, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *map(len, parts)])

    def fetch(rows: np.ndarray) -> sparse.csr_array:
        own = zip(parts, starts, np.split(rows, rows.searchsorted(starts[1:-1])), strict=False)
        return stacked([part.take(some - start) for part, start, some in own if len(some)])

    present = np.concatenate([part.present for part in parts])
    return Counts(fetch, parts[0].n_features, present, parts[0].scale)


def runs(rows: np.ndarray) -> np.ndarray:
    """[runs, 2] the start and stop of each run of consecutive numbers in `rows`."""
    ends = np.flatnonzero(np.diff(rows) != 1)
    return np.column_stack([rows[np.append(0, ends + 1)], rows[np.append(ends, -1)] + 1])


def joined_rows(
    values: list[np.ndarray], columns: list[np.ndarray], lengths: np.ndarray, n_features: int
) -> sparse.csr_array:
    """A new array from pieces of its values and columns, and the length of each row."""
    offsets = np.append(0, np.cumsum(lengths))
    index = np.int32 if offsets[-1] < 2**31 else np.int64
    join = partial(np.concatenate, casting="unsafe")
    arrays = join(values, dtype=np.float32), join(columns, dtype=index), offsets.astype(index)
    return sparse.csr_array(arrays, shape=(len(lengths), n_features))


def _aligned_zeros(shape: tuple[int, int], dtype: type) -> np.ndarray:
    """JAX uses such an array on a CPU without copying it."""
    n_bytes = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.zeros(n_bytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + n_bytes].view(dtype).reshape(shape)


def _canonical(block: sparse.csr_array) -> sparse.csr_array:
    block.sum_duplicates()
    if (block.data == 0).any():  # Looking is several times faster than eliminating none.
        block.eliminate_zeros()
    return block


def stacked(pieces: list[sparse.csr_array]) -> sparse.csr_array:
    return pieces[0] if len(pieces) == 1 else sparse.vstack(pieces, format="csr")


def with_values(block: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Other values in the same places. The two share their indices, so change neither in place."""
    arrays = values.astype(np.float32, copy=False), block.indices, block.indptr
    return sparse.csr_array(arrays, shape=block.shape)


def padded(x: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    """With more rows up to `size`, so that a short block needs no new compiled program."""
    if len(x) == size:
        return x
    longer = np.zeros((size, *x.shape[1:]), x.dtype)
    longer[: len(x)] = x
    if fill:
        longer[len(x) :] = fill
    return longer
