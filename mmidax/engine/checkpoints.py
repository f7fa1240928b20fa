"""Checkpoints that survive a kill at any moment. The only module that knows Orbax."""

import json
import logging
import os
import re
import shutil
import time
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from mmidax.engine.arrays import pack, unpack
from mmidax.engine.devices import is_key
from mmidax.engine.signals import HeldSignals
from mmidax.engine.step import TrainState
from mmidax.errors import InputError, TrainingError

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30.0


class _Contents(NamedTuple):
    state: dict[str, np.ndarray]
    """The leaves of the state, by their path in it."""
    extras: dict[str, np.ndarray]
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
        self.folder = None if folder is None else Path(folder).resolve()
        self.fingerprint = fingerprint
        self._signals = HeldSignals()
        self._saved_at = time.monotonic()
        self._newest: tuple[int, _Contents] | None = None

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

    def save(
        self, state: TrainState | None, extras: dict[str, np.ndarray], record: dict[str, Any]
    ) -> None:
        """Write a checkpoint, then delete all but it and the last sound one before it."""
        if self.folder is None:
            return
        previous = self._find_newest()
        number = _largest_of_processes(max(self._numbers(), default=0) + 1)
        contents = _Contents(_leaves_by_path(state), extras, record, self.fingerprint)
        parts = _encode(contents)
        try:
            self._orbax.save(self.folder / str(number), parts)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise TrainingError(
                f"Cannot write a checkpoint in {self.folder} ({_reason(error)}). Make room or fix "
                "the folder's permissions, then use --resume: earlier checkpoints are whole."
            ) from error
        self._newest = number, _decode(parts)
        self._delete_all_but({number, previous[0] if previous else number})
        self._saved_at = time.monotonic()
        if stop := _largest_of_processes(self._signals.received):
            logger.warning("Saved a checkpoint. Use --resume to go on from here.")
            self._signals.received = stop
            self._signals.release()

    def latest(self) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        """The extras and record of the newest sound checkpoint, or None before the first."""
        newest = self._find_newest()
        return None if newest is None else (newest[1].extras, newest[1].record)

    def restore(self, like: TrainState) -> TrainState:
        """The state that goes with `latest`, in the structure of `like`, for any devices."""
        newest = self._find_newest()
        saved = newest[1].state if newest else {}
        if _shapes(saved) != _shapes(_leaves_by_path(like)):
            raise InputError(
                f"{self.folder} holds no checkpoint of this model. Resume with the version of "
                "mmidax that began the run, or start again with --overwrite."
            )

        def fill(path: Any, leaf: Any) -> jax.Array:
            array = jax.device_put(saved[jax.tree_util.keystr(path)])
            if is_key(leaf):
                return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
            return array

        return jax.tree.map_with_path(fill, like)

    @cached_property
    def _orbax(self) -> Any:
        import orbax.checkpoint as ocp  # Slow to import, and a fit with no folder never needs it.

        return ocp.PyTreeCheckpointer()

    def _numbers(self) -> list[int]:
        """Finished checkpoints, newest first. Orbax gives one its bare number only when whole."""
        paths = [] if self.folder is None else self.folder.glob("*")
        return sorted((int(path.name) for path in paths if path.name.isdecimal()), reverse=True)

    def _find_newest(self) -> tuple[int, _Contents] | None:
        if self._newest is None and self.folder is not None and self._numbers():
            number, contents = self._read_newest(self.folder)
            if contents.fingerprint != self.fingerprint:
                raise InputError(
                    f"The checkpoints in {self.folder} were made with other data or settings. "
                    "Resume with the same input and settings, or start again with --overwrite."
                )
            self._newest = number, contents
        return self._newest

    def _read_newest(self, folder: Path) -> tuple[int, _Contents]:
        orbax = self._orbax
        for number in self._numbers():
            path = folder / str(number)
            try:
                return number, _decode(orbax.restore(path))
            except Exception as error:  # What Orbax raises depends on which file is damaged.
                logger.warning("Passing over the damaged checkpoint %s (%s).", path, _reason(error))
        raise InputError(
            f"Every checkpoint in {folder} is damaged. Restore the folder from a backup, or "
            "start again with --overwrite."
        )

    def _delete_all_but(self, keep: set[int]) -> None:
        if self.folder is not None and jax.process_index() == 0:
            for number in set(self._numbers()) - keep:
                shutil.rmtree(self.folder / str(number), ignore_errors=True)


def _encode(contents: _Contents) -> dict[str, np.ndarray]:
    """Two byte arrays and their checksums.

    Orbax refuses empty and string arrays, pays for each array it writes, and does not notice
    changed bytes; packing the arrays together answers all three.
    """
    arrays = pack({"state": contents.state, "extras": contents.extras})
    text = json.dumps({"record": contents.record, "fingerprint": contents.fingerprint}).encode()
    return {
        "arrays": np.frombuffer(arrays, np.uint8),
        "text": np.frombuffer(text, np.uint8),
        "checksums": np.array([zlib.crc32(arrays), zlib.crc32(text)], np.uint32),
    }


def _decode(parts: dict[str, np.ndarray]) -> _Contents:
    arrays, text = parts["arrays"].tobytes(), parts["text"].tobytes()
    if [zlib.crc32(arrays), zlib.crc32(text)] != parts["checksums"].tolist():
        raise ValueError("wrong checksum")
    return _Contents(**unpack(arrays), **json.loads(text))


def _leaves_by_path(state: TrainState | None) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path): np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _shapes(arrays: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _largest_of_processes(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def _reason(error: Exception) -> str:
    """The system's own words where TensorStore quotes them, or else the error's first line."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition("\n")[0].partition(" [")[0] or type(error).__name__
