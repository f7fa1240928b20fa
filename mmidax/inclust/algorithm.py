"""inClust as pure functions of an explicit state. Every fit trains with this step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from mmidax.batch import Batch, View
from mmidax.engine.step import Metrics, batch_slots, descend, strongly_typed
from mmidax.errors import InputError
from mmidax.inclust.objective import (
    AUXILIARY,
    UNLABELLED,
    VIEW,
    Context,
    ExtraLoss,
    LogProb,
    Objective,
    Weights,
    init,
    loss,
)
from mmidax.nn.layers import Tree, masked_mean
from mmidax.nn.likelihoods import gaussian_log_prob
from mmidax.nn.normalise import Normaliser
from mmidax.nn.vae import ArithmeticVae, Latent

WEIGHTS = Weights(reconstruction=1.0, kl=0.1, entropy=1.0, labels=500.0)
"""From random weights, a heavier KL term gathers the cells in one cluster before labels act."""
_LOG_NORMALISE = Normaliser(total=1e4)


class State(NamedTuple):
    """All that one step hands to the next."""

    params: Tree
    optimiser: optax.OptState
    context: Context
    """The terms' weights and the normalisers. Changing it recompiles nothing."""
    n_steps: ArrayLike = 0


@dataclass(frozen=True, eq=False)
class Algorithm:
    """The fixed parts of a model. Its methods are pure, and go under `jit`, `scan` and `vmap`."""

    objective: Objective
    optimiser: optax.GradientTransformation
    context: Context
    extra_loss: ExtraLoss | None = None
    axis_name: str | None = None
    centres: bool = False
    """Keep the normalisers' centre at the mean of the cells so far. A fit knows it beforehand."""

    def init(self, key: jax.Array) -> State:
        """Random weights."""
        params = init(key, self.objective.vae)
        return strongly_typed(State(params, jax.jit(self.optimiser.init)(params), self.context))

    def step(
        self,
        state: State,
        cells: ArrayLike | Batch,
        key: jax.Array,
        labels: Any = None,
        covariates: Any = None,
        auxiliary: Any = None,
    ) -> tuple[State, Metrics]:
        """One update on `cells` [cells, features]. The metrics are `loss` and its terms.

        `labels` [cells] are known clusters, or -1. With an `axis_name`, the arrays are this
        device's share, and the same `key` on every device gives the step of one on them all.
        """
        if not isinstance(cells, Batch):
            cells, covariates, auxiliary = self._checked(cells, covariates, auxiliary)
            slots, mask = batch_slots(len(cells), self.axis_name), jnp.ones((len(cells), 1), bool)
            labels = jnp.full(len(cells), UNLABELLED) if labels is None else jnp.asarray(labels)
            views = {VIEW: View(cells, mask), AUXILIARY: View(auxiliary, mask)}
            cells = Batch(views, slots, slots, labels, covariates)
        if self.centres:
            state = state._replace(context=self._centred(state, cells.views[VIEW]))
        parts: Tree = {"objective": self.objective, "extra_loss": self.extra_loss}
        params, moments, (total, terms) = descend(
            lambda p: loss(p, cells, state.context, key, axis_name=self.axis_name, **parts),
            state.params,
            self.optimiser,
            state.optimiser,
            self.axis_name,
        )
        return State(params, moments, state.context, state.n_steps + 1), terms | {"loss": total}

    def encode(
        self, state: State, cells: ArrayLike, covariates: Any = None, auxiliary: Any = None
    ) -> Latent:
        """Each cell's latent, before and after the arithmetic, and its clusters' probabilities."""
        cells, covariates, auxiliary = self._checked(cells, covariates, auxiliary)
        inputs = state.context.encoder_input(cells), covariates, state.context.auxiliary(auxiliary)
        return self.objective.vae.bind({"params": state.params}).infer(*inputs)

    def assign(
        self, state: State, cells: ArrayLike, covariates: Any = None, auxiliary: Any = None
    ) -> jax.Array:
        """[cells] the likeliest cluster."""
        return self.encode(state, cells, covariates, auxiliary).log_y.argmax(-1)

    def _centred(self, state: State, view: View) -> Context:
        """Off centre, the latent would carry the mean cell, and one cluster would take all."""
        old = state.context.normaliser
        offset = masked_mean(old(view.values).T, view.mask[:, 0], self.axis_name) * old.spread
        new = old._replace(centre=old.centre + offset / (state.n_steps + 1))
        return state.context._replace(normaliser=new, encoder=new)

    def _checked(self, cells: Any, covariates: Any, auxiliary: Any) -> list[jax.Array]:
        vae, none = self.objective.vae, jnp.zeros((len(cells), 0))
        arrays = [none if x is None else jnp.asarray(x) for x in (cells, covariates, auxiliary)]
        widths = vae.n_features, vae.n_covariates, vae.n_auxiliary
        chex.assert_shape(arrays, [(len(cells), width) for width in widths])
        return arrays


def algorithm(
    n_features: int,
    n_clusters: int,
    optimiser: optax.GradientTransformation,
    *,
    n_covariates: int = 0,
    n_auxiliary: int = 0,
    latent: int = 32,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    likelihood: LogProb = gaussian_log_prob,
    extra_loss: ExtraLoss | None = None,
    input_dropout: float = 0.3,
    weights: Weights = WEIGHTS,
    normaliser: Normaliser = _LOG_NORMALISE,
    axis_name: str | None = None,
) -> Algorithm:
    """A VAE that classifies raw counts with covariates subtracted and other information added.

    Args:
        n_features: The number of genes.
        n_clusters: The labels' types, and any clusters besides.
        optimiser: Any Optax optimiser.
        n_covariates: The width of the covariates, one-hot or real, that are taken out.
        n_auxiliary: The width of the information that is added.
        latent: The width of the latent space.
        encoder: A Flax module called as `(x, None) -> h`. The latent's heads follow it.
        decoder: A Flax module called as `(z) -> [cells, features]`, on the normalised scale.
        likelihood: `(x, mean) -> [cells, features]`, a log-density on the normalised scale.
        extra_loss: `(params, latent, batch) -> [cells]` or a scalar, whose mean is added.
        input_dropout: The share of the encoder's input that is dropped in training.
        weights: The weight of each term of the loss.
        normaliser: From the cells as given to what is encoded and decoded. By default, log1p of
            counts per 10,000; `Normaliser()` leaves them as they are. Either is then centred.
        axis_name: The axis of `pmap` or `shard_map` that a batch is spread over.
    """
    if min(n_features, n_clusters, latent) < 1:
        raise InputError("n_features, n_clusters and latent must each be at least 1.")
    sizes = n_features, n_clusters, n_covariates, n_auxiliary
    parts: Tree = {"own_encoder": encoder, "own_decoder": decoder}
    vae = ArithmeticVae(*sizes, hidden=128, narrow=0, latent=latent, gain=5.0, leak=0.5, **parts)
    objective = Objective(vae, input_dropout=input_dropout, log_prob=likelihood)
    normaliser = normaliser._replace(centre=jnp.zeros(n_features))
    context = Context(weights, normaliser, normaliser)
    return Algorithm(objective, optimiser, context, extra_loss, axis_name, centres=True)
