"""Compare the types with labels from elsewhere."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import entr
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from mmidax.analysis.annotations import Annotated, known_labels_of, labels_of
from mmidax.errors import InputError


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
