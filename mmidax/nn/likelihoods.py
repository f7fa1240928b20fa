"""Likelihoods: how a decoder's outputs explain a cell.

The negative binomials run on every gene of every cell. They avoid XLA's slow `lgamma` and
`digamma`, and their derivatives are worked out by hand, so that each compiles to one loop.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mmidax.nn.elementary import exp, log, log1p, reciprocal, row_logsumexp, row_sum, small_log1p
from mmidax.nn.normalise import fill_missing, library_size

Outputs = tuple[jax.Array, ...]
"""The decoder's linear outputs, each [cells, features]. Profiles are added to the first."""
Parameters = dict[str, jax.Array]
_Arrays = tuple[jax.Array, ...]

_LOG_SHAPE_LIMIT = 15.0


class Target(NamedTuple):
    """The cells to explain, [cells, features], on both scales. NaN marks a missing value."""

    values: jax.Array
    normalised: jax.Array


class Likelihood(Protocol):
    """What an arm needs of a likelihood. Any hashable object with these members will do."""

    n_outputs: ClassVar[int]

    def init(self, n_features: int) -> Parameters:
        """Parameters of its own, learned with the arm's."""

    def log_prob(self, params: Parameters, outputs: Outputs, target: Target) -> jax.Array:
        """[cells] the log-likelihood, summed over features."""

    def mean(self, params: Parameters, outputs: Outputs, library: ArrayLike) -> jax.Array:
        """[cells, features] the expected value, for cells of size `library` [cells or 1, 1]."""


def gaussian_log_prob(x: jax.Array, mean: jax.Array) -> jax.Array:
    """Minus half the squared error: log N(x; mean, 1) less its constant. 0 where `x` is NaN."""
    return -0.5 * jnp.where(jnp.isnan(x), 0, x - mean) ** 2


@dataclass(frozen=True)
class Gaussian:
    """Unit variance on the normalised scale, which is also the scale of its `mean`."""

    relu: bool = False
    """Rectify the mean, as the paper does. Only for input that is not centred."""
    n_outputs: ClassVar[int] = 1

    def init(self, n_features: int) -> Parameters:
        return {}

    def log_prob(self, params: Parameters, outputs: Outputs, target: Target) -> jax.Array:
        return row_sum(gaussian_log_prob(target.normalised, self.mean(params, outputs, 1.0)))

    def mean(self, params: Parameters, outputs: Outputs, library: ArrayLike) -> jax.Array:
        return jax.nn.relu(outputs[0]) if self.relu else outputs[0]


@dataclass(frozen=True)
class NegativeBinomial:
    """Counts with mean `library * softmax(output)` and a learned shape for each gene."""

    n_outputs: ClassVar[int] = 1

    def init(self, n_features: int) -> Parameters:
        return {"log_shape": jnp.zeros(n_features)}

    def log_prob(self, params: Parameters, outputs: Outputs, target: Target) -> jax.Array:
        return row_sum(nb_log_prob(*_scaled_to_library(params, outputs[0], target)))

    def mean(self, params: Parameters, outputs: Outputs, library: ArrayLike) -> jax.Array:
        return jax.nn.softmax(outputs[0]) * library


@dataclass(frozen=True)
class ZeroInflated(NegativeBinomial):
    """The same, with a second output for the log-odds of a dropout."""

    n_outputs: ClassVar[int] = 2

    def log_prob(self, params: Parameters, outputs: Outputs, target: Target) -> jax.Array:
        return row_sum(zinb_log_prob(*_scaled_to_library(params, outputs[0], target), outputs[1]))

    def mean(self, params: Parameters, outputs: Outputs, library: ArrayLike) -> jax.Array:
        return super().mean(params, outputs, library) * jax.nn.sigmoid(-outputs[1])


@dataclass(frozen=True)
class PaperZeroInflated:
    """Eq. 11 and 12, with outputs for r (ReLU), p and pi (sigmoids) and no library size."""

    n_outputs: ClassVar[int] = 3

    def init(self, n_features: int) -> Parameters:
        return {}

    def log_prob(self, params: Parameters, outputs: Outputs, target: Target) -> jax.Array:
        r, p, pi = outputs
        return row_sum(zinb_log_prob(fill_missing(target.values), -p, jax.nn.relu(r) + 1e-6, pi))

    def mean(self, params: Parameters, outputs: Outputs, library: ArrayLike) -> jax.Array:
        r, p, pi = outputs
        return (jax.nn.relu(r) + 1e-6) * jnp.exp(jax.nn.log_sigmoid(-pi) - p)


def _scaled_to_library(
    params: Parameters, output: jax.Array, target: Target
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The counts, logits and shape of a negative binomial whose means sum to the cell's size."""
    log_shape = jnp.clip(params["log_shape"], -_LOG_SHAPE_LIMIT, _LOG_SHAPE_LIMIT)
    offset = jnp.log(library_size(target.values)) - row_logsumexp(output)[..., None]
    return fill_missing(target.values), output + offset - log_shape, jnp.exp(log_shape)


LIKELIHOODS: dict[str, Likelihood] = {
    "gaussian": Gaussian(),
    "nb": NegativeBinomial(),
    "zinb": ZeroInflated(),
    "paper-gaussian": Gaussian(relu=True),
    "paper-zinb": PaperZeroInflated(),
}


@jax.custom_jvp
def nb_log_prob(counts: jax.Array, logits: jax.Array, shape: jax.Array) -> jax.Array:
    """log NB(counts), with mean `shape * exp(logits)` and variance `mean + mean² / shape`.

    The arguments broadcast. `logits` is the log-odds of the paper's 1 - p. Counts may be fractional
    and get no gradient. `shape` may lie anywhere from 1e-8 to 1e8.
    """
    return _nb(counts, logits, shape)[0]


@nb_log_prob.defjvp
def _nb_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    value, by_logits, by_shape = _nb(*primals)
    return value, by_logits * tangents[1] + by_shape * tangents[2]


@jax.custom_jvp
def zinb_log_prob(
    counts: jax.Array, logits: jax.Array, shape: jax.Array, dropout: jax.Array
) -> jax.Array:
    """The same with an extra zero at probability `sigmoid(dropout)` (Eq. 11)."""
    return _zinb(counts, logits, shape, dropout)[0]


@zinb_log_prob.defjvp
def _zinb_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    value, by_logits, by_shape, by_dropout = _zinb(*primals)
    return value, by_logits * tangents[1] + by_shape * tangents[2] + by_dropout * tangents[3]


def _nb(x: jax.Array, logits: jax.Array, r: jax.Array) -> _Arrays:
    """The log-probability and its derivatives in `logits` and `r`."""
    odds = exp(-jnp.abs(logits))
    tail = small_log1p(odds)
    log_p, log_not_p = -jnp.maximum(logits, 0) - tail, jnp.minimum(logits, 0) - tail
    binomial, binomial_slope = _log_binomial(x, r)
    value = r * log_p + jnp.where(x > 0, binomial + x * log_not_p, 0)
    by_logits = jnp.where(logits > 0, x * odds - r, x - r * odds) / (1 + odds)
    return value, by_logits, jnp.where(x > 0, binomial_slope + log_p, log_p)


def _zinb(x: jax.Array, logits: jax.Array, r: jax.Array, dropout: jax.Array) -> _Arrays:
    """The log-probability and its derivatives in `logits`, `r` and `dropout`."""
    nb, by_logits, by_r = _nb(x, logits, r)
    log_zero = -r * (jnp.maximum(logits, 0) + small_log1p(exp(-jnp.abs(logits))))
    # The log-odds that a zero came from the negative binomial and not from a dropout.
    evidence = log_zero - dropout
    posterior_odds, prior_odds = exp(-jnp.abs(evidence)), exp(-jnp.abs(dropout))
    inverse_prior = reciprocal(1 + prior_odds)
    is_measured = (x > 0) | (evidence > 0)
    posterior_odds = jnp.where(x > 0, 0, posterior_odds)
    measured = jnp.where(is_measured, 1, posterior_odds) / (1 + posterior_odds)
    value = (
        jnp.where(is_measured, nb, dropout)
        - jnp.maximum(dropout, 0)
        + log((1 + posterior_odds) * inverse_prior)
    )
    by_dropout = jnp.where(dropout > 0, prior_odds, 1) * inverse_prior - measured
    return value, measured * by_logits, measured * by_r, by_dropout


def _log_binomial(x: jax.Array, r: jax.Array) -> _Arrays:
    """lgamma(x + r) - lgamma(r) - lgamma(x + 1), and its derivative in r.

    The recurrence of the gamma function moves each argument to 3 or more. The large terms of the
    three Stirling series then cancel on paper, not in float32, and leave two log1p.
    """
    n = x + r
    a, b, c = n + 3, r + 3, x + 3
    inverse_a, inverse_b, inverse_c = reciprocal(a), reciprocal(b), reciprocal(c)
    rising_n, rising_r = n * (n + 1) * (n + 2), r * (r + 1) * (r + 2)
    inverse_n = reciprocal(rising_n)
    log_growth = log1p(x * inverse_b)
    shifts = (rising_r * inverse_n) * ((x + 1) * inverse_a) * ((x + 2) * inverse_a)
    value = (
        (b - 0.5) * log_growth
        + (c - 0.5) * log1p(r * inverse_c)
        + log(shifts * jnp.sqrt(inverse_a))
        + (_stirling(inverse_a) - _stirling(inverse_b) - _stirling(inverse_c))
        + (3 - 0.5 * math.log(2 * math.pi))
    )
    slope = (
        log_growth
        + (_stirling_slope(inverse_b) - _stirling_slope(inverse_a))
        + ((3 * r * (r + 2) + 2) * reciprocal(rising_r) - (3 * n * (n + 2) + 2) * inverse_n)
    )
    return value, slope


def _stirling(w: jax.Array) -> jax.Array:
    """lgamma(z) less Stirling's formula, at w = 1 / z. Good to 3e-7 from z = 3."""
    w2 = w * w
    return w * (1 / 12 - w2 * (1 / 360 - w2 * (1 / 1260)))


def _stirling_slope(w: jax.Array) -> jax.Array:
    """log(z) - digamma(z), at w = 1 / z."""
    w2 = w * w
    return 0.5 * w + w2 * (1 / 12 - w2 * (1 / 120 - w2 * (1 / 252)))
