"""The branches of the tree of types: their names, and how far down a cell's genes can take it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.cluster.tree import members
from mmidax.data.groups import to_groups
from mmidax.errors import InputError
from mmidax.mmidas.editing import clean_name, type_index
from mmidax.mmidas.leaves import Leaves

_SURE = 0.9
_NAMED = 4

BranchNames = dict[frozenset[int], str]
"""By the types that a branch holds."""


def with_names(
    old: Mapping[str, list[int]],
    given: Mapping[str, Sequence[str]],
    types: list[str],
    leaves: Leaves,
) -> dict[str, list[int]]:
    """Each name's fitted types, which no later edit renumbers."""
    if not isinstance(given, Mapping):
        raise InputError("Give the branches as a dict from each name to some of its types.")
    names = dict(old)
    for name, own in given.items():
        own = [own] if isinstance(own, str | int) else list(own)
        if not (text := clean_name(name)) or text.isdigit() or not own:
            raise InputError(f"The branch {name!r} needs a name that is no number, and some types.")
        names.pop(text, None)  # The latest name of a branch is the one that it has.
        inside = np.isin(leaves.types, [type_index(types, each) for each in own])
        names[text] = np.unique(leaves.roots[inside]).tolist()
    return names


def named_branches(names: Mapping[str, list[int]], tree: np.ndarray, leaves: Leaves) -> BranchNames:
    """Each name goes to the smallest branch that holds all that has become of its fitted types."""
    nodes, named = members(tree), {}
    for name, roots in names.items():
        own = set(leaves.types[np.isin(leaves.roots, roots)].tolist())
        named[next(node for node in nodes if own <= node)] = name
    return named


def named_groups(groups: Sequence[str], named: BranchNames) -> list[str]:
    """[types] their `groups`, under its name where one is a named branch."""
    labels = np.array(groups, object)
    for own in to_groups(pd.factorize(labels)[0]):
        labels[own] = named.get(frozenset(own.tolist()), labels[own[0]])
    return labels.tolist()


def as_categories(groups: Sequence[str]) -> pd.Categorical:
    """With names first, and then numbers in their order."""
    order = sorted(set(groups), key=lambda name: (len(name) * name.isdigit(), name))
    return pd.Categorical(groups, pd.Index(order, dtype=object))


def supported_branches(
    probabilities: sparse.csr_matrix, tree: np.ndarray, types: list[str], named: BranchNames
) -> pd.Categorical:
    """[cells] the smallest branch that holds 90% of the probability, by its name or its types."""
    nodes = [sorted(own) for own in members(tree)]
    starts = np.cumsum([0, *map(len, nodes)])
    within = sparse.csc_array((np.ones(starts[-1], "f4"), np.concatenate(nodes), starts))
    sure = sparse.csr_array(probabilities) @ within >= _SURE
    codes = np.where(sure.sum(axis=1) > 0, sure.argmax(axis=1), -1)

    def label(own: list[int]) -> str:
        more = [f"{len(own) - _NAMED} more"] * (len(own) > _NAMED)
        listed = " or ".join([types[k] for k in own[:_NAMED]] + more)
        return named.get(frozenset(own), listed) if len(own) > 1 else listed

    return pd.Categorical(np.array([*map(label, nodes), None], object)[codes])
