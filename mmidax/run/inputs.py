"""What a run remembers of its input: a fingerprint of the contents, and where the files are."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmidax.data.cells import Cells
from mmidax.run.folder import read_summary


def fingerprint(cells: Cells, choices: object, annotations: bytes) -> str:
    """A hash of every value, name, label and setting, whatever format the cells came in."""
    digest = hashlib.sha256(json.dumps([choices, list(map(str, cells.obs.index))]).encode())
    digest.update(annotations)
    for name, modality in cells.modalities.items():
        digest.update(json.dumps([name, modality.counts.scale, *modality.features]).encode())
        digest.update(modality.checksums.astype("<i8").tobytes())
    return digest.hexdigest()


def input_paths(arguments: Iterable[Any]) -> list[Path]:
    """The paths that these arguments may be read from, including that of a backed AnnData."""
    paths = []
    for each in arguments:
        if isinstance(each, list | tuple):
            paths += input_paths(each)
        elif isinstance(path := getattr(each, "filename", each), str | Path):
            paths.append(Path(path).expanduser())
    return paths


def input_record(data: Any, reading: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """For the summary: how to read the same cells with all their genes, if they are in files."""
    sources = data if isinstance(data, list | tuple) else [data]
    if not sources or not all(isinstance(each, str | Path) for each in sources):
        return {}
    others = ("genes", "exclude_genes", "obs")
    options = {name: value for name, value in reading.items() if value and name not in others}
    files = [_shortened(path, run) for path in input_paths(sources)]
    return {"input": {"files": files, "reading": options}}


def recorded_input(run: Path) -> tuple[list[Path], dict[str, Any]]:
    """The files that a run was fitted on, or where they were last seen, and how they were read."""
    record = read_summary(run).get("input", {"files": [], "reading": {}})
    return [_found(name, run) for name in record["files"]], record["reading"]


def _shortened(path: Path, run: Path) -> str:
    """Runs are shared, so they name no folder that the user did not, nor the user's home."""
    whole, home = path.parent.resolve() / path.name, Path.home().resolve()
    if not path.is_absolute() and whole.drive == run.resolve().drive:
        return Path(os.path.relpath(whole, run.resolve())).as_posix()
    return f"~/{whole.relative_to(home).as_posix()}" if whole.is_relative_to(home) else str(whole)


def _found(name: str, run: Path) -> Path:
    """From the run, or if that has moved from the current folder. The contents are checked."""
    if (path := Path(name).expanduser()).is_absolute():
        return path
    beside = Path(os.path.relpath(run.resolve() / path))
    here = Path(*(part for part in path.parts if part != ".."))
    return here if here.exists() and not beside.exists() else beside
