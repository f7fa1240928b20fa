"""The devices of this process that work outside training, and sending arrays to them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mmidax.batch import AXIS

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
"""XLA keeps to 256 bits unless told otherwise, which can halve the speed of a CPU that has more."""

_chosen: ContextVar[list[Any]] = ContextVar("devices")


@contextmanager
def using_devices(devices: Iterable[Any]) -> Iterator[None]:
    """Use these local devices, and not all of them."""
    token = _chosen.set(list(devices))
    try:
        yield
    finally:
        _chosen.reset(token)


def local_mesh() -> Mesh:
    return Mesh(np.array(_chosen.get(None) or jax.local_devices()), (AXIS,))


def device_memory() -> int | None:
    """The bytes of one accelerator, or None for a CPU."""
    device = local_mesh().devices.flat[0]
    return (device.memory_stats() or {}).get("bytes_limit")


def replicated(tree: Any) -> Any:
    """On every device. What is there already is not sent again."""
    return jax.device_put(tree, NamedSharding(local_mesh(), PartitionSpec()))


def dealt(tree: Any) -> Any:
    """With an equal share of the rows on each device."""
    return jax.device_put(tree, NamedSharding(local_mesh(), PartitionSpec(AXIS)))
