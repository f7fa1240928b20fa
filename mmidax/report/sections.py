"""The sections that every report has, and the tables of its panel about one type."""

from typing import Any

import pandas as pd
from anndata import AnnData

from mmidax.analysis.annotations import (
    LOSS_TERMS,
    batch_keys,
    labels_of,
    largest,
    tree_order,
    types_of,
)
from mmidax.analysis.markers import PROFILE_CELLS, dot_table
from mmidax.analysis.metadata import composition
from mmidax.report import charts
from mmidax.report.parts import Columns, Plot, Section, Table, first_names, plot, spoken, table
from mmidax.report.summaries import N_MARKERS

MOST_TYPES = 60
NOTABLE_LINKS = 0.01
FEWEST_LINKS = 10
"""One or two stray cells of a small type would otherwise join it to many others."""
# The heading, format and meaning of a column of the types' table. Any others come after these.
_TYPE_COLUMNS = {
    "type": ("Type", "", ""),
    "class": ("Class", "", "A class is a group of similar types, and has a number of its own."),
    "n_cells": ("Cells", ",.0f", ""),
    "supported": (
        "Supported",
        "",
        "A type is supported if a deep valley and decisive markers part it from its neighbours, "
        "and its consensus is not low. Against a much smaller neighbour, a shallow valley will do.",
    ),
    "failed": ("Fails on", "", "“Fails on” names the first test that a type failed."),
    "flag": ("Flag", "", "A flag marks a group that may be no cell type, such as doublets."),
    "confined_to": ("Nearly all from", "", "A type that only one sample has may be its artefact."),
    "consensus": (
        "Consensus",
        ".0%",
        "Consensus is how often two separate networks agree on this type, in the cells checked.",
    ),
    "n_held_out": ("Cells checked", ",.0f", "Those were hidden from at least one of the two."),
    "novelty": ("Novelty", ".2f", "Novelty, from 0 to 1, is how unlike every type its cells are."),
    "new": ("New", "", "A new type is one that no given label names."),
    "n_labelled": ("Labelled", ",.0f", "Labelled cells came with this type as their label."),
    "nearest": ("Nearest", "", ""),
    "separation": (
        "Separation",
        ".1f",
        "Separation is the distance to the nearest type, in standard deviations.",
    ),
    "valley": (
        "Valley",
        ".2f",
        "Valley is the density of cells between the two types: 0 is a clean gap, 1 is none.",
    ),
}


def types_section(record: dict[str, Any], markers: pd.DataFrame) -> Section:
    types, columns = record["types"], {}
    unused = ["markers"]
    if not record["summary"].get("n_labelled", True):  # Without labels, every type would be new.
        unused += ["new", "n_labelled"]
    in_order = pd.Index(_TYPE_COLUMNS).union(types.columns, sort=False).difference(unused, False)
    for name, values in types.filter(in_order).items():
        form = ",d" if pd.api.types.is_integer_dtype(values) else ".3g"
        default = str(name).removeprefix("n_").replace("_", " ").capitalize(), form, ""
        heading, form, _ = _TYPE_COLUMNS.get(str(name), default)
        numeric = name != "type" and pd.api.types.is_any_real_numeric_dtype(values)
        columns[heading] = values, form if numeric else ""
    names, low = types[["type"]], record.get("low_features", markers[:0])
    for modality, rows in markers.groupby("modality", sort=False, observed=True):
        suffix = f" in {spoken(modality)}" if markers["modality"].nunique() > 1 else ""
        high = "High" if modality in set(low["modality"]) else "Markers"
        for heading, chosen, n in [
            (high, rows[rows["comparison"] == "rest"], 5),
            ("Low", low[low["modality"] == modality], 3),
            ("Higher than the nearest", rows[rows["comparison"] == "nearest"], 3),
        ]:
            columns[heading + suffix] = first_names(chosen, names, n), ""
    found = table("Evidence for each type", columns, file="markers.csv", in_panel=True)
    meanings = [text for name, _, text in _TYPE_COLUMNS.values() if text and name in found.header]
    searched = [first_names(genes, names, len(genes)) for genes in (markers, low)]
    rows = [(*row, *more) for row, *more in zip(found.rows, *searched, strict=True)]
    return Section("Types", [found._replace(rows=rows, caption=" ".join(meanings))])


def marker_tables(markers: pd.DataFrame, record: dict[str, Any]) -> list[Table]:
    """For the panel, one for each modality."""
    best = markers[(markers["comparison"] == "rest") & (markers["rank"] <= N_MARKERS)]
    if len(low := record.get("low_features", [])):
        best = pd.concat([best[~best["modality"].isin(low["modality"]) | (best["rank"] <= 5)], low])
    tables = []
    for modality, rows in best.groupby("modality", sort=False, observed=True):
        columns: Columns = {
            "Type": (rows["type"], ""),
            "Gene" if rows["share_in"].notna().any() else "Feature": (rows["feature"], ""),
            "Difference (sd)": (rows["effect_size"], "+.1f"),
            "Seen in this type": (rows["share_in"], ".0%"),
            "In other cells": (rows["share_out"], ".0%"),
        }
        title = "Markers" + f" in {spoken(modality)}" * (best["modality"].nunique() > 1)
        caption = "How much higher or lower it is than in all other cells, in standard deviations."
        tables.append(table(title, columns, caption, in_panel=True))
    return tables


def markers_section(
    cells: AnnData, record: dict[str, Any], markers: pd.DataFrame, key: str
) -> Section:
    if (profiles := record.get("marker_profiles")) is None or profiles.empty:
        return Section("Markers")
    # A type's own markers have the figures of all its cells, which the panel gives.
    dot = dict.fromkeys(["type", "modality", "feature"], str)
    own = markers.astype(dot).drop_duplicates(list(dot))
    profiles = profiles.astype(dot).merge(own[[*dot, "mean_in", "share_in"]], how="left")
    for name in ("mean", "share"):
        profiles[name] = profiles[f"{name}_in"].fillna(profiles[name])
    order, n_types = _shown(cells, record, key), len(record["types"])
    figures = {
        spoken(name): charts.dot_plot(*dot_table(profiles, order, name, 2 * MOST_TYPES))
        for name in profiles["modality"].unique()
    }
    caption = (
        "A dot is red where the feature is high, compared with the other types, and pale or blue "
        "where it is low. It is large where many cells express it. Apart from a type's own "
        f"markers, a dot rests on up to {PROFILE_CELLS} of its cells."
    ) + f" These are the {MOST_TYPES} largest types." * (n_types > MOST_TYPES)
    return Section("Markers", [Plot("The best markers of each type", figures, caption)])


def _shown(cells: AnnData, record: dict[str, Any], key: str) -> list[str]:
    """The largest types, in the order of the tree."""
    kept = largest(types_of(cells, key), MOST_TYPES)
    return [name for name in tree_order(record) if name in kept]


def paths_section(record: dict[str, Any]) -> Section:
    if "connectivity" not in record:
        return Section("Paths")
    links = record["connectivity"].astype({"type": str, "other": str})
    links = links[(links["shared"] >= NOTABLE_LINKS) & (links["n_links"] >= FEWEST_LINKS)]
    links = pd.concat([links, links.rename(columns={"type": "other", "other": "type"})])
    links = links.sort_values("shared", ascending=False, kind="stable").groupby("type").head(8)
    columns = {
        "Type": (links["type"], ""),
        "Runs into": (links["other"], ""),
        "Links": (links["n_links"], ",d"),
        "Share of the smaller type's links": (links["shared"], ".1%"),
    }
    caption = (
        "Each cell is linked to its nearest neighbours. Two types that share many of the smaller "
        "one's links have no gap between them, and may be stages of one path. Pairs with "
        f"under {FEWEST_LINKS} links are left out."
    )
    found = table("Types that run into each other", columns, caption, in_panel=True)
    return Section("Paths", [found] if len(links) else [])


def batches_section(cells: AnnData, record: dict[str, Any], key: str) -> Section:
    types = types_of(cells, key).set_categories(_shown(cells, record, key))
    caption = (
        "The fit took out the differences between these groups. A type that lies in one group "
        "alone is either peculiar to it, or a difference that was not taken out: its markers tell "
        "which. Only the largest types and groups are drawn."
    )
    parts: list[Plot | Table] = []
    for name in batch_keys(cells, key):
        bars = charts.stacked_bars(composition(types, labels_of(cells, name)))
        parts.append(plot(f"Each type by {name}", bars, caption))
    return Section("Make-up", parts)


def fit_section(record: dict[str, Any]) -> Section:
    parts: list[Plot | Table] = []
    if len(path := record.get("pruning", pd.DataFrame())) > 1:
        curves = {"Mean over types": path["mean_consensus"], "Weakest type": path["min_consensus"]}
        figures = {
            "Consensus": charts.lines(path["step"], curves, "Step", "Consensus", tickformat=".0%"),
            "Types": charts.lines(path["step"], {"Types": path["n_types"]}, "Step", "Types"),
        }
        caption = (
            "Types on which the two networks cannot agree are removed during training. At the end "
            "even the weakest type should have a high consensus."
        )
        parts.append(Plot("Types during training", figures, caption))
    history = record.get("history", pd.DataFrame()).dropna(axis=1, how="all")
    figures = {
        title: charts.lines(history["step"], {title: history[name]}, "Step", title)
        for name, title in LOSS_TERMS.items()
        if name in history
    }
    if figures:
        caption = "The curves should level off. Small rises are noise, or a new stage of training."
        parts.append(Plot("Training", figures, caption))
    return Section("The fit", parts)
