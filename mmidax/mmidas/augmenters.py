"""Making type-preserving copies of a cell: with its neighbours, or with the paper's GAN."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from mmidax.engine import Progress, Trainer, init_state
from mmidax.engine.batches import SampleSource, StepInputs
from mmidax.mmidas import gan
from mmidax.mmidas.network import Network
from mmidax.mmidas.objective import Augmenter
from mmidax.mmidas.settings import Settings
from mmidax.mmidas.training_set import TrainingSet
from mmidax.nn import noise
from mmidax.nn.gan import GanSettings
from mmidax.nn.layers import Tree

_GAN_BATCH = 512
_GAN_LEARNING_RATE = 1e-3


def swap_with_neighbour(key: jax.Array, cell: jax.Array, neighbour: jax.Array) -> jax.Array:
    """Take a random share of the features from a near neighbour.

    Every value is a measured one, so counts stay counts, and there are too many such copies for
    an arm to learn them by heart.
    """
    share = noise.uniform(noise.derive(key, 0), 1)
    return jnp.where(noise.uniform(key, len(cell)) < share, neighbour, cell)


def choose_augmenters(
    network: Network, settings: Settings, generators: Mapping[str, Tree], custom: Augmenter | None
) -> dict[str, Augmenter | None]:
    """Each modality's augmenter, as a pytree that a compiled step can take."""

    def of(name: str) -> Augmenter | None:
        if custom is not None:
            return Partial(custom)
        if settings.augmenter == "gan":
            normaliser = network.variables.normalisers[name]
            return gan.gan_augmenter(generators[name], normaliser, _gan(network, settings, name))
        return Partial(swap_with_neighbour) if settings.augmenter == "neighbour" else None

    return {name: of(name) for name in network.modalities}


def train_generator(
    name: str, network: Network, training_set: TrainingSet, settings: Settings, progress: Progress
) -> Tree:
    """Train a modality's GAN on the sample, and return its generator's variables."""
    sizes, devices = _gan(network, settings, name), training_set.devices
    normaliser = network.variables.normalisers[name]
    tasks = gan.gan_tasks(sizes, name, normaliser, optax.adam(_GAN_LEARNING_RATE))
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(settings.seed), 2))
    params, statistics = gan.init_gan(first, sizes, network.modalities[name].n_features)
    source = SampleSource(devices.round_batch(_GAN_BATCH), with_neighbours=False)
    draws = training_set.draws(np.asarray(network.variables.active), refining=False)
    inputs, n_steps = StepInputs(training_set.resident, draws), settings.training.augmenter_steps
    progress.stage("Training the augmenter", n_steps)
    state, _ = Trainer(tasks, source, devices).run(
        init_state(params, statistics, tasks, second), inputs, n_steps, progress.advance
    )
    return devices.to_host(gan.gan_variables(state.params, state.statistics))


def _gan(network: Network, settings: Settings, name: str) -> GanSettings:
    """Only expression has a floor at zero."""
    normaliser = network.variables.normalisers[name]
    floored = normaliser.total is not None or not np.any(normaliser.centre)
    return replace(settings.gan, rectify=settings.gan.rectify and floored)
