"""The sections that every report has: what was found, and how the fit went."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax import pl
from mmidax.pl.fit import fit_record, tree_order
from mmidax.pl.groups import MOST_BATCHES
from mmidax.report.parts import Picture, Section, Table, counted, first_names, picture, table

WEAK_CONSENSUS = 0.8
SHALLOW_VALLEY = 0.7


def headline(cells: AnnData, key: str) -> tuple[dict[str, str], list[str]]:
    """The main figures by name, and a few sentences that say what they mean."""
    record = fit_record(cells, key)
    summary, types = record["summary"], record["types"]
    n_empty = int(cells.obs[f"{key}_type"].isna().sum())
    figures = {"Cells": f"{cells.n_obs:,}", "Types": f"{len(types):,}"}
    sentences = []
    if len(types) == 1:
        sentences.append(
            "The cells form one type: no reproducible split was found. "
            "What differences they have are described by a continuous state."
        )
    else:
        sentences.append(
            f"The cells fall into {len(types)} types, of {types['n_cells'].min():,} to "
            f"{types['n_cells'].max():,} cells. Each cell also has a continuous state, which "
            "describes how it differs from the others of its type."
        )
        if np.isfinite(consensus := summary["consensus"]):
            figures["Consensus"] = f"{consensus:.1%}"
            sentences.append(
                "The model has several arms, networks that each assign a type. On cells kept out "
                f"of training they agree {consensus:.1%} of the time. Agreement shows that the "
                "types are reproducible, not that they are biological: a batch can be a type too."
            )
        sentences += _cautions(types)
    if n_empty:
        sentences.append(f"{counted(n_empty, 'empty cell')} got no type.")
    figures["Time to fit"] = duration(summary["seconds"])
    return figures, sentences


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def _cautions(types: pd.DataFrame) -> list[str]:
    doubts = {
        f"Consensus is under {WEAK_CONSENSUS:.0%}": types["consensus"] < WEAK_CONSENSUS,
        f"The nearest type is barely apart (a valley above {SHALLOW_VALLEY})": types["valley"]
        > SHALLOW_VALLEY,
    }
    return [
        f"{doubt} for {counted(rows.sum(), 'type')}: "
        + ", ".join(map(str, types["type"][rows][:10]))
        + (" and others." if rows.sum() > 10 else ".")
        for doubt, rows in doubts.items()
        if rows.any()
    ]


def map_picture(cells: AnnData, key: str) -> Picture:
    return picture(
        "Map of the cells",
        pl.embedding(cells, key=key),
        "Each dot is a cell, near the cells that the model finds similar (t-SNE of its "
        "embedding). Distances between islands and their areas mean little: rare types are "
        "given extra room, and a large data set is sampled.",
    )


def batches_section(cells: AnnData, batch_keys: Sequence[str | None], key: str) -> Section:
    return Section(
        "Batches",
        [
            picture(
                f"Each type by {name}",
                pl.composition(cells, name, key=key),
                "A type that every batch has is mixed as the batches are. One from a single batch "
                "is either peculiar to it or a batch effect that was not removed: its markers tell "
                f"which. Only the {MOST_BATCHES} largest batches are drawn.",
            )
            for name in batch_keys
            if name is not None and name in cells.obs
        ],
    )


def types_section(cells: AnnData, markers: pd.DataFrame, key: str) -> Section:
    parts: list[Picture | Table] = [map_picture(cells, key)]
    types = fit_record(cells, key)["types"]
    if len(types) > 1:
        parts += [
            picture("Sizes", pl.type_sizes(cells, key=key), "The number of cells of each type."),
            _evidence(types, markers),
            picture(
                "Tree",
                pl.tree(cells, key=key),
                "Types that join low in the tree are alike. For fewer, broader types, cut it at "
                "any height.",
            ),
        ]
    return Section("Types", parts)


def _evidence(types: pd.DataFrame, markers: pd.DataFrame) -> Table:
    columns = {
        "Type": (types["type"], ""),
        "Cells": (types["n_cells"], ",.0f"),
        "Consensus": (types["consensus"], ".0%"),
        "Held out": (types["n_held_out"], ",.0f"),
        "Nearest": (types["nearest"], ""),
        "Separation": (types["separation"], ".1f"),
        "Valley": (types["valley"], ".2f"),
    }
    for modality, rows in markers.groupby("modality", sort=False, observed=True):
        suffix = f" ({modality})" if markers["modality"].nunique() > 1 else ""
        for heading, comparison, n in [("Markers", "rest", 5), ("Above the nearest", "nearest", 3)]:
            if len(chosen := rows[rows["comparison"] == comparison]):
                columns[heading + suffix] = (first_names(chosen, types["type"], n), "")
    return table(
        "Evidence for each type",
        columns,
        "Consensus is how often the arms agree on the type's held-out cells; it is rough when few "
        "were held out. Separation is the distance to the nearest type, in within-type standard "
        "deviations. Valley is how dense the cells are between the two: 0 is a clean gap and 1 is "
        "no gap at all.",
    )


def markers_section(cells: AnnData, profiles: pd.DataFrame | None, key: str) -> Section | None:
    if profiles is None or profiles.empty:
        return None
    modalities = profiles["modality"].unique()
    return Section(
        "Markers",
        [
            picture(
                "The best markers of each type" + (f" ({name})" if len(modalities) > 1 else ""),
                pl.markers(profiles, order=tree_order(cells, key), modality=name),
                "A dot is dark where the feature is high, compared with the other types, and large "
                "where many cells express it. A specific marker has one dark dot in its column."
                + (" Types are in the order of the tree." * ("tree" in fit_record(cells, key))),
            )
            for name in modalities
        ],
    )


def states_picture(cells: AnnData, key: str) -> Picture:
    return picture(
        "The state within each type",
        pl.states(cells, key=key),
        "Each dot is a cell's state, with the type's main axis of variation running across. All "
        "tiles share one scale. A long cloud is a gradient; two clouds may be two types in one.",
    )


def fit_section(cells: AnnData, key: str) -> Section:
    record = fit_record(cells, key)
    parts: list[Picture | Table] = []
    if len(record["types"]) > 1 and np.any(record["consensus_matrix"]):
        parts.append(
            picture(
                "Consensus between the arms",
                pl.consensus_matrix(cells, key=key),
                "Each row holds the held-out cells that the first arm gave one type, and shows "
                "where the second arm put them. Colour off the diagonal marks types that they "
                "confuse.",
            )
        )
    if len(record["pruning"]):
        parts.append(
            picture(
                "Pruning",
                pl.pruning(cells, key=key),
                "Types that the arms do not reproduce are removed during training. At the end even "
                "the weakest type should have a high consensus.",
            )
        )
    if len(record["history"]):
        parts.append(
            picture(
                "Training",
                pl.training(cells, key=key),
                "The curves should level off by the end. A dotted line starts a new stage of "
                "training, where a jump is normal.",
            )
        )
    return Section("The fit", parts)
