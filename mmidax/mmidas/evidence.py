"""How well a finished fit supports each of its types."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from mmidax.batch import View
from mmidax.cluster.contrasts import Cluster, profiles, summarise
from mmidax.cluster.criterion import N_RIVALS
from mmidax.cluster.discriminant import class_means, within_covariance
from mmidax.cluster.gaps import measure_gaps
from mmidax.cluster.joining import Judge
from mmidax.cluster.tree import divide_into_subtypes, type_tree
from mmidax.data.groups import to_groups, to_labels
from mmidax.mmidas import objective
from mmidax.mmidas.first_weights import branches_of
from mmidax.mmidas.network import Assignment, Network
from mmidax.mmidas.objective import Augmenter
from mmidax.mmidas.pruning import Agreement, agreement
from mmidax.mmidas.state_axes import StateAxes, fit_state_axes
from mmidax.mmidas.subtypes import Subtypes, fit_subtypes
from mmidax.mmidas.training_set import TrainingSet
from mmidax.nn import noise
from mmidax.preprocess.batch_shifts import log_ratios
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.residuals import TypedCells
from mmidax.preprocess.sampling import thinned

_CELLS_PER_TYPE, _CELLS_IN_ALL = (60, 2000), 40_000
_CELLS_FOR_MOMENTS = 5000


class Layout(NamedTuple):
    """How the types lie to each other in the first modality. NaN or -1 where that is unknown."""

    nearest: np.ndarray
    separation: np.ndarray
    valley: np.ndarray
    apart: np.ndarray
    """True where a valley parts a type from each of its nearest."""
    tree: np.ndarray
    subtypes: Subtypes
    gaps: np.ndarray
    """As from `rival_gaps`."""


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
        view, augmenter = (
            View(
                values[cells].astype("f4"),
                sample.present[name][cells, None],
                values[near].astype("f4"),
            ),
            augmenters[name],
        )
        if augmenter is None:
            copies[name] = np.tile(view.values, (n_arms, 1))
        else:
            copies[name] = np.concatenate(
                np.asarray(jax.jit(objective.augment)(augmenter, keys, view))
            )
        if np.array_equal(copies[name], copies[name].round().clip(0, 2**16 - 1)):
            copies[name] = copies[name].astype(values.dtype)  # A program for these exists already.
    batches = None if training_set.batches is None else np.tile(sample.batches[cells], n_arms)
    choices = network.ranked_choices(copies, batches)[..., 0]
    choices = choices.reshape(len(copies), n_arms, n_arms, -1)
    return _agreement(np.einsum("maan->man", choices), network)


def _agreement(choices: np.ndarray, network: Network) -> Agreement:
    everywhere = np.ones(choices.shape, bool)
    return agreement(choices, everywhere[:, 0], everywhere[0], len(network.variables.active))


def with_state_axes(
    network: Network,
    training_set: TrainingSet,
    found: Assignment,
    technical: Mapping[str, np.ndarray],
) -> Network:
    """From some cells of each category. `technical` marks the first modality's modelled genes."""
    variables = network.variables
    axes: dict[str, StateAxes] = {}
    for name, measured in training_set.data.items():
        modality, types = network.modalities[name], np.where(measured.present, found.category, -1)
        rows = _some_of_each(types, training_set.settings.seed)
        gaussian = not network.decodes_counts(name)
        normaliser = variables.normalisers[name] if gaussian else None
        cells = TypedCells(measured.dense(rows), to_groups(types[rows]), normaliser)
        if training_set.batches is not None:
            batches = training_set.batches[rows]
            effects = variables.effects.get(name, variables.shifts[name] if gaussian else None)
            if effects is None:
                effects = log_ratios(cells.values, types[rows], batches, training_set.n_batches)
            cells = replace(cells, batches=batches, effects=effects)
        means, states = np.array([cells.profile(own) for own in cells.types]), found.states[name]
        own = {} if axes else technical
        fitted = fit_state_axes(cells, states[rows], branches_of(cells, means), own)
        axes[name] = StateAxes.untested(len(variables.active), modality.architecture.state)
        for whole, known in zip(axes[name], fitted, strict=True):
            whole[np.unique(types[rows])] = known
    axes = training_set.devices.broadcast(axes)
    return replace(network, variables=variables._replace(state_axes=axes))


def _some_of_each(types: np.ndarray, seed: int) -> np.ndarray:
    """The sorted rows of a bounded number of the cells of each of the `types` [cells] >= 0."""
    rng, groups = np.random.default_rng(seed), to_groups(types)
    most = np.clip(_CELLS_IN_ALL // len(groups), *_CELLS_PER_TYPE)
    return np.sort(np.concatenate([rng.permutation(rows)[:most] for rows in groups]))


def type_layout(
    network: Network, training_set: TrainingSet, types: np.ndarray, n_types: int
) -> Layout:
    """From a bounded number of the cells of each type in `types` [cells]."""
    (name, measured), *_ = training_set.data.items()
    rng, types = np.random.default_rng(training_set.settings.seed), types.copy()
    types[~measured.present] = -1
    sizes, known = np.bincount(types + 1, minlength=n_types + 1)[1:], np.unique(types[types >= 0])
    rows = _some_of_each(types, training_set.settings.seed)
    groups = to_groups(types[rows])
    batches = None if training_set.batches is None else training_set.batches[rows]
    cells = Expression.of(measured.cells(rows), batches, training_set.start.state_genes)
    cells = replace(cells, kinds=None if batches is None else types[rows])
    judge = Judge(cells, training_set.settings.start.criterion, rng)
    clusters = dict(zip(known.tolist(), summarise(cells, groups), strict=True))

    centres = np.zeros((n_types, measured.n_features), np.float32)
    centres[known] = profiles(cells, list(clusters.values()))
    nearest, apart = np.full(n_types, -1), sizes > 0
    separation, valley = np.full((2, n_types), np.nan)
    gaps = rival_gaps(judge, clusters, sizes, clusters)
    for (k, other), (*gap, parted) in zip(gaps[:, :2].astype(int), gaps[:, 2:], strict=True):
        apart[k] &= bool(parted)
        nearest[k], (separation[k], valley[k]) = other, gap

    def inputs(some: np.ndarray) -> np.ndarray:
        theirs = None if batches is None else batches[some]
        return network.inputs(name, measured.dense(rows[some]), theirs)

    subtypes = Subtypes.none(measured.n_features)
    found = dict(zip(clusters, divide_into_subtypes(judge, list(clusters.values())), strict=True))
    divisions = [found.get(k) for k in range(n_types)]
    if any(divisions):
        some = thinned(np.arange(len(cells)), _CELLS_FOR_MOMENTS)
        x, labels = inputs(some), to_labels(groups, len(cells))[some]
        spread = within_covariance(x, labels, class_means(x, labels, len(groups))[0])
        subtypes = fit_subtypes(divisions, lambda part: inputs(part).mean(0), spread)
    return Layout(nearest, separation, valley, apart, type_tree(centres), subtypes, gaps)


def rival_gaps(
    judge: Judge, clusters: Mapping[int, Cluster], sizes: np.ndarray, types: Iterable[int]
) -> np.ndarray:
    """[pairs, 5] each of `types`, a rival, their separation, their valley, and 1 if it parts them.

    A type's nearest rival comes last. `clusters` are samples of types of these `sizes`.
    """
    known, centres = np.array(list(clusters)), profiles(judge.cells, list(clusters.values()))
    half_norms = np.square(centres).sum(1) / 2
    rivals = []
    for k in types:
        order = known[np.argsort(half_norms - centres @ centres[known == k][0])]
        rivals += [(k, other) for other in order[order != k][:N_RIVALS][::-1].tolist()]
    pairs = sorted({(min(pair), max(pair)) for pair in rivals})
    found = measure_gaps(
        judge.cells,
        [(clusters[a], clusters[b]) for a, b in pairs],
        judge.rng,
        [(sizes[a], sizes[b]) for a, b in pairs],
    )
    gaps = {
        pair: (gap.separation, min(gap.valley, 1), judge.is_valley(gap))
        for pair, gap in zip(pairs, found, strict=True)
    }
    return np.array([(*pair, *gaps[min(pair), max(pair)]) for pair in rivals], float).reshape(-1, 5)
