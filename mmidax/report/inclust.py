"""The parts of the page that are inClust's own."""

import json

import pandas as pd
from anndata import AnnData

from mmidax import pl
from mmidax.analysis.annotations import as_labels
from mmidax.pl.fit import fit_record
from mmidax.report import overview
from mmidax.report.parts import Picture, Section, Table, counted, first_names, picture, table

MOST_SECTIONS = 8
_MODES = {
    "supervised": "Every cell came with a label, and keeps it.",
    "semi-supervised": "The given labels were transferred to the other cells.",
    "guided": "The given labels were transferred, with clusters to spare for types that they lack.",
    "unsupervised": "No cell came with a label, so the number of clusters is the one asked for.",
}


def is_inclust(cells: AnnData, key: str) -> bool:
    return "mode" in fit_record(cells, key)["summary"]


def headline(cells: AnnData, key: str) -> tuple[dict[str, str], list[str]]:
    """The main figures by name, and a few sentences that say what they mean."""
    record = fit_record(cells, key)
    summary, mode = record["summary"], record["summary"]["mode"]
    figures = {"Cells": f"{cells.n_obs:,}", "Types": f"{summary['n_types']:,}"}
    sentences = [f"This is inClust in {mode} mode. {_MODES[mode]}"]
    if summary["n_labelled"]:
        figures["Labelled"] = f"{summary['n_labelled']:,}"
    if mode == "guided":
        figures["New types"] = f"{summary['n_new_types']:,}"
        sentences.append(
            "A new type is a group that lies far from every labelled one. Its markers tell whether "
            "it is a type, damaged cells or a batch effect."
        )
    if mode == "semi-supervised" and summary["n_novel_cells"]:
        sentences.append(
            f"A novelty above 0.5, which {counted(summary['n_novel_cells'], 'cell')} got, means "
            "that the label is only the nearest. A fit with --n-new gives new types clusters."
        )
    if covariates := json.loads(record["keys"])["covariates"]:
        sentences.append(f"These covariates were removed: {', '.join(covariates)}.")
    if n_empty := int(cells.obs[f"{key}_type"].isna().sum()):
        sentences.append(f"{counted(n_empty, 'empty cell')} got no type.")
    return figures | {"Time to fit": overview.duration(summary["seconds"])}, sentences


def types_section(cells: AnnData, markers: pd.DataFrame, key: str) -> Section:
    record = fit_record(cells, key)
    types, labelled = record["types"], record["summary"]["n_labelled"] > 0
    columns = {"Type": (types["type"], ""), "Cells": (types["n_cells"], ",.0f")}
    if labelled:
        columns["New"] = (types["new"].map({True: "yes", False: ""}), "")
        columns |= {"Labelled": (types["n_labelled"], ",.0f"), "Novelty": (types["novelty"], ".2f")}
    columns["Markers"] = (first_names(markers, types["type"], 8), "")
    parts: list[Picture | Table] = [
        overview.map_picture(cells, key),
        table("Each type", columns, "Markers are the features that best tell it from the others."),
    ]
    if labelled:
        parts.append(
            picture(
                "Novelty",
                pl.novelty(cells, key=key),
                "Each dot is a cell. One above the dashed line is unlike every labelled type.",
            )
        )
    return Section("Types", parts)


def space_section(cells: AnnData, key: str) -> Section:
    keys = json.loads(fit_record(cells, key)["keys"])
    spatial_key, section_key = keys["spatial_key"] or "spatial", keys["section_key"]
    if spatial_key not in cells.obsm:
        return Section("Space")
    masks = {"The types in space": None}
    if section_key in cells.obs:
        sections = as_labels(cells.obs[section_key])
        masks = {f"Section {x}": sections == x for x in sections.categories[:MOST_SECTIONS]}
    caption = "Each dot is a cell or spot in its place."
    return Section(
        "Space",
        [
            picture(title, pl.spatial(cells, key=key, spatial_key=spatial_key, cells=mask), caption)
            for title, mask in masks.items()
        ],
    )


def fit_section(cells: AnnData, key: str) -> Section:
    caption = "The curves should level off by the end."
    return Section("The fit", [picture("Training", pl.training(cells, key=key), caption)])
