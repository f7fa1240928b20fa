"""From the network's categories to the types that a user sees.

The planes of `Subtypes` divide the fitted types into leaves, and a type is any set of leaves. So
an edit never moves a cell out of its leaf, and the types that it does not name keep their cells.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from mmidax.data.counts import Counts
from mmidax.mmidas.network import Assignment, Network
from mmidax.mmidas.panels import Part
from mmidax.mmidas.recipe import places
from mmidax.mmidas.subtypes import Subtypes

_BLOCK = 2048


class Leaves(NamedTuple):
    """Which type each leaf belongs to, and what edits need to remember of the fit."""

    types: np.ndarray
    """[leaves] the row of the types' table."""
    roots: np.ndarray
    """[leaves] the fitted type."""
    sizes: np.ndarray
    """[leaves] Until a split has counted them, a fitted type's first leaf stands for the others."""
    fitted: Mapping[str, np.ndarray]
    """The columns of the types' table, as the fit left them."""
    fitted_tree: np.ndarray
    states: Mapping[str, Mapping[str, np.ndarray]]
    """By modality, the `LeafStates`, once a type has been joined or split."""
    corrections: Mapping[str, Mapping[str, np.ndarray]]
    """By modality and the number of a leaf, [features] what it has beyond the decoder's values."""

    @classmethod
    def as_fitted(cls, subtypes: Subtypes, results: Mapping[str, Any]) -> "Leaves":
        table, n_divisions = results["types"], len(subtypes.parents)
        roots = subtypes.types_of_groups(len(table), len(table) + n_divisions)
        sizes = np.pad(table["n_cells"].to_numpy(int), (0, n_divisions))
        fitted = {
            name: np.array(column.tolist() if column.dtype.kind == "O" else column)
            for name, column in table.items()
        }
        return cls(roots, roots, sizes, fitted, results["tree"], {}, {})


class Inputs(NamedTuple):
    """Cells as the planes see them, which is in the modality `name`."""

    network: Network
    name: str
    data: Mapping[str, Counts]
    batches: np.ndarray | None
    parts: Sequence[Part] = ()
    """Where some cells lack features, the networks that fill those in."""

    def present(self, rows: np.ndarray) -> np.ndarray:
        measured = self.data.get(self.name)
        return np.zeros(len(rows), bool) if measured is None else measured.present[rows]

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = self.data[self.name].take(rows).toarray()
        batches = None if self.batches is None else self.batches[rows]
        x = self.network.inputs(self.name, values, batches)
        for part in self.parts:
            if self.name in part.network.variables.confidence.imputers:
                here = np.isin(rows, part.rows, kind="table")
                x[here] = part.network.inputs(self.name, values, batches)[here]
        return x


def with_roots(
    old: Leaves,
    subtypes: Subtypes,
    rows: Any,
    tree: np.ndarray,
    axes: Mapping[str, Mapping[str, np.ndarray]],
) -> tuple[Leaves, Subtypes]:
    """With more fitted types, whose leaves come before those of the divisions.

    `rows` are theirs of the types' table, and `axes` their `StateAxes` by modality.
    """
    at, n = len(old.fitted["type"]), len(rows)

    def inserted(table: np.ndarray, new: Any) -> np.ndarray:
        return np.concatenate([table[:at], np.asarray(new, table.dtype), table[at:]])

    def states_of(name: str) -> dict[str, np.ndarray]:
        unmoved = np.tile(np.eye(axes[name]["spreads"].shape[1]), (n, 1, 1))
        new = {**axes[name], "turns": unmoved, "offsets": 0 * unmoved[:, 0]}
        return {key: inserted(table, new[key]) for key, table in old.states[name].items()}

    leaves = Leaves(
        inserted(old.types, old.types.max() + 1 + np.arange(n)),
        inserted(old.roots, at + np.arange(n)),
        inserted(old.sizes, rows["n_cells"]),
        {key: np.append(column, rows[key].tolist()) for key, column in old.fitted.items()},
        tree,
        {name: states_of(name) for name in old.states},
        {
            name: {str(int(k) + n * (int(k) >= at)): x for k, x in own.items()}
            for name, own in old.corrections.items()
        },
    )
    return leaves, subtypes._replace(parents=subtypes.parents + n * (subtypes.parents >= at))


def links(subtypes: Subtypes, groups: np.ndarray) -> np.ndarray:
    """[leaves] the leaf that each was divided from, if that is in its group, or else itself."""
    leaves = np.arange(len(groups))
    above = np.concatenate([leaves[: len(groups) - len(subtypes.parents)], subtypes.parents])
    return np.where(groups[above] == groups, above, leaves)


def tops(above: np.ndarray) -> np.ndarray:
    """[leaves] where following `above` ends."""
    while (above != above[above]).any():
        above = above[above]
    return above


def finer_level(
    subtypes: Subtypes, leaves: Leaves, names: list[str], n_groups: int
) -> tuple[np.ndarray, list[str]]:
    """[leaves] each one's group, and the groups' names. Joins come apart first, then subtypes."""
    if n_groups <= len(names):
        return leaves.types, names
    numbers, above = np.arange(len(leaves.types)), links(subtypes, leaves.types)
    first, linked = np.unique(leaves.types, return_index=True)[1], above != numbers
    waiting = np.setdiff1d(numbers, first)
    opened = waiting[np.argsort(linked[waiting], kind="stable")][: n_groups - len(names)]
    above = np.where(linked, above, first[leaves.types])
    above[opened] = opened
    keys, groups = np.unique(leaves.types * len(numbers) + tops(above), return_inverse=True)
    return groups, numbered([names[k] for k in keys // len(numbers)])


def subtype_table(
    subtypes: Subtypes, leaves: Leaves, groups: np.ndarray, names: list[str], types: list[str]
) -> pd.DataFrame:
    """Each of a finer level's `groups` [leaves], its type, and whether a cut bounds it."""
    cut, first = np.zeros(len(names), bool), np.unique(groups, return_index=True)[1]
    for new, (old, is_cut) in enumerate(
        zip(subtypes.parents, subtypes.cuts, strict=True), len(leaves.fitted["type"])
    ):
        if groups[old] != groups[new] and leaves.types[old] == leaves.types[new]:
            cut[groups[[old, new]]] = is_cut | cut[groups[old]]
    of_type = [types[k] for k in leaves.types[first]]
    return pd.DataFrame({"subtype": names, "type": of_type, "cut": cut})


def numbered(names: Iterable[str]) -> list[str]:
    """A name that occurs once stays. The repeats of "3" become "3_1", "3_2" and so on."""
    counts, seen, result = Counter(names := list(names)), Counter[str](), []
    taken = {name for name in names if counts[name] == 1}
    for name in names:
        if counts[name] > 1:
            seen[name] += 1
            name = f"{name}_{seen[name]}"
            while name in taken:
                name += "_"
            taken.add(name)
        result.append(name)
    return result


def place(
    subtypes: Subtypes,
    leaves: Leaves,
    groups: np.ndarray,
    categories: np.ndarray,
    found: Assignment,
    inputs: Inputs | None,
) -> tuple[np.ndarray, sparse.csr_array]:
    """Each cell's leaf or -1, and its probabilities [cells, leaves], as far as `groups` differ.

    A cell without the planes' modality follows the sizes of the leaves.
    """
    to_leaf = places(categories, found.probabilities.shape[1])
    leaf, probabilities = (
        to_leaf[found.category],
        _summed(found.probabilities, to_leaf[:-1], len(groups)),
    )
    priors = _needed_divisions(subtypes, leaves, groups)
    divided = np.isin(np.arange(len(groups)), subtypes.parents[list(priors)])
    touched = np.append(divided, False)[leaf] | (probabilities @ divided > 0)
    if inputs is None or not touched.any():
        return leaf, probabilities
    parts, waiting = [probabilities[~touched]], np.flatnonzero(touched)
    for rows in np.split(waiting, range(_BLOCK, len(waiting), _BLOCK)):
        p, here, seen = probabilities[rows].toarray(), leaf[rows], inputs.present(rows)
        x = (
            inputs.read(rows)
            if seen.any()
            else np.zeros((len(rows), subtypes.kernel.shape[1]), "f4")
        )
        for d, prior in priors.items():
            old, new = subtypes.parents[d], len(categories) + d
            some = np.flatnonzero((p[:, old] > 0) | (here == old))
            odds = np.einsum("cg,g->c", x[some], subtypes.kernel[d]) + subtypes.bias[d]
            odds = np.where(seen[some], odds, prior)
            here[some[(here[some] == old) & (odds > 0)]] = new
            p[some, new], p[some, old] = p[some, old] * special.expit([odds, -odds])
        leaf[rows] = here
        parts.append(sparse.csr_array(p))
    order = np.argsort(np.argsort(touched, kind="stable"))
    return leaf, sparse.vstack(parts, format="csr")[order]


def _needed_divisions(subtypes: Subtypes, leaves: Leaves, groups: np.ndarray) -> dict[int, float]:
    """Those that lead to more than one group, in order, each with the log-odds of its sizes."""
    groups, sizes, needed = groups.copy(), leaves.sizes.copy(), {}
    for d, old in reversed(list(enumerate(subtypes.parents))):
        new = len(leaves.fitted["type"]) + d
        if groups[old] != groups[new] or groups[old] < 0:
            needed[d], groups[old] = float(np.log((sizes[new] + 0.5) / (sizes[old] + 0.5))), -1
        sizes[old] += sizes[new]
    return dict(reversed(needed.items()))


def pooled(probabilities: sparse.csr_array, groups: np.ndarray, n_groups: int) -> sparse.csr_array:
    """Sum the columns by their `groups`, and make each row sum to one."""
    sums = _summed(probabilities, groups, n_groups)
    return sparse.csr_array(sums / np.maximum(sums.sum(axis=1), 1e-30)[:, None])


def _summed(probabilities: sparse.csr_array, groups: np.ndarray, n_groups: int) -> sparse.csr_array:
    return probabilities @ sparse.csr_array(groups[:, None] == np.arange(n_groups), dtype="f4")
