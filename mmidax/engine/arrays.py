"""Nested dicts of arrays to and from one .npz file, with no pickle."""

import zipfile
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from mmidax.errors import InputError

_EMPTY = "%"  # Stands inside an empty dict. No quoted key is a bare percent sign.


def load_arrays(path: str | Path) -> dict[str, Any]:
    """Read a file of what `pack` gave, as NumPy arrays."""
    try:
        return unpack(Path(path).read_bytes())
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is missing or damaged ({error}). Copy it again from where it was saved."
        ) from error


def pack(tree: Mapping[str, Any]) -> bytes:
    """The bytes of an .npz file whose names are the paths through `tree`."""
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in _flatten(tree, ""):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, Any]:
    """The inverse of `pack`."""
    tree: dict[str, Any] = {}
    with zipfile.ZipFile(BytesIO(data)) as archive:
        for name in archive.namelist():
            *parents, last = name.removesuffix(".npy").split("/")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(unquote(parent), {})
            if last != _EMPTY:
                branch[unquote(last)] = np.load(BytesIO(archive.read(name)), allow_pickle=False)
    return tree


def _flatten(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    if not tree:
        yield prefix + _EMPTY, np.empty(0)
    for key, value in tree.items():
        name = prefix + quote(key, safe="")
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{name}/")
        else:
            yield name, np.asarray(value)
