"""The labelled cells that a fit disagrees with. They keep their labels."""

import logging

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.names import examples

logger = logging.getLogger(__name__)

_COLUMNS = "cell", "label", "likelier", "probability"
_UNLIKELY = 0.05


def disputed_labels(
    cells: pd.Index, given: np.ndarray, probabilities: sparse.csr_array, names: np.ndarray
) -> pd.DataFrame:
    """The surest first. `given` [cells] and the columns of `probabilities` index `names`."""
    rows = np.flatnonzero((given >= 0) & (np.diff(probabilities.indptr) > 0))
    if len(rows):
        rows = rows[probabilities[rows, given[rows]] < _UNLIKELY]
    if not len(rows):
        return pd.DataFrame(columns=_COLUMNS)
    some = probabilities[rows]
    likelier, probability = names[some.argmax(axis=1)], some.max(axis=1).toarray().ravel()
    columns = np.array(cells[rows].astype(str), object), names[given[rows]], likelier, probability
    table = pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True))).astype({"probability": float})
    table = table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)
    logger.warning(
        "The fit disagrees with the labels of %s cell(s): %s. They keep their labels, and are "
        "listed in model.disputed_labels, and in the `uns` of a run's cells.h5ad.",
        f"{len(table):,}",
        examples(table["cell"]),
    )
    return table
