"""What another platform does to all types alike, and which cells no platform could explain.

A platform counts each gene more or less readily, whatever type it marks. So the cells of a type
keep its markers, on the whole, and cells that have lost them are other biology.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmidax.confidence.profiles import (
    MARKER_FOLD,
    MOST_GENES,
    Profiles,
    expected_counts,
    log_normaliser,
    posterior,
)
from mmidax.data.groups import group_sums, to_groups
from mmidax.preprocess.sampling import thinned

_FEWEST_MARKERS, _MARKERS = 4, 40
_LOST = 0.2
"""Cells have lost a type's markers if they have less than this share of them."""
_VOTE, _DECISIVE = 2.0, 4.0
"""In log-odds: the most that one gene says, and what shows that a single cell has lost them."""
_TYPE_SPECIFIC = 0.05
"""The variance among types of a gene's log factor, which no number of cells makes up for."""
_ROUNDS, _CELLS, _GENES = 3, 1000, 500
_MULTIPLES = 2 ** np.arange(6, dtype=np.float32)


class Platform(NamedTuple):
    factors: np.ndarray
    """[genes] its counts over the reference's."""
    dispersions: np.ndarray
    """[genes] among the cells of a type, or 0 where that is not known."""

    def view(self, profiles: Profiles) -> Profiles:
        """The types as this platform would show them."""
        dispersions = np.maximum(profiles.dispersions, self.dispersions)
        return profiles._replace(rates=profiles.rates * self.factors, dispersions=dispersions)


def observed_and_expected(
    shares: np.ndarray, counts: sparse.csr_array, types: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[groups, genes] each one's counts, and those that its cells' `types` would give.

    The two are scaled to agree on the typical gene, since a few loud genes can rule a total.
    """
    observed = group_sums(counts, groups, groups.max() + 1).toarray()
    depths = np.zeros((len(observed), len(shares)), np.float32)
    np.add.at(depths, (groups, types), counts.sum(axis=1))
    expected = depths @ shares
    ratios, weights = _log_ratios(observed, expected)
    return observed, expected * np.exp(_median(ratios.T, weights.T))[:, None]


def shared_factors(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """[genes] the median over the groups, so that what only one of them shows is left alone."""
    if not len(observed):
        return np.ones(observed.shape[1], np.float32)
    return np.exp(_median(*_log_ratios(observed, expected)))


def keeps_markers(profiles: Profiles, counts: sparse.csr_array, types: np.ndarray) -> np.ndarray:
    """[cells] false for those that lack their type's markers, singly or together."""
    kept, shares, marking = np.ones(len(types), bool), profiles.shares, profiles.marking()
    known, groups = np.unique(types, return_inverse=True)
    expected = observed_and_expected(shares, counts, types, groups)[1]
    marking *= profiles.folds() > MARKER_FOLD
    for k, rows, due in zip(known, to_groups(groups), expected, strict=True):
        genes = np.argsort(-marking[k])[: min(_MARKERS, np.count_nonzero(marking[k]))]
        if len(genes) < _FEWEST_MARKERS:
            continue
        x, totals = counts[rows][:, genes].toarray(), counts[rows].sum(axis=1)
        means = totals[:, None] / (totals.sum() + 1e-6) * due[genes]
        # Each gene votes between the type's level and a tenth of it, with geometric noise.
        votes = _log_geometric(x, means) - _log_geometric(x, means / 10)
        singly = votes.clip(-_VOTE, _VOTE).sum(1) > -_DECISIVE
        ratios, weights = _log_ratios(x[singly].sum(0), means[singly].sum(0))
        kept[rows] = singly & (_median(ratios, weights * marking[k, genes]) > np.log(_LOST))
    return kept


def measure_platform(profiles: Profiles, counts: sparse.csr_array, types: np.ndarray) -> Platform:
    """From cells whose `types` are known."""
    groups = np.unique(types, return_inverse=True)[1]
    factors = shared_factors(*observed_and_expected(profiles.shares, counts, types, groups))
    seen, some = (
        profiles._replace(rates=profiles.rates * factors),
        thinned(np.arange(len(types)), _CELLS),
    )
    genes, dispersions = profiles.best_markers(MOST_GENES), np.zeros_like(profiles.dispersions)
    seen, x = seen.genes(genes), counts[some][:, genes]
    expected = expected_counts(x.toarray(), seen.shares[types[some]], seen.dispersions)
    dispersions[genes] = _likeliest_dispersions(x, expected, seen.dispersions)
    scale = np.median(x.sum(axis=1) / seen.rates.sum(1)[types[some]]) or 1
    return Platform((factors * scale).astype("f4"), dispersions)


def _likeliest_dispersions(
    counts: sparse.csr_array, expected: np.ndarray, least: np.ndarray
) -> np.ndarray:
    """[genes] among a few multiples of the `least`."""
    x, fits = counts.toarray(), []
    for multiple in _MULTIPLES:
        shapes = 1 / (multiple * least)
        of_counts = log_normaliser(counts, multiple * least).sum(axis=0)
        fits.append(of_counts - ((x + shapes) * np.log1p(expected / shapes)).sum(0))
    return least * _MULTIPLES[np.argmax(fits, axis=0)]


def types_on_new_platform(profiles: Profiles, counts: sparse.csr_array) -> np.ndarray:
    """[cells] Cells go to their likeliest type and the platform follows them, in turn."""
    genes, some = profiles.best_markers(_GENES), thinned(np.arange(counts.shape[0]), _CELLS)
    profiles, counts = profiles.genes(genes), counts[:, genes]
    seen, sample = profiles, counts[some]
    for _ in range(_ROUNDS):
        types = posterior(seen, sample).probabilities.argmax(1)
        if not (kept := keeps_markers(profiles, sample, types)).any():
            break
        seen = measure_platform(profiles, sample[kept], types[kept]).view(profiles)
    return posterior(seen, counts).probabilities.argmax(1)


def _log_geometric(x: np.ndarray, means: np.ndarray) -> np.ndarray:
    return x * np.log(means + 1e-12) - (x + 1) * np.log1p(means)


def _log_ratios(observed: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And their precisions."""
    return np.log((observed + 1) / (expected + 1)), 1 / (1 / (expected + 1e-3) + _TYPE_SPECIFIC)


def _median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Along the first axis. NumPy's weighted quantile takes the columns one by one."""
    order = np.argsort(values, axis=0)
    reached = np.take_along_axis(weights, order, 0).cumsum(0)
    middle = (reached >= reached[-1] / 2).argmax(0, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, middle, 0), 0)[0]
