"""The tables that describe an inClust fit, as they appear in `uns`."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from mmidax.inclust.fitted import Fitted
from mmidax.inclust.recipe import Fit

TABLES = ("types", "history")
NOVEL = 0.5
"""A cell of higher novelty is counted as new."""
_N_MARKERS = 10


def by_size(fit: Fit) -> np.ndarray:
    """[types] the clusters that are shown, largest first."""
    shown = np.flatnonzero(fit.fitted.clusters.shown)
    return shown[np.argsort(-_totals(fit)[shown], kind="stable")]


def mode(labels: np.ndarray, present: np.ndarray, n_new: int) -> str:
    if labels.max() < 0:
        return "unsupervised"
    if (labels[present] >= 0).all():
        return "supervised"
    return "guided" if n_new else "semi-supervised"


def types_table(
    fit: Fit, labels: np.ndarray, label_names: list[str], features: Sequence[str]
) -> pd.DataFrame:
    """A given label keeps its name. Other types are numbered by falling size."""
    clusters, prefix = by_size(fit), "new_" if label_names else ""
    free = (name for i in count() if (name := f"{prefix}{i}") not in label_names)
    sizes, novelty = _totals(fit)[clusters], np.nan_to_num(fit.assignment.novelty)
    columns = {
        "type": [label_names[k] if k < len(label_names) else next(free) for k in clusters],
        "new": clusters >= len(label_names),
        "n_cells": sizes.astype(int),
        "n_labelled": _totals(fit, labels >= 0)[clusters].astype(int),
        "novelty": _totals(fit, novelty)[clusters] / np.maximum(sizes, 1),
        "markers": [
            ", ".join(features[i] for i in best) for best in _markers(fit.fitted, clusters)
        ],
    }
    return pd.DataFrame(columns)


def counts(fit: Fit, types: pd.DataFrame, labels: np.ndarray) -> dict[str, Any]:
    return {
        "n_types": len(types),
        "n_new_types": int(types["new"].sum()),
        "n_cells": len(labels),
        "n_empty_cells": int((fit.assignment.cluster < 0).sum()),
        "n_labelled": int((labels >= 0).sum()),
        "n_novel_cells": int((fit.assignment.novelty[labels < 0] > NOVEL).sum()),
        "n_features": len(fit.plan.genes.columns),
    }


def _totals(fit: Fit, weights: np.ndarray | None = None) -> np.ndarray:
    n_clusters = len(fit.fitted.clusters.shown)
    return np.bincount(fit.assignment.cluster + 1, weights, n_clusters + 1)[1:]


def _markers(fitted: Fitted, clusters: np.ndarray) -> list[np.ndarray]:
    """The genes that are most above the other types' mean, and above their highest."""
    prototypes = fitted.prototypes
    if prototypes is None or len(clusters) < 2:
        return [np.arange(0)] * len(clusters)
    weights = (prototypes.y[:, clusters] * prototypes.sizes[:, None]).T + 1e-9
    shared = np.flatnonzero(fitted.genes.shared)
    profiles = np.log1p(prototypes.profiles[:, shared] * fitted.genes.means[shared])
    means = weights @ profiles / weights.sum(1, keepdims=True)
    second, highest = np.sort(means, axis=0)[-2:]
    others = (means.sum(0) - means) / (len(means) - 1)
    scores = 2 * means - others - np.where(means == highest, second, highest)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :_N_MARKERS]
    return [shared[genes[score[genes] > 0]] for genes, score in zip(best, scores, strict=True)]
