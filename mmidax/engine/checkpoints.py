"""Checkpoints that survive a kill at any moment. The only module that knows Orbax."""

import json
import logging
import os
import re
import time
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.experimental import multihost_utils

from mmidax.engine.devices import is_key
from mmidax.engine.step import PyTree
from mmidax.errors import InputError, TrainingError, local_path
from mmidax.signals import HeldSignals

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30.0


class _Contents(NamedTuple):
    state: dict[str, Any]
    """The state's arrays, in nested dicts."""
    extras: dict[str, Any]
    record: dict[str, Any]
    fingerprint: str


class Checkpoints:
    """The two newest checkpoints of one fit, in numbered subfolders of `folder`.

    `fingerprint` stands for the fit's data and settings. With no folder nothing is saved. All
    processes of a run make the same calls, on a folder that they all see.

    Inside a `with` block, Ctrl-C or SIGTERM makes `due` true and takes effect after the next
    `save`, so that stopping loses no work.
    """

    def __init__(self, folder: str | Path | None, fingerprint: str) -> None:
        self.folder = None if folder is None else local_path(folder).resolve()
        self.fingerprint = fingerprint
        self._signals = HeldSignals()
        self._saved_at = time.monotonic()
        self._newest: _Contents | None = None

    def __enter__(self) -> Self:
        if self.folder is not None:
            self._signals.hold()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop holding signals. Nothing is left to write, since `save` returns when it is done."""
        self._newest = None
        self._signals.release()

    def due(self) -> bool:
        """Whether it is time to save. Every process gets the same answer."""
        if self.folder is None:
            return False
        late = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES
        return bool(_largest_of_processes(late or self._signals.received))

    def save(self, state: PyTree, extras: dict[str, Any], record: dict[str, Any]) -> None:
        """Write any pytree or None, nested dicts of numeric arrays, and a record for JSON."""
        if self.folder is None:
            return
        import orbax.checkpoint as ocp

        self.latest()  # Refuses another fit's folder, and deletes what is damaged.
        arrays = {"state": _as_dicts(state), "extras": jax.tree.map(np.array, extras)}
        notes = json.loads(json.dumps({"record": record, "fingerprint": self.fingerprint}))
        stored, layout = _without_empty(arrays)
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(stored | {"checksum": _checksum(arrays, notes)}),
            notes=ocp.args.JsonSave(notes | {"empty": layout}),
        )
        try:
            self._manager.save((self._manager.latest_step() or 0) + 1, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            vars(self).pop("_manager", None)  # It counts the failed checkpoint as made.
            raise TrainingError(
                f"Cannot write a checkpoint in {self.folder} ({_reason(error)}). Make room or fix "
                "the folder's permissions, then use --resume: earlier checkpoints are whole."
            ) from error
        self._newest, self._saved_at = _Contents(**arrays, **notes), time.monotonic()
        if stop := _largest_of_processes(self._signals.received):
            logger.warning("Saved a checkpoint. Use --resume to go on from here.")
            self._signals.received = stop
            self._signals.release()

    def latest(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The extras and record of the newest sound checkpoint, or None before the first."""
        if self._newest is None and self.folder is not None and self._manager.all_steps():
            self._newest = self._read_newest()
        return None if self._newest is None else (self._newest.extras, self._newest.record)

    def restore(self, like: PyTree) -> PyTree:
        """The state that goes with `latest`, in the structure of `like`, for any devices."""
        saved = self._newest.state if self.latest() and self._newest else {}
        if jax.tree.map(np.shape, saved) != jax.tree.map(np.shape, _as_dicts(like)):
            raise InputError(
                f"{self.folder} holds no checkpoint of this model. Resume with the version of "
                "mmidax that began the run, or start again with --overwrite."
            )
        by_path = flatten_dict(saved)

        def fill(path: Any, leaf: Any) -> jax.Array:
            array = jax.device_put(by_path[_names(path)])
            if is_key(leaf):
                return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
            return array

        return jax.tree.map_with_path(fill, like)

    @cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp  # Slow to import, and a fit with no folder never needs it.

        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        return ocp.CheckpointManager(self.folder, options=options)

    def _read_newest(self) -> _Contents:
        numbers = sorted(self._manager.all_steps(), reverse=True)
        for i, number in enumerate(numbers):
            try:
                contents = self._read(number)
            except Exception as error:  # What Orbax raises depends on which file is damaged.
                path = f"{self.folder}/{number}"
                logger.warning("Passing over the damaged checkpoint %s (%s).", path, _reason(error))
                continue
            if contents.fingerprint != self.fingerprint:
                raise InputError(
                    f"The checkpoints in {self.folder} were made with other data or settings. "
                    "Resume with the same input and settings, or start again with --overwrite."
                )
            for damaged in numbers[:i]:
                self._manager.delete(damaged)
            return contents
        raise InputError(
            f"Every checkpoint in {self.folder} is damaged, or from another version of mmidax. "
            "Restore the folder from a backup, or start again with --overwrite."
        )

    def _read(self, number: int) -> _Contents:
        import orbax.checkpoint as ocp

        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), notes=ocp.args.JsonRestore())
        read = self._manager.restore(number, args=items)
        checksum, notes = read.arrays.pop("checksum"), read.notes
        flat = flatten_dict(jax.tree.map(np.asarray, read.arrays), keep_empty_nodes=True)
        flat |= {tuple(path): np.empty(shape, dtype) for path, shape, dtype in notes.pop("empty")}
        arrays = unflatten_dict(flat)
        if _checksum(arrays, notes) != checksum:
            raise ValueError("wrong checksum")
        return _Contents(**arrays, **notes)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _as_dicts(state: PyTree) -> dict[str, Any]:
    """NumPy copies of the leaves, which can be read back without the state's classes or devices."""
    leaves = {
        _names(path): np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    }
    return unflatten_dict(leaves)


def _without_empty(arrays: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Orbax refuses an array without elements, so the path, shape and type of each are noted."""
    leaves = jax.tree.leaves_with_path(arrays)
    empty = [(_names(path), x.shape, x.dtype.str) for path, x in leaves if not x.size]
    return jax.tree.map(lambda x: x if x.size else None, arrays), empty


def _checksum(arrays: dict[str, Any], notes: dict[str, Any]) -> int:
    """Orbax does not notice changed bytes."""
    total = zlib.crc32(json.dumps(notes, sort_keys=True).encode())
    for leaf in jax.tree.leaves(arrays):
        total = zlib.crc32(leaf.tobytes(), total)
    return total


def _largest_of_processes(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def _reason(error: Exception) -> str:
    """The system's own words where TensorStore quotes them, or else the error's first line."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition("\n")[0].partition(" [")[0] or type(error).__name__
