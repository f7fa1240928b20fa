"""Cells that stay on the accelerators between passes, so that they are sent only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mmidax.data.counts import Counts
from mmidax.engine.local import dealt, device_memory, local_mesh

_SHARE_OF_MEMORY = 1 / 3


class Resident:
    """Some genes of every cell, in blocks of `size` cells that are dealt to the devices."""

    def __init__(self, counts: Counts, size: int) -> None:
        self.size, self._columns = size, np.unique(_columns(counts))
        self._counts = replace(counts, n_features=len(self._columns), chosen=self._columns)
        self._blocks: dict[int, jax.Array] = {}

    def holds(self, counts: Counts) -> bool:
        same_cells = counts.fetch == self._counts.fetch
        return same_cells and bool(np.isin(_columns(counts), self._columns).all())

    def block(self, counts: Counts, start: int) -> jax.Array:
        """The genes of `counts` in the cells from `start` on. The first call sends them."""
        if start not in self._blocks:
            self._blocks[start] = sent(self._counts, start, self.size)
        if np.array_equal(_columns(counts), self._columns):
            return self._blocks[start]
        return _some_columns(self._blocks[start], self._columns.searchsorted(_columns(counts)))


_residents: ContextVar[list[Resident]] = ContextVar("residents")


@contextmanager
def keeping_cells() -> Iterator[None]:
    """What `keep` puts on the devices stays there until this block ends."""
    token = _residents.set([])
    try:
        yield
    finally:
        _residents.reset(token)


def keep(counts: Counts, size: int) -> None:
    """Later passes over these genes, or some of them, will find them on the devices if they fit."""
    n_bytes = np.prod(counts.shape, dtype=float) * np.dtype(counts.dtype).itemsize
    room = (device_memory() or 0) * _SHARE_OF_MEMORY * local_mesh().size
    if n_bytes <= room and resident_of(counts) is None:
        _residents.get([]).append(Resident(counts, size))


def resident_of(cells: Any) -> Resident | None:
    known = _residents.get([]) if isinstance(cells, Counts) else []
    return next((resident for resident in known if resident.holds(cells)), None)


def sent(counts: Counts, start: int, size: int) -> jax.Array:
    """`size` cells from `start` on, with zeros beyond the last."""
    rows = np.arange(start, min(start + size, len(counts)))
    return dealt(counts.dense(rows, (size, counts.n_features)))


def _columns(counts: Counts) -> np.ndarray:
    return np.arange(counts.n_features) if counts.chosen is None else counts.chosen


@jax.jit
def _some_columns(cells: jax.Array, columns: jax.Array) -> jax.Array:
    return cells[:, columns]
