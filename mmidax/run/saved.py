"""Models on disk: `model.json` and `arrays.npz`, with a format version and no pickle."""

import json
import zipfile
import zlib
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from flax.traverse_util import empty_node, flatten_dict, unflatten_dict

from mmidax.data.write import replacing
from mmidax.errors import InputError
from mmidax.run.migration import migrate

FORMAT = 3

_LOADERS = {"mmidas": "mmidax.load", "inclust": "mmidax.inclust.load"}
_EMPTY = "/%"  # Ends the path of an empty dict. No quoted key is a bare percent sign.


def write_model(
    folder: Path, kind: str, description: dict[str, Any], arrays: dict[str, Any], overwrite: bool
) -> None:
    """Write plain values and nested dicts of arrays. `kind` names the method."""
    if (folder / "model.json").exists() and not overwrite:
        raise InputError(f"{folder} holds a model. Choose another folder, or pass overwrite=True.")
    described, packed = {"format": FORMAT, "kind": kind, **description}, pack(arrays)
    text = json.dumps(described | {"checksum": _checksum(described, packed)})
    with replacing(folder / "model.json") as first, replacing(folder / "arrays.npz") as second:
        first.write_text(text, encoding="utf-8")
        second.write_bytes(packed)


def read_model(folder: str | Path, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The description, with its "kind", and the arrays of a saved model or a run folder's."""
    folder = _model_folder(folder)
    description = _description(folder)
    found = description["kind"]
    if description["format"] > FORMAT or found not in _LOADERS:
        raise InputError(
            f"{folder} holds a model of kind {found!r} in format {description['format']}, "
            "newer than this mmidax reads. Upgrade mmidax."
        )
    if kind != found:
        raise InputError(
            f"{folder} holds a model of kind {found!r}, not {kind!r}. Use {_LOADERS[found]}."
        )
    arrays, checksum = load_arrays(folder / "arrays.npz"), description.pop("checksum", None)
    if checksum not in (None, _checksum(description, (folder / "arrays.npz").read_bytes())):
        raise InputError(
            f"The model in {folder} is damaged: model.json has been changed, or arrays.npz is "
            "another model's. Copy both again from where they were saved."
        )
    migrate(description, arrays)
    return description, arrays


def model_kind(folder: str | Path) -> str:
    """The method that a saved model is of."""
    return _description(_model_folder(folder))["kind"]


def _model_folder(folder: str | Path) -> Path:
    folder = Path(folder).expanduser()
    return folder / "model" if (folder / "model" / "model.json").exists() else folder


def _checksum(description: dict[str, Any], arrays: bytes) -> int:
    return zlib.crc32(arrays, zlib.crc32(json.dumps(description).encode()))


def _description(folder: Path) -> dict[str, Any]:
    try:
        description = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        return description | {
            "format": int(description["format"]),
            "kind": str(description["kind"]),
        }
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{folder} holds no model. Give the folder of a finished run, or one from model.save."
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / 'model.json'} is damaged ({error}). Use another copy."
        ) from None


def pack(tree: dict[str, Any]) -> bytes:
    """The bytes of an .npz file whose names are the paths through `tree`."""
    with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
        for path, value in flatten_dict(tree, keep_empty_nodes=True).items():
            name = "/".join(quote(key, safe="") for key in path) + _EMPTY * (value is empty_node)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, [] if value is empty_node else value, allow_pickle=False)
    return buffer.getvalue()


def load_arrays(path: str | Path) -> dict[str, Any]:
    """Read a file of what `pack` gave, as NumPy arrays. NumPy refuses a pickle."""
    flat = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                name, array = member.removesuffix(".npy"), np.load(BytesIO(archive.read(member)))
                keys = tuple(map(unquote, name.removesuffix(_EMPTY).split("/")))
                flat[keys] = empty_node if name.endswith(_EMPTY) else array
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is missing or damaged ({error}). Copy it again from where it was saved."
        ) from error
    return unflatten_dict(flat)
