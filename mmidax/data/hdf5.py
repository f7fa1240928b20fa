"""Compressed HDF5 arrays that several threads can read at once.

h5py holds one lock while it decompresses. Here ISA-L does that, in half the time of zlib.
"""

import math
from functools import lru_cache
from typing import Any

import h5py
import numpy as np
from isal.isal_zlib import decompress

from mmidax.threads import thread_count


def for_threads(array: Any) -> Any:
    """The same array, which gives slices of rows in parallel if it is an HDF5 one under gzip."""
    if not isinstance(array, h5py.Dataset) or array.compression != "gzip":
        return array
    n_filters = array.id.get_create_plist().get_nfilters()
    n_chunks = math.prod(-(-n // step) for n, step in zip(array.shape, array.chunks, strict=True))
    is_plain = n_filters == 1 + array.shuffle and array.id.get_num_chunks() == n_chunks
    return _Deflated(array) if is_plain and array.dtype.kind in "iuf" else array


class _Deflated:
    def __init__(self, dataset: h5py.Dataset) -> None:
        self.shape, self._dataset = dataset.shape, dataset
        self._chunk, self._dtype, self._shuffled = dataset.chunks, dataset.dtype, dataset.shuffle
        # The chunk in which one block of cells ends is the one in which the next begins.
        self._shared_band = lru_cache(2 * thread_count() + 2)(self._band)

    def __getitem__(self, rows: slice) -> np.ndarray:
        (start, stop, _), height = rows.indices(self.shape[0]), self._chunk[0]
        pieces = [np.empty((0, *self.shape[1:]), self._dtype)]
        for first in range(start - start % height, stop, height):
            is_whole = start <= first and first + height <= stop
            band = self._band(first) if is_whole else self._shared_band(first)
            pieces.append(band[max(start - first, 0) : stop - first])
        return np.concatenate(pieces)

    def _band(self, first: int) -> np.ndarray:
        """The chunks that begin in this row, side by side."""
        if len(self.shape) == 1:
            return self._inflated((first,))
        chunks = [self._inflated((first, i)) for i in range(0, self.shape[1], self._chunk[1])]
        return np.hstack(chunks)[:, : self.shape[1]]

    def _inflated(self, corner: tuple[int, ...]) -> np.ndarray:
        skipped_filters, stored = self._dataset.id.read_direct_chunk(corner)
        if skipped_filters:
            place = tuple(slice(i, i + n) for i, n in zip(corner, self._chunk, strict=True))
            return self._dataset[place]
        size = self._dtype.itemsize
        raw = np.frombuffer(decompress(stored, bufsize=size * math.prod(self._chunk)), "u1")
        if self._shuffled:
            raw = np.ascontiguousarray(raw.reshape(size, -1).T)
        return raw.view(self._dtype).reshape(self._chunk)
