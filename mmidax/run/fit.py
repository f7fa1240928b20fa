"""A fit by either method, with or without a run folder, in one process or in several."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

import jax
import numpy as np
import psutil
from anndata import AnnData
from jax.experimental import multihost_utils

from mmidax.data.cells import Cells, Orientation, open_cells
from mmidax.data.genes import GeneList
from mmidax.data.scale import Scale
from mmidax.engine import Devices, timed, timing_stages
from mmidax.errors import InputError, MmidaxError, StoppedTogether
from mmidax.run import console
from mmidax.run.folder import RunFolder, modified_at
from mmidax.run.model import FittedModel

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=FittedModel)


@dataclass(frozen=True)
class Method(Generic[Model]):
    """A method with its settings and columns chosen, waiting for cells."""

    model: type[Model]
    choices: dict[str, Any]
    """The settings and the names of the columns, as plain values."""
    annotations: Callable[[Cells], bytes]
    """What the fit reads of the cells besides their expression."""
    check: Callable[[Cells], object]
    """Refuses at once what `fit` would, so that no earlier run is touched for it."""
    fit: Callable[[Cells, Path | None], tuple[Model, AnnData]]
    """From cells and a folder for checkpoints to the model and its results for those cells."""
    comparable: Callable[[Model, Cells], Cells] = lambda _, cells: cells
    """The values in which the types' markers are looked for."""
    reads_panels: bool = False
    """Whether NaN may mark the genes that a whole group of cells lacks."""
    parts: dict[str, Any] = field(default_factory=dict)
    """The user's code, which a saved model is opened with."""


class Reading(TypedDict, total=False):
    """How a fit reads its input. `mmidax.fit` describes each."""

    layer: str | None
    scale: Scale | None
    genes: GeneList | None
    exclude_genes: GeneList | None
    obs: Any
    orientation: Orientation | None
    genome: str | None


WriteResults = Callable[[RunFolder, FittedModel, AnnData, Cells, dict[str, Any], float], None]
"""Takes the folder, the model, its results, the cells, facts for the summary and the first time."""


def run_fit(
    method: Method[Model],
    data: Any,
    devices: Devices,
    write_results: WriteResults,
    *,
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    config: object,
    reading: Reading,
) -> Model:
    """Fit `data`, opened with `reading`. No file of theirs, nor `config`, is ever replaced."""
    if unknown := [name for name in reading if name not in Reading.__annotations__]:
        raise TypeError(f"fit() got an unexpected keyword argument {unknown[0]!r}")
    if resume and overwrite:
        raise InputError("Give --resume or --overwrite, not both.")
    if (resume or overwrite) and out is None:
        raise InputError("resume and overwrite act on a run folder. Give it as out.")
    read = partial(open_cells, data, panels=method.reads_panels, distinct=True, **reading)
    with ExitStack() as stack:
        if not console.logger.hasHandlers():
            stack.enter_context(console.logging_to_stderr())
        if not devices.is_leader:
            stack.enter_context(console.quiet())
        logger.info("Running on %s.", devices)
        if out is None:
            return method.fit(read(), None)[0]
        folder = stack.enter_context(closing(RunFolder(out, resume=resume, overwrite=overwrite)))
        files = [data, config, *map(reading.get, ["genes", "exclude_genes", "obs"])]
        seconds = stack.enter_context(timing_stages())
        facts = {"stage_seconds": seconds} | origin(data, reading)
        return _fit_into(folder, method, read, _paths(files), devices, write_results, facts)


def origin(data: Any, reading: Mapping[str, Any]) -> dict[str, Any]:
    """How a later report can read the same cells with all their genes, if they are in files."""
    sources = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(each, str | Path) for each in sources):
        return {}
    others = ("genes", "exclude_genes", "obs")
    options = {name: value for name, value in reading.items() if value and name not in others}
    modified = {str(path.resolve()): modified_at(path) for path in _paths(sources)}
    return {"input": {"files": modified, "reading": options}}


def _fit_into(
    folder: RunFolder,
    method: Method[Model],
    read: Callable[[], Cells],
    inputs: list[Path],
    devices: Devices,
    write_results: WriteResults,
    facts: dict[str, Any],
) -> Model:
    """Fit the cells that `read` opens from the files `inputs`. Only the leader writes."""
    began, stamp, needed = console.command_began.get(time.monotonic()), "", True
    with synchronised():
        if devices.is_leader:
            folder.check(inputs)
    with synchronised(), timed("Reading"):
        cells = read()
        method.check(cells)
    with synchronised(), timed("Reading"):
        if devices.is_leader:
            stamp = fingerprint(cells, method)
            needed = folder.begin(stamp)
    if not devices.broadcast(needed):
        logger.info("The run in %s is already finished.", folder.path)
        return method.model.load(folder.path, **method.parts)
    if any(path.name.isdecimal() for path in folder.checkpoints.iterdir()):
        logger.info("Resuming the run in %s.", folder.path)
    model, annotated = method.fit(cells, folder.checkpoints)
    with synchronised():
        if devices.is_leader:
            cells = method.comparable(model, cells)
            facts = {"platform": devices.platform, "device_kind": devices.kind} | facts
            facts["fingerprint"] = stamp
            write_results(folder, model, annotated, cells, facts, began)
    return model


def _paths(arguments: Iterable[Any]) -> list[Path]:
    """The paths that these arguments may be read from, including that of a backed AnnData."""
    paths = []
    for each in arguments:
        if isinstance(each, list | tuple):
            paths += _paths(each)
        elif isinstance(path := getattr(each, "filename", each), str | Path):
            paths.append(Path(path).expanduser())
    return paths


def fingerprint(cells: Cells, method: Method) -> str:
    """A hash of every value, name, label and setting, whatever format the cells came in."""
    digest = hashlib.sha256(json.dumps([method.model.KEY, method.choices]).encode())
    digest.update(json.dumps(list(map(str, cells.obs.index))).encode())
    digest.update(method.annotations(cells))
    for name, modality in cells.modalities.items():
        counts = modality.counts
        digest.update(json.dumps([name, counts.scale, *modality.features]).encode())
        for _, block in counts.blocks():
            digest.update(block.data.data)
            digest.update(block.indices.astype(np.int32, copy=False).data)
            digest.update(block.indptr.astype(np.int64).tobytes())
    return digest.hexdigest()


@contextmanager
def synchronised() -> Iterator[None]:
    """If the block is refused in one process, it is in all. It must not use other processes."""
    if jax.process_count() == 1:
        yield
        return
    refusal = None
    try:
        yield
    except (MmidaxError, OSError) as error:
        refusal = error
    message = ("" if refusal is None else str(refusal) or repr(refusal)).encode()
    lengths = multihost_utils.process_allgather(np.int32(len(message)))
    if lengths.any():
        first = int(np.flatnonzero(lengths)[0])
        padded = np.frombuffer(message.ljust(lengths.max()), np.uint8)
        text = multihost_utils.process_allgather(padded)[first].tobytes().decode().strip()
        raise StoppedTogether(f"In process {first}: {text}" if first else text) from refusal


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
