"""Count what decides a fit's time on an accelerator, in a way that works on any device."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import jax
import numpy as np


@dataclass
class Traffic:
    programs: int = 0
    """Those compiled or fetched from the compilation cache."""
    compile_seconds: float = 0.0
    waits: int = 0
    """The times that the host asked for results, be they one array or a tree of them."""
    arrays_fetched: int = 0
    bytes_sent: int = 0
    """Apart from small NumPy arrays that are handed straight to a program."""
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    """Those in which some thread waited for a device."""

    @property
    def host_seconds(self) -> float:
        """What a device of infinite speed would leave, apart from compiling."""
        return self.seconds - self.waiting_seconds - self.compile_seconds


@contextmanager
def counting() -> Iterator[Traffic]:
    traffic, lock, inside = Traffic(), threading.Lock(), threading.local()
    n_waiting, since = 0, 0.0

    def on_event(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            traffic.programs += 1
            traffic.compile_seconds += seconds

    def note_wait(change: int) -> None:
        nonlocal n_waiting, since
        with lock:
            now = time.perf_counter()
            traffic.waiting_seconds += (now - since) * bool(n_waiting)
            n_waiting, since, inside.wait = n_waiting + change, now, change > 0

    def fetching(function: Callable[..., Any], leaves: Callable[[Any], list]) -> Callable[..., Any]:
        def counted(*args: Any, **options: Any) -> Any:
            n = sum(map(_is_on_a_device, leaves(args[0]))) if args else 0
            if not n or getattr(inside, "wait", False):
                return function(*args, **options)
            traffic.waits += 1
            traffic.arrays_fetched += n
            note_wait(1)
            try:
                return function(*args, **options)
            finally:
                note_wait(-1)

        return counted

    def sending(function: Callable[..., Any], n_bytes: Callable[..., int]) -> Callable[..., Any]:
        def counted(*args: Any, **options: Any) -> Any:
            traffic.bytes_sent += n_bytes(*args)
            return function(*args, **options)

        return counted

    array = type(jax.device_put(np.zeros(1)))
    singly = [(np, "asarray"), (np, "array"), (array, "__int__"), (array, "__float__")]
    senders = {
        "device_put": lambda tree, *_: _host_bytes(tree),
        "make_array_from_process_local_data": lambda _, tree, *__: _host_bytes(tree),
        "make_array_from_callback": lambda _, __, make, *___: _host_bytes(make(None)),
    }
    with ExitStack() as patches:
        for owner, name in singly:
            patches.enter_context(
                patch.object(owner, name, fetching(getattr(owner, name), lambda x: [x]))
            )
        patches.enter_context(patch("jax.device_get", fetching(jax.device_get, jax.tree.leaves)))
        for name, n_bytes in senders.items():
            patches.enter_context(patch.object(jax, name, sending(getattr(jax, name), n_bytes)))
        jax.monitoring.register_event_duration_secs_listener(on_event)
        patches.callback(jax.monitoring.unregister_event_duration_listener, on_event)
        began = time.perf_counter()
        yield traffic
        traffic.seconds = time.perf_counter() - began


def _is_on_a_device(x: Any) -> bool:
    return hasattr(type(x), "addressable_shards") and not isinstance(x, jax.core.Tracer)


def _host_bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))


def main() -> None:
    """Run an mmidax command, and then write its `Traffic` as JSON to the file named first."""
    import json
    import sys
    from dataclasses import asdict
    from pathlib import Path

    from mmidax.cli import main as command

    with counting() as traffic:
        status = command(sys.argv[2:])
    Path(sys.argv[1]).write_text(json.dumps(asdict(traffic)))
    sys.exit(status)


if __name__ == "__main__":
    main()
