"""The sections that need a model, reference labels or metadata."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from anndata import AnnData

from mmidax import analysis, pl
from mmidax.analysis.annotations import known_labels_of
from mmidax.analysis.gene_sets import GeneSets
from mmidax.analysis.reference import Taxonomy
from mmidax.analysis.traversal import Decoder
from mmidax.pl.comparisons import FALSE_DISCOVERY_RATE
from mmidax.report.parts import Picture, Section, Table, counted, first_names, picture, table

# Smaller than the analyses' own defaults, so that a report does not take minutes.
N_FOLDS = 5
N_PCS = 50
CLUSTERABILITY_CELLS = 1_500
METADATA_CELLS = 500
MERGED = "merged reference"


def traversal_parts(
    cells: AnnData, model: Decoder, gene_sets: GeneSets | None, key: str
) -> list[Picture | Table]:
    changes = analysis.traversal(cells, model, key=key)
    types = pd.Series(changes["type"].cat.categories)
    parts: list[Picture | Table] = [
        picture(
            "Genes that follow the state",
            pl.traversal(changes, type_name=types[0] if len(types) == 1 else None),
            "The model holds the type fixed and moves along its main axis, from one standard "
            "deviation below the mean to one above. This is how far each gene moves, in units of "
            "its standard deviation over all cells.",
        ),
        table(
            "The two ends of each type's main axis",
            {
                "Type": (types, ""),
                "Higher on the left": (first_names(changes[changes["change"] < 0], types, 6), ""),
                "Higher on the right": (first_names(changes[changes["change"] > 0], types, 6), ""),
            },
            "Left and right are those of the type's tile above. The gene that moves most is first.",
        ),
    ]
    if gene_sets is not None:
        parts.append(
            picture(
                "Gene sets that follow the state",
                pl.gene_set_variation(analysis.gene_set_variation(changes, gene_sets)),
                "A set to the right of the dashed line varies more within types than most genes "
                "do. Only the genes that the model uses are counted, so small sets are noisy.",
            )
        )
    return parts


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
    agreement = table(
        "Agreement",
        {
            "Reference": (scores["reference"], ""),
            "Labels": (scores["n_labels"], ",d"),
            "Cells": (scores["n_cells"], ",d"),
            "ARI": (scores["ari"], ".3f"),
            "AMI": (scores["ami"], ".3f"),
        },
        "The adjusted Rand index and adjusted mutual information are 1 for the same groups and 0 "
        "for chance. Both fall when one side is merely finer than the other.",
    )
    matrix = picture(
        "Types against labels",
        pl.mutual_information(information),
        "A dark square is a type and a label that hold the same cells. Several in a row are a "
        "label that the model splits; several in a column are labels that it joins.",
    )
    return [
        Section("Reference", [agreement, matrix]),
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
    )
    summary = analysis.clusterability_summary(scores)
    columns = {
        "Embedding": (summary["embedding"], ""),
        "Labels": (summary["labels"], ""),
        "Groups": (summary["n_labels"], ",d"),
        "Accuracy": (summary["accuracy"], ".1%"),
        "sd over folds": (summary["accuracy_sd"], ".1%"),
        "Silhouette": (summary["silhouette"], ".2f"),
        "sd over groups": (summary["silhouette_sd"], ".2f"),
    }
    return Section(
        "Clusterability",
        [
            table(
                "How distinct the groups are",
                columns,
                "Accuracy is how often a random forest recovers a held-out cell's group, averaged "
                f"over groups ({N_FOLDS} folds of up to {CLUSTERABILITY_CELLS:,} cells). The "
                "silhouette is near 1 for a compact, isolated group, and 0 or less for one that "
                "overlaps another.",
            ),
            picture(
                "Group by group",
                pl.clusterability(scores),
                "A dot is a group; the bar is the mean.",
            ),
        ],
        text="The model's embedding z was trained to separate its own types, so it flatters them. "
        f"PCA ({N_PCS} components), which needs the input file, is the fairer comparison.",
    )


def metadata_section(
    cells: AnnData, metadata_keys: Sequence[str], donor_key: str | None, key: str
) -> Section:
    parts: list[Picture | Table] = []
    for name in metadata_keys:
        scores = analysis.state_against_metadata(
            cells, name, donor_key=donor_key, n_folds=N_FOLDS, max_cells=METADATA_CELLS, key=key
        )
        folds = (
            "Whole donors were held out."
            if scores["n_donors"].any()
            else "Donors were not held out, so what a donor's cells share may inflate the score."
        )
        parts.append(
            picture(
                f"Predicting {name} from the state",
                pl.state_against_metadata(scores),
                "A dot well above its chance mark is a type whose state carries this information "
                f"(random forest, {N_FOLDS} folds). {folds} A type has no dot if it has too few "
                "cells or donors, or only one value.",
            )
        )
    return Section("Metadata", parts)


def abundance_section(cells: AnnData, donor_key: str, progression_key: str, key: str) -> Section:
    changes = analysis.abundance(
        cells, donor_key=donor_key, progression_key=progression_key, key=key
    )
    groups = changes.iloc[0]
    n_found = int((changes["q_value"] < FALSE_DISCOVERY_RATE).sum())
    ranked = changes.sort_values("p_value")
    columns = {
        "Type": (ranked["type"], ""),
        "Early": (ranked["share_early"], ".2%"),
        "Late": (ranked["share_late"], ".2%"),
        "Change": (ranked["relative_change"], "+.0%"),
        "p": (ranked["p_value"], ".2g"),
        "q": (ranked["q_value"], ".2g"),
    }
    return Section(
        "Abundance",
        [
            picture(
                "Early and late shares",
                pl.abundance(changes),
                "Each line runs from a type's share in early donors to that in late ones, on a "
                "square-root scale. Shares sum to one, so losing one type raises the others.",
            ),
            table(
                "Tests",
                columns,
                "p is from Welch's t-test over donors, and q corrects it for testing every type.",
            ),
        ],
        text=f"This compares {groups['n_early']} early donors ({progression_key}: "
        f"{groups['early']}) with {groups['n_late']} late ones ({groups['late']}). At a false "
        f"discovery rate of {FALSE_DISCOVERY_RATE:.0%}, the share differs for "
        f"{counted(n_found, 'type')}.",
    )
