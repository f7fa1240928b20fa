"""First clusters for the cells without a label, in NumPy, on a bounded sample."""

import numpy as np

from mmidax.inclust.settings import Settings
from mmidax.inclust.sources import Table
from mmidax.inclust.start.mixture import first_clusters
from mmidax.inclust.start.novel import seed_new_types
from mmidax.inclust.start.transfer import transfer_labels

_COMPONENTS = 30


def cluster_unlabelled(
    sample: Table,
    components: np.ndarray,
    added: list[np.ndarray],
    with_neighbours: bool,
    settings: Settings,
) -> np.ndarray:
    """[cells] a cluster for each, when none has a label."""
    # A neighbourhood's mean includes the cell, whose own values would only add noise.
    matrices = added if with_neighbours else [components, *added]
    return first_clusters(matrices, sample.covariates, settings.n_new, settings.seed)


def extend_labels(
    sample: Table,
    components: np.ndarray,
    added: list[np.ndarray],
    views: list[np.ndarray],
    settings: Settings,
) -> np.ndarray:
    """[cells] the given labels, and for the other cells a new type or one of those.

    `views` are the sample's values on one or more scales.
    """
    points = _beside(components[:, :_COMPONENTS], added).astype(float)
    # With no clusters to spare, new types still get one, so that they can be flagged.
    n_new, threshold = max(settings.n_new, 1), settings.start.novelty
    known = sample.labels, sample.covariates
    seeds = seed_new_types(points, *known, n_new, threshold, settings.seed)
    views = [_beside(view, added) for view in views]
    return transfer_labels(views, points, sample.labels, seeds, sample.covariates)


def _beside(values: np.ndarray, added: list[np.ndarray]) -> np.ndarray:
    """`values`, and then each added matrix with the same total variance."""
    if not added:
        return values
    total = values.var(0).sum()
    return np.hstack([values, *(x * np.sqrt(total / (x.var(0).sum() or 1)) for x in added)])
