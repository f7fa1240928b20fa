"""A fit by either method, with or without a run folder, in one process or in several."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from mmidax.data.cells import Cells, open_cells
from mmidax.engine import Devices
from mmidax.errors import InputError
from mmidax.run import console
from mmidax.run.fingerprint import fingerprint
from mmidax.run.folder import RunFolder
from mmidax.run.method import Method, Model
from mmidax.run.together import together

logger = logging.getLogger(__name__)


def run_fit(
    method: Method[Model],
    data: Any,
    devices: Devices,
    *,
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    config: object,
    **reading: Any,
) -> Model:
    """Fit `data`, opened with `reading`. No file of theirs, nor `config`, is ever replaced."""
    if resume and overwrite:
        raise InputError("Give --resume or --overwrite, not both.")
    if (resume or overwrite) and out is None:
        raise InputError("resume and overwrite act on a run folder. Give it as out.")
    read = partial(open_cells, data, **reading)
    with ExitStack() as stack:
        if not console.logger.hasHandlers():
            stack.enter_context(console.logging_to_stderr())
        if not devices.is_leader:
            stack.enter_context(console.quiet())
        if out is None:
            return method.fit(read(), None)[0]
        folder = stack.enter_context(closing(RunFolder(out, resume=resume, overwrite=overwrite)))
        files = [data, config, *map(reading.get, ["genes", "exclude_genes", "obs"])]
        return _fit_into(folder, method, read, _paths(files), devices)


def given(**values: Any) -> dict[str, Any]:
    """The keywords that were not left at None."""
    return {name: value for name, value in values.items() if value is not None}


def _fit_into(
    folder: RunFolder,
    method: Method[Model],
    read: Callable[[], Cells],
    inputs: list[Path],
    devices: Devices,
) -> Model:
    """Fit the cells that `read` opens from the files `inputs`. Only the leader writes."""
    began, stamp, needed = console.command_began.get(time.monotonic()), "", True
    with together():
        if devices.is_leader:
            folder.check(inputs)
    with together():
        cells = read()
        method.check(cells)
    with together():
        if devices.is_leader:
            stamp = fingerprint(cells, method)
            needed = folder.begin(stamp)
    if not devices.broadcast(needed):
        logger.info("The run in %s is already finished.", folder.path)
        return method.load(folder.path)
    if any(path.name.isdecimal() for path in folder.checkpoints.iterdir()):
        logger.info("Resuming the run in %s.", folder.path)
    model, annotated = method.fit(cells, folder.checkpoints)
    with together():
        if devices.is_leader:
            from mmidax.run.results import write_results  # The report is slow to import.

            cells = method.comparable(model, cells)
            write_results(folder, model, annotated, cells, method.key, stamp, began)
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
