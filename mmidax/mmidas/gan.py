"""Training the paper's VAE-GAN augmenter (Eq. 13-17), and using it once it is frozen.

Parameters and statistics are dictionaries with a "generator" and a "discriminator". The context
of the losses is the modality's `Normaliser`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from mmidax.batch import AXIS, Batch
from mmidax.engine.step import Metrics, Task
from mmidax.nn import noise
from mmidax.nn.elementary import row_sum
from mmidax.nn.gan import Discriminator, GanSettings, Generated, Generator, binarise, repeated
from mmidax.nn.layers import STATISTICS, Training, Tree, masked_mean
from mmidax.nn.likelihoods import gaussian_log_prob
from mmidax.nn.normalise import Normaliser, fill_missing

_Result = tuple[jax.Array, tuple[Tree, Metrics]]


class _Round(NamedTuple):
    """Both networks' work on a batch."""

    real: jax.Array
    """[cells, features] normalised, with NaN where missing."""
    generated: Generated
    """Without noise, then with it."""
    verdicts: jax.Array
    """[3, cells] the discriminator's log-odds for the real cells and the two copies."""
    mask: jax.Array
    statistics: Tree


@partial(jax.jit, static_argnames="n_features")
def init_gan(key: jax.Array, settings: GanSettings, n_features: int) -> tuple[Tree, Tree]:
    """The parameters and running statistics of both networks."""
    x, keys = jnp.zeros((1, n_features)), noise.derive(key, jnp.arange(3))
    variables = {
        "generator": Generator(settings).init(keys[0], x, 0.0, keys[2:], (1.0,)),
        "discriminator": Discriminator(settings).init(keys[1], x),
    }
    params = {name: own["params"] for name, own in variables.items()}
    return params, {name: own[STATISTICS] for name, own in variables.items()}


def gan_variables(params: Tree, statistics: Tree, network: str = "generator") -> Tree:
    """One network's Flax variables. The generator's are all that a trained augmenter needs."""
    return {"params": params[network], STATISTICS: statistics[network]}


def discriminator_loss(
    params: Tree,
    statistics: Tree,
    batch: Batch,
    normaliser: Normaliser,
    key: jax.Array,
    *,
    settings: GanSettings,
    view: str,
    axis_name: str | None = None,
) -> _Result:
    """Minus Eq. 14, on `batch.views[view]`."""
    played = _play(params, statistics, batch, normaliser, key, settings, view, axis_name)
    real, fakes = played.verdicts[0], played.verdicts[1:]
    per_cell = jax.nn.softplus(-real) + jax.nn.softplus(fakes).sum(0)
    statistics = statistics | {"discriminator": played.statistics["discriminator"]}
    return masked_mean(per_cell, played.mask, axis_name), (statistics, {})


def generator_loss(
    params: Tree,
    statistics: Tree,
    batch: Batch,
    normaliser: Normaliser,
    key: jax.Array,
    *,
    settings: GanSettings,
    view: str,
    axis_name: str | None = None,
) -> _Result:
    """Eq. 13, with its four terms unweighted as metrics.

    The adversarial term is -log D in place of log(1 - D). It has the same optimum, and keeps its
    gradient when the discriminator is winning.
    """
    played = _play(params, statistics, batch, normaliser, key, settings, view, axis_name)
    cells, latent = played.generated
    squared_error = -2 * row_sum(gaussian_log_prob(played.real, cells))
    clean, noisy = _root(squared_error)
    per_cell = {
        "adversarial": jax.nn.softplus(-played.verdicts[1:]).sum(0),
        "reconstruction": squared_error[0] / 2,
        "triplet": jax.nn.relu(clean - noisy + settings.margin),
        "distance": _root(((latent[0] - latent[1]) ** 2).sum(-1)),
    }
    terms = {name: masked_mean(x, played.mask, axis_name) for name, x in per_cell.items()}
    total = jnp.stack([getattr(settings, name) * term for name, term in terms.items()]).sum()
    return total, (statistics | {"generator": played.statistics["generator"]}, terms)


def gan_tasks(
    settings: GanSettings, view: str, optimiser: optax.GradientTransformation
) -> tuple[Task, Task]:
    """The engine's tasks: a step of the discriminator, then one of the generator."""
    fixed: Tree = {"settings": settings, "view": view, "axis_name": AXIS}
    return (
        Task("discriminator", partial(discriminator_loss, **fixed), optimiser),
        Task("generator", partial(generator_loss, **fixed), optimiser),
    )


def gan_augmenter(
    variables: Tree,
    normaliser: Normaliser,
    settings: GanSettings,
    noise_scale: float = 0.1,
    real_share: float = 0.5,
) -> Partial:
    """An augmenter that gives the cell itself with probability `real_share`, or else a copy.

    `variables` come from `gan_variables`. A copy is on the measured scale, with the cell's own
    library size and missing values.
    """
    return Partial(_augment, variables, normaliser, settings, noise_scale, real_share)


def _augment(
    variables: Tree,
    normaliser: Normaliser,
    settings: GanSettings,
    noise_scale: float,
    real_share: float,
    key: jax.Array,
    cell: jax.Array,
    neighbour: jax.Array,
) -> jax.Array:
    keys = noise.derive(key, jnp.arange(2))
    generated: Generated = Generator(
        settings
    ).apply(  # type: ignore[assignment]
        variables, normaliser(cell)[None], _zero(normaliser), keys[:1], (noise_scale,)
    )
    copy = normaliser.invert(generated.cells[0, 0], jnp.nansum(cell))
    return jnp.where((noise.uniform(keys[1], 1) < real_share) | jnp.isnan(cell), cell, copy)


def _play(
    params: Tree,
    statistics: Tree,
    batch: Batch,
    normaliser: Normaliser,
    key: jax.Array,
    settings: GanSettings,
    view: str,
    axis_name: str | None,
) -> _Round:
    real, zero = normaliser.standardise(batch.views[view].values), _zero(normaliser)
    x, keys = fill_missing(real), noise.derive(key, batch.slots)
    training = Training(keys, batch.views[view].mask.any(-1), axis_name)
    generated, generator = Generator(settings).apply(
        gan_variables(params, statistics), x, zero, keys, (0.0, 1.0), training, mutable=[STATISTICS]
    )
    # One batch for all three, or batch norm would hide how they differ. Missing values are
    # blanked in all, or they would give the real cells away.
    binary = binarise(jnp.concatenate([x[None], generated.cells]), zero)
    verdicts, discriminator = Discriminator(settings).apply(
        gan_variables(params, statistics, "discriminator"),
        jnp.where(jnp.isnan(real), 0, binary).reshape(-1, x.shape[-1]),
        repeated(training, 3),
        mutable=[STATISTICS],
    )
    updated = {"generator": generator[STATISTICS], "discriminator": discriminator[STATISTICS]}
    return _Round(real, generated, verdicts.reshape(3, -1), training.mask, updated)


def _zero(normaliser: Normaliser) -> jax.Array:
    return normaliser(jnp.zeros(1))


def _root(x: jax.Array) -> jax.Array:
    """A square root whose gradient is finite at 0."""
    return jnp.sqrt(x + 1e-12)
