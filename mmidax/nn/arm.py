"""One arm of MMIDAS: a VAE with a category and a continuous state."""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mmidax.nn import noise
from mmidax.nn.layers import BatchNorm, Dense, Training, init_kernel, wide_affine
from mmidax.nn.likelihoods import Likelihood, Outputs, Target
from mmidax.nn.simplex import gumbel_softmax, masked_log_softmax

# Each use of noise derives its own stream from a cell's key.
_INPUT_DROPOUT, _INPUT_NOISE, _ENCODER, _CATEGORY, _STATE, _STATE_DROPOUT = range(6)


@dataclass(frozen=True)
class Architecture:
    """The shape of an arm. The defaults are the paper's for Smart-seq data."""

    hidden: int = 100
    encoder_layers: int = 4
    """Layers of width `hidden`, before the one that gives the embedding."""
    decoder_layers: int = 4
    """Layers of width `hidden`, before the output."""
    embedding: int = 10
    state: int = 2
    categories: int = 120
    input_dropout: float = 0.5
    input_noise: float = 0.0
    """The standard deviation of normal noise added to the input."""
    state_dropout: float = 0.2
    tau: float | None = 0.005
    """q = softmax(softmax(logits) / tau); None gives a plain softmax."""
    temperature: float = 1.0
    straight_through: bool = False
    linear_embedding: bool = False
    """No ReLU on the embedding, and no layer of its width at the start of the decoder."""
    profiles: bool = False
    """Add a learned profile of each category to the decoder's first output."""
    norm_momentum: float = 0.01
    """The share of each batch in batch norm's running statistics."""
    norm_epsilon: float = 1e-8
    dtype: str = "float32"
    """Or "bfloat16", for the factors of the gene-wide products. Sums stay in float32."""


class Encoding(NamedTuple):
    """What an arm infers about cells. Each field is [cells, n]."""

    z: jax.Array
    q: jax.Array
    log_q: jax.Array
    c: jax.Array
    """The category that the state is conditioned on: a sample in training, otherwise one-hot."""
    state_mean: jax.Array
    state_log_variance: jax.Array


class Pass(NamedTuple):
    """An arm's work on a batch."""

    encoding: Encoding
    log_likelihood: jax.Array
    """[cells]"""


class Encoder(nn.Module):
    """From normalised cells to the embedding z. Any module with this call can take its place."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, training: Training | None = None) -> jax.Array:
        a = self.architecture
        for i, width in enumerate([a.hidden] * a.encoder_layers + [a.embedding]):
            x = Dense(width, a.dtype if i == 0 else "float32", name=f"dense{i}")(x)
            if i < a.encoder_layers or not a.linear_embedding:
                x = nn.relu(x)
            x = BatchNorm(a.norm_momentum, a.norm_epsilon, name=f"norm{i}")(x, training)
        return x


class Decoder(nn.Module):
    """From a category, a state and any covariates to a likelihood's outputs."""

    architecture: Architecture
    n_features: int
    n_outputs: int

    @nn.compact
    def __call__(self, c: jax.Array, state: jax.Array, covariates: jax.Array) -> Outputs:
        a = self.architecture
        h = jnp.concatenate([c, covariates, state], axis=-1)
        bottleneck = [] if a.linear_embedding else [a.embedding]
        for i, width in enumerate(bottleneck + [a.hidden] * a.decoder_layers):
            h = nn.relu(Dense(width, name=f"dense{i}")(h))
        return tuple(self._output(i, h, c, covariates) for i in range(self.n_outputs))

    def _output(self, i: int, h: jax.Array, c: jax.Array, covariates: jax.Array) -> jax.Array:
        a = self.architecture
        gain = 0.01 if a.profiles else 1.0  # At first the profiles alone explain a cell.
        kernel = self.param(f"kernel{i}", init_kernel, (h.shape[-1], self.n_features), gain)
        bias = self.param(f"bias{i}", nn.initializers.zeros, (self.n_features,))
        direct = {"profiles": c} if a.profiles else {}
        direct |= {"covariate_profiles": covariates} if covariates.shape[-1] else {}
        for name, x in direct.items() if i == 0 else []:
            profiles = self.param(name, nn.initializers.zeros, (x.shape[-1], self.n_features))
            h, kernel = jnp.concatenate([h, x], axis=-1), jnp.concatenate([kernel, profiles])
        return wide_affine(h, kernel, bias, a.dtype)


class Arm(nn.Module):
    """An encoder, the heads for the category and the state, a decoder and a likelihood."""

    architecture: Architecture
    n_features: int
    likelihood: Likelihood
    encoder: nn.Module = None  # type: ignore[assignment]
    """Called as `encoder(x, training)`. Left out, it is the architecture's `Encoder`."""
    n_covariates: int = 0
    """Only the decoder sees them. Where none are given, each is 1 / n: the average batch."""

    def __post_init__(self) -> None:
        if self.encoder is None:
            self.encoder = Encoder(self.architecture, parent=None)
        super().__post_init__()

    def setup(self) -> None:
        a = self.architecture
        self.category = Dense(a.categories)
        self.state_mean = Dense(a.state)
        self.state_variance = Dense(a.state)
        self.decoder = Decoder(a, self.n_features, self.likelihood.n_outputs)
        own = self.likelihood.init(self.n_features)
        self.own = {name: self.param(name, lambda _, v=v: v) for name, v in own.items()}

    def __call__(
        self,
        x: jax.Array,
        target: Target,
        active: ArrayLike,
        training: Training | None = None,
        covariates: jax.Array | None = None,
    ) -> Pass:
        """Encode `x` [cells, features], and score the decoded cells against `target`."""
        encoding = self.encode(x, active, training)
        state = encoding.state_mean
        if training is not None:
            draw = noise.normal(noise.derive(training.keys, _STATE), state.shape[-1])
            state += jnp.exp(0.5 * encoding.state_log_variance) * draw
            keys = noise.derive(training.keys, _STATE_DROPOUT)
            state = noise.dropout(keys, state, self.architecture.state_dropout)
        outputs = self._outputs(encoding.c, state, covariates)
        return Pass(encoding, self.likelihood.log_prob(dict(self.own), outputs, target))

    def encode(
        self,
        x: jax.Array,
        active: ArrayLike = True,
        training: Training | None = None,
        category: jax.Array | None = None,
    ) -> Encoding:
        """The state is that within `category` [cells]; by default a sample or the likeliest."""
        a = self.architecture
        z = self._embed(x, training)
        logits = self.category(z)
        log_q = masked_log_softmax(logits if a.tau is None else nn.softmax(logits) / a.tau, active)
        q = jnp.exp(log_q)
        if category is None and training is not None:
            keys = noise.derive(training.keys, _CATEGORY)
            c = gumbel_softmax(keys, q, active, a.temperature, a.straight_through)
        else:
            c = nn.one_hot(q.argmax(-1) if category is None else category, a.categories)
        both = jnp.concatenate([z, c], axis=-1)
        log_variance = nn.log_sigmoid(self.state_variance(both))
        return Encoding(z, q, log_q, c, self.state_mean(both), log_variance)

    def decode(self, c: jax.Array, state: jax.Array, library: ArrayLike = 1.0) -> jax.Array:
        """[cells, features] the likelihood's mean at `c` [cells, K] and `state` [cells, S]."""
        return self.likelihood.mean(dict(self.own), self._outputs(c, state, None), library)

    def _outputs(self, c: jax.Array, state: jax.Array, covariates: jax.Array | None) -> Outputs:
        if covariates is None:
            covariates = jnp.full((len(c), self.n_covariates), 1 / max(self.n_covariates, 1))
        return self.decoder(c, state, covariates)

    def _embed(self, x: jax.Array, training: Training | None) -> jax.Array:
        if training is None:
            return self.encoder(x, None)
        a, keys = self.architecture, training.keys
        x = noise.dropout(noise.derive(keys, _INPUT_DROPOUT), x, a.input_dropout)
        if a.input_noise:
            x += a.input_noise * noise.normal(noise.derive(keys, _INPUT_NOISE), x.shape[-1])
        return self.encoder(x, training._replace(keys=noise.derive(keys, _ENCODER)))
