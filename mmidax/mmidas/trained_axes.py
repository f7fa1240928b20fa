"""Testing and turning the axes of each type's state, once the arms are trained."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mmidax.data.groups import to_groups
from mmidax.mmidas.evidence import some_of_each
from mmidax.mmidas.first_weights import branches_of
from mmidax.mmidas.network import Assignment, Network
from mmidax.mmidas.state_axes import StateAxes, fit_state_axes
from mmidax.mmidas.training_set import TrainingSet
from mmidax.preprocess.batch_shifts import log_ratios
from mmidax.preprocess.residuals import TypedCells


def trained_axes(
    network: Network,
    training_set: TrainingSet,
    found: Assignment,
    technical: Mapping[str, np.ndarray],
) -> dict[str, StateAxes]:
    """From some cells of each category. `technical` marks the first modality's modelled genes."""
    variables = network.variables
    axes: dict[str, StateAxes] = {}
    for name, measured in training_set.data.items():
        modality, types = network.modalities[name], np.where(measured.present, found.category, -1)
        rows = some_of_each(types, training_set.settings.seed)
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
    return axes
