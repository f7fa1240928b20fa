"""Taking out batches that a network was not trained on. Its weights stay as they are."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mmidax.data.measured import Measured
from mmidax.data.rows import take
from mmidax.mmidas.building import normalised
from mmidax.mmidas.network import Network
from mmidax.mmidas.shifts import new_shift

_CELLS_PER_TYPE = 300
_CELLS_PER_BATCH = 5000


def type_means(
    network: Network,
    data: Mapping[str, Measured],
    types: np.ndarray,
    batches: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """[types with data, features] the mean input to the encoder, by modality."""

    def mean(name: str, rows: np.ndarray) -> np.ndarray:
        x = _normalised(network, name, data[name], rows)
        return (x if batches is None else x - network.variables.shifts[name][batches[rows]]).mean(0)

    means = {}
    for name, measured in data.items():
        members = _members(types, types.max() + 1, measured, _CELLS_PER_TYPE)
        means[name] = np.array([mean(name, rows) for rows in members if len(rows)], np.float32)
    return means


def with_new_batches(
    network: Network,
    means: Mapping[str, np.ndarray],
    data: Mapping[str, Measured],
    batches: np.ndarray,
    n_kept: int,
) -> Network:
    """Keep the first `n_kept` shifts, and add one for each of the `batches` [cells] >= 0."""
    shifts = {}
    for name, modality in network.modalities.items():
        added = np.zeros((batches.max() + 1, modality.n_features), np.float32)
        if name in data:
            for i, rows in enumerate(_members(batches, len(added), data[name], _CELLS_PER_BATCH)):
                added[i] = new_shift(_normalised(network, name, data[name], rows), means[name])
        shifts[name] = np.concatenate([network.variables.shifts.get(name, added)[:n_kept], added])
    return replace(network, variables=network.variables._replace(shifts=shifts))


def _members(groups: np.ndarray, n_groups: int, measured: Measured, most: int) -> list[np.ndarray]:
    """The rows of each group, thinned evenly to at most `most`."""
    members = (np.flatnonzero((groups == k) & measured.present) for k in range(n_groups))
    return [rows[:: len(rows) // most + 1] for rows in members]


def _normalised(network: Network, name: str, measured: Measured, rows: np.ndarray) -> np.ndarray:
    return normalised(take(measured.rows, rows).toarray(), network.variables.normalisers[name])
