"""The report's tables of the gene programmes that vary within types."""

from typing import Any

import pandas as pd

from mmidax.report.parts import Columns, Table, first_names, listed, table
from mmidax.report.summaries import GENES_OF_A_PROGRAMME

_MOST_PROGRAMMES = 200
_MEANING = (
    "A programme is a set of genes that rise and fall together among the cells of one type. It is "
    "listed only if two separate halves of the genes agree on it, in cells that did not help to "
    "find it. The other axes of the state may be noise. A programme is named after a known process "
    "or else after its first genes, and programmes.csv lists a hundred genes for each."
)


def programmes_by_type(record: dict[str, Any]) -> Table | None:
    if (genes := _first_modality(record)) is None:
        return None
    axes = genes.drop_duplicates(["type", "axis"])
    columns: Columns = {
        "Type": (axes["type"], ""),
        "Axis": (axes["axis"].astype(str), ""),
        "Programme": (_names(axes), ""),
    }
    return table("Programmes", columns | _genes(genes, axes[["type", "axis"]]), _MEANING)


def all_programmes(record: dict[str, Any]) -> Table | None:
    """Those that most types share come first, each with its genes in the largest of them."""
    if (genes := _first_modality(record)) is None:
        return None
    axes = genes.drop_duplicates(["type", "axis"]).astype({"type": str, "programme": str})
    types = axes.groupby("programme")["type"].agg(lambda names: listed(names.unique()))
    first = axes.drop_duplicates("programme").sort_values("n_types", ascending=False, kind="stable")
    first = first.head(_MOST_PROGRAMMES)
    columns: Columns = {"Programme": (_names(first), ""), "Types": (types[first["programme"]], "")}
    return table("Programmes", columns | _genes(genes, first[["type", "axis"]]), _MEANING)


def _first_modality(record: dict[str, Any]) -> pd.DataFrame | None:
    if (genes := record.get("programmes")) is None or genes.empty:
        return None
    return genes[genes["modality"] == genes["modality"].iloc[0]]


def _names(axes: pd.DataFrame) -> pd.Series:
    return axes["programme"].astype(str) + axes["technical"].map({True: " (technical)", False: ""})


def _genes(genes: pd.DataFrame, axes: pd.DataFrame) -> Columns:
    leading = genes.groupby(["type", "axis"], observed=True).head(2 * GENES_OF_A_PROGRAMME)
    return {
        f"Genes that {change}": (first_names(leading[rows], axes, GENES_OF_A_PROGRAMME), "")
        for change, rows in [("rise", leading["loading"] > 0), ("fall", leading["loading"] < 0)]
    }
