"""The devices of a run: joining its processes, and moving arrays to and from them."""

import os
import pickle
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mmidax.batch import AXIS
from mmidax.data.counts import padded
from mmidax.engine.step import PyTree
from mmidax.errors import InputError

_GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_PATIENCE_MS = 300_000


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
    def platform(self) -> str:
        """JAX's name for the back end: "cpu", "gpu" or "tpu"."""
        return self.mesh.devices.flat[0].platform

    @property
    def kind(self) -> str:
        """The model of device, such as "NVIDIA H100 80GB HBM3"."""
        return self.mesh.devices.flat[0].device_kind

    def __str__(self) -> str:
        text = f"{self.count} {self.platform.upper()} device{'s' * (self.count > 1)}"
        text += "" if self.kind == self.platform else f" ({self.kind})"
        return text + (f" in {jax.process_count()} processes" if jax.process_count() > 1 else "")

    @property
    def everywhere(self) -> NamedSharding:
        """The sharding of a replicated array."""
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def share(self) -> tuple[int, int]:
        """This process's index, and the number of processes."""
        return jax.process_index(), jax.process_count()

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that speaks to the user and writes the results."""
        return jax.process_index() == 0

    def round_batch(self, n: int) -> int:
        """The smallest batch of at least `n` cells that the devices can share equally."""
        return n + -n % self.count

    def local_slots(self, batch_size: int) -> range:
        """The places in the global batch that belong to this process."""
        share = batch_size // jax.process_count()
        return range(jax.process_index() * share, (jax.process_index() + 1) * share)

    def replicate(self, tree: PyTree) -> PyTree:
        """Put a copy on every device. Arrays that are there already cost nothing.

        Every process must pass the same values.
        """
        return jax.tree.map(lambda leaf: _place(leaf, self.everywhere), tree)

    def spread(self, fed: PyTree, room: int) -> PyTree:
        """Deal this process's arrays, as a `Source` feeds them, by slot. Each has `room` steps."""
        by_slot = NamedSharding(self.mesh, PartitionSpec(None, AXIS))
        return jax.tree.map(
            lambda leaf: jax.make_array_from_process_local_data(by_slot, padded(leaf, room)), fed
        )

    @staticmethod
    def to_host(tree: PyTree) -> PyTree:
        """NumPy copies of replicated arrays."""
        return jax.tree.map(np.array, tree)

    def broadcast(self, tree: PyTree) -> PyTree:
        """The leader's tree of NumPy arrays, on every process. The others may pass None."""
        if jax.process_count() == 1:
            return tree
        # The bytes travel only between the processes of this run, and are never stored.
        payload = np.frombuffer(pickle.dumps(tree if self.is_leader else None), np.uint8)
        size = int(multihost_utils.broadcast_one_to_all(np.uint32(payload.size)))
        payload = payload if self.is_leader else np.zeros(size, np.uint8)
        return pickle.loads(multihost_utils.broadcast_one_to_all(payload).astype(np.uint8).data)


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


def start_distributed(
    coordinator: str | None = None,
    n_processes: int | None = None,
    process_index: int | None = None,
) -> None:
    """Join the other processes of a run. Call it before anything else uses JAX.

    Give all three arguments, `coordinator` being the HOST:PORT at which process 0 will listen,
    or none, in which case JAX reads them from SLURM, Open MPI or the TPU pod.
    """
    options = _options(coordinator, n_processes, process_index)
    # JAX would otherwise swallow SIGTERM, and a scheduler could not ask the run to stop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other processes ({error}). Outside SLURM, Open MPI or a TPU pod, "
            "give each one --coordinator HOST:PORT, --processes and --process-index."
        ) from error
    if options:  # A scheduler's launch has already given each process its own.
        _claim_one_gpu_if_shared(options["process_id"], options["num_processes"])


def _claim_one_gpu_if_shared(index: int, n_processes: int) -> None:
    """Processes that see the same GPUs would each reserve most of the memory of every one."""
    from jax._src.distributed import global_state  # Nothing public speaks before the devices start.

    chosen = [jax.config.values["jax_cuda_visible_devices"], *map(os.environ.get, _GPU_VARIABLES)]
    own, client = repr([socket.gethostname(), *chosen]), global_state.client
    assert client is not None
    client.key_value_set(f"mmidax/gpus/{index}", own)
    seen = [
        client.blocking_key_value_get(f"mmidax/gpus/{i}", _PATIENCE_MS) for i in range(n_processes)
    ]
    if seen.count(own) > 1 and chosen[0] == "all":
        for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
            jax.config.update(name, str(seen[:index].count(own)))


def _options(coordinator: str | None, n_processes: int | None, index: int | None) -> dict[str, Any]:
    if coordinator is None and n_processes is None and index is None:
        return {}
    if coordinator is None or n_processes is None or index is None:
        raise InputError("Give all of --coordinator, --processes and --process-index, or none.")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"The coordinator must be written HOST:PORT, not {coordinator!r}.")
    if not 0 <= index < n_processes:
        raise InputError(
            f"There is no process {index} among {n_processes}. Number the processes from 0."
        )
    if index == 0:
        _refuse_unless_free(host, int(port))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator,  # The default listens on every interface.
        "num_processes": n_processes,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _refuse_unless_free(host: str, port: int) -> None:
    """JAX crashes where it cannot listen."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        raise InputError(
            f"Process 0 cannot listen at {host}:{port} ({error.strerror}). Give --coordinator "
            "an address of its own host, and a port that is free."
        ) from error


def enable_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has been given another.

    Call it after `start_distributed`. Several processes get no cache of this kind: their folders
    may differ, and one that misses would wait for the tuning that another has skipped.
    """
    if jax.config.values["jax_compilation_cache_dir"] or jax.distributed.is_initialized():
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jax.config.update("jax_compilation_cache_dir", str(cache / "mmidax" / "jax"))
    # A fit compiles many programs that each take less than JAX's threshold of one second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
