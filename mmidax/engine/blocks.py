"""Work outside training, as few large calls of programs that have few shapes.

A program is written for one block of cells, or for one item such as a group or a pair. A call
gives each of this process's devices many of them. An accelerator takes its share at once, and a CPU
in turn, so that it stays in the cache. Either way a block's result depends on no other block, nor
on the number of devices, and products have full precision.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from scipy import sparse

from mmidax.batch import AXIS
from mmidax.data.counts import Counts, padded, stacked
from mmidax.engine import resident
from mmidax.engine.local import WIDE_VECTORS, dealt, device_memory, local_mesh, replicated
from mmidax.threads import in_order, thread_count

_CPU_BLOCK, _CPU_CALL_BYTES = 256, 2**26
_CALL_SHARE = 1 / 32
"""Of an accelerator's memory, for one call's work. Each thread has a call under way."""
_MOST_CELLS, _MOST_ITEMS = 2**14, 256
"""For one device in one call. Beyond these a call is no more efficient, and the host holds more."""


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
    calls, n_devices, memory = [], local_mesh().size, device_memory()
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

        compiled = _compiled(program, static, room if memory else 1, True, local_mesh())
        arrays = jax.tree.map(stack, *(items[i] for i in some))
        counts = np.bincount(device, minlength=n_devices).astype(np.int32)
        found = jax.device_get(compiled(*dealt((arrays, counts)), shared))
        return [jax.tree.map(lambda x, i=i: x[i].copy(), found) for i in places]

    results: dict[int, Any] = {}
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
    leaves, n_devices, memory = jax.tree.leaves(cells), local_mesh().size, device_memory()
    n_cells, cell_bytes = len(leaves[0]), sum(4 * np.prod(x.shape[1:], dtype=int) for x in leaves)
    if memory:  # A program holds a few arrays of its input's size.
        step = room = min(_power_of_two(memory * _CALL_SHARE / (4 * cell_bytes)), _MOST_CELLS)
    else:
        step = _CPU_BLOCK
        room = int(np.clip(_power_of_two(_CPU_CALL_BYTES / cell_bytes / n_devices), step, 4096))
    size = room * n_devices
    for counts in (x for x in leaves if keep and isinstance(x, Counts)):
        resident.keep(counts, size)
    if held := next(filter(None, map(resident.resident_of, leaves)), None):
        size, step = held.size, held.size // n_devices
    compiled, shared = _compiled(program, static, step, False, local_mesh()), replicated(shared)

    def send(leaf: Counts | np.ndarray, start: int) -> jax.Array:
        if not isinstance(leaf, Counts):
            return dealt(padded(leaf[start : start + size], size))
        if held and held.holds(leaf):
            return held.block(leaf, start)
        return resident.sent(leaf, start, size)

    def call(start: int) -> Any:
        n = min(size, n_cells - start)
        counts = (n - size // n_devices * np.arange(n_devices)).clip(0, size // n_devices)
        block = jax.tree.map(partial(send, start=start), cells)
        found = jax.device_get(compiled(block, dealt(counts.astype(np.int32)), shared))
        return then(jax.tree.map(lambda x: x[:n], found))

    return in_order(call, range(0, max(n_cells, 1), size))


def on_host(work: Callable[[slice], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array, of which threads `work` out a few rows at a time, within the cache."""
    x = np.empty(shape, np.float32)

    def fill(start: int) -> None:
        here = slice(start, start + _CPU_BLOCK)
        x[here] = work(here)

    list(in_order(fill, range(0, len(x), _CPU_BLOCK)))
    return x


def joined(parts: Iterable[Any]) -> Any:
    """Trees of dense or sparse arrays, such as the results of `on_cells`, one below another."""

    def join(*pieces: Any) -> Any:
        return stacked(list(pieces)) if sparse.issparse(pieces[0]) else np.concatenate(pieces)

    return jax.tree.map(join, *parts)


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)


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

    by_row = PartitionSpec(AXIS)
    specs = by_row, by_row, PartitionSpec()
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=by_row, check_vma=False)
    mapped.__name__ = program.__name__.lstrip("_")
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    return jax.jit(mapped, compiler_options=WIDE_VECTORS if on_cpu else None)
