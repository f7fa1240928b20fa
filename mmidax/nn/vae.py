"""inClust's network: a variational autoencoder with vector arithmetic in its latent space."""

from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from mmidax.nn.layers import Dense, init_kernel, wide_affine


class Latent(NamedTuple):
    """What the encoder and the arithmetic make of cells."""

    mean: jax.Array
    """[cells, latent] μ, which still holds the covariates."""
    log_variance: jax.Array
    unified: jax.Array
    """[cells, latent] u = μ − E(covariates) + E(auxiliary)."""
    log_y: jax.Array
    """[cells, clusters] the classifier's log-probabilities."""


class ArithmeticVae(nn.Module):
    """Covariates [cells, C] and auxiliary values [cells, A] may have no columns."""

    n_features: int
    n_clusters: int
    n_covariates: int = 0
    n_auxiliary: int = 0
    hidden: int = 200
    narrow: int = 50
    latent: int = 50
    activation: Literal["relu", "tanh"] = "relu"
    shares_encoder: bool = False
    """The auxiliary values are in the input's space, and their E is the encoder's own μ."""
    gain: float = 1.0
    """Multiplies the cluster means and the covariates' embedding. Adam moves a weight by about
    the learning rate a step, which would leave them short of their size in a brief fit."""
    leak: float = 0.0
    """The linear share of the decoder's activation. Without one, each type gets hidden units of
    its own, and a move that was learned on other types does little to it."""
    dtype: str = "float32"
    own_encoder: nn.Module | None = None
    """Called as `(x, None)`, in place of the layers before the latent's heads."""
    own_decoder: nn.Module | None = None
    """Called as `(z)`, in place of the decoder."""

    def setup(self) -> None:
        zeros, wide = nn.initializers.zeros, (self.hidden, self.n_features)
        self.encoder = [Dense(width, self.dtype) for width in (self.hidden, self.narrow) if width]
        self.mean, self.log_variance = Dense(self.latent), Dense(self.latent)
        self.classifier, self.decoder = Dense(self.n_clusters), Dense(self.hidden)
        if self.own_decoder is None:
            self.output_kernel = self.param("output_kernel", init_kernel, wide, 0.1)
            self.output_bias = self.param("output_bias", zeros, (self.n_features,))
        self.centres = self.param("centres", init_kernel, (self.n_clusters, self.latent))
        self.removed = self.param("removed", zeros, (self.n_covariates, self.latent))
        n_added = 0 if self.shares_encoder else self.n_auxiliary
        self.added = self.param("added", init_kernel, (n_added, self.latent)) if n_added else None

    def __call__(self, x: jax.Array, covariates: jax.Array, auxiliary: jax.Array) -> jax.Array:
        """Uses every weight, for `init`."""
        return self.decode(self.infer(x, covariates, auxiliary).mean)

    def infer(self, x: jax.Array, covariates: jax.Array, auxiliary: jax.Array) -> Latent:
        h = self._encode(x)
        mean = self.mean(h)
        unified = mean - self.gain * covariates @ self.removed
        if self.shares_encoder:
            unified += self.mean(self._encode(auxiliary))
        elif self.added is not None:
            unified += auxiliary @ self.added
        log_variance = jnp.clip(self.log_variance(h), -15, 10)
        return Latent(mean, log_variance, unified, self.classify(unified))

    def classify(self, unified: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(self.classifier(unified))

    def features(self, z: jax.Array) -> jax.Array:
        """[cells, hidden] the decoder's hidden layer."""
        h = self.decoder(z)
        return self.leak * h + (1 - self.leak) * getattr(jax.nn, self.activation)(h)

    def decode(self, z: jax.Array) -> jax.Array:
        """[cells, features] before any activation on the output."""
        if self.own_decoder is not None:
            return self.own_decoder(z)
        return wide_affine(self.features(z), self.output_kernel, self.output_bias, self.dtype)

    def _encode(self, x: jax.Array) -> jax.Array:
        if self.own_encoder is not None:
            return self.own_encoder(x, None)
        for layer in self.encoder:
            x = getattr(jax.nn, self.activation)(layer(x))
        return x
