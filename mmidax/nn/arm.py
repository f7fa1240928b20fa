"""The arms of MMIDAS: VAEs with a category and a continuous state, stacked as one pytree."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from mmidax.nn import noise
from mmidax.nn.elementary import row_argmax
from mmidax.nn.layers import (
    STATISTICS,
    BatchNorm,
    Dense,
    Training,
    Tree,
    chosen_rows,
    init_kernel,
    product,
    wide_affine,
)
from mmidax.nn.likelihoods import Gaussian, Likelihood, NegativeBinomial, Outputs, Target
from mmidax.nn.programmes import Programmes
from mmidax.nn.simplex import gumbel_softmax, masked_log_softmax

# Each use of noise derives its own stream from a cell's key.
_INPUT_DROPOUT, _INPUT_NOISE, _ENCODER, _CATEGORY, _STATE, _STATE_DROPOUT = range(6)

MARKER_SCALE = 0.1
"""Slows `MarkerHead`, whose thousands of weights would each move a logit by a whole Adam step."""

_STARTS = {
    "profiles": "decoder/profiles",
    "covariate_profiles": "decoder/covariate_profiles",
    "output_bias": "decoder/bias0",
    "dictionary": "decoder/dictionary",
    "mixing": "decoder/mixing",
    "posterior": "decoder/posterior",
    "information": "decoder/information",
    "encoder_kernel": "encoder/dense0/kernel",
    "encoder_bias": "encoder/dense0/bias",
    "category_kernel": "category/kernel",
    "category_bias": "category/bias",
    "log_shape": "log_shape",
}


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
    """The standard deviation of uniform noise added to the input."""
    state_dropout: float = 0.2
    tau: float | None = 0.005
    """q = softmax(softmax(logits) / tau); None gives a plain softmax."""
    temperature: float = 1.0
    straight_through: bool = False
    linear_embedding: bool = False
    """No ReLU on the embedding, and no layer of its width at the start of the decoder."""
    profiles: bool = False
    """Add a learned profile of each category to the decoder's first output."""
    programmes: int = 0
    """The size of the dictionary from which each category mixes its own linear decoder. It takes
    the place of the paper's decoder and state heads if there are `profiles` and no layers."""
    own_genes: bool = False
    """Read the category straight off this arm's own share of the features, and not off z."""
    norm_momentum: float = 0.01
    """The share of each batch in batch norm's running statistics."""
    norm_epsilon: float = 1e-8
    dtype: str = "float32"
    """Or "bfloat16", for the factors of the gene-wide products. Sums stay in float32."""


class Encoding(NamedTuple):
    """What an arm infers about cells. Each field is [cells, n]."""

    z: jax.Array
    """The embedding. An arm that needs none gives its category's logits."""
    q: jax.Array
    log_q: jax.Array
    c: jax.Array
    """The category that the state is conditioned on: a sample in training, otherwise one-hot."""
    state_mean: jax.Array
    state_log_variance: jax.Array


class Pass(NamedTuple):
    """An arm's work on a batch."""

    encoding: Encoding
    state: jax.Array
    """[cells, S] a draw from the posterior."""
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


class MarkerHead(nn.Module):
    """The category's logits, linear in the features that its statistic `genes` lists.

    At first those are all of them. A place beyond the last feature stands for none.
    """

    categories: int
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        genes = self.variable(STATISTICS, "genes", jnp.arange, x.shape[-1]).value
        kernel = self.param("kernel", init_kernel, (len(genes), self.categories))
        bias = self.param("bias", nn.initializers.zeros, (self.categories,))
        own = jnp.take(x, genes, axis=-1, mode="fill", fill_value=0)
        return product(MARKER_SCALE * own, kernel, self.dtype) + bias


class Decoder(nn.Module):
    """From a category, a state and any covariates to a likelihood's outputs.

    Any module with this call can take its place.
    """

    architecture: Architecture
    n_outputs: int

    @nn.compact
    def __call__(
        self,
        c: jax.Array,
        state: jax.Array,
        covariates: jax.Array,
        n_features: int,
        one_hot: bool = False,
    ) -> Outputs:
        """If `c` is known to be `one_hot`, the profiles are looked up and not multiplied."""
        a = self.architecture
        h = jnp.concatenate([c, covariates, state], axis=-1)
        bottleneck = [] if a.linear_embedding else [a.embedding]
        for i, width in enumerate(bottleneck + [a.hidden] * a.decoder_layers):
            h = nn.relu(Dense(width, name=f"dense{i}")(h))
        first, *others = (self._output(i, h, n_features) for i in range(self.n_outputs))

        def profiles(name: str, x: jax.Array) -> jax.Array:
            return self.param(name, nn.initializers.zeros, (x.shape[-1], n_features))

        if a.profiles:
            first += (chosen_rows if one_hot else product)(c, profiles("profiles", c), a.dtype)
        if covariates.shape[-1]:
            first += product(covariates, profiles("covariate_profiles", covariates), a.dtype)
        return first, *others

    def _output(self, i: int, h: jax.Array, n_features: int) -> jax.Array:
        a = self.architecture
        gain = 0.01 if a.profiles else 1.0  # At first the profiles alone explain a cell.
        kernel = self.param(f"kernel{i}", init_kernel, (h.shape[-1], n_features), gain)
        bias = self.param(f"bias{i}", nn.initializers.zeros, (n_features,))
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
    decoder: nn.Module = None  # type: ignore[assignment]
    """Called as `decoder(c, state, covariates, n_features)`. Left out, it is the architecture's."""

    def __post_init__(self) -> None:
        a, likelihood = self.architecture, self.likelihood
        if self.encoder is None:
            self.encoder = Encoder(a, parent=None)
        linear = a.programmes and a.profiles and not a.decoder_layers
        if self.decoder is None and linear and isinstance(likelihood, Gaussian | NegativeBinomial):
            sizes = a.categories, a.state, a.programmes, self.n_features, self.n_covariates
            of_counts = isinstance(likelihood, NegativeBinomial)
            self.decoder = Programmes(*sizes, likelihood.n_outputs, of_counts, a.dtype, parent=None)
        elif self.decoder is None:
            self.decoder = Decoder(a, likelihood.n_outputs, parent=None)
        super().__post_init__()

    @property
    def has_programmes(self) -> bool:
        return isinstance(self.decoder, Programmes)

    def setup(self) -> None:
        a = self.architecture
        if a.own_genes:
            self.markers = MarkerHead(a.categories, a.dtype)
        else:
            self.category = Dense(a.categories)
        self.state_mean = Dense(a.state)
        self.state_variance = Dense(a.state)
        own = self.likelihood.init(self.n_features)
        self.own = {name: self.param(name, lambda _, v=v: v) for name, v in own.items()}

    def __call__(
        self,
        x: jax.Array,
        target: Target,
        active: ArrayLike,
        training: Training | None = None,
        covariates: jax.Array | None = None,
        category: jax.Array | None = None,
        keys: jax.Array | None = None,
    ) -> Pass:
        """Encode `x` [cells, features], and score the decoded cells against `target`.

        Outside training, the state is its mean, unless `keys` [cells] are given to draw it.
        """
        a, covariates = self.architecture, self._or_average(covariates, len(x))
        shift = self.decoder.shift(covariates) if self.has_programmes else 0.0
        encoding = self.encode(x, active, training, category, target, shift)
        state = encoding.state_mean
        if (keys := keys if training is None else training.keys) is not None:
            draw = noise.normal(noise.derive(keys, _STATE), state.shape[-1])
            state += jnp.exp(0.5 * encoding.state_log_variance) * draw
        kept = state
        if training is not None:
            kept = noise.dropout(
                noise.derive(training.keys, _STATE_DROPOUT), state, a.state_dropout
            )
        outputs = self._outputs(encoding.c, kept, covariates, a.straight_through)
        log_likelihood = self.likelihood.log_prob(dict(self.own), outputs, target)
        chex.assert_shape(log_likelihood, (len(x),), custom_message="log_prob must be by cell.")
        return Pass(encoding, state, log_likelihood)

    def encode(
        self,
        x: jax.Array,
        active: ArrayLike = True,
        training: Training | None = None,
        category: jax.Array | None = None,
        target: Target | None = None,
        shift: jax.Array | float = 0.0,
    ) -> Encoding:
        """The state is that within `category` [cells]; by default a sample or the likeliest.

        Programmes read it from `target`, given the batch's `shift` of the decoder's output.
        """
        a = self.architecture
        x = self._with_noise(x, training)
        if a.own_genes and self.has_programmes:
            z = logits = self.markers(x)
        else:
            own = training and training._replace(keys=noise.derive(training.keys, _ENCODER))
            z = self.encoder(x, own)
            chex.assert_shape(z, (len(x), None), custom_message="The encoder must give [cells, n].")
            logits = self.markers(x) if a.own_genes else self.category(z)
        log_q = masked_log_softmax(logits if a.tau is None else nn.softmax(logits) / a.tau, active)
        q = jnp.exp(log_q)
        if category is None and training is not None:
            keys = noise.derive(training.keys, _CATEGORY)
            c = gumbel_softmax(keys, q, active, a.temperature, a.straight_through)
            category = row_argmax(c)
        else:
            category = row_argmax(q) if category is None else category
            c = nn.one_hot(category, a.categories)
        if self.has_programmes:
            return Encoding(z, q, log_q, c, *self.decoder.infer(category, target, shift))
        both = jnp.concatenate([z, c], axis=-1)
        log_variance = nn.log_sigmoid(self.state_variance(both))
        return Encoding(z, q, log_q, c, self.state_mean(both), log_variance)

    def decode(self, c: jax.Array, state: jax.Array, library: ArrayLike = 1.0) -> jax.Array:
        """[cells, features] the likelihood's mean at `c` [cells, K] and `state` [cells, S]."""
        outputs = self._outputs(c, state, self._or_average(None, len(c)), True)
        return self.likelihood.mean(dict(self.own), outputs, library)

    def _or_average(self, covariates: jax.Array | None, n_cells: int) -> jax.Array:
        if covariates is not None:
            return covariates
        return jnp.full((n_cells, self.n_covariates), 1 / max(self.n_covariates, 1))

    def _outputs(
        self, c: jax.Array, state: jax.Array, covariates: jax.Array, one_hot: bool
    ) -> Outputs:
        if self.has_programmes:
            return self.decoder(c, state, self.decoder.shift(covariates), one_hot)
        hint = {"one_hot": one_hot} if type(self.decoder) is Decoder else {}
        outputs = self.decoder(c, state, covariates, self.n_features, **hint)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        chex.assert_equal(
            [output.shape for output in outputs],
            [(len(c), self.n_features)] * self.likelihood.n_outputs,
            custom_message="The decoder must give each of the likelihood's outputs.",
        )
        return outputs

    def _with_noise(self, x: jax.Array, training: Training | None) -> jax.Array:
        if training is None:
            return x
        a, keys = self.architecture, training.keys
        x = noise.dropout(noise.derive(keys, _INPUT_DROPOUT), x, a.input_dropout)
        if a.input_noise:
            x += a.input_noise * noise.jitter(noise.derive(keys, _INPUT_NOISE), x.shape[-1])
        return x


@partial(jax.jit, static_argnames=("arm", "n_arms"))
def init_arms(key: jax.Array, arm: Arm, n_arms: int) -> tuple[Tree, Tree]:
    """The parameters and running statistics of `n_arms` independent arms."""
    x = jnp.zeros((1, arm.n_features))
    keys = noise.derive(key, jnp.arange(n_arms))
    variables = jax.vmap(lambda key: arm.init(key, x, Target(x, x), True))(keys)
    return variables["params"], variables.get(STATISTICS, {})


def with_start(params: Tree, **values: ArrayLike) -> Tree:
    """A copy of stacked `params` with some set from data, for all arms alike or for each.

    The keywords are `profiles` [K, G], `covariate_profiles` [C, G], `output_bias` [G],
    `encoder_kernel` [G, width], `encoder_bias` [width], `category_kernel` [L, K], `category_bias`
    [K], `log_shape` [G], and the other weights of `Programmes`.
    """
    flat = flatten_dict(params, sep="/", keep_empty_nodes=True)
    for name, value in values.items():
        old = flat[_STARTS[name]]
        flat[_STARTS[name]] = np.array(np.broadcast_to(value, old.shape), old.dtype)
    return unflatten_dict(flat, sep="/")


def with_markers(
    params: Tree, statistics: Tree, hands: np.ndarray, kernels: list[np.ndarray], biases: ArrayLike
) -> tuple[Tree, Tree]:
    """Each arm reads only its genes of `hands` [arms, G], by a kernel [those genes, K]."""
    width = hands.sum(1).max()
    genes = np.full((len(hands), width), hands.shape[1], np.int32)
    kernel = np.zeros((*genes.shape, kernels[0].shape[1]), np.float32)
    for arm, (hand, own) in enumerate(zip(hands, kernels, strict=True)):
        genes[arm, : len(own)], kernel[arm, : len(own)] = np.flatnonzero(hand), own / MARKER_SCALE
    weights = {"kernel": kernel, "bias": np.asarray(biases, np.float32)}
    return params | {"markers": weights}, statistics | {"markers": {"genes": genes}}


@partial(jax.jit, static_argnames="arm")
def infer(
    arm: Arm,
    params: Tree,
    statistics: Tree,
    x: jax.Array,
    active: ArrayLike = True,
    category: jax.Array | None = None,
    target: Target | None = None,
    shift: jax.Array | float = 0.0,
) -> Encoding:
    """Every arm's encoding, [arms, cells, n], of the normalised cells `x` [cells, features].

    The other arguments are those of `Arm.encode`. Nothing is random, and no cell's result depends
    on another cell.
    """
    chex.assert_shape(x, (None, arm.n_features))

    def encode(variables: Tree) -> Encoding:
        return arm.apply(variables, x, active, None, category, target, shift, method="encode")  # type: ignore[return-value]

    return jax.vmap(encode)({"params": params, STATISTICS: statistics})


@partial(jax.jit, static_argnames="arm")
def decode(
    arm: Arm, params: Tree, category: jax.Array, state: jax.Array, library: ArrayLike = 1.0
) -> jax.Array:
    """[arms, cells, features] the expected values at `category` [cells] and `state`.

    `state` is [arms, cells, S] or [cells, S]; arms have unrelated state coordinates. The result
    is on the normalised scale for a Gaussian, and otherwise in counts, for cells of size
    `library` (a scalar or [cells, 1]) where the likelihood has one.
    """
    chex.assert_shape(state, (..., len(category), arm.architecture.state))
    c = jax.nn.one_hot(category, arm.architecture.categories)

    def expected(params: Tree, state: jax.Array) -> jax.Array:
        return arm.apply({"params": params}, c, state, library, method="decode")  # type: ignore[return-value]

    return jax.vmap(expected, (0, 0 if state.ndim == 3 else None))(params, state)
