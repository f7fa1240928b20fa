"""First labels for the unlabelled cells that are of a known type."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from mmidax.data.groups import to_groups
from mmidax.inclust.objective import ANY_KNOWN
from mmidax.inclust.start.points import covariate_effects

_TEACHING_CELLS = 6000
_INVERSE_PENALTY = 100.0
"""For features whose variances sum to 1."""
_NEIGHBOURS = 15
_LEAD = 1.5
"""A label needs this many times the votes of the next."""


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
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS + 1, len(points)), algorithm="brute")
    near = search.fit(points).kneighbors(points[query], return_distance=False)[:, 1:]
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
