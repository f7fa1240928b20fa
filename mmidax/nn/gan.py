"""The networks of the paper's VAE-GAN augmenter. They work on normalised values."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mmidax.nn import noise
from mmidax.nn.layers import BatchNorm, Dense, Training

_DROPOUT, _NOISE, _LATENT = range(3)
_DETECTED = 1e-3


@dataclass(frozen=True)
class GanSettings:
    """The augmenter's widths and the weights of Eq. 13. The defaults are the paper's."""

    wide: int = 500
    narrow: int = 100
    latent: int = 10
    noise: int = 50
    input_dropout: float = 0.25
    norm_momentum: float = 0.01
    rectify: bool = True
    """Generate nothing below a measured 0. Turn it off for features that can be negative."""
    margin: float = 0.2
    adversarial: float = 1.0
    triplet: float = 0.5
    distance: float = 0.1
    reconstruction: float = 0.5


class _Layers(nn.Module):
    """Dense, batch norm and ReLU at each width."""

    widths: tuple[int, ...]
    momentum: float

    @nn.compact
    def __call__(self, x: jax.Array, training: Training | None) -> jax.Array:
        for width in self.widths:
            x = nn.relu(BatchNorm(self.momentum, 1e-5)(Dense(width)(x), training))
        return x


class Generator(nn.Module):
    """A VAE whose encoder is joined by normal noise half way."""

    settings: GanSettings

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        zero: ArrayLike,
        keys: jax.Array,
        scales: tuple[ArrayLike, ...],
        training: Training | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Copy `x` [cells, features] once for each of `scales`, with the noise of `keys` [cells].

        `zero` is a measured 0 on the scale of `x`. The copies of a cell share their dropout and
        their latent draw, and all copies share batch statistics, so only the noise parts them.
        Returns the copies [scales, cells, features] and their latents [scales, cells, latent].
        """
        s, n = self.settings, len(scales)
        if training is not None:
            x = noise.dropout(noise.derive(keys, _DROPOUT), x, s.input_dropout)
        h = _Layers((s.wide, s.wide), s.norm_momentum, name="encoder")(x, training)
        draw = noise.normal(noise.derive(keys, _NOISE), s.noise)
        h = jnp.concatenate([jnp.concatenate([h, scale * draw], axis=-1) for scale in scales])
        training = repeated(training, n)
        h = _Layers((s.narrow,), s.norm_momentum, name="joint")(h, training)
        mean = BatchNorm(s.norm_momentum, 1e-5, name="norm")(
            Dense(s.latent, name="mean")(h), training
        )
        spread = nn.sigmoid(Dense(s.latent, name="spread")(h))
        z = mean + spread * jnp.tile(noise.normal(noise.derive(keys, _LATENT), s.latent), (n, 1))
        h = _Layers((s.narrow, s.wide, s.wide), s.norm_momentum, name="decoder")(z, training)
        cells = Dense(x.shape[-1], name="output")(h)
        if s.rectify:
            cells = jnp.maximum(cells, zero)
        return cells.reshape(n, *x.shape), z.reshape(n, len(x), s.latent)


class Discriminator(nn.Module):
    """The log-odds [cells] that binarised cells are real."""

    settings: GanSettings

    @nn.compact
    def __call__(self, x: jax.Array, training: Training | None = None) -> jax.Array:
        s = self.settings
        h = _Layers((s.wide, s.wide), s.norm_momentum, name="layers")(x, training)
        return Dense(1, name="output")(h)[:, 0]


def binarise(x: jax.Array, zero: ArrayLike) -> jax.Array:
    """1 where `x` is above `zero`, with the gradient of a sigmoid (straight-through)."""
    soft = nn.sigmoid(x - zero)
    return (x - zero > _DETECTED) + (soft - jax.lax.stop_gradient(soft))


def repeated(training: Training | None, n: int) -> Training | None:
    """For a batch made of `n` copies of the cells, end to end."""
    if training is None:
        return None
    return training._replace(keys=jnp.tile(training.keys, n), mask=jnp.tile(training.mask, n))
