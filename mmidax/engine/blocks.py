"""Work outside training, as few large calls of programs that have few shapes.

A program is written for one block of cells, or for one item such as a group or a pair. A call
gives each of this process's devices many of them. An accelerator takes its share at once, and a CPU
in turn, so that it stays in the cache. Either way a block's result depends on no other block, nor
on the number of devices, and products have full precision.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mmidax.batch import AXIS
from mmidax.data.counts import Counts, padded
from mmidax.threads import in_order, thread_count

_CPU_BLOCK, _CPU_CALL_BYTES = 256, 2**26
_CALL_SHARE, _KEPT_SHARE = 1 / 32, 1 / 3
"""Of an accelerator's memory: for one call's work, and for the cells that stay on it."""
_MOST_CELLS, _MOST_ITEMS = 2**16, 256

_chosen: ContextVar[list[Any]] = ContextVar("devices")
_kept: ContextVar[dict[Any, tuple[np.ndarray, int, list[Any]]]] = ContextVar("kept")
"""By the matrix that was read: which of its columns, the cells of a call, and each call's array."""


@contextmanager
def dealing_to(devices: Iterable[Any]) -> Iterator[None]:
    """Use these local devices, and not all of them. Cells may stay there until the block ends."""
    tokens = _chosen.set(list(devices)), _kept.set({})
    try:
        yield
    finally:
        _chosen.reset(tokens[0])
        _kept.reset(tokens[1])


def chosen_devices() -> list[Any]:
    return _chosen.get(None) or jax.local_devices()


def device_memory() -> int | None:
    """The bytes of one accelerator, or None for a CPU."""
    return (chosen_devices()[0].memory_stats() or {}).get("bytes_limit")


def replicated(tree: Any) -> Any:
    """On every chosen device. What is there already is not sent again."""
    return jax.device_put(tree, NamedSharding(_mesh(), PartitionSpec()))


def padded_size(n: int, least: int) -> int:
    """`least` times a power of four, or a multiple of 8,192 if less: few sizes to compile."""
    size = least
    while size < n:
        size *= 4
    return max(least, min(size, n + -n % 8192))


@jax.custom_batching.custom_vmap
def longest(turns: jax.Array) -> jax.Array:
    """The most `turns` of the items that a device takes at once, so that they share a loop."""
    return turns


longest.def_vmap(lambda _size, _batched, turns: (turns.max(), False))


def on_items(
    program: Callable[..., Any],
    items: Sequence[Any],
    *shared: Any,
    static: tuple = (),
    item_bytes: Callable[[Any], int],
    cpu_items: int,
) -> list[Any]:
    """`program(item, *shared, *static)` on the host, for each of the trees of arrays `items`.

    An accelerator takes as many as fit, at `item_bytes` of work each. A CPU takes `cpu_items`.
    """
    alike: dict[Any, list[int]] = {}
    for i, item in enumerate(items):
        alike.setdefault(tuple(map(np.shape, jax.tree.leaves(item))), []).append(i)
    calls, n_devices, memory = [], len(chosen_devices()), device_memory()
    for members in alike.values():
        fitting = _power_of_two((memory or 0) * _CALL_SHARE / item_bytes(items[members[0]]))
        room = min(fitting, _MOST_ITEMS) if memory else cpu_items
        n_calls = max(-(-len(members) // (room * n_devices)), 1 if memory else thread_count())
        calls += [(some, room) for some in np.array_split(members, n_calls) if len(some)]
    shared = replicated(shared)

    def call(job: tuple[np.ndarray, int]) -> list[Any]:
        some, room = job
        turn, device = np.divmod(np.arange(len(some)), n_devices)
        places = device * room + turn

        def stack(*leaves: np.ndarray) -> np.ndarray:
            array = np.zeros((room * n_devices, *np.shape(leaves[0])), np.result_type(leaves[0]))
            array[places] = leaves
            return array

        compiled = _compiled(program, static, room if memory else 1, True, _mesh())
        stacked = jax.tree.map(stack, *(items[i] for i in some))
        counts = np.bincount(device, minlength=n_devices).astype(np.int32)
        found = jax.device_get(compiled(*_dealt((stacked, counts)), shared))
        return [jax.tree.map(lambda x, i=i: x[i].copy(), found) for i in places]

    results = {}
    for (some, _), found in zip(calls, in_order(call, calls), strict=True):
        results.update(zip(some, found, strict=True))
    return [results[i] for i in range(len(items))]


def on_cells(
    program: Callable[..., Any],
    cells: Any,
    *shared: Any,
    static: tuple = (),
    then: Callable[[Any], Any] = lambda found: found,
    keep: bool = False,
) -> Iterator[Any]:
    """`then(program(block, *shared, *static))` on the host, for consecutive blocks of `cells`.

    The leaves of `cells` are `Counts` or arrays with a row for each cell. Threads read and send the
    next cells while the devices work. With `keep` they stay on an accelerator that has room, for
    later passes over the same genes or some of them.
    """
    leaves, n_devices, memory = jax.tree.leaves(cells), len(chosen_devices()), device_memory()
    n_cells, cell_bytes = len(leaves[0]), sum(4 * np.prod(x.shape[1:], dtype=int) for x in leaves)
    if memory:  # A program holds a few arrays of its input's size.
        step = room = min(_power_of_two(memory * _CALL_SHARE / (4 * cell_bytes)), _MOST_CELLS)
    else:
        step = _CPU_BLOCK
        room = int(np.clip(_power_of_two(_CPU_CALL_BYTES / cell_bytes / n_devices), step, 4096))
    size = room * n_devices
    for counts in (x for x in leaves if keep and isinstance(x, Counts)):
        _make_room(counts, size)
    if held := [x for x in map(_held, leaves) if x]:
        size = held[0][1]
        step = size // n_devices
    compiled, shared = _compiled(program, static, step, False, _mesh()), replicated(shared)

    def call(start: int) -> Any:
        n = min(size, n_cells - start)
        counts = (n - size // n_devices * np.arange(n_devices)).clip(0, size // n_devices)
        block = jax.tree.map(partial(_sent, start=start, size=size), cells)
        found = jax.device_get(compiled(block, _dealt(counts.astype(np.int32)), shared))
        return then(jax.tree.map(lambda x: x[:n], found))

    return in_order(call, range(0, max(n_cells, 1), size))


def joined(parts: Iterable[Any]) -> Any:
    """The results of `on_cells` for all the cells."""
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)


def _sent(leaf: Counts | np.ndarray, start: int, size: int) -> jax.Array:
    if not isinstance(leaf, Counts):
        return _dealt(padded(leaf[start : start + size], size))
    rows = np.arange(start, min(start + size, len(leaf)))
    if not (held := _held(leaf)) or held[1] != size:
        return _dealt(leaf.dense(rows, (size, leaf.n_features)))
    (columns, _, arrays), wanted = held, _columns(leaf)
    if arrays[start // size] is None:
        whole = Counts(leaf.fetch, len(columns), leaf.present, leaf.scale, leaf.dtype, columns)
        arrays[start // size] = _dealt(whole.dense(rows, (size, len(columns))))
    if np.array_equal(wanted, columns):
        return arrays[start // size]
    return _some_columns(arrays[start // size], columns.searchsorted(wanted))


@jax.jit
def _some_columns(cells: jax.Array, columns: jax.Array) -> jax.Array:
    return cells[:, columns]


def _make_room(counts: Counts, size: int) -> None:
    n_bytes = np.prod(counts.shape, dtype=float) * np.dtype(counts.dtype).itemsize
    room = (device_memory() or 0) * _KEPT_SHARE * len(chosen_devices())
    if n_bytes <= room and not _held(counts):
        arrays = [None] * -(-len(counts) // size)
        _kept.get({})[counts.fetch] = np.unique(_columns(counts)), size, arrays


def _held(leaf: Counts | np.ndarray) -> tuple[np.ndarray, int, list[Any]] | None:
    held = _kept.get({}).get(leaf.fetch) if isinstance(leaf, Counts) else None
    return held if held and np.isin(_columns(leaf), held[0]).all() else None  # type: ignore[arg-type]


def _columns(counts: Counts) -> np.ndarray:
    return np.arange(counts.n_features) if counts.chosen is None else counts.chosen


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)


def _mesh() -> Mesh:
    return Mesh(np.array(chosen_devices()), (AXIS,))


def _dealt(tree: Any) -> Any:
    return jax.device_put(tree, NamedSharding(_mesh(), PartitionSpec(AXIS)))


@cache
def _compiled(
    program: Callable[..., Any], static: tuple, step: int, by_item: bool, mesh: Mesh
) -> Callable[..., Any]:
    """Takes a device's first `n` rows, `step` at a time. Its other results are zero."""

    @jax.jit  # The loop and the look at its shapes then share one trace.
    def on_block(block: Any, shared: tuple) -> Any:
        def run(own: Any) -> Any:
            return program(own, *shared, *static)

        if by_item and step == 1:
            return jax.tree.map(lambda x: x[None], run(jax.tree.map(lambda x: x[0], block)))
        return jax.vmap(run)(block) if by_item else run(block)

    def on_device(rows: Any, n: jax.Array, shared: tuple) -> Any:
        def block(i: Any) -> Any:
            return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, i * step, step), rows)

        def advance(i: jax.Array, results: Any) -> Any:
            write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=i * step, axis=0)
            return jax.tree.map(write, results, on_block(block(i), shared))

        with jax.default_matmul_precision("highest"):
            if (room := len(jax.tree.leaves(rows)[0])) == step:
                return on_block(rows, shared)
            shapes = jax.eval_shape(on_block, block(0), shared)
            empty = jax.tree.map(lambda x: jnp.zeros((room, *x.shape[1:]), x.dtype), shapes)
            return jax.lax.fori_loop(0, -(-n[0] // step), advance, empty)

    dealt = PartitionSpec(AXIS)
    specs = dealt, dealt, PartitionSpec()
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=dealt, check_vma=False)
    mapped.__name__ = program.__name__.lstrip("_")
    return jax.jit(mapped)
