"""Sampling from category posteriors, and measuring how far apart two of them are.

The categories are on the last axis and the rest broadcast. `active` [K] is false for a pruned
category, which then adds nothing to a value or a gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mmidax.nn import noise
from mmidax.nn.elementary import row_argmax
from mmidax.nn.layers import masked_moments

EPSILON = 1e-8
"""Added to a probability before its logarithm is taken."""
_IMPOSSIBLE = -1e30  # A logit whose probability is exactly 0, without the NaNs of infinity.


def masked_log_softmax(logits: jax.Array, active: ArrayLike = True) -> jax.Array:
    """Log-probabilities over the active categories."""
    return jax.nn.log_softmax(jnp.where(active, logits, _IMPOSSIBLE))


def gumbel_softmax(
    keys: jax.Array,
    q: jax.Array,
    active: ArrayLike = True,
    temperature: float = 1.0,
    straight_through: bool = False,
) -> jax.Array:
    """A relaxed sample from `q` (Eq. 9), with one key for each row.

    A straight-through sample is one-hot, and has the gradient of the relaxed one.
    """
    logits = (jnp.log(q + EPSILON) + noise.gumbel(keys, q.shape[-1])) / temperature
    soft = jax.nn.softmax(jnp.where(active, logits, _IMPOSSIBLE))
    if not straight_through:
        return soft
    hard = jax.nn.one_hot(row_argmax(soft), q.shape[-1], dtype=soft.dtype)
    return hard + (soft - jax.lax.stop_gradient(soft))


def entropy(q: jax.Array, active: ArrayLike = True) -> jax.Array:
    """-Σ q log q."""
    return -jnp.where(active, q * jnp.log(q + EPSILON), 0).sum(-1)


def clr(q: jax.Array, active: ArrayLike = True) -> jax.Array:
    """The centred log-ratio: log q less its mean."""
    active = jnp.broadcast_to(active, q.shape)
    log_q = jnp.log(q + EPSILON)
    return jnp.where(active, log_q - log_q.mean(-1, keepdims=True, where=active), 0)


def aitchison_distance(q_a: jax.Array, q_b: jax.Array, active: ArrayLike = True) -> jax.Array:
    """The squared Aitchison distance, ‖clr(q_a) - clr(q_b)‖²."""
    return ((clr(q_a, active) - clr(q_b, active)) ** 2).sum(-1)


def category_spread(
    q: jax.Array, mask: jax.Array, floor: ArrayLike = 1e-8, axis_name: str | None = None
) -> jax.Array:
    """[..., 1, K] sqrt(unbiased variance + floor) of `q` [..., cells, K] over the global batch.

    Only the cells in `mask` [..., cells] count. Fewer than two have no variance, and give 1.
    """
    count, _, variance = masked_moments(q, mask, axis_name)
    spread = jnp.sqrt(variance * count / jnp.maximum(count - 1, 1) + floor)
    return jnp.where(count > 1, spread, 1)[..., None, :]


def perturbed_distance(
    q_a: jax.Array,
    q_b: jax.Array,
    spread_a: jax.Array,
    spread_b: jax.Array,
    active: ArrayLike = True,
) -> jax.Array:
    """The squared perturbed distance, Σ (log q_a / spread_a - log q_b / spread_b)²."""
    gap = jnp.log(q_a + EPSILON) / spread_a - jnp.log(q_b + EPSILON) / spread_b
    return (jnp.where(active, gap, 0) ** 2).sum(-1)


def agreement_loss(log_q_a: jax.Array, log_q_b: jax.Array, active: ArrayLike = True) -> jax.Array:
    """-log Σ q_a q_b, the surprise that two arms draw the same category.

    It takes logarithms so that arms that disagree with confidence still get a gradient.
    """
    return -jax.nn.logsumexp(jnp.where(active, log_q_a + log_q_b, _IMPOSSIBLE), axis=-1)


def pairs(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From [arms, ...], the first and the second arm of every pair, each [pairs, ...]."""
    first, second = np.triu_indices(len(x), 1)
    return x[first], x[second]


def category_consensus(categories: jax.Array, n_categories: int) -> jax.Array:
    """[K] the cells that both arms put in a category, over the larger of the arms' counts for it.

    This is averaged over the pairs of `categories` [arms, cells]. An empty category scores 0, and
    a lone arm is compared with itself.
    """

    def count(chosen: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        return jnp.bincount(chosen, weights, length=n_categories)

    def of_pair(a: jax.Array, b: jax.Array) -> jax.Array:
        return count(a, (a == b).astype(int)) / jnp.maximum(jnp.maximum(count(a), count(b)), 1)

    both = pairs(categories) if len(categories) > 1 else (categories, categories)
    return jax.vmap(of_pair)(*both).mean(0)
