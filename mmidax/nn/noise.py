"""Counter-based noise: each number is an integer hash of a key and a column.

Give each cell its own key with `derive(key, slots)`, and its noise is the same on any number of
devices. The hash takes three multiplications and fuses into whatever uses it, whereas a dropout
mask from `jax.random` costs as much as the matrix product it feeds.

Every sampler takes one key or an array of keys and returns `keys.shape + (n,)`.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: jax.Array, salt: ArrayLike = 0) -> jax.Array:
    """A bijection of 32-bit words, with the multipliers of Wellons's `lowbias32`."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D) + salt
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _words(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    data = jax.random.key_data(keys)
    return data[..., 0], data[..., -1]


@jax.jit  # So that each shape is traced once.
def derive(keys: jax.Array, index: ArrayLike) -> jax.Array:
    """A cheap `jax.random.fold_in` that broadcasts. The results are ordinary JAX keys."""
    high, low = _words(keys)
    high = _mix(high + (jnp.asarray(index).astype(jnp.uint32) + 1) * _GOLDEN)
    low = _mix(low ^ high)
    return jax.random.wrap_key_data(jnp.stack([high + low, low], axis=-1), impl="threefry2x32")


@partial(jax.jit, static_argnums=1)
def bits(keys: jax.Array, n: int) -> jax.Array:
    """Uniform 32-bit words."""
    high, low = _words(keys)
    return _mix(jnp.arange(n, dtype=jnp.uint32) * _GOLDEN + low[..., None], high[..., None])


def uniform(keys: jax.Array, n: int) -> jax.Array:
    """Uniform numbers strictly between 0 and 1."""
    return ((bits(keys, n) >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def normal(keys: jax.Array, n: int) -> jax.Array:
    """Standard normal numbers."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(keys, n) - 1)


def jitter(keys: jax.Array, n: int) -> jax.Array:
    """Uniform numbers of mean 0 and variance 1. A sum over many is as good as one of normals."""
    return bits(keys, n).astype(jnp.int32).astype(jnp.float32) * (math.sqrt(3) * 2.0**-31)


def gumbel(keys: jax.Array, n: int) -> jax.Array:
    """Standard Gumbel numbers."""
    return -jnp.log(-jnp.log(uniform(keys, n)))


def keep_mask(keys: jax.Array, n: int, rate: float) -> jax.Array:
    """False with probability `rate`, which is below 1."""
    return bits(keys, n) >= np.uint32(rate * 2**32)


def dropout(keys: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Zero a share `rate` of `x` [..., n] and rescale the rest to keep the mean."""
    if rate == 0:
        return x
    return jnp.where(keep_mask(keys, x.shape[-1], rate), x * (1 / (1 - rate)), 0)
