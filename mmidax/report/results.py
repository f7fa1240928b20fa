"""The files of a finished run."""

import json
import logging
import math
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData, read_h5ad

from mmidax import analysis
from mmidax.data.cells import Cells
from mmidax.data.formats import reading
from mmidax.data.write import replacing, write_csv, write_h5ad
from mmidax.engine import timed
from mmidax.errors import InputError, MmidaxError
from mmidax.report.page import write_report
from mmidax.report.summaries import summaries
from mmidax.run.folder import CELLS, REPORT, SUMMARY, RunFolder, modified_at
from mmidax.run.model import FittedModel

logger = logging.getLogger(__name__)


def write_results(
    folder: RunFolder,
    model: FittedModel,
    annotated: AnnData,
    cells: Cells | None,
    facts: dict[str, Any],
    began: float,
) -> None:
    """Write every file and then put them in place. Only the report may fail and leave a run.

    Without `cells`, the markers are those that `annotated` holds.
    """
    staging, key = folder.staging, model.KEY
    model.save(staging / "model", overwrite=True)
    logger.info("Finding marker genes")
    with timed("Finding marker genes"):
        markers = (
            annotated.uns[key]["markers"] if cells is None else _add_markers(annotated, cells, key)
        )
    failure = _draw_report(staging / REPORT, model, annotated, markers, cells)
    write_h5ad(annotated, staging / CELLS)
    write_csv(_cell_table(annotated, key, model.COLUMNS), staging / "cells.csv")
    write_csv(markers, staging / "markers.csv", index=False)
    _write_summary(staging / SUMMARY, model, facts, time.monotonic() - began)
    folder.publish()
    if failure is not None:
        raise MmidaxError(
            f"The model and tables are saved in {folder.path}, but the report failed "
            f"({failure!r}). Try again with: mmidax report {folder.path}"
        ) from failure


def _draw_report(
    path: Path, model: FittedModel, annotated: AnnData, markers: pd.DataFrame, cells: Cells | None
) -> Exception | None:
    """Returns what went wrong, since no fault in a picture is worth a finished fit."""
    logger.info("Drawing the report")
    try:
        with timed("Drawing the report"):
            annotated.uns[model.KEY] = summaries(annotated, markers, cells, model, model.KEY)
            write_report(path, annotated, markers, model=model, key=model.KEY)
    except Exception as error:
        return error
    return None


def read_results(run: Path) -> tuple[AnnData, pd.DataFrame, str]:
    """The annotated cells of a finished run, their markers, and the prefix of its results."""
    if not (run / CELLS).exists():
        raise InputError(f"{run} holds no {CELLS}. Give the --out folder of a finished fit.")
    with reading(str(run / CELLS)):
        annotated = read_h5ad(run / CELLS)
        key = "inclust" if "inclust" in annotated.uns else "mmidax"
        markers = annotated.uns[key]["markers"]
    return annotated, markers.astype(dict.fromkeys(markers.select_dtypes("category"), object)), key


def fitted_input(run: Path) -> tuple[list[Path], dict[str, Any]]:
    """The files that a run was fitted on and how they were read, if they are as they were."""
    summary = json.loads((run / SUMMARY).read_bytes()) if (run / SUMMARY).exists() else {}
    origin = summary.get("input", {"files": {}, "reading": {}})
    for name, then in origin["files"].items():
        if modified_at(Path(name)) != then:
            logger.warning("The fit's input %s has changed or moved. Give it with --input.", name)
            return [], {}
    return list(map(Path, origin["files"])), origin["reading"]


def _add_markers(annotated: AnnData, cells: Cells, key: str) -> pd.DataFrame:
    record, types = annotated.uns[key], annotated.obs[f"{key}_type"]
    nearest = record["types"].set_index("type").get("nearest")
    record["markers"] = analysis.markers(cells, types, nearest=nearest)
    return record["markers"]


def _cell_table(annotated: AnnData, key: str, columns: tuple[str, ...]) -> pd.DataFrame:
    table = annotated.obs.filter(
        [f"{key}_{column}" for column in columns]
    )  # Older runs have fewer.
    states = {
        f"{name.removeprefix('X_')}_{number}": column
        for name, values in annotated.obsm.items()
        if name.startswith(f"X_{key}_state")
        for number, column in enumerate(values.T, 1)
    }
    return table.assign(**states).rename_axis("cell")


def _write_summary(path: Path, model: FittedModel, facts: dict[str, Any], seconds: float) -> None:
    summary = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in model.summary.items()
    }
    summary["seconds"] = round(seconds, 1)
    summary |= facts | {"mmidax_version": version("mmidax")}
    summary["stage_seconds"] = {name: round(x, 2) for name, x in facts["stage_seconds"].items()}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", "utf-8")
