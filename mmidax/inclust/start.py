"""First clusters for the cells without a label, in NumPy, on a bounded sample."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import normalize

from mmidax.cluster.neighbours import nearest_neighbours
from mmidax.data.groups import to_groups
from mmidax.inclust.new_types import seed_new_types
from mmidax.inclust.objective import ANY_KNOWN
from mmidax.inclust.training_set import TrainingSet
from mmidax.nn.normalise import at_depth
from mmidax.preprocess.batch_shifts import covariate_effects
from mmidax.preprocess.normalise import standardiser
from mmidax.preprocess.pca import principal_axes

_COMPONENTS = 30
_MIXTURE_COMPONENTS = 20
_TRIES = 24
_CELLS_PER_TRY = 5000
_MOST_WORK = 1.5e6
"""Cells times clusters times tries."""
_TEACHING_CELLS = 6000
_INVERSE_PENALTY = 100.0
"""For features whose variances sum to 1."""
_NEIGHBOURS = 15
_LEAD = 1.5
"""A label needs this many times the votes of the next."""


def first_labels(sample: TrainingSet) -> np.ndarray:
    """[sampled cells] the given labels, and for the other cells a new type or one of those."""
    settings, given, covariates = sample.settings, sample.labels, sample.covariates
    if not settings.start.enabled or given.min() >= 0:
        return given
    components, added = sample.selection.projection(sample.values), sample.added
    if given.max() < 0:
        # A neighbourhood's mean includes the cell, whose own values would only add noise.
        matrices = [components, *added] if sample.metadata.coordinates is None else added
        return first_clusters(matrices, covariates, settings.n_new, settings.seed).astype("i4")
    points = _beside(components[:, :_COMPONENTS], added).astype(float)
    # With no clusters to spare, new types still get one, so that they can be flagged.
    n_new, threshold = max(settings.n_new, 1), settings.start.novelty
    seeds = seed_new_types(points, given, covariates, n_new, threshold, settings.seed)
    views = [_beside(view, added) for view in _views(sample)]
    return transfer_labels(views, points, given, seeds, covariates)


def _views(sample: TrainingSet) -> list[np.ndarray]:
    """The sample's values on one or two scales."""
    values, depth = sample.values, sample.depth
    if depth is None:
        return [standardiser(values, by_column=sample.data.scale == "units")(values)]
    return [values] if depth > 0.9 else [values, at_depth(values, depth)]


def _beside(values: np.ndarray, added: list[np.ndarray]) -> np.ndarray:
    """`values`, and then each added matrix with the same total variance."""
    if not added:
        return values
    total = values.var(0).sum()
    return np.hstack([values, *(x * np.sqrt(total / (x.var(0).sum() or 1)) for x in added)])


def first_clusters(
    matrices: list[np.ndarray], covariates: np.ndarray, n_clusters: int, seed: int
) -> np.ndarray:
    """[cells] the likeliest of several Gaussian mixtures on the matrices' main components.

    The clusters share one covariance, so a direction counts by how well it parts them and not by
    its variance. k-means would cut along sequencing depth instead.
    """
    points = np.hstack([_leading(matrix, covariates) for matrix in matrices])
    some = np.random.default_rng(seed).permutation(len(points))[:_CELLS_PER_TRY]
    some = some if len(some) >= 10 * n_clusters else np.arange(len(points))
    tries = int(np.clip(_MOST_WORK / (len(some) * n_clusters), 3, _TRIES))
    mixture = GaussianMixture(
        n_clusters, covariance_type="tied", n_init=tries, tol=3e-4, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mixture.fit(points[some]).predict(points)


def _leading(matrix: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """The main components without the covariates' effects, scaled to a total variance of 1."""
    values = matrix - covariate_effects(matrix, covariates, np.zeros(len(matrix), int))
    values -= values.mean(0)
    points = values @ principal_axes(values, _MIXTURE_COMPONENTS)
    return points / (np.sqrt(points.var(0).sum()) or 1)


def transfer_labels(
    views: list[np.ndarray],
    points: np.ndarray,
    given: np.ndarray,
    seeds: np.ndarray,
    covariates: np.ndarray,
) -> np.ndarray:
    """[cells] `seeds`, with a given label in place of `ANY_KNOWN` wherever one is likely.

    Logistic regressions on each view [cells, n] vote, after the covariates are taken out, and the
    cell's neighbours among `points` get half of the vote. Alone, the network settles on its own
    first guesses, since its loss draws a cell to the cluster that it is already given.
    """
    query, classes = np.flatnonzero(seeds == ANY_KNOWN), np.unique(given[given >= 0])
    if len(classes) < 2 or not len(query):
        return seeds
    teachers, types = _teachers(given), given.copy()
    if covariates.size:
        types[query] = classes[_probabilities(views[0], given, teachers)[query].argmax(1)]
    votes = np.mean(
        [_probabilities(_without(x, covariates, types), given, teachers) for x in views], axis=0
    )
    points = normalize(_without(points, covariates, types))
    near = nearest_neighbours(points, np.ones(len(points), bool), _NEIGHBOURS)[query]
    votes = (votes[query] + votes[near].mean(1)) / 2
    (second, first), seeds = np.sort(votes)[:, -2:].T, seeds.copy()
    seeds[query] = np.where(first > _LEAD * second, classes[votes.argmax(1)], ANY_KNOWN)
    return seeds


def _teachers(given: np.ndarray) -> np.ndarray:
    """The labelled cells, with the largest types thinned if there are too many."""
    types = to_groups(given)
    most = max(map(len, types))
    while sum(min(len(rows), most) for rows in types) > _TEACHING_CELLS:
        most = int(0.9 * most)
    return np.concatenate(
        [rows[np.linspace(0, len(rows) - 1, min(len(rows), most), dtype=int)] for rows in types]
    )


def _without(values: np.ndarray, covariates: np.ndarray, types: np.ndarray) -> np.ndarray:
    values = values - covariate_effects(values, covariates, types)
    values -= values.mean(0)
    return values


def _probabilities(values: np.ndarray, given: np.ndarray, teachers: np.ndarray) -> np.ndarray:
    known = values[teachers]
    centre, spread = known.mean(0), np.sqrt(known.var(0).sum()) or 1
    regression = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        regression.fit((known - centre) / spread, given[teachers])
    return np.concatenate(
        [regression.predict_proba((x - centre) / spread) for x in np.array_split(values, 8)]
    )
