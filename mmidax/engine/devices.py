"""The devices of a run, across all its processes, and moving arrays to and from them."""

import pickle
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mmidax.batch import AXIS
from mmidax.engine.step import PyTree
from mmidax.errors import InputError


@dataclass(frozen=True)
class Devices:
    """A one-dimensional mesh over `AXIS`, on which each process holds one unbroken stretch."""

    mesh: Mesh

    @classmethod
    def use(cls, n: int | None = None) -> Self:
        """Take `n` devices, equally many from each process; by default, all there are."""
        available, n_processes = jax.device_count(), jax.process_count()
        n = available if n is None else n
        if not 1 <= n <= available:
            raise InputError(
                f"Cannot use {n} devices: JAX finds {available} ({jax.default_backend()}). "
                f"Ask for 1 to {available}, or leave the number out to use all."
            )
        chosen = [
            device
            for process in range(n_processes)
            for device in jax.local_devices(process)[: n // n_processes]
        ]
        if len(chosen) != n:
            raise InputError(
                f"{n_processes} processes cannot hold equal shares of {n} devices. "
                f"Ask for a multiple of {n_processes} that every process can supply."
            )
        return cls(Mesh(np.array(chosen), (AXIS,)))

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def everywhere(self) -> NamedSharding:
        """The sharding of a replicated array."""
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def process_index(self) -> int:
        return jax.process_index()

    @property
    def process_count(self) -> int:
        return jax.process_count()

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that speaks to the user and writes the results."""
        return self.process_index == 0

    def round_batch(self, n: int) -> int:
        """The smallest batch of at least `n` cells that the devices can share equally."""
        return n + -n % self.count

    def local_slots(self, batch_size: int) -> range:
        """The places in the global batch that belong to this process."""
        share = batch_size // self.process_count
        return range(self.process_index * share, (self.process_index + 1) * share)

    def replicate(self, tree: PyTree) -> PyTree:
        """Put a copy on every device. Arrays that are there already cost nothing.

        Every process must pass the same values.
        """
        return jax.tree.map(lambda leaf: _place(leaf, self.everywhere), tree)

    def spread(self, fed: PyTree) -> PyTree:
        """Deal this process's arrays [steps, slots, ...] to its devices by slot."""
        by_slot = NamedSharding(self.mesh, PartitionSpec(None, AXIS))
        return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(by_slot, leaf), fed)

    @staticmethod
    def to_host(tree: PyTree) -> PyTree:
        """NumPy copies of replicated arrays. Random keys stay keys, local to this process."""
        return jax.tree.map(_fetch, tree)

    def broadcast(self, tree: PyTree) -> PyTree:
        """The leader's tree of NumPy arrays, on every process. The others may pass None."""
        if self.process_count == 1:
            return tree
        # The bytes travel only between the processes of this run, and are never stored.
        payload = np.frombuffer(pickle.dumps(tree if self.is_leader else None), np.uint8)
        size = int(multihost_utils.broadcast_one_to_all(np.uint32(payload.size)))
        payload = payload if self.is_leader else np.zeros(size, np.uint8)
        return pickle.loads(multihost_utils.broadcast_one_to_all(payload).astype(np.uint8).data)

    def barrier(self, name: str) -> None:
        """Wait until every process has reached the barrier of this name."""
        if self.process_count > 1:
            multihost_utils.sync_global_devices(name)


def is_key(leaf: Any) -> bool:
    """Whether this is a typed random key, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _place(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if is_key(leaf):
        data = _place(jax.random.key_data(leaf), sharding)
        key = jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return jax.device_put(key, sharding)  # Wrapping loses the placement.
    # A weakly typed array would be compiled for separately; a trip through NumPy fixes its type.
    if isinstance(leaf, jax.Array) and leaf.sharding == sharding and not leaf.weak_type:
        return leaf
    host = np.asarray(leaf)
    return jax.make_array_from_callback(host.shape, sharding, lambda _: host)


def _fetch(leaf: Any) -> Any:
    if is_key(leaf):
        data = jax.device_put(np.array(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return np.array(leaf)
