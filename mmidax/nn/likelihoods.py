"""Likelihood heads: how a decoder's outputs explain a cell."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mmidax.nn.counts import nb_log_prob, zinb_log_prob
from mmidax.nn.normalise import fill_missing, library_size
from mmidax.nn.reduce import row_logsumexp, row_sum

Outputs = tuple[jax.Array, ...]
"""The decoder's linear outputs, each [cells, features]. Profiles are added to the first."""
Parameters = dict[str, jax.Array]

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
