"""Renaming, joining and splitting the types of a fitted model. The network stays as it is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any, Protocol

import jax
import numpy as np
import pandas as pd

from mmidax.cluster.contrasts import summarise
from mmidax.cluster.joining import Comparer
from mmidax.data.cells import Cells
from mmidax.data.counts import Counts
from mmidax.data.features import FeatureSpace
from mmidax.data.groups import to_groups
from mmidax.data.labels import spelling
from mmidax.data.names import examples, match_genes
from mmidax.errors import InputError
from mmidax.mmidas.evidence import rival_gaps
from mmidax.mmidas.leaves import Inputs, Leaves, numbered, place
from mmidax.mmidas.network import Assignment, Network
from mmidax.mmidas.settings import Settings
from mmidax.mmidas.splitting import Partition, Sample, agreement_within, partitions
from mmidax.mmidas.state_axes import TECHNICAL, UNSUPPORTED
from mmidax.mmidas.subtypes import Subtypes
from mmidax.mmidas.type_states import TypeStates
from mmidax.mmidas.type_tables import Tables, whole_numbers
from mmidax.nn.normalise import log_normalised
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.programmes import programme_genes

_CELLS_TO_SPLIT, _CELLS_OF_RIVALS, _CELLS_PER_GROUP = 4000, 40_000, (60, 2000)
_SHARING_TYPES = 3
"""Two types often share a programme by kinship, and more by their treatment or their state."""
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

Changes = dict[str, Any]
"""New values for fields of the model."""


class Fitted(Protocol):
    """What an edit reads of a model."""

    @property
    def settings(self) -> Settings: ...
    @property
    def network(self) -> Network: ...
    @property
    def spaces(self) -> dict[str, FeatureSpace]: ...
    @property
    def categories(self) -> np.ndarray: ...
    @property
    def spreads(self) -> dict[str, np.ndarray]: ...
    @property
    def subtypes(self) -> Subtypes: ...
    @property
    def leaves(self) -> Leaves: ...
    @property
    def results(self) -> dict[str, Any]: ...


def type_index(names: list[str], name: object) -> int:
    if (text := spelling(name)) not in names:
        raise InputError(f"The model has no type {text!r}. Its types are {examples(names, 20)}.")
    return names.index(text)


def clean_name(name: object) -> str:
    """With single spaces, or empty if it cannot be a name."""
    text = " ".join(spelling(name).split()) if isinstance(name, str | Integral) else ""
    return "" if _CONTROL.search(text) else text


def new_names(names: list[str], given: Mapping[Any, str]) -> list[str]:
    """Each type's name after `given`."""
    if not isinstance(given, Mapping | pd.Series):
        raise InputError("Give the names as a dict from each type to its new name.")
    chosen: dict[int, str] = {}
    for old, new in given.items():
        k = type_index(names, old)
        if not (text := clean_name(new)):
            raise InputError(
                f"{new!r} is no name for type {names[k]!r}. Give some text, or leave the type out "
                "to keep its name."
            )
        if chosen.setdefault(k, text) != text:
            raise InputError(f"Type {names[k]!r} is named both {chosen[k]!r} and {text!r}.")
    return [chosen.get(k, name) for k, name in enumerate(names)]


def renamed(model: Fitted, names: list[str]) -> Changes:
    """`names` has one for each type. Types of one name become one."""
    to_new, distinct = pd.factorize(np.array(names, object))
    tables, leaves = Tables.of(model.results).joined(to_new, _bar(model)), model.leaves
    leaves = leaves._replace(types=to_new[leaves.types])
    joined = np.flatnonzero(np.bincount(to_new) > 1)
    states = {
        name: TypeStates(model.network, name, model.categories, model.leaves).built_on(own)
        for name, own in _with_states(model, leaves, joined).states.items()
    }
    leaves = leaves._replace(states=states)
    results, leaves = tables.results(model.results, list(distinct), model.subtypes, leaves)
    return {"results": results, "edits": leaves}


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


def split(
    model: Fitted, whole: int, n_parts: int, found: Assignment, inputs: Inputs, named: Counts | None
) -> Changes:
    """Divide the type numbered `whole` by the cells that were `found`, along any `named` genes."""
    old, names = model.leaves, list(model.results["types"]["type"])
    if inputs.name not in inputs.data:
        raise InputError(f"A type is split by its {inputs.name!r} data, which these cells lack.")
    rng = np.random.default_rng(model.settings.seed)
    leaf = _leaves_within(model, model.subtypes, old, old.types == whole, found, inputs)
    types = np.where(inputs.data[inputs.name].present, np.append(old.types, -1)[leaf], -1)
    rows = _sample(types, leaf, whole, rng)
    comparer, own = (
        _comparer(model, inputs, rows, types[rows], rng),
        np.flatnonzero(types[rows] == whole),
    )
    x, start = inputs.read(rows[own]), Partition(model.subtypes, old.types, leaf[rows[own]])
    logs = None if named is None else np.nan_to_num(named.take(rows[own]).toarray())
    private, shared = (
        axes[found.category[rows[own]]] for axes in _kinds_of_axes(model, inputs.name)
    )
    cells = Sample(own, x, found.states[inputs.name][rows[own]], private, shared, logs)
    steps = [start, *islice(partitions(start, comparer, cells), n_parts - 1)]
    if len(steps) < n_parts:
        raise InputError(
            f"The data has {np.count_nonzero(types == whole):,} cells of type {names[whole]!r}, "
            f"too few or too alike for {n_parts} types. Give more cells, or ask for fewer."
        )
    subtypes, groups, sampled = steps[-1]
    parts, leaves = (
        np.append(whole, len(names) + np.arange(n_parts - 1)),
        _grown(old, subtypes, groups),
    )
    inside = np.isin(groups, parts)
    leaf = _leaves_within(model, subtypes, leaves, inside, found, inputs)
    leaves = _recounted(leaves, inside, leaf[types == whole])
    if (members := np.append(inside, False)[leaf]).sum() > np.count_nonzero(types == whole):
        # Cells that the planes cannot see follow the sizes, which are known only now.
        leaf = _leaves_within(model, subtypes, leaves, inside, found, inputs)
        leaves = _recounted(leaves, inside, leaf[members])
    corrections = _corrections(model, whole, leaves, inside, leaf, rows[own], found, inputs)
    leaves = leaves._replace(corrections=corrections)
    leaves = _with_states(model, leaves, parts)

    labels, sizes = types[rows], np.bincount(groups, leaves.sizes)
    labels[own] = groups[sampled]
    clusters = dict(
        zip(np.unique(labels).tolist(), summarise(comparer.cells, to_groups(labels)), strict=True)
    )
    gaps = rival_gaps(comparer, clusters, np.bincount(groups[leaf[types >= 0]]), parts.tolist())
    within = agreement_within(x, parts.searchsorted(groups[sampled]), n_parts)
    tables = Tables.of(model.results).split(parts, sizes[parts], within, gaps, _bar(model))

    names += [names[whole]] * (n_parts - 1)
    by_size = np.argsort(-sizes, kind="stable")
    names = np.array(numbered(names[k] for k in by_size), object)[np.argsort(by_size)].tolist()
    results, leaves = tables.results(model.results, names, subtypes, leaves)
    return {"results": results, "edits": leaves, "subtypes": subtypes}


def _with_states(model: Fitted, leaves: Leaves, changed: np.ndarray) -> Leaves:
    states = {
        name: TypeStates(model.network, name, model.categories, leaves).placed(changed, spread)
        for name, spread in model.spreads.items()
    }
    return leaves._replace(states=states)


def _bar(model: Fitted) -> float:
    return model.settings.pruning.bar(len(model.spaces))


def _leaves_within(
    model: Fitted,
    subtypes: Subtypes,
    leaves: Leaves,
    inside: np.ndarray,
    found: Assignment,
    inputs: Inputs,
) -> np.ndarray:
    """[cells] each one's own leaf if that is `inside` [leaves], or else any leaf of its type."""
    groups = np.where(inside, len(inside) + np.arange(len(inside)), leaves.types)
    return place(subtypes, leaves, groups, model.categories, found, inputs)[0]


def _sample(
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


def _comparer(
    model: Fitted, inputs: Inputs, rows: np.ndarray, types: np.ndarray, rng: np.random.Generator
) -> Comparer:
    measured, batches = inputs.data[inputs.name], inputs.batches
    states = np.any([*programme_genes(model.spaces[inputs.name].names).values()], axis=0)
    cells = Expression.of(measured.cells(rows), state_genes=states)
    if batches is not None:
        cells = replace(cells, batches=batches[rows], kinds=types)
    return Comparer(cells, model.settings.start.criterion, rng)


def _kinds_of_axes(model: Fitted, name: str) -> tuple[np.ndarray, np.ndarray]:
    """[categories, S] true for a type's own programmes, and for technical and shared ones."""
    programmes = model.network.variables.state_axes[name].programmes
    supported = programmes != UNSUPPORTED
    n_types = np.bincount(programmes.ravel() + 1)[programmes + 1]
    own = (n_types < _SHARING_TYPES) & (programmes >= len(TECHNICAL))
    return own, supported & ~own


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


def _corrections(
    model: Fitted,
    whole: int,
    leaves: Leaves,
    inside: np.ndarray,
    leaf: np.ndarray,
    sample: np.ndarray,
    found: Assignment,
    inputs: Inputs,
) -> dict[str, dict[str, np.ndarray]]:
    """The model's, with those of the leaves `inside` measured on a `sample` of their cells."""
    corrections = {}
    for name in model.spaces:
        measured, more = inputs.data.get(name), dict[int, np.ndarray]()
        states = TypeStates(model.network, name, model.categories, model.leaves)
        if measured is not None and len(rows := sample[measured.present[sample]]):
            batches = 0 * rows if inputs.batches is None else inputs.batches[rows]
            cells = (
                measured.take(rows).toarray(),
                found.category[rows],
                found.states[name][rows],
            )
            more = states.corrections(*cells, batches, leaf[rows])
        before = states.members(whole)
        corrections[name] = dict(model.leaves.corrections.get(name, {}))
        for k in np.flatnonzero(inside).tolist():
            inherited = before.corrections[before.roots.searchsorted(leaves.roots[k])]
            corrections[name][str(k)] = (inherited + more.get(k, 0)).astype(np.float32)
    return corrections
