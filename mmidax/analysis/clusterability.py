"""How distinct the groups of any label column are (Table 1 of the MMIDAS paper)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import silhouette_samples
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from mmidax.analysis.annotations import Annotated, embedding_of, known_labels_of, members
from mmidax.analysis.expression import expression_of, first_modality, principal_components
from mmidax.analysis.sampling import at_most, balanced_sample, deal_folds
from mmidax.errors import InputError

N_TREES = 30
SPOKEN = {"z": "the model's embedding"}


def clusterability(
    adata: Annotated,
    label_keys: str | Sequence[str],
    *,
    source: Any = None,
    layer: str | None = None,
    n_pcs: int = 100,
    n_folds: int = 10,
    max_cells: int = 5_000,
    key: str = "mmidax",
    seed: int = 0,
) -> pd.DataFrame:
    """Random-forest accuracy and silhouette of each label, on PCA and on `X_mmidax`.

    PCA is of the expression in `source`, by default `adata` itself, and is left out if there is
    none. Each column is scored on up to `max_cells` of the cells that every column labels, shared
    equally among its labels. Returns a row for each `embedding` ("PCA", or "z" for `X_mmidax`),
    column (`labels`) and `label`: `n_cells` sampled, held-out `accuracy`, mean `silhouette`, and
    `fold_sd`, the sd over folds of the column's balanced accuracy. A single label has NaN scores.
    """
    label_keys = [label_keys] if isinstance(label_keys, str) else label_keys
    columns = {name: known_labels_of(adata, name) for name in label_keys}
    z = embedding_of(adata, f"X_{key}")
    usable = np.all([np.isfinite(z).all(axis=1), *(c.codes >= 0 for c in columns.values())], axis=0)
    if not columns or not usable.any() or n_folds < 2:
        raise InputError("Give label columns that share some labelled cells, and 2 folds or more.")
    rng = np.random.default_rng(seed)
    samples = {
        name: balanced_sample(members(labels, usable).values(), max_cells, rng)
        for name, labels in columns.items()
    }
    rows = np.unique(np.concatenate(list(samples.values())))
    spaces = {"z": z[rows]}
    if (cells := expression_of(adata, source, layer)) is not None:
        # The axes come from a plain random sample, which favours no column.
        basis = at_most(np.flatnonzero(usable), max_cells, rng)
        pcs = principal_components(first_modality(cells).counts, basis, rows, n_pcs)
        spaces = {"PCA": pcs, **spaces}
    tables = {
        (space, name): _scores(
            points[rows.searchsorted(sample)], columns[name][sample], n_folds, seed
        )
        for space, points in spaces.items()
        for name, sample in samples.items()
    }
    return pd.concat(tables, names=["embedding", "labels", "label"]).reset_index()


def clusterability_summary(table: pd.DataFrame) -> pd.DataFrame:
    """Table 1 itself: a row for each embedding and label column of a `clusterability` table."""
    groups = table.groupby(["embedding", "labels"], sort=False, as_index=False)
    return groups.agg(
        n_labels=("label", "size"),
        accuracy=("accuracy", "mean"),
        accuracy_sd=("fold_sd", "first"),
        silhouette=("silhouette", "mean"),
        silhouette_sd=("silhouette", "std"),
    )


def _scores(points: np.ndarray, labels: pd.Categorical, n_folds: int, seed: int) -> pd.DataFrame:
    codes = labels.codes
    cells = pd.DataFrame({"label": labels, "correct": np.nan, "silhouette": np.nan})
    cells["fold"] = deal_folds(codes, np.arange(len(codes)), n_folds, np.random.default_rng(seed))
    if 1 < len(np.unique(codes)) < len(codes):
        forest = RandomForestClassifier(N_TREES, class_weight="balanced", random_state=seed)
        predicted = cross_val_predict(forest, points, codes, cv=PredefinedSplit(cells["fold"]))
        cells["correct"] = (predicted == codes).astype(float)
        cells["silhouette"] = silhouette_samples(points, codes)
    recall = cells.groupby(["fold", "label"], observed=True)["correct"].mean()
    table = cells.groupby("label", observed=True).agg(
        n_cells=("fold", "size"), accuracy=("correct", "mean"), silhouette=("silhouette", "mean")
    )
    return table.assign(fold_sd=recall.groupby("fold").mean().std()).rename(index=str)
