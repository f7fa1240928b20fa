"""From measured values to an encoder's input, one cell at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mmidax.nn import elementary


def fill_missing(x: jax.Array) -> jax.Array:
    """Replace NaN by 0."""
    return jnp.where(jnp.isnan(x), 0, x)


def library_size(counts: jax.Array) -> jax.Array:
    """[..., 1] each cell's total count; 1 for an empty cell, so that it can divide."""
    total = fill_missing(counts).sum(-1, keepdims=True)
    return jnp.where(total > 1e-12, total, 1)  # Dividing by less could overflow.


class Normaliser(NamedTuple):
    """`(log1p(values / library size * total) - centre) / spread`, on [..., features]."""

    centre: ArrayLike = 0.0
    """[features] or a scalar."""
    spread: ArrayLike = 1.0
    """[features] or a scalar; positive."""
    total: ArrayLike | None = None
    """What each cell's counts are scaled to. None: they are not counts, and are not logged."""

    def __call__(self, values: jax.Array) -> jax.Array:
        """The encoder's input, in which a missing value sits at the centre."""
        return fill_missing(self.standardise(values))

    def standardise(self, values: jax.Array) -> jax.Array:
        """The same with missing values left as NaN, for a likelihood to skip."""
        x = jnp.asarray(values, float)
        if self.total is not None:
            x = elementary.log1p(x * (self.total / library_size(x)))
        return (x - self.centre) * (1 / jnp.asarray(self.spread))

    def invert(self, x: jax.Array, library: ArrayLike) -> jax.Array:
        """Back to the measured scale. Counts sum to `library` [..., 1]."""
        x = x * self.spread + self.centre
        if self.total is None:
            return x
        shares = jnp.expm1(jnp.clip(x, 0, jnp.log1p(self.total)))
        return shares * (library / library_size(shares))
