"""The expression and the metadata of a finished run's cells, for `report` and `edit`."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mmidax.data.cells import BARCODE, CHECKSUM, Cells, by_barcode
from mmidax.data.matching import locate
from mmidax.data.metadata import join_metadata
from mmidax.errors import InputError
from mmidax.run.inputs import recorded_input
from mmidax.run.model import FittedModel

logger = logging.getLogger(__name__)

_MOST_MOVED = 0.01
"""The share of cells that another machine's rounding might move across a border."""


def choose_input(
    run: Path, files: Sequence[Path], reading: dict[str, Any]
) -> tuple[list[Path], dict[str, Any]]:
    """The files that the user gave, or else the fit's own, and how to read them."""
    if files:
        return [path.expanduser() for path in files], reading
    own, as_fitted = recorded_input(run)
    if missing := [path for path in own if not path.exists()]:
        logger.warning("The fit's input %s has moved. Give it with --input.", missing[0])
    elif own:
        return own, as_fitted | reading
    if reading:
        raise InputError(f"--{next(iter(reading))} needs the expression. Give it with --input.")
    return [], {}


def open_input(
    files: list[Path], reading: dict[str, Any], model: FittedModel, obs: pd.DataFrame, exact: bool
) -> Cells:
    """The expression of the run's cells `obs`, in their order and with their columns.

    `exact` is for the fit's own files, in which any difference is one that the user did not name.
    """
    read = partial(model.read, **reading)
    try:
        opened, rows = locate(files, obs, reading.get("layer"), read=read, exact=exact)
    except InputError as refusal:
        if exact:
            raise InputError(f"The fit's input has changed since the fit. {refusal}") from None
        raise
    cells = opened.as_cells_of(obs, rows)
    if CHECKSUM not in obs:
        column = f"{model.KEY}_type"
        refuse_other_types(obs[column], model.predict(cells).obs[column])
    return cells


def refuse_other_types(before: pd.Series, now: pd.Series) -> None:
    """A model gives the same cells the same types. Cells that had none do not count."""
    moved = (before.to_numpy(object) != now.to_numpy(object))[before.notna()]
    if moved.sum() > _MOST_MOVED * len(moved):
        raise InputError(
            f"The input gives {moved.sum():,} cells another type than the run did, so its values "
            "are not those that were fitted. Check --input, --layer and --scale."
        )


def with_metadata(obs: pd.DataFrame, table: Path) -> pd.DataFrame:
    """Joined by the input's barcodes, or where those recur by the names that the run gave."""
    if BARCODE in obs:
        with suppress(InputError):
            return join_metadata(by_barcode(obs), table).set_axis(obs.index)
    return join_metadata(obs, table)
