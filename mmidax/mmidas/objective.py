"""The MMIDAS loss: each arm's negative ELBO and the coupling of the arms, as in Eq. 19.

With A arms in all, and each term a mean over the cells of the global batch that its masks allow:

    max(A - 1, 1) Σ_arms (reconstruction + kl) + Σ_arms (labels + extra)
        + Σ_pairs (distance + agreement - entropy of both arms)

The paper has no terms for labels or agreement, and no extra one. The batch's `importance`, if it
has any, weighs each cell's reconstruction and kl.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mmidax.batch import Batch, View
from mmidax.engine.step import Metrics
from mmidax.nn import noise, simplex
from mmidax.nn.arm import Architecture, Arm, Encoding, Pass, init_arms
from mmidax.nn.elementary import row_argmax
from mmidax.nn.layers import STATISTICS, Training, Tree, masked_mean
from mmidax.nn.likelihoods import Likelihood, Target
from mmidax.nn.normalise import Normaliser, fill_missing

Augmenter = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""`(key, cell, neighbour) -> copy`, each cell [features] as measured. In a `Context` it is a
`jax.tree_util.Partial`, which can carry weights."""
Distance = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""`(q_a, q_b, active) -> [pairs, cells]`, of posteriors [pairs, cells, K]."""
ExtraLoss = Callable[[Tree, Encoding, Batch], jax.Array]
"""`(params, encoding, batch) -> [arms, cells]`, or what broadcasts to it, for each modality."""
StatePrior = Callable[[jax.Array, jax.Array], jax.Array]
"""`(state, c) -> [arms, cells]`, the log density of a state [arms, cells, S] given its category."""


@dataclass(frozen=True)
class Modality:
    """The arms that look at one view. All modalities have the same number of categories."""

    architecture: Architecture
    n_arms: int
    n_features: int
    likelihood: Likelihood
    encoder: nn.Module | None = None
    n_covariates: int = 0
    decoder: nn.Module | None = None

    @property
    def arm(self) -> Arm:
        parts = self.architecture, self.n_features, self.likelihood
        return Arm(*parts, self.encoder, self.n_covariates, self.decoder, parent=None)  # type: ignore[arg-type]


class Weights(NamedTuple):
    """The weight of each term. The defaults give Eq. 19."""

    reconstruction: ArrayLike = 1.0
    kl: ArrayLike = 1.0
    distance: ArrayLike = 1.0
    entropy: ArrayLike = 1.0
    agreement: ArrayLike = 0.0
    labels: ArrayLike = 0.0


class Context(NamedTuple):
    """What may change between steps without recompiling. The mappings are by modality."""

    active: jax.Array
    """[K] false for a pruned category."""
    weights: Weights
    normalisers: Mapping[str, Normaliser]
    augmenters: Mapping[str, Augmenter | None] | None = None
    """Without one, a modality's arms all see the cell itself."""
    scales: Mapping[str, ArrayLike] | None = None
    """A factor on a modality's reconstruction term; 1 if not given."""
    variance_floor: ArrayLike = 1e-8
    """Added to each category's variance in the perturbed distance."""
    shifts: Mapping[str, ArrayLike] | None = None
    """[covariates, features] what each of the batch's covariates adds to the normalised cells."""


class Coupling(NamedTuple):
    """The terms between arms, each [pairs]."""

    distance: jax.Array
    entropy: jax.Array
    """The sum for both arms."""
    agreement: jax.Array
    consensus: jax.Array


def init(key: jax.Array, modalities: Mapping[str, Modality]) -> tuple[Tree, Tree]:
    """Parameters and running statistics by modality, each stacked over its arms."""
    params, statistics = {}, {}
    for i, (name, modality) in enumerate(sorted(modalities.items())):
        params[name], statistics[name] = init_arms(
            jax.random.fold_in(key, i), modality.arm, modality.n_arms
        )
    return params, statistics


def state_kl(mean: jax.Array, log_variance: jax.Array) -> jax.Array:
    """KL(N(mean, variance) ‖ N(0, I)), summed over the last axis."""
    return 0.5 * (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1)


def kl_of(result: Pass, prior: StatePrior | None) -> jax.Array:
    """[arms, cells] the state's divergence: exact from N(0, I), and by one draw from a `prior`."""
    encoding = result.encoding
    if prior is None:
        return state_kl(encoding.state_mean, encoding.state_log_variance)
    entropy = 0.5 * (encoding.state_log_variance + jnp.log(2 * jnp.pi * jnp.e)).sum(-1)
    log_prior = prior(result.state, encoding.c)
    chex.assert_shape(log_prior, entropy.shape, custom_message="The prior must give [arms, cells].")
    return -entropy - log_prior


def negative_elbo(weights: Weights, reconstruction: jax.Array, kl: jax.Array) -> jax.Array:
    """Minus an arm's evidence lower bound, apart from its category's entropy, which pairs hold."""
    return weights.reconstruction * reconstruction + weights.kl * kl


def label_loss(
    log_q: jax.Array,
    labels: jax.Array,
    mask: jax.Array,
    active: jax.Array,
    axis_name: str | None = None,
) -> jax.Array:
    """[arms] the cross-entropy where `labels` [cells] or [cells, arms] is an active category."""
    given = (labels.T[..., None] == jnp.arange(len(active))) & active
    return masked_mean(-jnp.where(given, log_q, 0).sum(-1), mask & given.any(-1), axis_name)


def couple(
    log_q: jax.Array,
    mask: jax.Array,
    active: jax.Array,
    variance_floor: ArrayLike = 1e-8,
    axis_name: str | None = None,
    distance: Distance | None = None,
) -> Coupling:
    """Compare the posteriors [arms, cells, K] of each pair, where both `mask` [arms, cells].

    The distance is by default the paper's perturbed one.
    """
    q = jnp.exp(log_q)
    if distance is None:
        spread = simplex.category_spread(q, mask, variance_floor, axis_name)
        apart = simplex.perturbed_distance(*simplex.pairs(q), *simplex.pairs(spread), active)
    else:
        apart = distance(*simplex.pairs(q), active)
    per_cell = [
        apart,
        jnp.add(*simplex.pairs(simplex.entropy(q, active))),
        simplex.agreement_loss(*simplex.pairs(log_q), active),
        jnp.equal(*simplex.pairs(row_argmax(q))).astype(q.dtype),
    ]
    both = jnp.logical_and(*simplex.pairs(mask))
    chex.assert_shape(apart, both.shape, custom_message="The distance must give [pairs, cells].")
    return Coupling(*masked_mean(jnp.stack(per_cell), both, axis_name))


def augment(augmenter: Augmenter, keys: jax.Array, view: View) -> jax.Array:
    """[arms, cells, features] each arm's copy of each cell, from `keys` [arms, cells]."""
    cells, each_cell = jnp.asarray(view.values, float), jax.vmap(augmenter)
    if view.neighbours is None:
        return jax.vmap(lambda keys: each_cell(keys, cells, cells))(keys)
    return jax.vmap(each_cell, (0, None, 1))(keys, cells, jnp.asarray(view.neighbours, float))


def loss(
    params: Tree,
    statistics: Tree,
    batch: Batch,
    context: Context,
    key: jax.Array,
    *,
    modalities: Mapping[str, Modality],
    axis_name: str | None = None,
    distance: Distance | None = None,
    extra_loss: ExtraLoss | None = None,
    state_prior: StatePrior | None = None,
) -> tuple[jax.Array, tuple[Tree, Metrics]]:
    """The loss of the global batch, the new running statistics, and the terms unweighted.

    Metrics are means over arms or pairs. `key` must be the same on every device of `axis_name`.
    """
    _check_shapes(batch, context, modalities)
    statistics, passes, masks, scales, extras = dict(statistics), [], [], [], []
    for i, (name, modality) in enumerate(sorted(modalities.items())):
        view, arms = batch.views[name], jnp.arange(modality.n_arms)
        mask = jnp.broadcast_to(view.mask.T, (len(arms), len(batch.slots)))
        keys = noise.derive(noise.derive(noise.derive(key, i), arms)[:, None], batch.slots)
        variables = {"params": params[name], STATISTICS: statistics[name]}
        target = _target(name, view, context, noise.derive(keys, 0))
        training = Training(noise.derive(keys, 1), mask, axis_name)
        x = target.normalised
        if modality.arm.has_programmes:  # A copy steadies the category, but has no one state.
            target = _target(name, view, context._replace(augmenters=None), keys)
        if batch.covariates is not None and context.shifts:
            x -= batch.covariates @ context.shifts[name]
        result, statistics[name] = _run_arms(
            modality.arm, variables, x, target, context.active, training, batch.covariates
        )
        passes.append((result.encoding.log_q, -result.log_likelihood, kl_of(result, state_prior)))
        masks.append(mask)
        scales.append(jnp.full(len(arms), (context.scales or {}).get(name, 1.0)))
        if extra_loss is not None:
            by_cell = jnp.broadcast_to(extra_loss(params[name], result.encoding, batch), mask.shape)
            extras.append(masked_mean(by_cell, mask, axis_name))
    log_q, error, kl = (jnp.concatenate(parts) for parts in zip(*passes, strict=True))
    mask = jnp.concatenate(masks)
    # Drawing a rare type often teaches its borders, but would let its state memorise its cells.
    importance = 1.0 if batch.importance is None else batch.importance
    error, kl = masked_mean(importance * jnp.stack([error, kl]), mask, axis_name)
    labels = jnp.zeros(len(mask))
    if batch.labels is not None:
        given = batch.labels
        if given.ndim == 2:  # Each modality's arms take the same columns.
            given = jnp.tile(given, len(modalities))
        labels = label_loss(log_q, given, mask, context.active, axis_name)
    coupling = couple(log_q, mask, context.active, context.variance_floor, axis_name, distance)
    total = _weigh(context.weights, error * jnp.concatenate(scales), kl, labels, coupling)
    metrics = _metrics(error, kl, labels, coupling)
    if extras:
        extra = jnp.concatenate(extras)
        total, metrics["extra"] = total + extra.sum(), extra.mean()
    return total, (statistics, {"loss": total, **metrics})


def _check_shapes(batch: Batch, context: Context, modalities: Mapping[str, Modality]) -> None:
    n_cells = len(batch.slots)
    for name, modality in modalities.items():
        view = batch.views[name]
        chex.assert_shape(context.active, (modality.architecture.categories,))
        chex.assert_shape(view.values, (n_cells, modality.n_features))
        chex.assert_shape(view.mask, (n_cells, {1, modality.n_arms}))
        if view.neighbours is not None:
            chex.assert_shape(view.neighbours, (n_cells, modality.n_arms, modality.n_features))
        if batch.covariates is not None:
            chex.assert_shape(batch.covariates, (n_cells, modality.n_covariates))
        if batch.labels is not None:
            chex.assert_shape(batch.labels, (n_cells, modality.n_arms)[: batch.labels.ndim])


def _target(name: str, view: View, context: Context, keys: jax.Array) -> Target:
    """What the arms see: [arms, cells, features], or [cells, features] if they see the same."""
    augmenter = (context.augmenters or {}).get(name)
    if augmenter is None:
        values = jnp.asarray(view.values, float)
    else:
        values = augment(augmenter, keys, view)
    return Target(values, context.normalisers[name].standardise(values))


def _run_arms(
    arm: Arm,
    variables: Tree,
    x: jax.Array,
    target: Target,
    active: jax.Array,
    training: Training,
    covariates: jax.Array | None,
) -> tuple[Pass, Tree]:
    def run(
        variables: Tree, x: jax.Array, target: Target, keys: jax.Array, mask: jax.Array
    ) -> tuple[Pass, Tree]:
        inputs = fill_missing(x), target, active, training._replace(keys=keys, mask=mask)
        result, updated = arm.apply(variables, *inputs, covariates, mutable=[STATISTICS])
        return result, dict(updated.get(STATISTICS, {}))

    axes = (0 if each.ndim == 3 else None for each in (x, target.values))
    return jax.vmap(run, (0, *axes, 0, 0))(variables, x, target, training.keys, training.mask)


def _weigh(
    w: Weights, error: jax.Array, kl: jax.Array, labels: jax.Array, pair: Coupling
) -> jax.Array:
    own = max(len(error) - 1, 1) * negative_elbo(w, error, kl) + w.labels * labels
    shared = w.distance * pair.distance + w.agreement * pair.agreement - w.entropy * pair.entropy
    return own.sum() + shared.sum()


def _metrics(error: jax.Array, kl: jax.Array, labels: jax.Array, pair: Coupling) -> Metrics:
    n_pairs = len(pair.distance)
    mean = Coupling(*(term.sum() / max(n_pairs, 1) for term in pair))
    return {
        "reconstruction": error.mean(),
        "kl": kl.mean(),
        "labels": labels.mean(),
        "distance": mean.distance,
        "entropy": mean.entropy / 2,
        "agreement": mean.agreement,
        "view_consensus": mean.consensus if n_pairs else jnp.ones(()),
    }
