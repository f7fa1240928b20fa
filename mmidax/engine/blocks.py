"""Passes over cells outside training: blocks of one shape, dealt to this process's devices.

A block's result is the same on any number of devices, and one compiled program serves groups of
every size.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

BLOCK = 256

_chosen: ContextVar[list[Any]] = ContextVar("devices")


@contextmanager
def dealing_to(devices: Iterable[Any]) -> Iterator[None]:
    """Use these local devices, and not all of them."""
    token = _chosen.set(list(devices))
    try:
        yield
    finally:
        _chosen.reset(token)


def dealt_blocks(x: np.ndarray) -> list[jax.Array]:
    """The rows of `x`, padded with zeros, for several passes by `on_blocks`."""
    return list(map(jax.device_put, split_blocks(x), cycle(_devices())))


def split_blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(x), BLOCK):
        block = x[start : start + BLOCK]
        yield block if len(block) == BLOCK else np.pad(block, [(0, BLOCK - len(block)), (0, 0)])


def sparse_blocks(values: sparse.csr_array, *columns: np.ndarray) -> Iterator[tuple]:
    """Each block as `densified` takes it, its part of `columns` [cells], and which rows are real.

    Only the values that are not zero travel, in an array whose length is a power of two.
    """
    for start in range(0, values.shape[0], BLOCK):
        offsets = values.indptr[start : start + BLOCK + 1]
        n, span = len(offsets) - 1, slice(offsets[0], offsets[-1])
        places = np.repeat(np.arange(n, dtype=np.int32) * values.shape[1], np.diff(offsets))
        places += values.indices[span]
        spare = max(2 ** len(places).bit_length(), 2**14) - len(places)
        stored = np.pad(values.data[span], (0, spare)), np.pad(places, (0, spare))
        parts = (np.pad(column[start : start + n], (0, BLOCK - n)) for column in columns)
        yield stored, *parts, np.arange(BLOCK) < n


def densified(stored: tuple[jax.Array, jax.Array], n_features: int) -> jax.Array:
    """[BLOCK, features], on the device."""
    values, places = stored
    return jnp.zeros(BLOCK * n_features).at[places].add(values).reshape(BLOCK, n_features)


def on_blocks(function: Callable[..., Any], blocks: Iterable[Any], *shared: Any) -> list[Any]:
    """`function(block, *shared)` for each block, on the host. Few are on a device at once."""
    return list(streamed(function, blocks, *shared))


def streamed(function: Callable[..., Any], blocks: Iterable[Any], *shared: Any) -> Iterator[Any]:
    """The same one at a time, so that the caller can shrink each result."""
    devices, copies = _devices(), {}
    running: deque[Any] = deque()
    for block, device in zip(blocks, cycle(devices)):
        if device not in copies:
            copies[device] = jax.device_put(shared, device)
        running.append(function(jax.device_put(block, device), *copies[device]))
        if len(running) > 2 * len(devices):
            yield jax.device_get(running.popleft())
    yield from map(jax.device_get, running)


def _devices() -> list[Any]:
    return _chosen.get(None) or jax.local_devices()
