"""Training the paper's VAE-GAN augmenter (Eq. 13-17), and using it once it is frozen.

Parameters and statistics are dictionaries with a "generator" and a "discriminator".
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from mmidax.batch import AXIS, Batch
from mmidax.engine.step import Metrics, Task
from mmidax.nn import noise
from mmidax.nn.elementary import row_sum
from mmidax.nn.gan import Discriminator, GanSettings, Generator, binarise, repeated
from mmidax.nn.layers import STATISTICS, Training, Tree, masked_mean
from mmidax.nn.likelihoods import gaussian_log_prob
from mmidax.nn.normalise import Normaliser, fill_missing

_NOISE_SCALE = 0.1
"""Of the noise in a copy, against that in training."""


@partial(jax.jit, static_argnames=("settings", "n_features"))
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


def gan_tasks(
    settings: GanSettings,
    view: str,
    normaliser: Normaliser,
    optimiser: optax.GradientTransformation,
    axis_name: str | None = AXIS,
) -> list[Task]:
    """A step of the discriminator on `batch.views[view]`, and then one of the generator.

    The first lowers minus Eq. 14. The second lowers Eq. 13, and gives its four terms unweighted.
    """

    def loss(
        network: str, params: Tree, statistics: Tree, batch: Batch, _: object, key: jax.Array
    ) -> tuple[jax.Array, tuple[Tree, Metrics]]:
        real, mask = normaliser.standardise(batch.views[view].values), batch.views[view].mask
        training = Training(noise.derive(key, batch.slots), mask.any(-1), axis_name)
        by_cell, updated = _play(params, statistics, real, _zero(normaliser), training, settings)
        terms = {name: masked_mean(x, training.mask, axis_name) for name, x in by_cell.items()}
        statistics = statistics | {network: updated[network][STATISTICS]}
        mistakes = terms.pop("discriminator")
        if network == "discriminator":
            return mistakes, (statistics, {})
        weighted = [getattr(settings, name) * term for name, term in terms.items()]
        return jnp.stack(weighted).sum(), (statistics, terms)

    return [Task(name, partial(loss, name), optimiser) for name in ("discriminator", "generator")]


def _play(
    params: Tree,
    statistics: Tree,
    real: jax.Array,
    zero: jax.Array,
    training: Training,
    settings: GanSettings,
) -> tuple[Metrics, Tree]:
    """Every term for each of the normalised cells `real`, and each network's new variables."""
    x, updated, keys = fill_missing(real), {}, training.keys
    (cells, latent), updated["generator"] = Generator(settings).apply(
        gan_variables(params, statistics), x, zero, keys, (0.0, 1.0), training, mutable=[STATISTICS]
    )
    # One batch for the cells and both copies, or batch norm would hide how they differ. Missing
    # values are blanked in all, or they would give the real cells away.
    binary = jnp.where(jnp.isnan(real), 0, binarise(jnp.concatenate([x[None], cells]), zero))
    log_odds, updated["discriminator"] = Discriminator(settings).apply(
        gan_variables(params, statistics, "discriminator"),
        binary.reshape(-1, x.shape[-1]),
        repeated(training, 3),
        mutable=[STATISTICS],
    )
    of_real, of_copies = log_odds[: len(x)], log_odds[len(x) :].reshape(2, -1)
    squared_error = -2 * row_sum(gaussian_log_prob(real, cells))
    clean, noisy = _root(squared_error)
    return {
        "discriminator": jax.nn.softplus(-of_real) + jax.nn.softplus(of_copies).sum(0),
        # -log D has the optimum of log(1 - D), and keeps its gradient when D is winning.
        "adversarial": jax.nn.softplus(-of_copies).sum(0),
        "reconstruction": squared_error[0] / 2,
        "triplet": jax.nn.relu(clean - noisy + settings.margin),
        "distance": _root(((latent[0] - latent[1]) ** 2).sum(-1)),
    }, updated


def gan_augmenter(
    variables: Tree, normaliser: Normaliser, settings: GanSettings, real_share: float = 0.5
) -> Partial:
    """An augmenter that gives the cell itself with probability `real_share`, or else a copy.

    `variables` come from `gan_variables`. A copy is on the measured scale, with the cell's own
    library size and missing values.
    """

    def augment(variables: Tree, key: jax.Array, cell: jax.Array, near: jax.Array) -> jax.Array:
        keys, x, zero = noise.derive(key, jnp.arange(2)), normaliser(cell)[None], _zero(normaliser)
        copies, _ = Generator(settings).apply(variables, x, zero, keys[:1], (_NOISE_SCALE,))
        copy = normaliser.invert(copies[0, 0], jnp.nansum(cell))
        return jnp.where((noise.uniform(keys[1], 1) < real_share) | jnp.isnan(cell), cell, copy)

    return Partial(augment, variables)


def _zero(normaliser: Normaliser) -> jax.Array:
    return normaliser(jnp.zeros(1))


def _root(x: jax.Array) -> jax.Array:
    """A square root whose gradient is finite at 0."""
    return jnp.sqrt(x + 1e-12)
