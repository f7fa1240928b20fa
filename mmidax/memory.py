"""Refusing a fit that cannot fit in memory, before any work is done."""

import jax
import psutil

from mmidax.errors import InputError


def refuse_beyond_memory(needs: dict[str, float]) -> None:
    """`needs` holds the least bytes for each part of a fit, under the settings that shrink it."""
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    available = min(filter(None, [psutil.virtual_memory().total, *limits]))
    if (needed := sum(needs.values())) > available:
        raise InputError(
            f"These settings need at least {needed / 1e9:,.1f} GB of memory, and there are "
            f"{available / 1e9:,.1f} GB. Lower {max(needs, key=needs.__getitem__)}."
        )
