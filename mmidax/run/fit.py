"""A fit by either method, with or without a run folder, in one process or in several."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

from anndata import AnnData

from mmidax.data.cells import Cells, open_cells
from mmidax.data.genes import GeneList
from mmidax.data.scale import Scale
from mmidax.data.stored import Orientation
from mmidax.engine import Devices, timed, timing_stages
from mmidax.run import console
from mmidax.run.collector import few_full_collections
from mmidax.run.folder import RunFolder
from mmidax.run.inputs import fingerprint, input_paths, input_record
from mmidax.run.model import FittedModel
from mmidax.run.processes import synchronised

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=FittedModel)


@dataclass(frozen=True)
class Method(Generic[Model]):
    """A method with its settings and columns chosen, waiting for cells."""

    model: type[Model]
    choices: dict[str, Any]
    """The settings and the names of the columns, as plain values."""
    check: Callable[[Cells], bytes]
    """Refuses at once what `fit` would, so that no earlier run is touched for it. Returns what the
    fit reads of the cells besides their expression."""
    fit: Callable[[Cells, Path | None], tuple[Model, AnnData]]
    """From cells and a folder for checkpoints to the model and its results for those cells."""
    comparable: Callable[[Model, Cells], Cells] = lambda _, cells: cells
    """The values in which the types' markers are looked for."""
    reads_panels: bool = False
    """Whether NaN may mark the genes that a whole group of cells lacks."""
    parts: dict[str, Any] = field(default_factory=dict)
    """The user's code, which a saved model is opened with."""


class ReadOptions(TypedDict, total=False):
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
    reading: ReadOptions,
    devices: Devices,
    folder: RunFolder | None,
    config: object,
    write_results: WriteResults,
) -> Model:
    """Fit `data`, opened with `reading`. No file of theirs, nor `config`, is ever replaced."""
    if unknown := [name for name in reading if name not in ReadOptions.__annotations__]:
        raise TypeError(f"fit() got an unexpected keyword argument {unknown[0]!r}")
    read = partial(open_cells, data, panels=method.reads_panels, distinct=True, **reading)
    with few_full_collections(), ExitStack() as stack:
        if not console.logger.hasHandlers():
            stack.enter_context(console.logging_to_stderr())
        if not devices.is_leader:
            stack.enter_context(console.quiet())
        logger.info("Running on %s.", devices)
        if folder is None:
            return method.fit(read(), None)[0]
        stack.enter_context(closing(folder))
        began, stamp, needed = console.command_began.get(time.monotonic()), "", True
        facts: dict[str, Any] = {"platform": devices.platform, "device_kind": devices.kind}
        facts["stage_seconds"] = stack.enter_context(timing_stages())
        facts |= input_record(data, reading, folder.path)
        with synchronised():
            if devices.is_leader:  # It alone touches the folder.
                lists = map(reading.get, ["genes", "exclude_genes", "obs"])
                folder.check(input_paths([data, config, *lists]))
        with synchronised(), timed("Reading"):
            cells = read()
            annotations = method.check(cells)
        with synchronised(), timed("Reading"):
            if devices.is_leader:
                stamp = fingerprint(cells, [method.model.KEY, method.choices], annotations)
                needed = folder.begin(stamp)
        if not devices.broadcast(needed):
            logger.info("The run in %s is already finished.", folder.path)
            return method.model.load(folder.path, **method.parts)
        if any(path.name.isdecimal() for path in folder.checkpoints.iterdir()):
            logger.info("Resuming the run in %s.", folder.path)
        model, annotated = method.fit(cells, folder.checkpoints)
        with synchronised():
            if devices.is_leader:
                facts["fingerprint"], cells = stamp, method.comparable(model, cells)
                write_results(folder, model, annotated, cells, facts, began)
        return model
