"""The files of a query that was mapped onto a model, with a page of plain tables."""

from pathlib import Path

import pandas as pd
from anndata import AnnData

from mmidax.data.write import replacing, write_csv, write_h5ad
from mmidax.report.parts import Table, counted, table, template
from mmidax.run.folder import CELL_TABLE, CELLS, REPORT


def write_mapping(folder: Path, cells: AnnData, key: str) -> None:
    """`cells` are what `predict` gave."""
    write_h5ad(cells, folder / CELLS)
    write_csv(cells.obs, folder / CELL_TABLE)
    confidence, record = cells.obs[f"{key}_confidence"], cells.uns[key]
    tables = [_shares(cells.obs, record["types"], key)]
    if "new_groups" in record:
        tables.append(_new_groups(record["new_groups"]))
    if {"markers", "nearest"} <= set(record["types"]):  # Only `extend` gives a table both.
        tables.append(_added(record["types"][record["types"]["markers"] != ""]))
    summary = (
        f"Of {counted(cells.n_obs, 'cell')}, {(confidence > 0.5).mean():.0%} have a type with a "
        f"confidence above 0.5, and {(confidence > 0.9).mean():.0%} above 0.9."
    )
    if (cells.obs[f"{key}_novelty"] > 0.5).mean() > 0.5:
        summary += " Most look new. If they are of another donor or platform, map with --adapt."
    page = template("mapping.html").render(summary=summary, tables=tables)
    with replacing(folder / REPORT) as temporary:
        temporary.write_text(page, "utf-8")


def _shares(obs: pd.DataFrame, types: pd.DataFrame, key: str) -> Table:
    confidence = obs[f"{key}_confidence"]
    scores = {"median": confidence, "sure": confidence > 0.5, "new": obs[f"{key}_novelty"] > 0.5}
    by_type = pd.DataFrame(scores).groupby(obs[f"{key}_type"].array, observed=False)
    sizes, usual = by_type.size(), types.set_index("type")["n_cells"] / types["n_cells"].sum()
    columns = {
        "Type": (sizes.index, ""),
        "Cells": (sizes, ","),
        "Share": (sizes / sizes.sum(), ".1%"),
        "Median confidence": (by_type["median"].median(), ".2f"),
        "Confident": (by_type["sure"].mean(), ".0%"),
        "Look new": (by_type["new"].mean(), ".0%"),
    }
    if list(usual.index) == list(sizes.index):  # Other levels of the tree have other names.
        columns["Share in the reference"] = usual, ".1%"
    caption = (
        "Confidence is the chance that a cell's type is right, and a cell is confident above 0.5. "
        "It looks new if its novelty is above 0.5, which marks a cell that is unlike every type."
    )
    return table("Types", dict(columns), caption)


def _new_groups(groups: pd.DataFrame) -> Table:
    columns = {
        "Cells": (groups["n_cells"], ","),
        "Most often given the type": (groups["called"], ""),
        "Markers": (groups["markers"], ""),
    }
    caption = (
        "These groups have genes that the type which they were given lacks, even if each cell is "
        "confident. The numbers are estimated from a sample. mmidax extend adds such types."
    )
    return table("Groups that look new", dict(columns), caption)


def _added(types: pd.DataFrame) -> Table:
    columns = {
        "Type": (types["type"], ""),
        "Nearest": (types["nearest"], ""),
        "Supported": (types["supported"], ""),
        "Markers": (types["markers"], ""),
    }
    return table("Types that were added to the model", dict(columns))
