"""Settings for the whole process, which a program opts into before its first computation."""

import os
from pathlib import Path
from typing import Any

import jax

from mmidax.errors import InputError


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
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator,  # The default listens on every interface.
        "num_processes": n_processes,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def enable_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has been given another."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jax.config.update("jax_compilation_cache_dir", str(cache / "mmidax" / "jax"))
    # A fit compiles many programs that each take less than JAX's threshold of one second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
