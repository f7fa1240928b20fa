"""The sections that are asked for with gene sets, a root, labels or metadata."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax import analysis
from mmidax.analysis.annotations import known_labels_of
from mmidax.analysis.clusterability import SPOKEN
from mmidax.analysis.reference import Taxonomy, information_matrix
from mmidax.report import charts
from mmidax.report.parts import Columns, Plot, Section, Table, plot, table

# Smaller than the analyses' own defaults, so that a report does not take minutes.
N_FOLDS = 5
N_PCS = 50
CLUSTERABILITY_CELLS = 1_500
METADATA_CELLS = 500
MERGED = "merged reference"


def order_section(order: pd.DataFrame, root: str) -> Section:
    by_type = order.dropna().groupby("type", observed=True)["pseudotime"]
    spans = by_type.quantile(np.array([0.1, 0.5, 0.9])).unstack().sort_values(0.5)
    series = {"First tenth": spans[0.1], "Median": spans[0.5], "Last tenth": spans[0.9]}
    caption = (
        f"Diffusion pseudotime from {root}, which also colours the map. It orders cells by "
        "likeness, and does not show that one becomes another. A type that no chain of neighbours "
        "joins to the root is left out."
    )
    figure = plot("The types in order", charts.dots(spans.index, series, "Pseudotime"), caption)
    return Section("Order", [figure], "", {"pseudotime": order.rename_axis("cell").reset_index()})


def gene_sets_section(sets: pd.DataFrame, is_checked: bool) -> Section:
    best = sets.sort_values("median", ascending=False).groupby("type", observed=True).head(5)
    columns: Columns = {
        "Type": (best["type"], ""),
        "Gene set": (best["gene_set"], ""),
        "Genes": (best["n_genes"], ",d"),
        "Confirmed": (best["n_confirmed"] if is_checked else [""] * len(best), ",d"),
        "Median change (sd)": (best["median"], ".2f"),
        "Of all genes": (best["background"], ".2f"),
    }
    caption = (
        "The five sets that the model moves most along each type's main axis, and how many of "
        "their genes the cells confirm. A change is in standard deviations (sd). Only the "
        "model's genes count, so small sets are noisy."
    )
    found = table("Gene sets that follow the state", columns, caption)
    return Section("Gene sets", [found], "", {"gene_set_variation": sets})


def reference_sections(
    cells: AnnData,
    reference_key: str,
    taxonomy: Taxonomy | None,
    source: Any,
    key: str,
) -> list[Section]:
    label_key, references = f"{key}_type", [reference_key]
    information = analysis.mutual_information(cells, reference_key, label_key=label_key)
    if taxonomy is not None:
        merged = analysis.merge_taxonomy(
            cells, taxonomy, reference_key=reference_key, n_classes=information["type"].nunique()
        )
        labels = known_labels_of(cells, reference_key)
        classes = labels.map(merged.set_index("label")["merged"], na_action="ignore")
        obs = cells.obs[[label_key, reference_key]].assign(**{MERGED: classes})
        cells = AnnData(obs=obs, obsm={f"X_{key}": cells.obsm[f"X_{key}"]})
        references.append(MERGED)
    scores = analysis.reference_scores(cells, references, label_key=label_key)
    columns: Columns = {
        "Reference": (scores["reference"], ""),
        "Labels": (scores["n_labels"], ",d"),
        "Cells": (scores["n_cells"], ",d"),
        "ARI": (scores["ari"], ".3f"),
        "AMI": (scores["ami"], ".3f"),
    }
    match = table(
        "How well the types match the labels",
        columns,
        "The adjusted Rand index and adjusted mutual information are 1 for the same groups and 0 "
        "for chance. Both fall when one side is merely finer than the other.",
    )
    n_cells = information.set_index(["reference", "type"])["n_cells"]
    matrix = plot(
        "Types against labels",
        charts.heat_map(information_matrix(information), n_cells),
        "A dark square is a type and a label that hold the same cells. Several in a row are a "
        "label that the model splits; several in a column are labels that it joins.",
    )
    return [
        Section("Reference", [match, matrix]),
        _clusterability_section(cells, [label_key, *references], source, key),
    ]


def _clusterability_section(
    cells: AnnData, label_keys: list[str], source: Any, key: str
) -> Section:
    scores = analysis.clusterability(
        cells,
        label_keys,
        source=source,
        n_pcs=N_PCS,
        n_folds=N_FOLDS,
        max_cells=CLUSTERABILITY_CELLS,
        key=key,
    ).replace({"embedding": SPOKEN, "labels": {f"{key}_type": "the types"}})
    summary = analysis.clusterability_summary(scores)
    columns: Columns = {
        "Embedding": (summary["embedding"], ""),
        "Labels": (summary["labels"], ""),
        "Groups": (summary["n_labels"], ",d"),
        "Accuracy": (summary["accuracy"], ".1%"),
        "sd over folds": (summary["accuracy_sd"], ".1%"),
        "Silhouette": (summary["silhouette"], ".2f"),
        "sd over groups": (summary["silhouette_sd"], ".2f"),
    }
    caption = (
        "Accuracy is how often a random forest recovers a held-out cell's group, averaged over "
        f"groups ({N_FOLDS} folds of up to {CLUSTERABILITY_CELLS:,} cells). The silhouette is near "
        "1 for a compact, isolated group, and 0 or less for one that overlaps another."
    )
    series = {"Accuracy": scores["accuracy"], "Silhouette": scores["silhouette"]}
    groups = scores["labels"] + ", on " + scores["embedding"]
    figure = charts.dots(scores["label"], series, "Score", groups)
    parts: list[Plot | Table] = [
        table("How distinct the groups are", columns, caption),
        plot("Group by group", figure, "A dot is a group. Point at it to see which."),
    ]
    text = (
        "The model's embedding was trained to separate the model's types, so it flatters them. "
        f"PCA ({N_PCS} components), which needs the input file, is the fairer comparison."
    )
    return Section("Clusterability", parts, text)


def metadata_section(
    cells: AnnData, metadata_keys: Sequence[str], donor_key: str | None, key: str
) -> Section:
    parts: list[Plot | Table] = []
    for name in metadata_keys:
        scores = analysis.state_against_metadata(
            cells, name, donor_key=donor_key, n_folds=N_FOLDS, max_cells=METADATA_CELLS, key=key
        )
        folds = (
            "Whole donors were held out."
            if scores["n_donors"].any()
            else "Donors were not held out, so what a donor's cells share may inflate the score."
        )
        # R² has no lower limit, and one bad score would flatten all the others.
        series = {"Held-out score": scores["score"].clip(lower=-1), "Chance": scores["chance"]}
        caption = (
            "A dot well above chance is a type whose state carries this information (random "
            f"forest, {N_FOLDS} folds of up to {METADATA_CELLS} of its cells). {folds} A type has "
            "no dot if it has too few cells or donors, or only one value."
        )
        figure = charts.dots(scores["type"], series, scores["metric"].iloc[0])
        parts.append(plot(f"Predicting {name} from the state", figure, caption))
    return Section("Metadata", parts)
