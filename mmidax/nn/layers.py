"""Dense layers, and means, variances and batch normalisation over the masked global batch."""

import logging
import math
import re
from functools import cache, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from mmidax.nn import noise
from mmidax.nn.elementary import row_argmax

logger = logging.getLogger(__name__)

STATISTICS = "statistics"
"""The Flax collection that holds running means and variances."""

Tree = dict[str, Any]
"""Nested dictionaries of arrays."""

_LARGE = 512


class Training(NamedTuple):
    """What a network needs in a training pass. Modules take None instead at inference."""

    keys: jax.Array
    """[cells] each cell's own key."""
    mask: jax.Array
    """[cells] true for the cells that count in batch statistics."""
    axis_name: str | None = None
    """The device axis that the batch is spread over."""


def product(x: jax.Array, kernel: jax.Array, dtype: str = "float32") -> jax.Array:
    """`x @ kernel`. With "bfloat16" the factors are rounded to it, in the backward pass too."""
    rounded = None
    if dtype == "bfloat16" and _has_bfloat16():
        rounded = jax.lax.DotAlgorithmPreset.BF16_BF16_F32
    return jnp.dot(x, kernel, precision={"float32": None, "bfloat16": rounded}[dtype])


@cache
def _has_bfloat16() -> bool:
    """XLA cannot compile it for NVIDIA's GPUs before Ampere, whose capability is below 8."""
    device = jax.local_devices()[0]
    if re.fullmatch(r"[0-7]\.\d", str(getattr(device, "compute_capability", ""))):
        logger.warning("The %s has no bfloat16, so float32 is used.", device.device_kind)
        return False
    return True


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def wide_affine(x: jax.Array, kernel: jax.Array, bias: jax.Array, dtype: str) -> jax.Array:
    """`x @ kernel + bias`, for a result far wider than `x`.

    The bias gets its gradient as one more row of the kernel's, which saves a pass over the batch.
    """
    return product(x, kernel, dtype) + bias


@wide_affine.defjvp
def _wide_affine_jvp(dtype: str, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x, kernel, bias), (x_change, kernel_change, bias_change) = primals, tangents
    with_ones = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
    change = product(with_ones, jnp.concatenate([kernel_change, bias_change[None]]), dtype)
    return wide_affine(x, kernel, bias, dtype), change + product(x_change, kernel, dtype)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def chosen_rows(one_hot: jax.Array, kernel: jax.Array, dtype: str) -> jax.Array:
    """`one_hot @ kernel` by a lookup. Only the gradient of `one_hot` takes a product."""
    return kernel[row_argmax(one_hot)]


@chosen_rows.defjvp
def _chosen_rows_jvp(dtype: str, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (one_hot, kernel), (one_hot_change, kernel_change) = primals, tangents
    chosen = row_argmax(one_hot)
    return kernel[chosen], kernel_change[chosen] + product(one_hot_change, kernel, dtype)


@jax.custom_jvp
def _with_transposed_gradient(kernel: jax.Array) -> jax.Array:
    """Makes XLA form a tall kernel's gradient as a wide one, which takes a CPU 30% less time."""
    return kernel


_with_transposed_gradient.defjvps(lambda change, *_: jax.lax.optimization_barrier(change.T).T)


def init_kernel(key: jax.Array, shape: tuple[int, int], gain: float = 1.0) -> jax.Array:
    """Uniform weights of variance gain² / inputs. Hashed noise compiles far faster than JAX's."""
    unit = noise.uniform(noise.derive(key, jnp.arange(shape[0])), shape[1])
    return (2 * unit - 1) * (gain * math.sqrt(3 / shape[0]))


class Dense(nn.Module):
    """`x @ kernel + bias`."""

    features: int
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", init_kernel, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if x.ndim == 2 and min(x.shape) >= _LARGE:
            kernel = _with_transposed_gradient(kernel)
        return product(x, kernel, self.dtype) + bias


class BatchNorm(nn.Module):
    """Batch normalisation without scale or shift, over the unmasked cells of all devices."""

    momentum: float = 0.01
    """The share of each batch in the running statistics."""
    epsilon: float = 1e-8

    @nn.compact
    def __call__(self, x: jax.Array, training: Training | None = None) -> jax.Array:
        running_mean = self.variable(STATISTICS, "mean", jnp.zeros, x.shape[-1])
        running_variance = self.variable(STATISTICS, "variance", jnp.ones, x.shape[-1])
        if training is None:
            return (x - running_mean.value) * jax.lax.rsqrt(running_variance.value + self.epsilon)
        count, mean, variance = masked_moments(x, training.mask, training.axis_name)
        if self.is_mutable_collection(STATISTICS) and not self.is_initializing():
            rate = jnp.where(count > 1, self.momentum, 0)
            unbiased = variance * count / jnp.maximum(count - 1, 1)
            running_mean.value += rate * (mean - running_mean.value)
            running_variance.value += rate * (unbiased - running_variance.value)
        # Masked cells become 0: the batch's variance does not bound them, and they could overflow.
        centred = jnp.where(training.mask[:, None], x - mean, 0)
        return centred * jax.lax.rsqrt(variance + self.epsilon)


def masked_mean(x: jax.Array, mask: jax.Array, axis_name: str | None = None) -> jax.Array:
    """The mean of `x` [..., cells] where `mask` holds on any device, or 0 where it never does."""
    total, count = jnp.where(mask, x, 0).sum(-1), mask.sum(-1, dtype=float)
    if axis_name is not None:
        # With a count of the total's type, XLA makes one exchange of both, and of their like.
        total, count = jax.lax.psum((total, count), axis_name)
    return total / jnp.maximum(count, 1)


def masked_moments(
    x: jax.Array, mask: jax.Array, axis_name: str | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The count [..., 1], mean and biased variance [..., n] of `x` [..., cells, n].

    Only the cells in `mask` [..., cells] count. Two passes keep a small variance accurate.
    """
    mask = mask[..., None]
    count = mask.sum(-2, dtype=float)
    mean = jnp.where(mask, x, 0).sum(-2) / jnp.maximum(count, 1)
    squares = (jnp.where(mask, x - mean[..., None, :], 0) ** 2).sum(-2)
    if axis_name is not None and jax.lax.axis_size(axis_name) > 1:
        counts, means, squares = _of_each_device((count, mean, squares), axis_name)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / jnp.maximum(count, 1)
        squares = (squares + counts * (means - mean) ** 2).sum(0)
    return count, mean, squares / jnp.maximum(count, 1)


def _of_each_device(arrays: tuple[jax.Array, ...], axis_name: str) -> list[jax.Array]:
    """Each as [devices, ...], in one exchange. Unlike a gather's, a sum's result is replicated."""
    own = jax.nn.one_hot(jax.lax.axis_index(axis_name), jax.lax.axis_size(axis_name), dtype=bool)
    rows = [jnp.where(own.reshape(-1, *(1,) * x.ndim), x, 0) for x in arrays]
    return jax.lax.psum(rows, axis_name)
