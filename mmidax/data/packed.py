"""The one copy of an input's values: a few bytes for each, in memory or in a scratch file."""

import mmap
import tempfile
import weakref
from functools import cache, cached_property
from typing import IO, NamedTuple

import numpy as np
from scipy import sparse

from mmidax.data.counts import joined_rows
from mmidax.errors import InputError

MEMORY_BYTES = 2**29
"""What a copy may take of memory. The rest of it goes to the scratch file."""
_RUNS_PER_MAPPING = 512


class Block(NamedTuple):
    """Consecutive rows of a CSR matrix, each array in the narrowest type that holds it."""

    values: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray


def narrowed(block: sparse.csr_array, whole: bool) -> Block:
    """`whole` says that the values are whole numbers from 0 up."""
    largest = block.data.max(initial=0) if whole else np.inf
    kind = np.min_scalar_type(int(largest)) if largest < 2**16 else np.float32
    columns = block.indices.astype(np.uint16 if block.shape[1] <= 2**16 else np.int32)
    return Block(block.data.astype(kind, copy=False), columns, np.diff(block.indptr))


class _Spilled(NamedTuple):
    """Where an array lies in the scratch file."""

    dtype: np.dtype
    length: int
    offset: int


class Packed:
    """Blocks of `block_size` rows are appended by one thread, and then read by any."""

    def __init__(self, n_features: int, block_size: int) -> None:
        self._n_features, self._block_size = n_features, block_size
        self._arrays: list[list[np.ndarray | _Spilled]] = []
        self._lengths: list[np.ndarray] = []
        self._n_bytes = 0

    def append(self, block: Block) -> None:
        self._n_bytes += block.values.nbytes + block.columns.nbytes
        fits = self._n_bytes <= MEMORY_BYTES or not len(block.values)
        self._arrays.append([array if fits else self._spill(array) for array in block[:2]])
        self._lengths.append(block.lengths)

    def fetch(self, rows: np.ndarray) -> sparse.csr_array:
        """The rows, which rise."""
        offsets, size = self._offsets, self._block_size
        ends = np.flatnonzero((np.diff(rows) != 1) | (rows[1:] % size == 0))
        first, last = rows[np.append(0, ends + 1)], rows[np.append(ends, -1)]
        origins = offsets[first - first % size]
        runs = np.column_stack(
            [first // size, offsets[first] - origins, offsets[last + 1] - origins]
        )
        many = len(runs) > _RUNS_PER_MAPPING
        values: list[np.ndarray] = []
        columns: list[np.ndarray] = []
        for start in range(0, len(runs), _RUNS_PER_MAPPING):
            some = runs[start : start + _RUNS_PER_MAPPING].tolist()
            blocks = self._opened({block for block, _, _ in some})
            for i, pieces in enumerate((values, columns)):
                own = [blocks[block][i][begin:end] for block, begin, end in some]
                pieces += [np.concatenate(own)] if many else own
        return joined_rows(values, columns, offsets[rows + 1] - offsets[rows], self._n_features)

    def _opened(self, blocks: set[int]) -> dict[int, list[np.ndarray]]:
        """A mapping lasts only for one read, or its pages would count as the process's memory."""
        mapped = cache(lambda: mmap.mmap(self._scratch.fileno(), 0, access=mmap.ACCESS_READ))

        def opened(x: np.ndarray | _Spilled) -> np.ndarray:
            return np.frombuffer(mapped(), *x) if isinstance(x, _Spilled) else x

        return {block: list(map(opened, self._arrays[block])) for block in blocks}

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum(np.concatenate([[0], *self._lengths]), dtype=np.int64)

    @cached_property
    def _scratch(self) -> IO[bytes]:
        """It has no name, so the system removes it however the process ends."""
        file = tempfile.TemporaryFile(prefix="mmidax-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _spill(self, array: np.ndarray) -> _Spilled:
        try:
            offset, left = self._scratch.tell(), array.data.cast("B")
            while left:
                left = left[self._scratch.write(left) :]
        except OSError as error:
            raise InputError(
                f"Could not keep a working copy of the counts in {tempfile.gettempdir()}: "
                f"{error.strerror or error}. It needs about 4 bytes for each value that is not "
                "zero. Make room there, or name a folder on a larger disk in TMPDIR."
            ) from error
        return _Spilled(array.dtype, len(array), offset)
