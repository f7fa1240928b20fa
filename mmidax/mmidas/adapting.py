"""What new batches add to their cells, measured with the rest of the model held still."""

from dataclasses import replace

import numpy as np

from mmidax.confidence.platforms import (
    Platform,
    keeps_markers,
    measure_platform,
    types_on_new_platform,
)
from mmidax.data.counts import Counts
from mmidax.mmidas.all_genes import AllGenes, Measured
from mmidax.mmidas.network import Network, some_members
from mmidax.mmidas.query import Query
from mmidax.preprocess.batch_shifts import new_shift

_CELLS_PER_BATCH = 5000
_FEWEST_KNOWN = 0.2
"""With a smaller share of cells of known types, those are more likely chance than a standard."""


def with_new_batches(
    network: Network,
    known: AllGenes | None,
    query: Query,
    batches: np.ndarray,
    n_kept: int,
    left_out: np.ndarray | bool,
) -> tuple[Network, AllGenes | None, np.ndarray]:
    """Keep the first `n_kept` batches, and add one for each of the `batches` [cells] >= 0.

    Each of the query's parts holds whole batches. The cells `left_out` [cells] do not count.
    The mask [new batches] marks those that have too few cells of known types, and get no shift.
    """
    variables, n_new = network.variables, batches.max() + 1
    shifts, effects = dict[str, np.ndarray](), dict[str, np.ndarray]()
    foreign, n_genes = np.zeros(n_new, bool), len(known.profiles.dispersions) if known else 0
    platforms = Platform(np.ones((n_new, n_genes), "f4"), np.zeros((n_new, n_genes), "f4"))
    batches = np.where(left_out, -1, batches)
    for name, modality in network.modalities.items():
        added, is_first = np.zeros((2, n_new, modality.n_features), np.float32), not shifts
        for p, (cells, data, reader) in enumerate(query.parts):
            if name not in data:
                continue
            members = some_members(batches[cells], n_new, data[name], _CELLS_PER_BATCH)
            for i, rows in (pair for pair in enumerate(members) if len(pair[1])):
                from_last = 0 * rows
                if known is not None and query.measured and is_first:
                    kept, from_last, platform = _platform(known, query.measured[p], rows)
                    foreign[i], batches[cells[rows[~kept]]] = platform is None, -1
                    for table, values in zip(platforms, platform or (), strict=False):
                        table[i, query.measured[p].genes] = values
                    rows, from_last = rows[kept], from_last[kept]
                if not foreign[i]:
                    added[:, i] = _of_batch(reader, name, data[name].cells(rows), from_last)
        shifts[name] = np.vstack([variables.shifts.get(name, added[0])[:n_kept], added[0]])
        if modality.arm.has_programmes:
            effects[name] = np.vstack([variables.effects.get(name, added[1])[:n_kept], added[1]])
    if known is not None:
        pairs = zip(known.platforms, platforms, strict=True)
        known = known._replace(platforms=Platform(*(np.vstack([a[:n_kept], b]) for a, b in pairs)))
    variables = variables._replace(shifts=shifts, effects=effects)
    return replace(network, variables=variables), known, foreign


def _platform(
    known: AllGenes, part: Measured, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Platform | None]:
    """[rows] true for the cells of known types, and their platform if they are enough.

    Between them is [rows] a cell's type, counted from the end, if that is an added one, or else 0.
    """
    profiles, counts = known.profiles.genes(part.genes), part.counts.take(rows)
    types = types_on_new_platform(profiles, counts)
    kept, from_last = keeps_markers(profiles, counts, types), types - len(profiles.sizes)
    from_last[from_last < -known.n_added] = 0
    if kept.mean() < _FEWEST_KNOWN:
        return kept, from_last, None
    return kept, from_last, measure_platform(profiles, counts[kept], types[kept])


def _of_batch(
    network: Network, name: str, cells: Counts, from_last: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[features] its shift of the arms' input, and its effect on the decoder's output."""
    values, variables = cells.dense(np.arange(len(cells))), network.variables
    shift = new_shift(network.inputs(name, values, None), variables.confidence.types[name].means)
    if not (network.decodes_counts(name) and network.modalities[name].arm.has_programmes):
        return shift, shift
    shifted = variables._replace(shifts={name: shift[None]}, effects={name: 0 * shift[None]})
    network, batch = replace(network, variables=shifted), np.zeros(len(cells), "i4")
    types = network.opinion({name: cells}, batch, lambda found: found.logits.argmax(1))
    types = np.where(from_last, len(variables.active) + from_last, types)  # No arm chooses those.
    decoder, imputer = variables.params[name]["decoder"], variables.confidence.imputers.get(name)
    shares = np.exp(decoder["profiles"][0] + decoder["bias0"][0])
    shares *= 1 if imputer is None else imputer.measured
    depths = np.bincount(types, values.sum(1, dtype=float), len(shares))
    expected = depths / (shares.sum(1) + 1e-12) @ shares
    return shift, np.log((values.sum(0, dtype=float) + 1) / (expected + 1))
