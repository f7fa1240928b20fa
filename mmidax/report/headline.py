"""The main figures of a fit, and a few sentences that say what they mean."""

import json
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax.analysis.annotations import batch_keys
from mmidax.report.parts import counted, quoted, spoken

WEAK_CONSENSUS = 0.8
SHALLOW_VALLEY = 0.7
_SCORES = {
    "novelty": "unlike every type. About one ordinary cell in twenty gets such a score",
    "doublet": "probably two cells",
}
_MODES = {
    "supervised": "Every cell came with a label, and keeps it.",
    "semi-supervised": "The given labels were transferred to the other cells.",
    "guided": "The given labels were transferred, and new types were sought among the rest.",
    "unsupervised": "No cell came with a label, so the number of types is the one asked for.",
}

Headline = tuple[dict[str, str], list[str]]


def is_inclust(record: dict[str, Any]) -> bool:
    return "mode" in record["summary"]


def headline(cells: AnnData, record: dict[str, Any], key: str) -> Headline:
    figures = {"Cells": f"{cells.n_obs:,}", "Types": f"{len(record['types']):,}"}
    if f"{key}_class" in cells.obs:
        figures["Classes"] = f"{cells.obs[f'{key}_class'].nunique():,}"
    lacking = {
        spoken(name.removeprefix(prefix)): int(np.isnan(np.asarray(values)[:, 0]).sum())
        for name, values in cells.obsm.items()
        if name.startswith(prefix := f"X_{key}_state_")
    }
    own, sentences = _inclust(record) if is_inclust(record) else _mmidas(record, list(lacking))
    sentences += [
        f"There is no {name} for {counted(n, 'cell')}." for name, n in lacking.items() if n
    ]
    covariates = json.loads(record.get("keys", "{}")).get("covariates")
    if removed := quoted(covariates or batch_keys(cells, key)):
        sentences.append(
            f"The fit took out the differences between the values of {removed}. "
            "If these stand for a treatment or a disease, the map, the types and the state can "
            "hide its effect. The counts are unchanged, so a test of genes still finds it."
        )
    sentences += _cautions(record["types"])
    for name, meaning in _SCORES.items():
        if not is_inclust(record) and (n := np.sum(cells.obs.get(f"{key}_{name}", 0) > 0.5)):
            sentences.append(f"A {name} score above 0.5 marks {counted(n, 'cell')} as {meaning}.")
    if n_empty := int(cells.obs[f"{key}_type"].isna().sum()):
        sentences.append(f"{counted(n_empty, 'empty cell')} got no type.")
    seconds = record["summary"]["seconds"]
    time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
    return figures | own | {"Time to fit": time}, sentences


def _mmidas(record: dict[str, Any], modalities: list[str]) -> Headline:
    types, figures = record["types"], {}
    if len(types) == 1:
        return {}, [
            "The cells form one type: no reproducible split was found. "
            "What differences they have are described by a continuous state."
        ]
    sentences = [
        f"The cells fall into {len(types):,} types, of {types['n_cells'].min():,} to "
        f"{types['n_cells'].max():,} cells. Each cell also has a continuous state, which "
        "describes how it differs from the others of its type."
    ]
    if "supported" in types:
        figures["Supported"] = f"{types['supported'].eq(True).sum():,} of {len(types):,}"
        sentences[0] += (
            " A class is a group of similar types. A type is supported if there is independent "
            "evidence that it is discrete: a gap and markers that part it from its neighbours."
        )
    if np.isfinite(consensus := record["summary"].get("consensus", np.nan)):
        figures["Overall agreement"] = f"{consensus:.1%}"
        n = record["summary"].get("n_held_out")
        sources = "different genes" if len(modalities) < 2 else " and from ".join(modalities)
        sentences.append(
            f"Separate networks each choose a cell's type, from {sources}. They agree "
            f"{consensus:.1%} of the time, on {counted(n, 'cell') if n else 'cells'} kept out of "
            f"all training{' (where both were measured)' * (len(modalities) > 1)}. High agreement "
            "shows the types to be reproducible, not that they are biological. A type's consensus "
            "is a stricter test of that type alone, on other cells and before training ends."
        )
    return figures, sentences


def _inclust(record: dict[str, Any]) -> Headline:
    summary, mode, figures = record["summary"], record["summary"]["mode"], {}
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
            "that the label is only the nearest. A fit with --n-new looks for new types."
        )
    return figures, sentences


def _cautions(types: pd.DataFrame) -> list[str]:
    known = types.reindex(columns=["supported", "consensus", "valley", "flag", "confined_to"])
    doubts = {f"Consensus is under {WEAK_CONSENSUS:.0%}": known["consensus"] < WEAK_CONSENSUS}
    if "supported" in types:
        doubts["Support is lacking"] = known["supported"].eq(False)
    else:
        barely = f"The nearest type is barely apart (a valley above {SHALLOW_VALLEY})"
        doubts[barely] = known["valley"] > SHALLOW_VALLEY
    if len(types) == 1:
        doubts = {}
    for flag in filter(None, known["flag"].dropna().unique()):
        doubts[f"The flag “{flag}” is set"] = known["flag"] == flag
    for sample in filter(None, known["confined_to"].dropna().unique()):
        doubts[f"Nearly all cells are from {sample}"] = known["confined_to"] == sample
    return [
        f"{doubt} for {counted(rows.sum(), 'type')}: {quoted(types['type'][rows])}."
        for doubt, rows in doubts.items()
        if rows.any()
    ]
