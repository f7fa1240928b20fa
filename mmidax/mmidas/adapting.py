"""What new batches add to their cells, measured with the rest of the network held still."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mmidax.data.counts import Counts
from mmidax.mmidas.network import Network, some_members
from mmidax.mmidas.panels import Part
from mmidax.preprocess.batch_shifts import new_shift

_CELLS_PER_BATCH = 5000


def with_new_batches(
    network: Network,
    means: Mapping[str, np.ndarray],
    parts: Sequence[Part],
    batches: np.ndarray,
    n_kept: int,
) -> Network:
    """Keep the first `n_kept` batches, and add one for each of the `batches` [cells] >= 0.

    Each of the `parts` holds whole batches.
    """
    variables, shifts, effects = network.variables, {}, {}
    for name, modality in network.modalities.items():
        added = np.zeros((2, batches.max() + 1, modality.n_features), np.float32)
        for cells, data, reader in (part for part in parts if name in part.data):
            members = some_members(batches[cells], added.shape[1], data[name], _CELLS_PER_BATCH)
            for i, rows in (pair for pair in enumerate(members) if len(pair[1])):
                added[:, i] = _of_batch(reader, name, data[name].cells(rows), means[name])
        shifts[name] = np.vstack([variables.shifts.get(name, added[0])[:n_kept], added[0]])
        if modality.arm.has_programmes:
            effects[name] = np.vstack([variables.effects.get(name, added[1])[:n_kept], added[1]])
    return replace(network, variables=variables._replace(shifts=shifts, effects=effects))


def _of_batch(
    network: Network, name: str, cells: Counts, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[features] its shift of the arms' input, and its effect on the decoder's output."""
    values, variables = cells.dense(np.arange(len(cells))), network.variables
    shift = new_shift(network.inputs(name, values, None), means)
    if name not in variables.profiles:
        return shift, shift
    shifted = variables._replace(shifts={name: shift[None]}, effects={name: 0 * shift[None]})
    found = replace(network, variables=shifted).assign(
        {name: cells}, batches=np.zeros(len(cells), np.int32)
    )
    panel = variables.screening.panels.get(name)
    shares = variables.profiles[name] * (1 if panel is None else panel.measured)
    depths = np.bincount(found.category, values.sum(1, dtype=float), len(shares))
    expected = depths / (shares.sum(1) + 1e-12) @ shares
    return shift, np.log((values.sum(0, dtype=float) + 1) / (expected + 1))
