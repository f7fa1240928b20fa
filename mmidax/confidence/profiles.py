"""Each type's counts on all the genes that the reference measured, as a negative binomial.

    log mean = the type's profile + the cell's programmes, which are integrated out

A gene that a query lacks is left out of the likelihood, so any genes can be mapped.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, special
from sklearn.utils.extmath import randomized_svd

from mmidax.data.counts import with_values
from mmidax.data.groups import group_sums
from mmidax.preprocess.sampling import thinned

MOST_GENES = 2000
"""The most that a cell is judged on."""
MARKER_FOLD = 4.0
"""A type has this much more of its markers than the other types have."""
_PRIOR_CELLS = 10.0
"""A gene's dispersion is drawn towards the usual one as if by this many informative cells."""
_DISPERSIONS = 0.05, 20.0
_PROGRAMMES, _CELLS, _GENES = 24, 2000, 4000
"""How many programmes there are, and the cells and the best detected genes that they come from."""
_LOADING = 0.15
"""The prior standard deviation of a loading."""
_UNKNOWN = 0.02
"""The prior probability that a cell is of none of the types."""
_UNKNOWN_DISPERSION = 1.0
"""An unknown type differs from the average type by this much more than the known ones do."""
_CANDIDATES = 16
"""The types for which a cell's whole likelihood is worked out."""
_CORRELATION = 0.017
"""What is left of it between genes, by which each further detected gene tells less."""
_SIZE_SPREAD, _ANY_SIZE = 0.3, 12.0
"""The variance of a cell's log total within a type, and the range of it on unknown platforms."""


class Profiles(NamedTuple):
    rates: np.ndarray
    """[types, genes] the mean counts in a cell of usual size for its type."""
    dispersions: np.ndarray
    """[genes] the variance of a rate among the cells of a type, over its square."""
    loadings: np.ndarray
    """[programmes, genes] on the log scale. All types share them."""
    sizes: np.ndarray
    """[types] how many cells each has."""

    @property
    def shares(self) -> np.ndarray:
        return self.rates / self.rates.sum(1, keepdims=True)

    def genes(self, columns: np.ndarray) -> Self:
        rates, dispersions, loadings = (x[..., columns] for x in self[:3])
        return self._replace(rates=rates, dispersions=dispersions, loadings=loadings)

    def folds(self) -> np.ndarray:
        """[types, genes] a gene's share in a type over its mean share in the other types."""
        shares, n_others = self.shares, len(self.rates) - 1
        return shares * n_others / (shares.sum(0) - shares).clip(1e-12) + (n_others == 0)

    def marking(self) -> np.ndarray:
        """[types, genes] about what a gene tells, in a cell of a type, against the other types."""
        return self.rates / (1 + self.rates) * np.log(self.folds()).clip(0, 5) ** 2

    def best_markers(self, n: int) -> np.ndarray:
        """The sorted columns of at most `n` genes, to which each type gives its best in turn."""
        if self.rates.shape[1] <= n:
            return np.arange(self.rates.shape[1])
        scores = self.marking() + 1e-3 * self.rates / (1 + self.rates)
        turns = np.full(scores.shape[1], n)
        for own in scores:
            np.minimum.at(turns, np.argsort(-own)[:n], np.arange(n))
        return np.sort(np.argsort(turns, kind="stable")[:n])


class Posterior(NamedTuple):
    probabilities: np.ndarray
    """[cells, types] if the cell is of one of them."""
    novelty: np.ndarray
    """[cells] the probability that it is not."""


def fit_profiles(counts: sparse.csr_array, types: np.ndarray, sizes: np.ndarray) -> Profiles:
    """By moments, from some cells of each of the types, which have these `sizes` in all."""
    depths, n = np.maximum(counts.sum(axis=1), 1e-6), len(sizes)
    shares = with_values(counts, counts.data / np.repeat(depths, np.diff(counts.indptr)))
    pairs = with_values(shares, shares.data * np.maximum(counts.data - 1, 0))
    weights = np.sqrt(depths)  # Halfway between counting every cell alike and every count alike.
    cells, totals, weight, logs = (
        np.bincount(types, w, n).astype("f4")[:, None] + 1e-6
        for w in (None, depths, weights, np.log(depths))
    )
    first, second = (
        group_sums(sparse.diags_array(w.astype("f4")) @ x, types, n).toarray() / weight
        for x, w in ((shares, weights), (pairs, weights / depths))
    )
    per_cell = first * totals / cells
    evidence = cells * np.square(per_cell / (1 + per_cell))
    own = (second / np.maximum(first**2, 1e-30) - 1).clip(*_DISPERSIONS)
    usual = _PRIOR_CELLS * np.average(own, weights=evidence + 1e-12)
    dispersions = ((evidence * own).sum(0) + usual) / (evidence.sum(0) + _PRIOR_CELLS)
    smoothed = _shrunk(first, totals, dispersions / cells)
    some = thinned(np.arange(len(types)), _CELLS)
    loadings = _loadings(counts[some], types[some], smoothed, dispersions)
    rates = smoothed * np.exp(logs / cells)
    return Profiles(rates.astype("f4"), dispersions.astype("f4"), loadings, sizes)


def _shrunk(shares: np.ndarray, totals: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each share is drawn towards the gene's mean, as far as the types seem not to differ in it."""
    mean = (shares * np.sqrt(totals)).sum(0) / np.sqrt(totals).sum() + 0.5 / totals.sum()
    errors = 1 / (totals * mean) + noise
    weights = 1 / np.square(errors + 1)
    between = (weights * (np.square(shares / mean - 1) - errors)).sum(0) / weights.sum(0)
    kept = 1 / (1 + 1 / (totals * mean * between.clip(0.1)))
    return kept * shares + (1 - kept) * mean


def _loadings(
    counts: sparse.csr_array, types: np.ndarray, shares: np.ndarray, dispersions: np.ndarray
) -> np.ndarray:
    genes = np.argsort(-np.bincount(counts.indices, minlength=counts.shape[1]))[:_GENES]
    x, expected = counts[:, genes].toarray(), shares[:, genes].astype("f4")[types]
    expected *= (x.sum(1, keepdims=True) + 1e-3) / expected.sum(1, keepdims=True)
    excess = 1 + expected * dispersions[genes].astype("f4")
    deviation = np.sqrt(expected * excess + 0.1)
    residuals = ((x - expected) / deviation).clip(-6, 6)
    n = max(min(_PROGRAMMES, min(x.shape) // 10), 1)
    scores = randomized_svd(residuals, n, n_iter=2, random_state=0)[0] * np.sqrt(len(x))
    loadings = np.zeros((n, counts.shape[1]), np.float32)
    information = (expected / excess).sum(0) + _LOADING**-2
    loadings[:, genes] = scores.T @ (residuals * deviation / excess) / information
    return loadings


def posterior(profiles: Profiles, counts: sparse.csr_array) -> Posterior:
    """Of cells on the genes of `profiles`. No cell's result depends on another."""
    x, shares = counts.toarray(), profiles.shares
    totals, mean = x.sum(1), shares.mean(0)
    left = profiles.dispersions - np.square(profiles.loadings).sum(0)
    within = np.maximum(left, profiles.dispersions / 2)
    known = np.full((len(x), len(shares)), -np.inf)
    for k, wanted in enumerate(nearest_types(shares, counts, _CANDIDATES).T):
        if wanted.any():
            known[wanted, k] = log_likelihood(x[wanted], shares[k], within, profiles.loadings)
    between = np.square(shares / mean).mean(0) * (1 + within) - 1 + _UNKNOWN_DISPERSION
    unknown = log_likelihood(x, mean, between, profiles.loadings)
    unknown += (log_normaliser(counts, between) - log_normaliser(counts, within)).sum(axis=1)

    temperature = 1 + _CORRELATION * np.diff(counts.indptr)
    prior = np.log(profiles.sizes / profiles.sizes.sum() + 1e-12)
    logits = known / temperature[:, None] + prior / np.sqrt(temperature)[:, None]
    odds = unknown / temperature + special.logit(_UNKNOWN) - special.logsumexp(logits, axis=1)
    logits += _of_size(totals, profiles.rates.sum(1)) / np.sqrt(temperature)[:, None]
    return Posterior(special.softmax(logits, axis=1), special.expit(odds))


def log_likelihood(
    x: np.ndarray, shares: np.ndarray, dispersions: np.ndarray, loadings: np.ndarray
) -> np.ndarray:
    """[cells] in one type, less the `log_normaliser`. Laplace's method takes out the programmes."""
    expected = expected_counts(x, shares, dispersions)
    excess = 1 + expected * dispersions
    # The curvature is that of a cell with a count a gene, scaled to each cell's information.
    usual = len(shares) * shares / (1 + len(shares) * shares * dispersions)
    curvature, axes = np.linalg.eigh((loadings * usual) @ loadings.T)
    curvature = curvature.clip(0) * (expected / excess).sum(1, keepdims=True) / usual.sum()
    turned = axes.T @ loadings
    slopes = np.minimum((x - expected) / excess, 2 / dispersions) @ turned.T
    state = slopes / (1 + curvature)
    logs = np.log(expected) + (state @ turned).clip(-10, 10)
    excess = np.log(1 + np.exp(logs) * dispersions)
    fit = np.einsum("cg,cg->c", x, logs - excess) - np.einsum("cg,g->c", excess, 1 / dispersions)
    return fit - (state**2 + np.log1p(curvature)).sum(1) / 2


def expected_counts(x: np.ndarray, shares: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
    """[cells, genes] at each cell's likeliest size, which one loud gene does not rule."""
    expected = (x.sum(1, keepdims=True) + np.float32(1e-6)) * shares
    for _ in range(2):
        weights = 1 / (1 + expected * dispersions)
        seen, due = (np.einsum("cg,cg->c", each, weights) + 1e-6 for each in (x, expected))
        expected *= (seen / due)[:, None]
    return expected


def log_normaliser(counts: sparse.csr_array, dispersions: np.ndarray) -> sparse.csr_array:
    """[cells, genes] the terms that do not depend on the mean, but for log x!."""
    shapes = 1 / dispersions.astype(float)[counts.indices]
    terms = special.gammaln(counts.data + shapes) - special.gammaln(shapes)
    return with_values(counts, terms - counts.data * np.log(shapes))


def nearest_types(shares: np.ndarray, counts: sparse.csr_array, n: int) -> np.ndarray:
    """[cells, types] true for the `n` that are nearest by Hellinger's distance."""
    likeness, n = counts.sqrt() @ np.sqrt(shares).T, min(n, len(shares))
    return likeness >= np.partition(likeness, -n)[:, [-n]]


def _of_size(totals: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """[cells, types] the log density of each cell's total, which may be another platform's."""
    variance = _SIZE_SPREAD + 1 / (usual + 1)
    distance = np.square(np.log1p(totals)[:, None] - np.log1p(usual)) / variance
    return np.log(np.exp(-distance / 2) / np.sqrt(2 * np.pi * variance) + 1 / _ANY_SIZE)
