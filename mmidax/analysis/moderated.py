"""Tests of a condition's effect in a few samples, for many genes or types at once.

A sample's value varies for two reasons. The noise from drawing its cells is known, and is larger
in a small or shallow sample. The spread between donors is not known, and a few donors say little
about it. So each test is made at every spread, and the results are averaged by how likely that
spread is, given the column's own residuals and those of the other columns. With no noise, this is
the moderated t-test of Smyth (2004).
"""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

# Spreads are variances, of logarithms or of standardised values. Models are fitted at the first
# of these grids and interpolated to the second.
_FITTED = np.exp(np.linspace(-10, 6, 17))
_SPREADS = np.exp(np.linspace(-10, 6, 129))
_PRIOR_FREEDOMS = 2 ** np.arange(1, 7.5, 0.5)
_PRIOR_COUNT = 0.125
"""As in edgeR. It keeps the fold change finite where a side has no counts."""
_COLUMNS_OF_A_PRIOR = 150
_MOST_PRIORS = 30


class Effects(NamedTuple):
    """Of the design's last term. Each is [columns]."""

    effect: np.ndarray
    error: np.ndarray
    p_value: np.ndarray


class _Fit(NamedTuple):
    """At one spread. Each is [columns]."""

    effect: np.ndarray
    log_variance: np.ndarray
    z: np.ndarray
    log_likelihood: np.ndarray
    """Of the residuals alone."""


def linear_effects(
    design: np.ndarray, values: np.ndarray, noise: np.ndarray, margin: np.ndarray | float = 0
) -> Effects:
    """For normal `values` [columns, samples], whose variance is `noise` [samples] plus the spread.

    Only the part of an effect beyond its `margin` counts as evidence. The columns are few and may
    be correlated, so each is judged by its own residuals.
    """
    fits = []
    for spread in _FITTED:
        weights = np.broadcast_to(1 / (noise + spread), values.shape)
        inverse = np.linalg.inv(_information(design, weights))
        terms = np.einsum("cij,cj->ci", inverse, (weights * values) @ design)
        misfit = (weights * (values - terms @ design.T) ** 2 - np.log(weights)).sum(axis=1)
        effect, variance = terms[:, -1], inverse[:, -1, -1]
        likelihood = (np.linalg.slogdet(inverse)[1] - misfit) / 2
        z = (effect - effect.clip(-margin, margin)) / np.sqrt(variance)
        fits.append(_Fit(effect, np.log(variance), z, likelihood))
    return _averaged(fits, np.full(len(values), 1 / np.mean(1 / noise)), borrow=0)


def count_effects(
    design: np.ndarray, counts: np.ndarray, sizes: np.ndarray, borrow: float = 1
) -> Effects:
    """For Poisson `counts` [columns, samples] about `sizes` times a log-normal rate.

    A negative binomial would compare arithmetic means, and so take one outlying donor for a change.
    Effects are natural logarithms. Each column borrows from those that have about as many counts,
    with the weight `borrow`, which is 1 if they are independent.
    """
    sizes = np.broadcast_to(sizes / sizes.mean(axis=-1, keepdims=True), counts.shape)
    counts = counts + _PRIOR_COUNT * sizes
    means, results = counts.mean(axis=1), np.empty((3, len(counts)))
    n_priors = np.clip(len(means) // _COLUMNS_OF_A_PRIOR, 1, _MOST_PRIORS)
    for alike in np.array_split(np.argsort(means), n_priors):
        fits = _count_fits(design, counts[alike], sizes[alike])
        if len(design) == design.shape[1]:  # Nothing shows a spread, and a wide one inflates folds.
            fits = fits[:1] * len(fits)
        results[:, alike] = _averaged(fits, 1 / means[alike], borrow)
    return Effects(*results)


def _count_fits(design: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> list[_Fit]:
    """Likelihood ratio tests, and Cox and Reid's likelihood of the spread."""
    start = np.log((counts / sizes + counts.mean(axis=1, keepdims=True)) / 2)
    terms, null_terms = (start @ np.linalg.pinv(each).T for each in (design, design[:, :-1]))
    fits, offsets = [], np.log(sizes)
    for spread in _FITTED:  # Each fit starts from the one before.
        fitted, weights = _maximise(design, counts, offsets, spread, terms)
        null_fitted, _ = _maximise(design[:, :-1], counts, offsets, spread, null_terms)
        inverse = np.linalg.inv(_information(design, weights))
        z = np.sign(terms[:, -1]) * np.sqrt(2 * (fitted - null_fitted).clip(0))
        likelihood = fitted + np.linalg.slogdet(inverse)[1] / 2
        fits.append(_Fit(terms[:, -1].copy(), np.log(inverse[:, -1, -1]), z, likelihood))
    return fits


def _maximise(
    design: np.ndarray, counts: np.ndarray, offsets: np.ndarray, spread: float, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method on `terms`, in place. Returns the log likelihood and the samples' weights.

    Each sample's own rate is integrated out by Laplace's method, about its most likely mean.
    """
    moving, means = np.arange(len(counts)), np.empty(counts.shape)
    for remaining in range(100, -1, -1):
        usual = offsets[moving] + terms[moving] @ design.T
        excess = special.wrightomega(usual + spread * counts[moving] + np.log(spread))
        means[moving] = own = excess / spread
        slope = counts[moving] - own - excess / (1 + excess) ** 2 / 2
        curvature = own / (1 + excess) + (excess * (1 - excess)).clip(0) / (1 + excess) ** 4 / 2
        step = np.linalg.solve(_information(design, curvature), (slope @ design)[..., None])[..., 0]
        unsettled = (step * (slope @ design)).sum(axis=1) > 1e-4
        if not (remaining and unsettled.any()):
            break
        moving, step = moving[unsettled], step[unsettled]
        terms[moving] += step / np.abs(step @ design.T).max(axis=1, keepdims=True).clip(1)
    departures = np.log(means) - offsets - terms @ design.T
    parts = counts * np.log(means) - means - (departures**2 / spread + np.log1p(spread * means)) / 2
    return parts.sum(axis=1), means / (1 + spread * means)


def _information(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[columns, terms, terms]"""
    return np.tensordot(weights, design[:, :, None] * design[:, None, :], 1)


def _averaged(fits: list[_Fit], noise: np.ndarray, borrow: float) -> Effects:
    between = CubicSpline(np.log(_FITTED), np.eye(len(_FITTED)))(np.log(_SPREADS))
    fit = _Fit(*np.transpose(fits, (1, 2, 0)) @ between.T)
    weights = _posterior(fit.log_likelihood, noise, borrow)
    effect, variance, below, above = (
        (weights * each).sum(axis=1)
        for each in (fit.effect, np.exp(fit.log_variance), *special.ndtr([fit.z, -fit.z]))
    )
    return Effects(effect, np.sqrt(variance), np.minimum(2 * np.minimum(below, above), 1))


def _posterior(log_likelihood: np.ndarray, noise: np.ndarray, borrow: float) -> np.ndarray:
    """[columns, spreads] the probability of each spread.

    Noise plus spread has a scaled inverse chi-squared prior. Its scale and its degrees of freedom
    are averaged over too, so that a few columns are not trusted as if they were many.
    """
    likelihood = special.softmax(log_likelihood, axis=1) + 1e-300
    levels, level_of = np.unique(np.round(4 * np.log(noise)) / 4, return_inverse=True)
    usual, freedom = (grid.reshape(-1, 1) for grid in np.meshgrid(_SPREADS[::2], _PRIOR_FREEDOMS))
    priors, evidence = [], np.empty((len(noise), len(usual)))
    for index, level in enumerate(np.exp(levels)):
        ratio = (level + usual) / (level + _SPREADS)
        density = freedom / 2 * (np.log(ratio) - ratio) + np.log(_SPREADS / (level + _SPREADS))
        priors.append(special.softmax(density, axis=1))
        evidence[level_of == index] = np.log(likelihood[level_of == index] @ priors[-1].T)
    # Jeffreys's prior, under which a column that borrows nothing gets Student's test.
    vague = np.log(usual.T / (noise[:, None] + usual.T))
    of_priors = special.softmax(vague + borrow * (evidence.sum(axis=0) - evidence), axis=1)
    for index, prior in enumerate(priors):
        likelihood[level_of == index] *= of_priors[level_of == index] @ prior + 1e-300
    return likelihood / likelihood.sum(axis=1, keepdims=True)
