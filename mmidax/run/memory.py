"""Refuse settings that cannot fit in the memory that this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from mmidax.errors import InputError


def refuse_beyond_memory(needs: dict[str, float]) -> None:
    """`needs` holds the least bytes for each part of a fit, under the settings that shrink it."""
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    available = min(filter(None, [psutil.virtual_memory().total, *_cgroup_limits(), *limits]))
    if (needed := sum(needs.values())) > available:
        raise InputError(
            f"These settings need at least {needed / 1e9:,.1f} GB of memory, and there are "
            f"{available / 1e9:,.1f} GB. Lower {max(needs, key=needs.__getitem__)}."
        )


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The bytes that a container or SLURM allows this process's control groups, on Linux."""
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Versions 1 and 2.
        for file in (mount / controllers / folder / name for folder in (own, *own.parents)):
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
