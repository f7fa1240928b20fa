"""MMIDAS as pure functions of an explicit state. Every fit trains with this step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from mmidax.batch import Batch, View
from mmidax.engine.step import Metrics, batch_slots, descend, strongly_typed
from mmidax.errors import InputError
from mmidax.mmidas.first_weights import from_types
from mmidax.mmidas.objective import (
    Augmenter,
    Context,
    Distance,
    ExtraLoss,
    Modality,
    StatePrior,
    Weights,
    init,
    kl_of,
    loss,
)
from mmidax.mmidas.settings import ARCHITECTURE, Loss
from mmidax.nn import noise
from mmidax.nn.arm import Architecture, Encoding, Pass, infer
from mmidax.nn.layers import STATISTICS, Tree
from mmidax.nn.likelihoods import LIKELIHOODS, Likelihood, Target
from mmidax.nn.normalise import Normaliser, fill_missing
from mmidax.nn.simplex import category_consensus

VIEW = "rna"
"""The name of the modality that `algorithm` builds."""

WEIGHTS = Loss().weights()

_LOG_NORMALISE = Normaliser(total=1e4)


class State(NamedTuple):
    """All that one step hands to the next. The trees are by modality, and stacked over arms."""

    params: Tree
    statistics: Tree
    """Batch norm's running means and variances."""
    optimiser: optax.OptState
    context: Context
    """The active categories and the terms' weights. Changing it recompiles nothing."""


@dataclass(frozen=True, eq=False)
class Algorithm:
    """The fixed parts of a model. Its methods are pure, and go under `jit`, `scan` and `vmap`."""

    modalities: Mapping[str, Modality]
    optimiser: optax.GradientTransformation
    context: Context
    distance: Distance | None = None
    extra_loss: ExtraLoss | None = None
    axis_name: str | None = None
    state_prior: StatePrior | None = None

    def init(self, key: jax.Array) -> State:
        """Random weights, with every category active."""
        return self.init_from(*init(key, self.modalities))

    def init_from_types(self, key: jax.Array, cells: ArrayLike, labels: ArrayLike) -> State:
        """The first modality's decoder begins at the profiles and programmes of these types.

        It runs on the host. Give the `labels` [cells] to `step` too, to teach the encoders.
        """
        params, statistics = jax.device_get(init(key, self.modalities))
        name, modality = next(iter(self.modalities.items()))
        known = self.context.normalisers[name], np.asarray(cells), np.asarray(labels)
        return self.init_from(
            params | {name: from_types(params[name], modality, *known)}, statistics
        )

    def init_from(self, params: Tree, statistics: Tree) -> State:
        """The state before the first step from these weights."""
        moments = jax.jit(self.optimiser.init)(params)
        return strongly_typed(State(params, statistics, moments, self.context))

    def step(
        self, state: State, cells: ArrayLike | Batch, key: jax.Array, labels: Any = None
    ) -> tuple[State, Metrics]:
        """One update on `cells` [cells, features]. The metrics are `loss` and its terms.

        `labels` [cells] or [cells, arms] are known categories, or -1. Several modalities, masks
        and neighbours come as a `Batch`. With an `axis_name`, `cells` is this device's share, and
        the same `key` on every device gives the step of one device on the whole batch.
        """
        batch = cells if isinstance(cells, Batch) else self._batch_of(jnp.asarray(cells))
        if labels is not None:
            batch = batch._replace(labels=jnp.asarray(labels))
        parts: Tree = {"distance": self.distance, "extra_loss": self.extra_loss}
        parts |= {"modalities": self.modalities, "axis_name": self.axis_name}
        parts |= {"state_prior": self.state_prior}
        params, moments, (_, (statistics, metrics)) = descend(
            lambda params: loss(params, state.statistics, batch, state.context, key, **parts),
            state.params,
            self.optimiser,
            state.optimiser,
            self.axis_name,
        )
        return State(params, statistics, moments, state.context), metrics

    def encode(self, state: State, cells: ArrayLike) -> Encoding:
        """Each arm's z, q and state, [arms, cells, n], of the first modality. It has no noise."""
        modality, variables, target = self._first(state, cells)
        x, active = fill_missing(target.normalised), state.context.active
        return infer(modality.arm, *variables.values(), x, active, None, target)

    def log_likelihood(self, state: State, cells: ArrayLike, key: jax.Array) -> jax.Array:
        """[cells] a lower bound on each one's log-likelihood given its type, as a mean over arms.

        It takes one draw of the state. On cells that were not trained on, higher is better.
        """
        modality, variables, target = self._first(state, cells)
        x, category = fill_missing(target.normalised), self.assign(state, cells)
        arguments = x, target, state.context.active, None, None, category

        def of_arm(variables: Tree) -> Pass:
            keys = noise.derive(key, jnp.arange(len(x)))
            return modality.arm.apply(variables, *arguments, keys)  # type: ignore[return-value]

        result = jax.vmap(of_arm)(variables)
        return (result.log_likelihood - kl_of(result, self.state_prior)).mean(0)

    def assign(self, state: State, cells: ArrayLike) -> jax.Array:
        """[cells] the category with the highest mean posterior over the arms."""
        return self.encode(state, cells).q.mean(0).argmax(-1)

    def consensus(self, state: State, cells: ArrayLike) -> jax.Array:
        """[K] how far the arms agree on each category in `cells`; 0 for one that has none."""
        q = self.encode(state, cells).q
        return category_consensus(q.argmax(-1), q.shape[-1])

    def prune(self, state: State, cells: ArrayLike, min_consensus: ArrayLike = 0.99) -> State:
        """Drop the category of lowest consensus in `cells`, if that is below `min_consensus`."""
        active = state.context.active
        scores = jnp.where(active, self.consensus(state, cells), jnp.inf)
        drops = (scores.min() < min_consensus) & (active.sum() > 1)
        active &= ~(drops & (jnp.arange(len(active)) == scores.argmin()))
        return state._replace(context=state.context._replace(active=active))

    def _first(self, state: State, cells: ArrayLike) -> tuple[Modality, Tree, Target]:
        name, modality = next(iter(self.modalities.items()))
        chex.assert_shape(cells, (None, modality.n_features))
        values = jnp.asarray(cells, float)
        target = Target(values, state.context.normalisers[name].standardise(values))
        return modality, {"params": state.params[name], STATISTICS: state.statistics[name]}, target

    def _batch_of(self, cells: jax.Array) -> Batch:
        chex.assert_rank(cells, 2)
        slots, name = batch_slots(len(cells), self.axis_name), next(iter(self.modalities))
        return Batch({name: View(cells, jnp.ones((len(cells), 1), bool))}, slots, slots)


def algorithm(
    n_features: int,
    n_categories: int,
    optimiser: optax.GradientTransformation,
    *,
    arms: int = 2,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    likelihood: str | Likelihood = "nb",
    augmenter: Augmenter | None = None,
    distance: Distance | None = None,
    extra_loss: ExtraLoss | None = None,
    state_prior: StatePrior | None = None,
    architecture: Architecture = ARCHITECTURE,
    weights: Weights = WEIGHTS,
    normaliser: Normaliser = _LOG_NORMALISE,
    variance_floor: float = Loss.variance_floor,
    axis_name: str | None = None,
) -> Algorithm:
    """Coupled mixture VAEs that learn up to `n_categories` types from raw counts.

    Args:
        n_features: The number of genes.
        n_categories: The most types.
        optimiser: Any Optax optimiser.
        arms: The number of coupled autoencoders.
        encoder: A Flax module called as `(x, training) -> z`. `training` is None at inference.
        decoder: A Flax module called as `(c, state, covariates, n_features)`, which gives the
            likelihood's output [cells, features], or a tuple if it has several.
        likelihood: "nb", "zinb", "gaussian", or an `nn.likelihoods.Likelihood`.
        augmenter: `(key, cell, neighbour) -> copy`, for each arm's own copy of a cell. Unless the
            batch brings neighbours, a cell is its own.
        distance: `(q_a, q_b, active) -> [pairs, cells]`, in place of the paper's perturbed one.
        extra_loss: `(params, encoding, batch) -> [arms, cells]`, or what broadcasts to it. Each
            arm's mean over the batch is added to the loss.
        state_prior: `(state, c) -> [arms, cells]`, a log density in place of the standard normal.
        architecture: The widths, noise and temperatures of an arm, by default those of `mx.fit`.
            The arms share their genes here, since only a fit has types to deal them out by.
        weights: The weight of each term of the loss.
        normaliser: From the cells as given to the encoder's input. By default, log1p of counts
            per 10,000; `Normaliser()` leaves them as they are.
        variance_floor: Added to each category's variance in the perturbed distance.
        axis_name: The axis of `pmap` or `shard_map` that a batch is spread over.
    """
    if min(n_features, n_categories, arms) < 1:
        raise InputError("n_features, n_categories and arms must each be at least 1.")
    if isinstance(likelihood, str):
        if likelihood not in LIKELIHOODS:
            raise InputError(f"The likelihood {likelihood!r} is not one of {list(LIKELIHOODS)}.")
        likelihood = LIKELIHOODS[likelihood]
    architecture = replace(architecture, categories=n_categories, own_genes=False)
    modality = Modality(architecture, arms, n_features, likelihood, encoder, decoder=decoder)
    context = Context(
        jnp.ones(n_categories, bool),
        weights,
        {VIEW: normaliser},
        {VIEW: None if augmenter is None else Partial(augmenter)},
        variance_floor=variance_floor,
    )
    parts = distance, extra_loss, axis_name, state_prior
    return Algorithm({VIEW: modality}, optimiser, context, *parts)
