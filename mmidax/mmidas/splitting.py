"""Splitting a type of a fitted model: its new leaves, their sizes and their evidence."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np

from mmidax.cluster.contrasts import summarise
from mmidax.cluster.joining import Comparer
from mmidax.data.cells import Cells
from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups
from mmidax.data.names import examples, match_genes
from mmidax.errors import InputError
from mmidax.mmidas.borders import Partition, Sample, agreement_within, partitions
from mmidax.mmidas.editing import Changes, Fitted, consensus_bar, with_states
from mmidax.mmidas.evidence import rival_gaps
from mmidax.mmidas.leaves import Inputs, Leaves, numbered, place
from mmidax.mmidas.network import Assignment
from mmidax.mmidas.state_axes import TECHNICAL, UNSUPPORTED
from mmidax.mmidas.subtypes import Subtypes
from mmidax.mmidas.type_states import TypeStates
from mmidax.mmidas.type_tables import Tables, whole_numbers
from mmidax.nn.normalise import log_normalised
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.programmes import state_genes

_CELLS_TO_SPLIT, _CELLS_OF_RIVALS, _CELLS_PER_GROUP = 4000, 40_000, (60, 2000)
_SHARING_TYPES = 3
"""Two types often share a programme by kinship, and more by their treatment or their state."""


def named_genes(cells: Cells, genes: Sequence[str] | str) -> Counts:
    """The logs of these genes, from the modality that has them. The model need not."""
    wanted = [genes] if isinstance(genes, str) else list(map(str, genes))
    matches = ((each, match_genes(wanted, each.features)) for each in cells.modalities.values())
    modality, names = max(matches, key=lambda match: len(match[1]))
    if missing := [gene for gene in wanted if gene not in names]:
        raise InputError(
            f"The data has no gene {examples(missing)}. Its genes are named like "
            f"{examples(modality.features)}."
        )
    if not wanted:
        raise InputError("Name at least one gene to split by, or leave out genes.")
    counts = modality.counts
    logs = counts.transformed(log_normalised) if counts.scale == "counts" else counts
    return logs.columns(modality.features.get_indexer(list(names.values())))


class Splitter(NamedTuple):
    """Divides the type numbered `whole`, by cells that the model has `found`."""

    model: Fitted
    whole: int
    found: Assignment
    inputs: Inputs

    def split(self, n_parts: int, named: Counts | None) -> Changes:
        """Along the `named` genes, if there are any."""
        model, whole, _, inputs = self
        old, names = model.leaves, list(model.results["types"]["type"])
        if inputs.name not in inputs.data:
            raise InputError(
                f"A type is split by its {inputs.name!r} data, which these cells lack."
            )
        rng = np.random.default_rng(model.settings.seed)
        leaf = self._placed(model.subtypes, old, old.types == whole)
        types = np.where(inputs.data[inputs.name].present, np.append(old.types, -1)[leaf], -1)
        rows = _sampled_rows(types, leaf, whole, rng)
        comparer, own = self._comparer(rows, types[rows], rng), np.flatnonzero(types[rows] == whole)
        cells, start = (
            self._sample(rows, own, named),
            Partition(model.subtypes, old.types, leaf[rows[own]]),
        )
        steps = list(islice(partitions(start, comparer, cells), n_parts - 1))
        if len(steps) < n_parts - 1:
            raise InputError(
                f"The data has {(types == whole).sum():,} cells of type {names[whole]!r}, too few "
                f"or too alike for {n_parts} types. Give more cells, or ask for fewer."
            )
        subtypes, groups, sampled = steps[-1]
        parts = np.append(whole, len(names) + np.arange(n_parts - 1))
        leaves, leaf = self._new_leaves(subtypes, groups, parts, types == whole, rows[own])

        labels, sizes = types[rows], np.bincount(groups, leaves.sizes)
        labels[own] = groups[sampled]
        clusters = zip(
            np.unique(labels).tolist(), summarise(comparer.cells, to_groups(labels)), strict=True
        )
        gaps = rival_gaps(
            comparer, dict(clusters), np.bincount(groups[leaf[types >= 0]]), parts.tolist()
        )
        within = agreement_within(cells.x, parts.searchsorted(labels[own]), n_parts)
        tables = Tables.of(model.results).split(
            parts, sizes[parts], within, gaps, consensus_bar(model)
        )
        names = _numbered_by_size(names + [names[whole]] * (n_parts - 1), sizes)
        results, leaves = tables.results(model.results, names, subtypes, leaves)
        return {"results": results, "edits": leaves, "subtypes": subtypes}

    def _placed(self, subtypes: Subtypes, leaves: Leaves, inside: np.ndarray) -> np.ndarray:
        """[cells] their leaves. Outside those that are `inside`, only the leaf's type is right."""
        groups = np.where(inside, len(inside) + np.arange(len(inside)), leaves.types)
        return place(subtypes, leaves, groups, self.model.categories, self.found, self.inputs)[0]

    def _comparer(self, rows: np.ndarray, types: np.ndarray, rng: np.random.Generator) -> Comparer:
        name, batches = self.inputs.name, self.inputs.batches
        states = state_genes(self.model.spaces[name].names)
        cells = Expression.of(self.inputs.data[name].cells(rows), state_genes=states)
        if batches is not None:
            cells = replace(cells, batches=batches[rows], kinds=types)
        return Comparer(cells, self.model.settings.start.criterion, rng)

    def _sample(self, rows: np.ndarray, own: np.ndarray, named: Counts | None) -> Sample:
        """The type's `own` cells among the comparer's `rows`."""
        name, rows = self.inputs.name, rows[own]
        programmes = self.model.network.variables.state_axes[name].programmes
        n_types = np.bincount(programmes.ravel() + 1)[programmes + 1]
        private = (n_types < _SHARING_TYPES) & (programmes >= len(TECHNICAL))
        shared, category = (programmes != UNSUPPORTED) & ~private, self.found.category[rows]
        logs = None if named is None else np.nan_to_num(named.take(rows).toarray())
        x, states = self.inputs.read(rows), self.found.states[name][rows]
        return Sample(own, x, states, private[category], shared[category], logs)

    def _new_leaves(
        self,
        subtypes: Subtypes,
        groups: np.ndarray,
        parts: np.ndarray,
        seen: np.ndarray,
        sample: np.ndarray,
    ) -> tuple[Leaves, np.ndarray]:
        """With each cell's leaf. `seen` [cells] marks those of the type that the planes can see."""
        leaves, inside = _grown(self.model.leaves, subtypes, groups), np.isin(groups, parts)
        leaf = self._placed(subtypes, leaves, inside)
        leaves = _recounted(leaves, inside, leaf[seen])
        if (members := np.append(inside, False)[leaf]).sum() > seen.sum():
            # The other cells follow the sizes, which are known only now.
            leaf = self._placed(subtypes, leaves, inside)
            leaves = _recounted(leaves, inside, leaf[members])
        corrections = {
            name: self._corrections(name, leaves, inside, leaf, sample)
            for name in self.model.spaces
        }
        return with_states(self.model, leaves._replace(corrections=corrections), parts), leaf

    def _corrections(
        self, name: str, leaves: Leaves, inside: np.ndarray, leaf: np.ndarray, sample: np.ndarray
    ) -> dict[str, np.ndarray]:
        """A modality's, with those of the leaves `inside` measured on a `sample` of their cells."""
        model, whole, found, inputs = self
        measured, more = inputs.data.get(name), dict[int, np.ndarray]()
        states = TypeStates(model.network, name, model.categories, model.leaves)
        if measured is not None and len(rows := sample[measured.present[sample]]):
            batches = 0 * rows if inputs.batches is None else inputs.batches[rows]
            cells = measured.take(rows).toarray(), found.category[rows], found.states[name][rows]
            more = states.corrections(*cells, batches, leaf[rows])
        before, corrections = states.members(whole), dict(model.leaves.corrections.get(name, {}))
        for k in np.flatnonzero(inside).tolist():
            inherited = before.corrections[before.roots.searchsorted(leaves.roots[k])]
            corrections[str(k)] = (inherited + more.get(k, 0)).astype(np.float32)
        return corrections


def _sampled_rows(
    types: np.ndarray, leaf: np.ndarray, whole: int, rng: np.random.Generator
) -> np.ndarray:
    """The sorted rows of a bounded number of each type's cells, with some of each leaf to split."""
    most = np.clip(_CELLS_OF_RIVALS // (types.max() + 2), *_CELLS_PER_GROUP)
    chosen = [np.zeros(0, int)]
    for rows in to_groups(types):
        chosen.append(rng.permutation(rows)[: _CELLS_TO_SPLIT if types[rows[0]] == whole else most])
    for rows in to_groups(np.where(types == whole, leaf, -1)):
        chosen.append(rng.permutation(rows)[: _CELLS_PER_GROUP[0]])
    return np.unique(np.concatenate(chosen))


def _grown(old: Leaves, subtypes: Subtypes, groups: np.ndarray) -> Leaves:
    """With room for the leaves of new planes."""
    more = 0, len(groups) - len(old.types)
    return old._replace(
        types=groups,
        roots=subtypes.types_of_groups(len(old.fitted["type"]), len(groups)),
        sizes=np.pad(old.sizes, more),
        states=jax.tree.map(
            lambda table: np.resize(table, (len(groups), *table.shape[1:])), old.states
        ),
    )


def _recounted(leaves: Leaves, inside: np.ndarray, leaf: np.ndarray) -> Leaves:
    """Share out the fit's cells among the leaves `inside` as the cells in `leaf` are."""
    sizes, counts = leaves.sizes.copy(), np.bincount(leaf, minlength=len(inside))
    for member in to_groups(np.where(inside, leaves.roots, -1)):
        if counts[member].any():
            sizes[member] = whole_numbers(
                sizes[member].sum() * counts[member] / counts[member].sum()
            )
    return leaves._replace(sizes=sizes)


def _numbered_by_size(names: list[str], sizes: np.ndarray) -> list[str]:
    order = np.argsort(-sizes, kind="stable")
    return np.array(numbered(names[k] for k in order), object)[np.argsort(order)].tolist()
