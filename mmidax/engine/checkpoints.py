"""Checkpoints that survive a kill at any moment. The only module that knows Orbax."""

import copy
import json
import logging
import os
import re
import time
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from flax.serialization import msgpack_restore, to_bytes
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.experimental import multihost_utils

from mmidax.engine.devices import is_key
from mmidax.engine.step import PyTree
from mmidax.errors import InputError, TrainingError, local_path
from mmidax.signals import HeldSignals

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30.0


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
        self._newest: dict[str, Any] = {}

    def __enter__(self) -> Self:
        if self.folder is not None:
            self._signals.hold()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop holding signals. Nothing is left to write, since `save` returns when it is done."""
        self._newest = {}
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
        # Orbax would sort the extras' keys, and refuse their empty arrays.
        notes = {"extras": extras, "record": json.dumps(record), "fingerprint": self.fingerprint}
        arrays = {"state": _as_dicts(state), "notes": np.frombuffer(to_bytes(notes), np.uint8)}
        stored = arrays | {"checksum": _checksum(arrays)}
        items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(stored))
        try:
            self._manager.save((self._manager.latest_step() or 0) + 1, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            vars(self).pop("_manager", None)  # It counts the failed checkpoint as made.
            raise TrainingError(
                f"Cannot write a checkpoint in {self.folder} ({_reason(error)}). Make room or fix "
                "the folder's permissions, then use --resume: earlier checkpoints are whole."
            ) from error
        self._newest, self._saved_at = arrays, time.monotonic()
        if stop := _largest_of_processes(self._signals.received):
            logger.warning("Saved a checkpoint. Use --resume to go on from here.")
            self._signals.received = stop
            self._signals.release()

    def latest(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The extras and record of the newest sound checkpoint, or None before the first."""
        if not self._newest:
            if self.folder is None or not self._manager.all_steps():
                return None
            self._newest = self._read_newest()
        notes = _notes(self._newest)
        return copy.deepcopy(notes["extras"]), json.loads(notes["record"])  # A copy is writable.

    def restore(self, like: PyTree) -> PyTree:
        """The state that goes with `latest`, in the structure of `like`, for any devices."""
        saved = self._newest["state"] if self.latest() else {}
        if jax.tree.map(np.shape, saved) != jax.tree.map(np.shape, _as_dicts(like)):
            raise InputError(
                f"{self.folder} holds no checkpoint of this model. Resume with the version of "
                "mmidax that began the run, or start again with --overwrite."
            )
        by_path = flatten_dict(saved)

        def fill(path: Any, leaf: Any) -> jax.Array:
            array = jax.device_put(by_path.get(_names(path), leaf))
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

    def _read_newest(self) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        numbers = sorted(self._manager.all_steps(), reverse=True)
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
        for i, number in enumerate(numbers):
            try:
                arrays = jax.tree.map(np.asarray, self._manager.restore(number, args=items).arrays)
                if arrays.pop("checksum") != _checksum(arrays):
                    raise ValueError("wrong checksum")
            except Exception as error:  # What Orbax raises depends on which file is damaged.
                path = f"{self.folder}/{number}"
                logger.warning("Passing over the damaged checkpoint %s (%s).", path, _reason(error))
                continue
            if _notes(arrays)["fingerprint"] != self.fingerprint:
                raise InputError(
                    f"The checkpoints in {self.folder} were made with other data or settings. "
                    "Resume with the same input and settings, or start again with --overwrite."
                )
            for damaged in numbers[:i]:
                self._manager.delete(damaged)
            return arrays
        raise InputError(
            f"Every checkpoint in {self.folder} is damaged, or from another version of mmidax. "
            "Restore the folder from a backup, or start again with --overwrite."
        )


def _notes(arrays: dict[str, Any]) -> dict[str, Any]:
    return msgpack_restore(arrays["notes"].tobytes())


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _as_dicts(state: PyTree) -> dict[str, Any]:
    """NumPy copies of the leaves that are not empty, to be read without the state's classes."""
    leaves = {
        _names(path): np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
        if np.size(leaf)
    }
    return unflatten_dict(leaves)


def _checksum(arrays: dict[str, Any]) -> int:
    """Orbax does not notice changed bytes."""
    return zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(arrays)))


def _largest_of_processes(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def _reason(error: Exception) -> str:
    """The system's own words where TensorStore quotes them, or else the error's first line."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition("\n")[0].partition(" [")[0] or type(error).__name__
