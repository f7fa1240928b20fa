"""The default model of a cell, in which each type has gene programmes of its own.

    log mean = the type's profile + the state @ the type's loadings + the batch's shift

A type's loadings are mixtures of one dictionary of programmes, so memory grows with the number of
types and not with types times genes, and what one type learns helps the others.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from mmidax.nn.elementary import exp, row_argmax, row_sum
from mmidax.nn.layers import chosen_rows, init_kernel, product
from mmidax.nn.likelihoods import Outputs, Target
from mmidax.nn.normalise import fill_missing

MIXING_SCALE = 0.01
"""Gives the mixing weights about unit size, as the dictionary's have."""
_SHAPE = 20.0
"""The negative binomial's in a residual. It keeps the most expressed genes from ruling a state."""
_FLOOR, _MOST = 0.2, 6.0
"""Added to a count's variance, and the largest residual, so that no stray count makes a state."""


def pearson_residuals(counts: Any, expected: Any) -> tuple[Any, Any]:
    """The residuals, and what a unit change in the log mean adds to each. On host or device."""
    variance = expected * (1 + expected * (1 / _SHAPE)) + _FLOOR
    scale = jax.lax.rsqrt(variance) if isinstance(variance, jax.Array) else 1 / np.sqrt(variance)
    return ((counts - expected) * scale).clip(-_MOST, _MOST), expected * scale


class Programmes(nn.Module):
    """The decoder, and the state's posterior, which reads a cell with the decoder's own weights."""

    n_categories: int
    n_axes: int
    n_programmes: int
    n_features: int
    n_covariates: int
    n_outputs: int
    of_counts: bool
    dtype: str = "float32"

    def setup(self) -> None:
        k, s, g, zeros = self.n_categories, self.n_axes, self.n_features, nn.initializers.zeros
        n = min(self.n_programmes, k * s, g)
        self.profiles = self.param("profiles", zeros, (k, g))
        self.biases = [self.param(f"bias{i}", zeros, (g,)) for i in range(self.n_outputs)]
        if self.n_covariates:
            self.shifts = self.param("covariate_profiles", zeros, (self.n_covariates, g))
        self.dictionary = self.param("dictionary", init_kernel, (n, g), n**0.5)
        self.mixing = self.param("mixing", init_kernel, (k, s * n), k**0.5)
        precision = g * n * MIXING_SCALE**2  # What random loadings of this size would give.
        first = np.array([[np.log(g / (1 + precision))], [0], [np.log(precision)]], np.float32)
        self.posterior = self.param("posterior", nn.initializers.constant(first), (k, 3, s))
        self.usual = self.param("information", nn.initializers.constant(g), (k,))

    def __call__(
        self, c: jax.Array, state: jax.Array, shift: jax.Array | float, one_hot: bool
    ) -> Outputs:
        """If `c` is known to be `one_hot`, the profiles are looked up and not multiplied."""
        usage = (state[..., None] * self._mixing(row_argmax(c))).sum(-2)
        first = (chosen_rows if one_hot else product)(c, self.profiles, self.dtype)
        first += product(usage, self.dictionary, self.dtype) + self.biases[0] + shift
        return first, *(jnp.broadcast_to(bias, first.shape) for bias in self.biases[1:])

    def shift(self, covariates: jax.Array) -> jax.Array | float:
        """[cells, features] what the covariates add to the log mean."""
        return product(covariates, self.shifts, self.dtype) if self.n_covariates else 0.0

    def infer(
        self, category: jax.Array, target: Target, shift: jax.Array | float
    ) -> tuple[jax.Array, jax.Array]:
        """The state's mean and log variance, from one Newton step away from the type's profile.

        A feature that is NaN was not measured, and says nothing.
        """
        profile = jax.lax.stop_gradient(self.profiles[category] + self.biases[0] + shift)
        if self.of_counts:
            counts, shares = fill_missing(target.values), exp(profile.clip(-30, 30))
            shares = jnp.where(jnp.isnan(target.values), 0, shares)
            depth = counts.sum(-1, keepdims=True) / (shares.sum(-1, keepdims=True) + 1e-30)
            residuals, weights = pearson_residuals(counts, depth * shares)
        else:
            residuals = fill_missing(target.normalised - profile)
            weights = jnp.where(jnp.isnan(target.normalised), 0.0, 1.0)
        information = jnp.square(weights).sum(-1, keepdims=True) + 1e-3
        scores = product(residuals * weights, self.dictionary.T, self.dtype) / information
        along = row_sum(self._mixing(category) * scores[..., None, :])
        log_gain, centre, log_precision = jnp.unstack(self.posterior[category], axis=1)
        relative = information / jax.lax.stop_gradient(self.usual)[category, None]
        # A cell with fewer counts than is usual for its type is drawn towards the type's middle.
        mean = (jnp.exp(log_gain) * along + centre) * jnp.sqrt(relative)
        return mean, nn.log_sigmoid(-log_precision - jnp.log(relative))

    def _mixing(self, category: jax.Array) -> jax.Array:
        """[cells, axes, programmes]"""
        return MIXING_SCALE * self.mixing.reshape(self.n_categories, self.n_axes, -1)[category]
