"""Sums over genes, and masked moments over the global batch, which may be spread over devices."""

import jax
import jax.numpy as jnp

from mmidax.nn import elementary


@jax.custom_jvp
def row_sum(x: jax.Array) -> jax.Array:
    """`x.sum(-1)` as a product. On a CPU, XLA unfuses the arithmetic that feeds a wide sum."""
    return jnp.dot(x, jnp.ones(x.shape[-1], x.dtype), precision="highest")


# The backward pass is then a broadcast, which fuses, and not an outer product.
row_sum.defjvps(lambda tangent, _, x: tangent.sum(-1))


@jax.custom_jvp
def row_logsumexp(x: jax.Array) -> jax.Array:
    """`logsumexp(x, -1)` of finite `x`, which keeps no exponentials for the backward pass."""
    largest = x.max(-1)
    return largest + jnp.log(row_sum(elementary.exp(x - largest[..., None])))


row_logsumexp.defjvps(lambda t, total, x: (t * elementary.exp(x - total[..., None])).sum(-1))


def global_sum(x: jax.Array, axis: int, axis_name: str | None) -> jax.Array:
    """The sum over the cell axis `axis`, and over the devices of `axis_name` if given."""
    total = x.sum(axis)
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def masked_mean(x: jax.Array, mask: jax.Array, axis_name: str | None = None) -> jax.Array:
    """The mean of `x` [..., cells] where `mask` holds, or 0 where it never does."""
    count = global_sum(mask, -1, axis_name)
    return global_sum(jnp.where(mask, x, 0), -1, axis_name) / jnp.maximum(count, 1)


def masked_moments(
    x: jax.Array, mask: jax.Array, axis_name: str | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The count [..., 1], mean and biased variance [..., n] of `x` [..., cells, n].

    Only the cells in `mask` [..., cells] count. Two passes keep a small variance accurate.
    """
    mask = mask[..., None]
    count = global_sum(mask, -2, axis_name)
    divisor = jnp.maximum(count, 1)
    mean = global_sum(jnp.where(mask, x, 0), -2, axis_name) / divisor
    deviation = jnp.where(mask, x - mean[..., None, :], 0)
    return count, mean, global_sum(deviation**2, -2, axis_name) / divisor
