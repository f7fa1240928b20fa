"""Read the columns and embeddings of annotated cells, with one clear message when one is absent."""

from typing import Any, Protocol

import numpy as np
import pandas as pd

from mmidax.data.labels import read_column, read_labels
from mmidax.data.names import examples
from mmidax.errors import InputError

MAX_LABELS = 2_000


class Annotated(Protocol):
    """An AnnData or MuData that a model has annotated."""

    obs: Any
    obsm: Any
    uns: Any


def as_labels(values: pd.Series) -> pd.Categorical:
    """The values with text categories, in their own order. Blanks count as missing."""
    labels = pd.Categorical(values)
    names = pd.Index([str(name) for name in labels.categories], dtype=object)
    kept = names[names.str.strip() != ""].unique()
    return pd.Categorical.from_codes(np.append(kept.get_indexer(names), -1)[labels.codes], kept)


def labels_of(adata: Annotated, name: str) -> pd.Categorical:
    """A column that sorts cells into groups, without the groups that have no cell."""
    return _few_enough(as_labels(read_column(adata.obs, name)).remove_unused_categories(), name)


def known_labels_of(adata: Annotated, name: str) -> pd.Categorical:
    """As `labels_of`, for labels from elsewhere, where a marker such as "Unknown" means none."""
    return _few_enough(pd.Categorical.from_codes(*read_labels(adata.obs, name)), name)


def _few_enough(labels: pd.Categorical, name: str) -> pd.Categorical:
    if not 0 < len(labels.categories) <= MAX_LABELS:
        raise InputError(
            f"obs[{name!r}] has {len(labels.categories):,} different values. "
            f"Choose a column that sorts the cells into at most {MAX_LABELS:,} groups."
        )
    return labels


def embedding_of(adata: Annotated, name: str) -> np.ndarray:
    if name not in adata.obsm:
        raise InputError(
            f"obsm has no {name!r}, only {examples(adata.obsm, 10)}. "
            "Call model.annotate(adata) first."
        )
    return np.asarray(adata.obsm[name])


def types_of(adata: Annotated, key: str) -> pd.Categorical:
    if f"{key}_type" not in adata.obs:
        raise InputError(f"obs has no '{key}_type'. Call model.annotate(adata) first.")
    return labels_of(adata, f"{key}_type")


def members(labels: pd.Categorical, usable: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of each label's usable cells, in category order."""
    rows = np.flatnonzero(usable & (labels.codes >= 0))
    codes = labels.codes[rows]
    ends = np.cumsum(np.bincount(codes, minlength=len(labels.categories)))
    groups = np.split(rows[np.argsort(codes, kind="stable")], ends[:-1])
    return {
        name: group for name, group in zip(labels.categories, groups, strict=True) if len(group)
    }


def states_by_type(
    adata: Annotated, key: str, modality: str | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The states [cells, S], and the rows of each type's cells that have one."""
    states = embedding_of(adata, f"X_{key}_state" + (f"_{modality}" if modality else ""))
    return states, members(types_of(adata, key), np.isfinite(states).all(axis=1))
