"""Passes over cells outside training: blocks of one shape, dealt to this process's devices.

A block's result is the same on any number of devices, and one compiled program serves groups of
every size.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import cycle
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.data.rows import padded

BLOCK = 256
_CHUNK = 2**16
"""Sparse values travel this many at a time."""

Item = TypeVar("Item")
Result = TypeVar("Result")

_chosen: ContextVar[list[Any]] = ContextVar("devices")
_in_worker = ContextVar("in_worker", default=False)


@contextmanager
def dealing_to(devices: Iterable[Any]) -> Iterator[None]:
    """Use these local devices, and not all of them."""
    token = _chosen.set(list(devices))
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen_devices() -> list[Any]:
    return _chosen.get(None) or jax.local_devices()


def padded_width(n_features: int) -> int:
    """One of few widths, so that different genes share their compiled programs."""
    return 64 if n_features <= 64 else n_features + -n_features % 512


def padded_length(n_cells: int) -> int:
    """The same for the cells of a group that is held whole."""
    return min(max(2 ** int(n_cells - 1).bit_length(), BLOCK), n_cells + -n_cells % 8192)


def widened(x: np.ndarray, width: int) -> np.ndarray:
    """With zeros up to `width` on the last axis."""
    return x if x.shape[-1] == width else padded(x.T, width).T


def split_blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    return (padded(x[start : start + BLOCK], BLOCK) for start in range(0, len(x), BLOCK))


def dealt_blocks(x: np.ndarray) -> list[jax.Array]:
    """The rows of `x`, padded with zeros both ways, for several passes by `on_blocks`."""
    blocks = (widened(block, padded_width(x.shape[1])) for block in split_blocks(x))
    return list(map(jax.device_put, blocks, cycle(chosen_devices())))


def densified(values: sparse.csr_array, shape: tuple[int, int], device: Any) -> jax.Array:
    """`values` in the corner of an array of zeros on `device`. Only the stored ones travel."""
    dense = _zeros(shape, device)()
    rows = np.repeat(np.arange(values.shape[0], dtype=np.int32), np.diff(values.indptr))
    for start in range(0, values.nnz, _CHUNK):
        chunk = [x[start : start + _CHUNK] for x in (values.data, rows, values.indices)]
        n = len(chunk[0])
        dense = _filled(dense, *(padded(x, _CHUNK) for x in chunk), np.int32(n))
    return dense


@cache
def _zeros(shape: tuple[int, int], device: Any) -> Callable[[], jax.Array]:
    there = jax.sharding.SingleDeviceSharding(device)
    return jax.jit(partial(jnp.zeros, shape, jnp.float32), out_shardings=there)


@partial(jax.jit, donate_argnums=0)
def _filled(
    dense: jax.Array, values: jax.Array, rows: jax.Array, columns: jax.Array, n: jax.Array
) -> jax.Array:
    rows = jnp.where(jnp.arange(_CHUNK) < n, rows, len(dense))
    return dense.at[rows, columns].set(values, mode="drop", unique_indices=True)


def launched(function: Callable[..., Any], blocks: Iterable[Any], *shared: Any) -> Iterator[Any]:
    """`function(block, *shared)` for each block, left on its device.

    A block is a tree of arrays. Its sparse ones are made dense on the device.
    """
    copies = {}

    def send(leaf: Any, device: Any) -> jax.Array:
        if sparse.issparse(leaf):
            return densified(leaf, leaf.shape, device)
        is_there = isinstance(leaf, jax.Array) and leaf.committed and leaf.device == device
        return leaf if is_there else jax.device_put(leaf, device)

    for block, device in zip(blocks, cycle(chosen_devices())):
        if device not in copies:
            copies[device] = jax.tree.map(partial(send, device=device), shared)
        yield function(jax.tree.map(partial(send, device=device), block), *copies[device])


def fetched(results: Iterable[Any]) -> Iterator[Any]:
    """Each on the host, while the devices work on the next few."""
    return map(jax.device_get, _ahead(results, 2 * len(chosen_devices())))


def streamed(function: Callable[..., Any], blocks: Iterable[Any], *shared: Any) -> Iterator[Any]:
    """What `launched` gives, on the host and one at a time, so that the caller can shrink each."""
    return fetched(launched(function, blocks, *shared))


def on_blocks(function: Callable[..., Any], blocks: Iterable[Any], *shared: Any) -> np.ndarray:
    """The rows of all those results, joined."""
    return np.concatenate(list(streamed(function, blocks, *shared)))


def side_by_side(
    work: Callable[[Item, np.random.Generator], Result],
    items: Iterable[Item],
    rng: np.random.Generator,
) -> Iterator[Result]:
    """`work` on each item in order, with a device and a generator of its own.

    Several run at once, so that the host steers one while a device works on another.
    """
    jobs = ((item, rng.spawn(1)[0]) for item in items)
    if _in_worker.get():
        yield from (work(*job) for job in jobs)
        return

    def run(job: tuple[Item, np.random.Generator], device: Any) -> Result:
        _in_worker.set(True)
        with dealing_to([device]):
            return work(*job)

    devices = chosen_devices()
    with ThreadPoolExecutor(len(devices) + 1, thread_name_prefix="mmidax-group") as threads:
        futures = (threads.submit(run, *pair) for pair in zip(jobs, cycle(devices)))
        try:
            yield from map(Future.result, _ahead(futures, 2 * len(devices) + 2))
        finally:
            threads.shutdown(cancel_futures=True)


def _ahead(items: Iterable[Item], n: int) -> Iterator[Item]:
    """The same items, each once the next `n` have been made."""
    waiting: deque[Item] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > n:
            yield waiting.popleft()
    yield from waiting
