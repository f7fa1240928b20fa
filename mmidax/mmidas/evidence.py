"""How well a finished fit supports each of its types."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from scipy.spatial.distance import cdist

from mmidax.batch import View
from mmidax.cluster.joining import gap_between
from mmidax.cluster.tree import type_tree
from mmidax.data.measured import Measured
from mmidax.data.rows import take
from mmidax.mmidas import objective
from mmidax.mmidas.network import Network
from mmidax.mmidas.objective import Augmenter
from mmidax.mmidas.pruning import Agreement, agreement
from mmidax.mmidas.training_set import TrainingSet
from mmidax.nn import noise
from mmidax.preprocess.expression import Expression

_CELLS_PER_TYPE = 2000


class Layout(NamedTuple):
    """How the types lie to each other in the first modality. NaN or -1 where that is unknown."""

    nearest: np.ndarray
    separation: np.ndarray
    valley: np.ndarray
    tree: np.ndarray


def held_out_agreement(network: Network, training_set: TrainingSet) -> Agreement:
    """Eq. 21, on the unaugmented cells that reached neither training nor pruning."""
    cells = training_set.start.held_out
    values = {name: x[cells] for name, x in training_set.sample.values.items()}
    batches = None if training_set.batches is None else training_set.sample.batches[cells]
    return _agreement(network.log_posteriors(values, batches).argmax(-1), network)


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
        view, augmenter = (
            View(values[cells], sample.present[name][cells, None], values[near]),
            augmenters[name],
        )
        if augmenter is None:
            copies[name] = np.tile(view.values, (n_arms, 1))
        else:
            copies[name] = np.concatenate(
                np.asarray(jax.jit(objective.augment)(augmenter, keys, view))
            )
    batches = None if training_set.batches is None else np.tile(sample.batches[cells], n_arms)
    choices = network.log_posteriors(copies, batches).argmax(-1)
    choices = choices.reshape(len(copies), n_arms, n_arms, -1)
    return _agreement(np.einsum("maan->man", choices), network)


def _agreement(choices: np.ndarray, network: Network) -> Agreement:
    everywhere = np.ones(choices.shape, bool)
    return agreement(choices, everywhere[:, 0], everywhere[0], len(network.variables.active))


def type_layout(
    measured: Measured, types: np.ndarray, n_types: int, seed: int, batches: np.ndarray | None
) -> Layout:
    """From a bounded number of the cells of each type in `types` [cells]."""
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero((types == k) & measured.present) for k in range(n_types)]
    most = max(200, min(_CELLS_PER_TYPE, 30_000 // n_types))
    members = [rng.permutation(rows)[:most] for rows in members]
    rows = np.concatenate(members)
    theirs = None if batches is None else batches[rows]
    cells = Expression.of(take(measured.rows, rows), measured.scale, theirs)
    groups = np.split(np.arange(len(cells)), np.cumsum([len(rows) for rows in members])[:-1])
    centres = np.nan_to_num(cells.centroids(groups))
    distances = cdist(centres, centres) + np.diag(np.full(n_types, np.inf))
    nearest = distances.argmin(1) if n_types > 1 else np.full(1, -1)
    separation, valley = np.full((2, n_types), np.nan)
    gaps = {}
    for k, other in enumerate(nearest):
        a, b = sorted((k, other))
        if other >= 0 and min(len(groups[a]), len(groups[b])) >= 2:
            if (a, b) not in gaps:
                gaps[a, b] = gap_between(cells, groups[a], groups[b], rng)
            separation[k], valley[k] = gaps[a, b].separation, min(gaps[a, b].valley, 1)
    return Layout(nearest, separation, valley, type_tree(centres))
