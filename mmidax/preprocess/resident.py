"""A bounded sample of cells held dense on the devices, so that a group of them is only its rows."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import cycle
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.data.groups import Groups
from mmidax.engine.blocks import (
    BLOCK,
    chosen_devices,
    densified,
    fetched,
    padded_length,
    padded_width,
    split_blocks,
    widened,
)
from mmidax.nn.elementary import log1p

_MOST_BYTES = 2**29
"""A sample that would take more stays sparse, and its rows are sent as they are needed."""
_RUN = 32
"""A device adds up this many rows at a time, and each group begins a new run."""


class Resident:
    """Each device gets its copy of `values` when it is first needed."""

    def __init__(self, values: sparse.csr_array, counts: bool) -> None:
        self.values, self.counts = values, counts
        self._copies: dict[Any, jax.Array] = {}
        self._lock = Lock()

    @cached_property
    def depths(self) -> np.ndarray:
        return np.maximum(self.values.sum(axis=1), 1e-6)

    def sums(self, groups: Groups, depth: float) -> np.ndarray:
        """[groups, 3, features] of the logs at `depth`, their squares, and the values before."""
        n_runs = np.array([-(-len(rows) // _RUN) for rows in groups], int)
        rows = np.full(_RUN * n_runs.sum(), -1)
        for start, own in zip(_RUN * (n_runs.cumsum() - n_runs), groups, strict=True):
            rows[start : start + len(own)] = own
        owners = iter(np.repeat(np.arange(len(groups)), n_runs))
        sums = np.zeros((len(groups), 3, self.values.shape[1]), np.float32)
        for runs in fetched(_run_sums(block, self.counts) for block in self._scaled(rows, depth)):
            for run, group in zip(runs, owners, strict=False):
                sums[group] += run[:, : sums.shape[2]]
        return sums

    def residuals(
        self,
        rows: np.ndarray,
        depth: float,
        genes: np.ndarray,
        expected: np.ndarray,
        bins: np.ndarray,
        scale: np.ndarray,
    ) -> list[jax.Array]:
        """Blocks of `(logs[rows, genes] - expected[bins]) * scale`, padded with zeros.

        `scale` [width] is 0 beyond the genes, and so is a cell in the row -1.
        """
        shared = widened(genes, len(scale)), widened(expected, len(scale)), scale
        bins = np.where(rows >= 0, bins + 1, 0).astype(np.int32)
        return [
            _residuals(block, own, *shared, self.counts)
            for block, own in zip(self._scaled(rows, depth), split_blocks(bins), strict=True)
        ]

    def _scaled(self, rows: np.ndarray, depth: float) -> Iterator[jax.Array]:
        factors = (rows >= 0) * (depth / self.depths[rows] if self.counts else 1)
        blocks = (split_blocks(x) for x in (rows.astype(np.int32), factors.astype(np.float32)))
        for own, factor, device in zip(*blocks, cycle(chosen_devices())):
            if 4 * math.prod(self._shape) <= _MOST_BYTES:
                yield _scaled_rows(self._on(device), own, factor)
            else:
                dense = densified(self.values[own], (BLOCK, self._shape[1]), device)
                yield _scaled_rows(dense, np.arange(BLOCK, dtype=np.int32), factor)

    @cached_property
    def _shape(self) -> tuple[int, int]:
        n_cells, n_features = self.values.shape
        return max(padded_length(n_cells), 2 * BLOCK), padded_width(n_features)

    def _on(self, device: Any) -> jax.Array:
        with self._lock:
            if device not in self._copies:
                self._copies[device] = densified(self.values, self._shape, device)
            return self._copies[device]


@jax.jit
def _scaled_rows(dense: jax.Array, rows: jax.Array, factors: jax.Array) -> jax.Array:
    return dense[rows] * factors[:, None]


@partial(jax.jit, static_argnums=1)
def _run_sums(block: jax.Array, counts: bool) -> jax.Array:
    logs = log1p(block) if counts else block
    return jnp.stack([x.reshape(-1, _RUN, x.shape[1]).sum(1) for x in (logs, logs**2, block)], 1)


@partial(jax.jit, static_argnums=5)
def _residuals(
    block: jax.Array,
    bins: jax.Array,
    genes: jax.Array,
    expected: jax.Array,
    scale: jax.Array,
    counts: bool,
) -> jax.Array:
    """`bins` count from 1, with 0 for padding."""
    logs = log1p(block[:, genes]) if counts else block[:, genes]
    return jnp.where(bins[:, None] > 0, (logs - expected[bins - 1]) * scale, 0)
