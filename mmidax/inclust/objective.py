"""inClust's loss: the negative ELBO of a Gaussian mixture VAE, and the labels' cross-entropy."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mmidax.batch import Batch
from mmidax.nn import noise
from mmidax.nn.elementary import row_sum
from mmidax.nn.layers import Tree, masked_mean
from mmidax.nn.likelihoods import gaussian_log_prob
from mmidax.nn.normalise import Normaliser, at_depth
from mmidax.nn.vae import ArithmeticVae, Latent

VIEW, AUXILIARY = "rna", "auxiliary"
"""The names of a batch's views."""
UNLABELLED = -1
ANY_KNOWN = -2
"""In place of a label: the cell is of one of the given types, but which is not known."""

LogProb = Callable[[jax.Array, jax.Array], jax.Array]
"""`(x, mean) -> [cells, features]`"""
ExtraLoss = Callable[[Tree, Latent, Batch], jax.Array]
"""`(params, latent, batch) -> [cells]`, or a scalar."""


class Objective(NamedTuple):
    """What is fixed when the loss is compiled."""

    vae: ArithmeticVae
    output: Literal["linear", "softplus", "relu", "tanh"] = "linear"
    input_dropout: float = 0.0
    n_known: int = 0
    """The first clusters stand for this many given labels."""
    log_prob: LogProb = gaussian_log_prob


class Weights(NamedTuple):
    """The weight of each term. These are the published ones, for a fit with labels."""

    reconstruction: ArrayLike = 5.0
    kl: ArrayLike = 1.0
    entropy: ArrayLike = 0.0
    labels: ArrayLike = 50.0


class Context(NamedTuple):
    """The loss's arrays besides the weights of the network."""

    weights: Weights = Weights()
    normaliser: Normaliser = Normaliser()
    """For the decoder's target."""
    encoder: Normaliser = Normaliser()
    auxiliary: Normaliser = Normaliser()
    depth: ArrayLike | None = None
    """Logs are taken again for the encoder, of this multiple of the values before the log."""

    def encoder_input(self, values: jax.Array) -> jax.Array:
        return self.encoder(values if self.depth is None else at_depth(values, self.depth))


def init(key: jax.Array, vae: ArithmeticVae) -> Tree:
    """Untrained weights."""
    cell = [jnp.zeros((1, n)) for n in (vae.n_features, vae.n_covariates, vae.n_auxiliary)]
    return jax.jit(vae.init)(key, *cell)["params"]


def reconstruct(objective: Objective, params: Tree, scaler: Normaliser, z: jax.Array) -> jax.Array:
    """[cells, features] the decoder's mean, on the scale of `scaler`'s result."""
    output = objective.vae.bind({"params": params}).decode(z)
    if objective.output != "softplus":
        return output if objective.output == "linear" else getattr(jax.nn, objective.output)(output)
    # An output of 0 gives the gene's mean, and a shift multiplies a gene that is rarely seen.
    at_mean = jnp.log(jnp.expm1(jnp.asarray(scaler.centre) + 1e-3))
    return (jax.nn.softplus(output * scaler.spread + at_mean) - scaler.centre) / scaler.spread


def mixture_kl(latent: Latent, means: jax.Array) -> jax.Array:
    """[cells] Σ_k y_k KL(N(u, σ²) ‖ N(m_k, I)), for cluster means m [clusters, latent]."""
    y, u = jnp.exp(latent.log_y), latent.unified
    distance = (u * (u - 2 * jnp.dot(y, means, precision="highest"))).sum(-1)
    distance += (y * (means**2).sum(-1)).sum(-1)
    spread = (jnp.exp(latent.log_variance) - latent.log_variance - 1).sum(-1)
    return 0.5 * (distance + spread)


def cross_entropy(log_y: jax.Array, labels: jax.Array, n_known: int) -> jax.Array:
    """[cells] minus the log-probability of each label, and 0 for a cell without one."""
    clusters, labels = jnp.arange(log_y.shape[-1]), labels[:, None]
    allowed = (labels == clusters) | ((labels == ANY_KNOWN) & (clusters < n_known))
    allowed |= labels == UNLABELLED
    return -jax.nn.logsumexp(log_y, -1, where=allowed)


def loss(
    params: Tree,
    batch: Batch,
    context: Context,
    key: jax.Array,
    *,
    objective: Objective,
    axis_name: str | None = None,
    extra_loss: ExtraLoss | None = None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The weighted sum of the terms, and each term, as means over the cells of all devices.

    The batch needs `labels`, `covariates`, and the views `VIEW` and `AUXILIARY`.
    """
    assert batch.labels is not None and batch.covariates is not None
    vae = objective.vae.bind({"params": params})
    view, keys = batch.views[VIEW], noise.derive(key, batch.slots)
    chex.assert_shape([view.values, batch.labels], [(len(keys), vae.n_features), (len(keys),)])
    target = context.normaliser.standardise(view.values)
    x = noise.dropout(
        noise.derive(keys, 0), context.encoder_input(view.values), objective.input_dropout
    )
    auxiliary = context.auxiliary(batch.views[AUXILIARY].values)
    # Neighbours share their means, noise included, so a tissue holds few independent examples.
    auxiliary = noise.dropout(noise.derive(keys, 2), auxiliary, objective.input_dropout)
    latent = vae.infer(x, batch.covariates, auxiliary)
    jitter = jnp.exp(0.5 * latent.log_variance) * noise.normal(noise.derive(keys, 1), vae.latent)
    mean = reconstruct(objective, params, context.normaliser, latent.mean + jitter)
    chex.assert_equal_shape([mean, target], custom_message="The decoder must give every feature.")
    by_cell = {
        "reconstruction": -row_sum(objective.log_prob(target, mean)),
        "kl": mixture_kl(latent, vae.gain * vae.centres),
        "entropy": -(jnp.exp(latent.log_y) * latent.log_y).sum(-1),
        "labels": cross_entropy(latent.log_y, batch.labels, objective.n_known),
    }
    if extra_loss is not None:
        by_cell["extra"] = jnp.broadcast_to(extra_loss(params, latent, batch), len(keys))
    terms = {name: masked_mean(x, view.mask[:, 0], axis_name) for name, x in by_cell.items()}
    w = context.weights
    negative_elbo = w.reconstruction * terms["reconstruction"] + w.kl * terms["kl"]
    negative_elbo -= w.entropy * terms["entropy"]
    return negative_elbo + w.labels * terms["labels"] + terms.get("extra", 0.0), terms
