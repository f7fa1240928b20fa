"""The report's tables of what varies within types."""

from typing import Any

import numpy as np
import pandas as pd

from mmidax.analysis.quality import METRICS
from mmidax.report.headline import is_inclust
from mmidax.report.parts import Columns, Section, Table, first_names, listed, table
from mmidax.report.summaries import GENES_OF_A_PROGRAMME

NOTABLE_CORRELATION = 0.3
_AXIS = ["type", "axis"]
_SCORES = {
    "depth": "sequencing depth",
    "mitochondrial": "mitochondrial genes",
    "ribosomal": "ribosomal genes",
    "cell_cycle": "the cell cycle",
    "stress": "stress genes",
}
_PROGRAMME = (
    "A programme is a set of genes that rise and fall together among the cells of one type. It is "
    "listed only if two separate halves of the genes agree on it, in cells that did not help to "
    "find it. It is named after a known process, or else after the genes that rise most "
    "along it, over all the types that share it."
)
_CONFIRMED = (
    "The main axis is the direction in which the type's cells vary most. A gene is listed only if "
    "the cells confirm what the model says of it."
)
_FOLLOWS = (
    " Each type has its own axes, so axis 1 of one type is not axis 1 of another. “Also follows” "
    "gives correlations, from −1 to 1. Sequencing depth, and mitochondrial and ribosomal genes, "
    "often reflect the quality of a cell rather than its biology."
)


def axis_names(record: dict[str, Any]) -> dict[str, dict[str, str]] | None:
    """Each type's programmes by their axis, if the fit tested them."""
    if (genes := record["programmes"]) is None:
        return None
    names: dict[str, dict[str, str]] = {}
    for row in genes.drop_duplicates(_AXIS).itertuples():
        names.setdefault(row.type, {})[row.axis] = row.programme
    return names


def _state_table(record: dict[str, Any], batch_key: str) -> Table | None:
    """Each type's programmes, or without a model that tests them, the genes along every axis."""
    quality = record["quality"].astype(dict.fromkeys(_AXIS, str)) if "quality" in record else None
    if (genes := record["programmes"]) is not None:
        axes, meaning = genes.drop_duplicates(_AXIS), _PROGRAMME
        columns: Columns = {"Programme": (axes["programme"], "")} | _genes(genes, "loading", axes)
    elif quality is None:
        return None
    else:
        axes, meaning, genes = quality, _CONFIRMED, record.get("leading_genes")
        columns = {} if genes is None else _genes(genes, "change", axes)
    if quality is not None:
        columns["Also follows"] = _follows(axes[_AXIS].merge(quality, how="left"), batch_key), ""
    columns = {"Type": (axes["type"], ""), "Axis": (axes["axis"], "")} | columns
    return table("Genes that follow the state", columns, meaning + _FOLLOWS, in_panel=True)


def _genes(genes: pd.DataFrame, weight: str, axes: pd.DataFrame) -> Columns:
    leading = genes.groupby(_AXIS, observed=True).head(2 * GENES_OF_A_PROGRAMME)
    return {
        f"Genes that {change}": (first_names(leading[rows], axes[_AXIS], GENES_OF_A_PROGRAMME), "")
        for change, rows in [("rise", leading[weight] > 0), ("fall", leading[weight] < 0)]
    }


def _follows(quality: pd.DataFrame, batch_key: str) -> list[str]:
    names = [*map(_SCORES.get, METRICS), f"“{batch_key}”"]
    # Three standard errors, so that a small type is not said to follow everything.
    bars = np.maximum(NOTABLE_CORRELATION, 3 / np.sqrt(quality["n_cells"]))
    return [
        ", ".join(f"{name} {r:+.2f}" for name, r in zip(names, row, strict=True) if abs(r) >= bar)
        for row, bar in zip(quality[[*METRICS, "batch"]].to_numpy(), bars, strict=True)
    ]


def state_section(record: dict[str, Any], batch_key: str) -> Section:
    if is_inclust(record):
        return Section("State")
    text = "A cell's state describes how it differs from the others of its type."
    if (states := _state_table(record, batch_key)) is None:
        return Section("State", text=f"{text} For its genes, run: mmidax report RUN --input FILE")
    if not states.rows:
        return Section("State", text=f"{text} No set of genes varies reproducibly within a type.")
    if (genes := record["programmes"]) is None:
        return Section("State", [states], text)
    types = genes.drop_duplicates(_AXIS).groupby("programme", sort=False)["type"].unique()
    shared = types[types.map(len) > 1].sort_values(key=lambda x: -x.map(len), kind="stable")
    columns: Columns = {"Programme": (shared.index, ""), "Types": (shared.map(listed), "")}
    caption = "The same genes vary within each of these types."
    recurring = [table("Programmes that several types share", columns, caption)] * (len(shared) > 0)
    return Section("State", [*recurring, states._replace(file="programmes.csv")], text)
