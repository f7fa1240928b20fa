"""Compare the types with labels from elsewhere, and merge those labels along their taxonomy."""

import logging
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.special import entr
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from mmidax.analysis.annotations import Annotated, known_labels_of, labels_of
from mmidax.data.delimited import numbers, open_delimited
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

Taxonomy: TypeAlias = pd.DataFrame | str | PathLike[str]
COLUMNS = ["label", "parent", "height"]


def _labelled_in_both(
    adata: Annotated, label_key: str, reference_key: str
) -> tuple[pd.Categorical, pd.Categorical]:
    ours, theirs = labels_of(adata, label_key), known_labels_of(adata, reference_key)
    both = (ours.codes >= 0) & (theirs.codes >= 0)
    if not both.any():
        raise InputError(f"No cell has both {label_key!r} and {reference_key!r}. Choose another.")
    return ours[both].remove_unused_categories(), theirs[both].remove_unused_categories()


def mutual_information(
    adata: Annotated, reference_key: str, *, label_key: str = "mmidax_type"
) -> pd.DataFrame:
    """A row for each type and reference label, with their shared `n_cells`.

    `mutual_information` is the normalised mutual information between being of the type and having
    the label: 1 for the same cells, and set to 0 where they overlap less than by chance.
    """
    ours, theirs = _labelled_in_both(adata, label_key, reference_key)
    counts = contingency_matrix(ours.codes, theirs.codes)
    n = counts.sum()
    a, b = counts.sum(axis=1, keepdims=True), counts.sum(axis=0, keepdims=True)
    separate = entr(a / n) + entr(1 - a / n) + entr(b / n) + entr(1 - b / n)
    joint = sum(entr(part / n) for part in (counts, a - counts, b - counts, n - a - b + counts))
    score = 2 * (separate - joint) / np.maximum(separate, 1e-12)
    score = np.where(counts * n > a * b, score, 0.0)
    score[(counts == a) & (counts == b)] = 1.0
    pairs = pd.MultiIndex.from_product(
        [ours.categories, theirs.categories], names=["type", "reference"]
    )
    columns = {"n_cells": counts.ravel(), "mutual_information": score.ravel()}
    return pd.DataFrame(columns, index=pairs).reset_index()


def information_matrix(table: pd.DataFrame) -> pd.DataFrame:
    """[labels, types] from `mutual_information`: the largest types, each label by its best one."""
    for column in ("type", "reference"):
        sizes = table.groupby(column)["n_cells"].sum()
        table = table[table[column].isin(sizes.nlargest(100).index)]
    matrix = table.pivot_table("mutual_information", "reference", "type", sort=False)
    return matrix.iloc[np.argsort(matrix.to_numpy().argmax(axis=1), kind="stable")]


def reference_scores(
    adata: Annotated, reference_keys: str | Sequence[str], *, label_key: str = "mmidax_type"
) -> pd.DataFrame:
    """The `ari` and `ami` of the types against each reference column, on cells that have both."""
    records = []
    for name in [reference_keys] if isinstance(reference_keys, str) else reference_keys:
        ours, theirs = _labelled_in_both(adata, label_key, name)
        records.append(
            {
                "reference": name,
                "n_cells": len(ours),
                "n_types": len(ours.categories),
                "n_labels": len(theirs.categories),
                "ari": adjusted_rand_score(theirs.codes, ours.codes),
                "ami": adjusted_mutual_info_score(theirs.codes, ours.codes),
            }
        )
    return pd.DataFrame(records)


def read_taxonomy(taxonomy: Taxonomy) -> pd.DataFrame:
    """A tree from a CSV file or table with a row a node: `label`, `parent` and `height`.

    This is how the Allen Institute writes its dendrograms. A root's parent is empty or NA.
    """
    if not isinstance(taxonomy, pd.DataFrame):
        taxonomy = open_delimited(Path(taxonomy)).text()
    table = taxonomy.rename(columns=lambda name: str(name).strip().lower())
    if any(list(table.columns).count(name) != 1 for name in COLUMNS):
        raise InputError(
            f"A taxonomy must have the columns {examples(COLUMNS)} once each, but this "
            f"has {examples(table.columns, 20)}. Rename them."
        )
    text = table[COLUMNS].astype("string").fillna("").apply(lambda column: column.str.strip())
    tree = text[(text != "").any(axis=1)].astype(object).reset_index(drop=True)
    is_root = tree["parent"].isin(["", "NA"])
    tree["height"] = numbers(tree["height"])
    faults = {
        "has no label": tree["label"] == "",
        "repeats a label": tree["label"].duplicated(),
        "names a parent that has no row": ~is_root & ~tree["parent"].isin(tree["label"]),
        "has children but no numeric height": tree["label"].isin(tree["parent"])
        & ~np.isfinite(tree["height"]),
    }
    for fault, rows in faults.items():
        if rows.any():
            row = examples(tree[rows].iloc[0])
            raise InputError(f"The taxonomy's row ({row}) {fault}. Correct or delete it.")
    return tree.assign(parent=tree["parent"].mask(is_root, ""))


def merge_taxonomy(
    adata: Annotated, taxonomy: Taxonomy, *, reference_key: str, n_classes: int
) -> pd.DataFrame:
    """Join the labels in `obs[reference_key]`, lowest node first, until `n_classes` are left.

    Returns a row a label: its `merged` class, named after the node that joined it, and `n_cells`.
    The children of one node are joined in the taxonomy's order. A label that is not a leaf of
    the taxonomy stays a class of its own, so more than `n_classes` can remain.
    """
    if n_classes < 1:
        raise InputError(f"`n_classes` must be at least 1, not {n_classes}.")
    tree = read_taxonomy(taxonomy)
    sizes = known_labels_of(adata, reference_key).value_counts()
    leaves = tree["label"][~tree["label"].isin(tree["parent"])]
    # The taxonomy's names are stripped, and some published labels end in a space.
    names = sizes.index.str.strip()
    classes = {name: [name] for name in leaves if name in names}
    if not classes:
        raise InputError(
            f"No label in obs[{reference_key!r}] ({examples(sizes.index, 5)}) is a leaf of the "
            f"taxonomy ({examples(leaves, 5)}). Use the taxonomy that these labels come from."
        )
    if outside := [name for name in names if name not in classes]:
        logger.warning(
            "%d labels are no leaves of the taxonomy, and stay unmerged: %s",
            len(outside),
            examples(outside, 5),
        )
    merged = _join(tree, classes, n_joins=names.nunique() - n_classes)
    return pd.DataFrame(
        {
            "label": list(sizes.index),
            "merged": [merged.get(name, name) for name in names],
            "n_cells": sizes.to_numpy(),
        }
    )


def _join(tree: pd.DataFrame, classes: dict[str, list[str]], n_joins: int) -> dict[str, str]:
    """Each label's class after `n_joins` joins of two. `classes` maps a node to its labels."""
    merged: dict[str, str] = {}
    for node, children in _lowest_first(tree):
        labels: list[str] = []
        for part in filter(None, map(classes.get, children)):
            if labels:
                if n_joins <= 0:
                    return merged
                n_joins -= 1
                merged |= dict.fromkeys(labels + part, node)
            labels = labels + part
        classes[node] = labels
    return merged


def _lowest_first(tree: pd.DataFrame) -> list[tuple[str, list[str]]]:
    """Each inner node and its children, by height, and never before one of its descendants."""
    children = tree[tree["parent"] != ""].groupby("parent")["label"].agg(list).to_dict()
    try:
        inner = [node for node in TopologicalSorter(children).static_order() if node in children]
    except CycleError as error:
        raise InputError(
            f"The taxonomy is not a tree: {examples(error.args[1])} form a loop. Correct them."
        ) from error
    height = dict(zip(tree["label"], tree["height"].fillna(-np.inf), strict=True))
    for node in inner:
        height[node] = max(height[name] for name in [node, *children[node]])
    return [(node, children[node]) for node in sorted(inner, key=height.__getitem__)]
