"""An endless shuffled stream of cells from matrices that may be larger than memory."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

import numpy as np
from scipy import sparse

from mmidax.data.rows import Rows, spaced_sample, take
from mmidax.errors import InputError

_BLOCKS_PER_BUFFER = 512
_SHORTEST_BLOCK = 8

Drawn = tuple[np.ndarray, dict[str, sparse.csr_array]]
"""Row numbers, and those rows of each matrix."""


class ShuffledRows:
    """Every eligible cell once an epoch, in an order that depends only on `seed` and `share`.

    The cells are cut into short blocks of neighbours, and with `share=(index, count)` this
    process owns every `count`-th block. Each epoch deals the blocks out into buffers so that a
    buffer draws evenly on the whole file, which keeps batches mixed when the file is sorted. A
    buffer of about `buffer_bytes` is served in random order while a thread reads the next.
    """

    def __init__(
        self,
        matrices: Mapping[str, Rows],
        eligible: np.ndarray,
        seed: int,
        share: tuple[int, int] = (0, 1),
        *,
        buffer_bytes: int = 2**27,
    ) -> None:
        index, count = share
        cells = np.flatnonzero(eligible)
        if len(cells) < count:
            raise InputError(f"{len(cells)} usable cells are too few for {count} process(es).")
        capacity = max(1, int(buffer_bytes / sum(map(_bytes_per_row, matrices.values()))))
        length = max(capacity // _BLOCKS_PER_BUFFER, _SHORTEST_BLOCK)
        self._block_length = max(1, min(length, len(cells) // (64 * count)))
        self._cells = cells[np.arange(len(cells)) // self._block_length % count == index]
        self._n_blocks = -(-len(self._cells) // self._block_length)
        self._n_buffers = min(-(-len(self._cells) // capacity), self._n_blocks)
        self._matrices = dict(matrices)
        self._seed = [seed, index, count]
        self._epoch: tuple[int, np.ndarray, np.ndarray] | None = None
        self._loads: dict[int, Future[Drawn]] = {}
        self._reader = ThreadPoolExecutor(1)
        self._lock = Lock()

    def read(self, position: int, n: int) -> Drawn:
        """The `n` cells from `position` on. Any position may be asked for, in any order."""
        pieces: list[Drawn] = []
        with self._lock:
            while n > 0 or not pieces:
                pieces.append(self._read_within_buffer(int(position), n))
                position, n = position + len(pieces[-1][0]), n - len(pieces[-1][0])
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate([ids for ids, _ in pieces]), {
            name: sparse.vstack([values[name] for _, values in pieces], format="csr")
            for name in self._matrices
        }

    def close(self) -> None:
        """Stop reading ahead and free the buffers."""
        self._reader.shutdown(cancel_futures=True)
        self._loads = {}

    def _read_within_buffer(self, position: int, n: int) -> Drawn:
        epoch, offset = divmod(position, len(self._cells))
        order, ends = self._order(epoch)
        buffer = int(np.searchsorted(ends, offset, side="right"))
        ids = order[offset : min(offset + n, ends[buffer])]
        held, values = self._buffer(epoch, buffer)
        places = np.searchsorted(held, ids)
        return ids, {name: block[places] for name, block in values.items()}

    def _buffer_of_cells(self, epoch: int) -> np.ndarray:
        """[cells] Each run of consecutive blocks gives one block to every buffer."""
        n_runs = -(-self._n_blocks // self._n_buffers)
        runs = np.tile(np.arange(self._n_buffers, dtype=np.int32), (n_runs, 1))
        dealt = np.random.default_rng([*self._seed, epoch, 0]).permuted(runs, axis=1)
        return np.repeat(dealt.ravel(), self._block_length)[: len(self._cells)]

    def _order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's row numbers in the order served, and where each buffer ends in them."""
        if self._epoch is None or self._epoch[0] != epoch:
            buffers = self._buffer_of_cells(epoch)
            shuffled = np.random.default_rng([*self._seed, epoch, 1]).permutation(len(buffers))
            order = shuffled[np.argsort(buffers[shuffled], kind="stable")]
            self._epoch = epoch, self._cells[order], np.cumsum(np.bincount(buffers))
        return self._epoch[1:]

    def _load(self, epoch: int, buffer: int) -> Drawn:
        ids = self._cells[self._buffer_of_cells(epoch) == buffer]
        return ids, {
            name: take(rows, ids, max_gap=max(self._block_length, _SHORTEST_BLOCK))
            for name, rows in self._matrices.items()
        }

    def _buffer(self, epoch: int, buffer: int) -> Drawn:
        """A buffer's cells in row order. Starts on the next buffer and drops all others."""
        number = epoch * self._n_buffers + buffer
        wanted = [number, number + 1] if self._n_buffers > 1 else [0]
        self._loads = {
            key: self._loads.get(key)
            or self._reader.submit(self._load, *divmod(key, self._n_buffers))
            for key in wanted
        }
        return self._loads[wanted[0]].result()


def _bytes_per_row(rows: Rows) -> float:
    sample = spaced_sample(rows)
    return 8 * (sample.nnz / sample.shape[0] + 2)
