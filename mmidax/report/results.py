"""The files of a finished run."""

import json
import logging
import math
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad

from mmidax import analysis
from mmidax.data.cells import BARCODE, Cells, by_barcode, file_column
from mmidax.data.formats import reading
from mmidax.data.write import replacing, write_csv, write_h5ad
from mmidax.engine import timed
from mmidax.errors import InputError, MmidaxError
from mmidax.mmidas.model import Model
from mmidax.report.page import write_report
from mmidax.report.summaries import has_programmes, summaries
from mmidax.run.folder import (
    CELL_TABLE,
    CELLS,
    MARKER_TABLE,
    PROGRAMME_TABLE,
    REPORT,
    SUMMARY,
    TABLES,
    RunFolder,
)
from mmidax.run.model import FittedModel
from mmidax.run.tables import file_hash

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

    `cells` are in the order of `annotated`. Without them, its own markers are kept.
    """
    staging, key, record = folder.staging, model.KEY, annotated.uns[model.KEY]
    model.save(staging / "model", overwrite=True)
    annotated.obs = _with_unique_names(annotated.obs)
    cells = cells and replace(cells, obs=annotated.obs)
    logger.info("Finding marker genes")
    with timed("Finding marker genes"):
        if cells is not None:
            types = annotated.obs[f"{key}_type"]
            nearest = model.types.set_index("type").get("nearest")
            record["markers"] = analysis.markers(cells, types, nearest=nearest)
    markers = record["markers"]
    if isinstance(model, Model):
        programmes = model.programme_table(only_supported=True)
        write_csv(programmes, staging / PROGRAMME_TABLE, index=False)
        if has_programmes(model) or len(programmes):
            record["programmes"] = programmes
    failure = _draw_report(staging / REPORT, model, annotated, markers, cells)
    annotated.X = np.zeros(annotated.shape, np.float32)  # No genes, but CELLxGENE needs an X.
    write_h5ad(annotated, staging / CELLS)
    write_csv(_cell_table(annotated, key, model.COLUMNS), staging / CELL_TABLE)
    write_csv(markers, staging / MARKER_TABLE, index=False)
    tables = [staging / name for name in TABLES]
    facts = facts | {"tables": {path.name: file_hash(path) for path in tables if path.exists()}}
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
        markers = annotated.uns[key].get("markers")
    if markers is None:
        raise InputError(f"{run} holds mapped cells. Give the --out folder of a finished fit.")
    return annotated, markers.astype(dict.fromkeys(markers.select_dtypes("category"), object)), key


def _with_unique_names(obs: pd.DataFrame) -> pd.DataFrame:
    """R and CELLxGENE need them. No cell keeps a name that recurs, or a join could take it."""
    names = obs.index
    while not names.is_unique:
        numbers = pd.Series(0, names).groupby(level=0, sort=False).cumcount().to_numpy() + 1
        names = names.where(~names.duplicated(keep=False), names + "#" + numbers.astype(str))
    if names is obs.index:
        return obs
    logger.info("Some barcodes recur, so the run's tables number them, as in 'BARCODE#2'.")
    return obs.assign(**{BARCODE: obs.index}).set_axis(names.rename(None))


def _cell_table(annotated: AnnData, key: str, columns: tuple[str, ...]) -> pd.DataFrame:
    # Older runs have fewer columns.
    table = annotated.obs.filter([f"{key}_{column}" for column in columns])
    states = {
        f"{name.removeprefix('X_')}_{number}": column
        for name, values in annotated.obsm.items()
        if name.startswith(f"X_{key}_state")
        for number, column in enumerate(values.T, 1)
    }
    origin = {"file": file_column(annotated.obs), "barcode": by_barcode(annotated.obs).index}
    return table.assign(**states, **origin).rename_axis("cell")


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
