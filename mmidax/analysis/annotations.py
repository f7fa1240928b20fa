"""Read the columns and embeddings of annotated cells, with one clear message when one is absent."""

from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from mmidax.data.groups import to_groups
from mmidax.data.labels import read_column, read_labels, spelling
from mmidax.data.names import examples
from mmidax.errors import InputError

MAX_LABELS = 10_000
FALSE_DISCOVERY_RATE = 0.05
LOSS_TERMS = {
    "loss": "Total loss",
    "reconstruction": "Reconstruction error",
    "kl": "Information in the state (KL)",
    "distance": "Distance between the two networks",
    "entropy": "Uncertainty of the type",
    "agreement": "Penalty for different types",
    "labels": "Departure from the first types or labels",
    "view_consensus": "Agreement on noisy copies of cells",
}


class Annotated(Protocol):
    """An AnnData or MuData that a model has annotated."""

    obs: Any
    obsm: Any
    uns: Any


def as_labels(values: pd.Series) -> pd.Categorical:
    """The values with text categories, in their own order. Blanks count as missing."""
    labels = pd.Categorical(values)
    names = pd.Index([spelling(name) for name in labels.categories], dtype=object)
    kept = names[[bool(name.strip()) for name in names]].unique()
    return pd.Categorical.from_codes(np.append(kept.get_indexer(names), -1)[labels.codes], kept)


def in_use(labels: pd.Categorical) -> pd.Categorical:
    """Without the categories that no cell has. pandas's own method sorts all the cells."""
    return labels.set_categories(labels.categories[labels.value_counts().to_numpy() > 0])


def labels_of(adata: Annotated, name: str) -> pd.Categorical:
    """A column that sorts cells into groups, without the groups that have no cell."""
    return _few_enough(in_use(as_labels(read_column(adata.obs, name))), name)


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


def types_of(adata: Annotated, key: str, label_key: str | None = None) -> pd.Categorical:
    """The model's types, or in their place the labels of the column `label_key`."""
    if label_key is None and f"{key}_type" not in adata.obs:
        raise InputError(f"obs has no '{key}_type'. Call model.annotate(adata) first.")
    return labels_of(adata, label_key or f"{key}_type")


def members(labels: pd.Categorical, usable: np.ndarray | bool = True) -> dict[str, np.ndarray]:
    """The rows of each label's usable cells, in category order."""
    return {labels[rows[0]]: rows for rows in to_groups(np.where(usable, labels.codes, -1))}


def states_of(adata: Annotated, key: str, modality: str | None) -> np.ndarray:
    return embedding_of(adata, f"X_{key}_state" + (f"_{modality}" if modality else ""))


def states_by_type(
    adata: Annotated, key: str, modality: str | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The states [cells, S], and the rows of each type's cells that have one."""
    states = states_of(adata, key, modality)
    return states, members(types_of(adata, key), np.isfinite(states).all(axis=1))


def fit_record(adata: Annotated, key: str) -> dict[str, Any]:
    if key not in adata.uns:
        raise InputError(f"uns has no {key!r}. Call model.annotate(adata) first.")
    return adata.uns[key]


def is_other_level(adata: Annotated, key: str) -> bool:
    """Whether the cells' types are coarser or finer than those that the fit's tables describe."""
    if (table := adata.uns.get(key, {}).get("types")) is None:
        return False
    return (
        "group" in table
        or not types_of(adata, key).categories.isin(table["type"].astype(str)).all()
    )


def programmes_of(record: dict[str, Any], modality: str | None = None) -> pd.DataFrame | None:
    """The supported programmes of a modality, by default the first, if the record has them."""
    if (genes := record.get("programmes")) is None:
        return None
    genes = genes[genes["modality"].isin([modality] if modality else genes["modality"][:1])]
    return genes.astype(dict.fromkeys(["type", "axis", "programme"], str))


def tree_order(record: dict[str, Any]) -> list[str]:
    """The type names with similar types side by side."""
    names = list(map(str, record["types"]["type"]))
    linkage = np.asarray(record.get("tree", []), float)
    return [names[leaf] for leaf in hierarchy.leaves_list(linkage)] if linkage.size else names


def largest(labels: pd.Categorical, n: int) -> pd.Index:
    """The `n` labels with most cells, in category order."""
    sizes = labels.value_counts().to_numpy()
    return labels.categories[np.sort(np.argsort(-sizes, kind="stable")[:n])]


def batch_keys(adata: Annotated, key: str) -> list[str]:
    """The columns of `obs` whose differences the fit took out."""
    record = adata.uns.get(key, {})
    named = [*record.get("batch_keys", []), record.get("batch_key")]
    return [str(name) for name in named if name is not None and name in adata.obs]
