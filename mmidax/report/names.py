"""Suggested names, which the page shows wherever a type has only a number."""

import re
from typing import Any

import pandas as pd
from anndata import AnnData

from mmidax.report.parts import Columns, Section, table

TYPE_COLUMNS = ["type", "nearest", "other", "marks"]
"""The columns of a run's tables that hold the names of types."""


def suggested_labels(names: pd.DataFrame) -> dict[str, str]:
    return {
        own: f"{own}: {name} (suggested)"
        for own, name in zip(names["type"], names["name"], strict=True)
        if name and re.fullmatch(r"(new_)?[\d._]+", own)
    }


def relabelled(value: Any, labels: dict[str, str]) -> Any:
    """A table, or a dictionary of tables and other things, with these labels for its types."""
    if isinstance(value, dict):
        return {name: relabelled(each, labels) for name, each in value.items()}
    if not labels or not isinstance(value, pd.DataFrame):
        return value
    columns = value.columns.intersection(TYPE_COLUMNS)
    return value.assign(**{name: _mapped(value[name], labels) for name in columns})


def relabelled_cells(cells: AnnData, labels: dict[str, str], key: str) -> AnnData:
    obs = cells.obs.assign(**{f"{key}_type": _mapped(cells.obs[f"{key}_type"], labels)})
    return AnnData(obs=obs, obsm=dict(cells.obsm), uns={key: relabelled(cells.uns[key], labels)})


def _mapped(types: pd.Series, labels: dict[str, str]) -> pd.Series:
    return types.map(lambda name: labels.get(str(name), str(name)), na_action="ignore")


def names_section(names: pd.DataFrame) -> Section:
    columns: Columns = {
        "Type": (names["type"], ""),
        "Suggested name": (names["name"], ""),
        "Closest list": (names["closest"], ""),
        "Score": (names["score"], ".2f"),
        "Its genes that are high": (names["genes_high"], ""),
        "Its genes that are not": (names["genes_low"], ""),
        "Genes high against it": (names["genes_against"], ""),
        "Runner-up": (names["runner_up"], ""),
        "Its score": (names["runner_up_score"], ".2f"),
    }
    caption = (
        "A score of 1 means that the list's genes are clearly highest in this type. Genes against "
        "it are its negative markers. A name needs a score above 0.5. These are "
        "suggestions: the types keep their own names in every other file."
    )
    found = table("Suggested names", columns, caption, in_panel=True)
    evidence = names[["genes_high", "genes_against", "genes_low"]].to_numpy().ravel()
    genes = [gene for text in evidence for gene in text.split(", ") if gene]
    return Section("Names", [found], tables={"suggested_names": names}, genes=genes)
