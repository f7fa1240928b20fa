"""How far the trained arms agree on cells that took no part in the fit."""

from collections.abc import Mapping

import jax
import numpy as np

from mmidax.batch import View
from mmidax.mmidas import objective
from mmidax.mmidas.network import Network
from mmidax.mmidas.objective import Augmenter
from mmidax.mmidas.pruning import Agreement, agreement
from mmidax.mmidas.training_set import TrainingSet
from mmidax.nn import noise


def held_out_agreement(network: Network, training_set: TrainingSet) -> Agreement:
    """Eq. 21, on the unaugmented cells that reached neither training nor pruning."""
    cells = training_set.start.held_out
    values = {name: x[cells] for name, x in training_set.sample.values.items()}
    batches = None if training_set.batches is None else training_set.sample.batches[cells]
    return _agreement(network.ranked_choices(values, batches)[..., 0], network)


def view_agreement(
    network: Network,
    training_set: TrainingSet,
    augmenters: Mapping[str, Augmenter | None],
    key: jax.Array,
) -> Agreement:
    """The same when each arm sees its own copy of those cells."""
    sample, cells = training_set.sample, np.flatnonzero(training_set.start.held_out)
    if not len(cells):
        return held_out_agreement(network, training_set)
    n_arms = training_set.settings.arms
    keys = noise.derive(noise.derive(key, np.arange(n_arms))[:, None], cells)
    partners = sample.neighbours[cells][:, np.arange(n_arms) % sample.neighbours.shape[1]]
    copies = {}
    for name, values in sample.values.items():
        near = np.where(sample.present[name][partners], partners, cells[:, None])
        present = sample.present[name][cells, None]
        view = View(values[cells].astype("f4"), present, values[near].astype("f4"))
        if (augmenter := augmenters[name]) is None:
            copies[name] = np.tile(view.values, (n_arms, 1))
        else:
            by_arm = jax.jit(objective.augment)(augmenter, keys, view)
            copies[name] = np.concatenate(np.asarray(by_arm))
        if np.array_equal(copies[name], copies[name].round().clip(0, 2**16 - 1)):
            copies[name] = copies[name].astype(values.dtype)  # A program for these exists already.
    batches = None if training_set.batches is None else np.tile(sample.batches[cells], n_arms)
    choices = network.ranked_choices(copies, batches)[..., 0]
    choices = choices.reshape(len(copies), n_arms, n_arms, -1)
    return _agreement(np.einsum("maan->man", choices), network)


def _agreement(choices: np.ndarray, network: Network) -> Agreement:
    everywhere = np.ones(choices.shape, bool)
    return agreement(choices, everywhere[:, 0], everywhere[0], len(network.variables.active))
