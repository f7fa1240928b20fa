"""The sections that every report has, and the tables of its panel about one type."""

from dataclasses import replace
from typing import Any

import numpy as np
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
from mmidax.analysis.markers import dot_table
from mmidax.analysis.metadata import composition
from mmidax.analysis.quality import METRICS
from mmidax.report import charts
from mmidax.report.parts import BLANK, Columns, Plot, Section, Table, first_names, plot, table

MOST_TYPES = 60
NOTABLE_CORRELATION = 0.3
NOTABLE_LINKS = 0.01
# The heading, format and meaning of a column of the types' table. Others are shown as they come.
_TYPE_COLUMNS = {
    "n_cells": ("Cells", ",.0f", ""),
    "supported": (
        "Supported",
        "",
        "A type is supported if evidence that did not propose it shows it to be discrete.",
    ),
    "flag": ("Flag", "", "A flag marks a group that may be no cell type, such as doublets."),
    "consensus": (
        "Consensus",
        ".0%",
        "Consensus is how often the arms agree on the type's held-out cells.",
    ),
    "n_held_out": ("Held out", ",.0f", ""),
    "novelty": ("Novelty", ".2f", ""),
    "n_labelled": ("Labelled", ",.0f", ""),
    "separation": (
        "Separation",
        ".1f",
        "Separation is the distance to the nearest type, in standard deviations.",
    ),
    "valley": (
        "Valley",
        ".2f",
        "Valley is the density of cells between the two: 0 is a clean gap, 1 is none.",
    ),
}


def evidence(types: pd.DataFrame) -> Table:
    columns, meanings = {}, []
    for name, values in types.drop(columns="markers", errors="ignore").items():
        form = ",d" if pd.api.types.is_integer_dtype(values) else ".3g"
        default = str(name).removeprefix("n_").replace("_", " ").capitalize(), form, ""
        heading, form, meaning = _TYPE_COLUMNS.get(str(name), default)
        if pd.api.types.infer_dtype(values) == "boolean":
            values = values.map({True: "yes", False: "no"})
        numeric = name != "type" and pd.api.types.is_any_real_numeric_dtype(values)
        if (values.notna() & (values.astype(str) != "")).any():
            columns[heading] = values, form if numeric else ""
            meanings.append(meaning)
    return table("Evidence", {"Type": columns["Type"]} | columns, " ".join(filter(None, meanings)))


def types_section(record: dict[str, Any], markers: pd.DataFrame) -> Section:
    known, names = evidence(record["types"]), record["types"][["type"]]
    columns: Columns = {}
    for modality, rows in markers.groupby("modality", sort=False, observed=True):
        suffix = f" ({modality})" if markers["modality"].nunique() > 1 else ""
        for heading, comparison, n in [("Markers", "rest", 5), ("Above the nearest", "nearest", 3)]:
            if len(chosen := rows[rows["comparison"] == comparison]):
                columns[heading + suffix] = (first_names(chosen, names, n), "")
    genes = table("", columns)
    rows = [a + b for a, b in zip(known.rows, genes.rows or [()] * len(names), strict=True)]
    header, numeric = known.header + genes.header, known.numeric + genes.numeric
    return Section("Types", [Table("Evidence for each type", header, numeric, rows, known.caption)])


def marker_table(markers: pd.DataFrame) -> Table:
    best = markers[(markers["comparison"] == "rest") & (markers["rank"] <= 10)]
    columns = {
        "Type": (best["type"], ""),
        "Gene": (best["feature"], ""),
        "Effect (sd)": (best["effect_size"], ".1f"),
        "Seen inside": (best["share_in"], ".0%"),
        "Outside": (best["share_out"], ".0%"),
    }
    return table("Markers", columns)


def markers_section(cells: AnnData, record: dict[str, Any], key: str) -> Section:
    if (profiles := record.get("marker_profiles")) is None or profiles.empty:
        return Section("Markers")
    order, n_types = _shown(cells, record, key), len(record["types"])
    figures = {
        name: charts.dot_plot(*dot_table(profiles, order, name, 2 * MOST_TYPES))
        for name in profiles["modality"].unique()
    }
    caption = (
        "A dot is dark where the feature is high, compared with the other types, and large where "
        "many cells express it. A specific marker has one dark dot in its column."
    ) + f" These are the {MOST_TYPES} largest types." * (n_types > MOST_TYPES)
    return Section("Markers", [Plot("The best markers of each type", figures, caption)])


def _shown(cells: AnnData, record: dict[str, Any], key: str) -> list[str]:
    """The largest types, in the order of the tree."""
    kept = largest(types_of(cells, key), MOST_TYPES)
    return [name for name in tree_order(record) if name in kept]


def state_table(record: dict[str, Any]) -> Table | None:
    """The genes at the two ends of each axis of each type's state, and what else it follows."""
    if "quality" not in record:
        return None
    quality = record["quality"]
    if (programmes := record.get("programmes")) is not None:  # The other axes may be noise.
        supported = pd.MultiIndex.from_frame(programmes[["type", "axis"]].astype(str))
        shown = pd.MultiIndex.from_frame(quality[["type", "axis"]].astype(str)).isin(supported)
        quality = quality[shown | (quality["axis"] == "main")]
    columns: Columns = {"Type": (quality["type"], ""), "Axis": (quality["axis"], "")}
    if (genes := record.get("leading_genes")) is not None:
        for heading, rows in [("low", genes["change"] < 0), ("high", genes["change"] > 0)]:
            names = first_names(genes[rows], quality[["type", "axis"]], 6)
            columns[f"Genes at the {heading} end"] = names, ""
    scores = quality[[*METRICS, "batch"]].rename(columns=lambda name: name.replace("_", " "))
    # Three standard errors, so that a small type is not said to follow everything.
    bars = np.maximum(NOTABLE_CORRELATION, 3 / np.sqrt(quality["n_cells"]))
    notes = [
        ", ".join(f"{name} {r:+.2f}" for name, r in zip(scores, row, strict=True) if abs(r) >= bar)
        for row, bar in zip(scores.to_numpy(), bars, strict=True)
    ]
    found = table(
        "State",
        columns | {"Also follows": (notes, "")},
        "The main axis is the direction in which the type's cells vary most. A gene is listed only "
        "if the cells confirm what the model says of it. An axis that also follows depth, the "
        "batch or the share of mitochondrial or ribosomal genes may be technical; the figures are "
        "rank correlations.",
    )
    return replace(found, rows=[r for r in found.rows if r[1] == "main" or set(r[2:]) != {BLANK}])


def state_section(states: Table | None, programmes: Table | None) -> Section:
    parts: list[Plot | Table] = [programmes] if programmes else []
    if states is None:
        return Section(
            "State",
            parts,
            text="To see the genes that follow the state, give the expression: mmidax report RUN "
            "--input FILE. They are shown only once the cells confirm them.",
        )
    rows = [row[:1] + row[2:] for row in states.rows if row[1] == "main"]
    header = ["Type", *states.header[2:]]
    caption = f"{states.caption} Choose a type to see its other axes."
    title = "Genes that follow the state"
    return Section("State", [*parts, Table(title, header, states.numeric[1:], rows, caption)])


def links_table(record: dict[str, Any], both_ways: bool) -> Table | None:
    if "connectivity" not in record:
        return None
    links = record["connectivity"].astype({"type": str, "other": str})
    links = links[links["shared"] >= NOTABLE_LINKS]
    if both_ways:
        turned = links.rename(columns={"type": "other", "other": "type"})
        links = pd.concat([links, turned]).sort_values("shared", ascending=False)
    links = links.groupby("type").head(8) if both_ways else links.head(1_000)
    columns = {
        "Type": (links["type"], ""),
        "Runs into": (links["other"], ""),
        "Shared links": (links["shared"], ".1%"),
        "PAGA": (links["connectivity"], ".2f"),
    }
    caption = (
        "Each cell is linked to its nearest neighbours. Two types that share many of the smaller "
        "one's links have no gap between them, and may be stages of one path."
    )
    return table("Types that run into each other", columns, caption) if len(links) else None


def batches_section(cells: AnnData, record: dict[str, Any], key: str) -> Section:
    types = types_of(cells, key).set_categories(_shown(cells, record, key))
    caption = (
        "A type that every batch has is mixed as the batches are. One from a single batch is "
        "either peculiar to it or a batch effect that was not removed: its markers tell which. "
        "Only the largest types and batches are drawn."
    )
    parts: list[Plot | Table] = []
    for name in batch_keys(cells, key):
        bars = charts.stacked_bars(composition(types, labels_of(cells, name)))
        parts.append(plot(f"Each type by {name}", bars, caption))
    return Section("Batches", parts)


def fit_section(record: dict[str, Any]) -> Section:
    parts: list[Plot | Table] = []
    if len(record["types"]) > 1 and np.any(record.get("consensus_matrix", 0)):
        parts.append(_consensus(record))
    if len(path := record.get("pruning", pd.DataFrame())):
        curves = {"Mean": path["mean_consensus"], "Weakest type": path["min_consensus"]}
        figures = {
            "Consensus": charts.lines(path["step"], curves, "Step", "Consensus"),
            "Types": charts.lines(path["step"], {"Types": path["n_types"]}, "Step", "Types"),
        }
        caption = (
            "Types that the arms do not reproduce are removed during training. At the end even "
            "the weakest type should have a high consensus."
        )
        parts.append(Plot("Pruning", figures, caption))
    history = record.get("history", pd.DataFrame()).dropna(axis=1, how="all")
    figures = {
        title: charts.lines(history["step"], {title: history[name]}, "Step", title)
        for name, title in LOSS_TERMS.items()
        if name in history
    }
    if figures:
        caption = "The curves should level off. A jump is normal where a new stage starts."
        parts.append(Plot("Training", figures, caption))
    return Section("The fit", parts)


def _consensus(record: dict[str, Any]) -> Plot:
    names, counts = pd.Index(record["types"]["type"].astype(str)), record["consensus_matrix"]
    totals = np.maximum(counts.sum(axis=1), 1)
    weakest = set(names[np.argsort(np.diag(counts) / totals, kind="stable")[:MOST_TYPES]])
    order = [name for name in tree_order(record) if name in weakest]
    places = names.get_indexer(order)
    shares = pd.DataFrame(counts[np.ix_(places, places)] / totals[places, None], order, order)
    return plot(
        "Consensus between the arms",
        charts.heat_map(shares, "Chosen by the second arm", "Chosen by the first arm"),
        "Each row holds the held-out cells that the first arm gave one type, and shows where the "
        "second arm put them. Colour off the diagonal marks types that they confuse."
        + f" These are the {MOST_TYPES} weakest types."
        * (len(names) > MOST_TYPES),
    )
