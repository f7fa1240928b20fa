"""Errors that a user can act on. The command line prints them without a traceback."""

import re
from pathlib import Path


class MmidaxError(Exception):
    """A failure whose message names the cause and the remedy."""


class InputError(MmidaxError, ValueError):
    """The data, settings or output folder cannot be used as given."""


class TrainingError(MmidaxError, RuntimeError):
    """Training cannot go on."""


class StoppedTogether(MmidaxError):
    """One process of several could not go on, and all of them raise this with its message."""


def local_path(path: str | Path) -> Path:
    """A path to write to. `Path` alone would take gs://bucket for a local folder named gs:."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:(/|$)", Path(path).as_posix()):
        raise InputError(
            f"Cannot write to the URL {re.sub(':/*', '://', str(path), count=1)}. Give a local "
            "path, such as the folder where the bucket is mounted."
        )
    return Path(path).expanduser()
