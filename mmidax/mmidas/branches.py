"""The branches of the tree of types: their names, and how far down a cell's genes can take it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from scipy import sparse

from mmidax.cluster.tree import members, smallest_branch
from mmidax.data.groups import to_groups
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.mmidas.editing import clean_name, type_index
from mmidax.mmidas.leaves import Leaves
from mmidax.mmidas.subtypes import Subtypes

logger = logging.getLogger(__name__)

_SURE = 0.9
_NAMED = 4

BranchNames = dict[frozenset[int], str]
"""By the types that a branch holds."""


class Branch(NamedTuple):
    """The leaves that were given a name, by numbers that no later edit changes."""

    roots: list[int]
    divisions: list[bool]
    """For each that there was then, whether its leaf is one of them."""

    def types(self, subtypes: Subtypes, leaves: Leaves) -> set[int]:
        """All that has become of them."""
        inside = [*np.isin(np.arange(len(leaves.fitted["type"])), self.roots), *self.divisions]
        for parent in subtypes.parents[len(self.divisions) :]:
            inside.append(inside[parent])
        return set(leaves.types[inside].tolist())


def with_names(
    old: Mapping[str, Branch],
    given: Mapping[str, Any],
    types: list[str],
    leaves: Leaves,
    tree: np.ndarray,
) -> dict[str, Branch]:
    """The `given` names come last, since the latest name of a branch is the one that it has."""
    if not isinstance(given, Mapping):
        raise InputError("Give the branches as a dict from each name to some of its types.")
    names, taken = dict(old), BranchNames()
    for name, listed in given.items():
        own = {type_index(types, each) for each in (listed if is_list_like(listed) else [listed])}
        if not (text := clean_name(name)) or text.isdigit() or not own:
            raise InputError(f"The branch {name!r} needs a name that is no number, and some types.")
        node = smallest_branch(tree, own)
        if taken.setdefault(node, text) != text:
            raise InputError(
                f"{taken[node]!r} and {text!r} would name the same branch, since the tree does "
                "not set their types apart. model.newick() gives the tree."
            )
        if text in types and node != {types.index(text)}:
            raise InputError(f"{text!r} is the name of a type. Give the branch another.")
        if others := [types[k] for k in sorted(node - own)]:
            logger.warning("The branch %r also holds %s.", text, examples(others))
        roots, divisions = np.split(np.isin(leaves.types, [*own]), [len(leaves.fitted["type"])])
        names.pop(text, None)
        names[text] = Branch(np.flatnonzero(roots).tolist(), divisions.tolist())
    return names


def named_branches(
    names: Mapping[str, Branch], tree: np.ndarray, subtypes: Subtypes, leaves: Leaves
) -> BranchNames:
    """Each name goes to the smallest branch that holds its types."""
    return {smallest_branch(tree, own.types(subtypes, leaves)): name for name, own in names.items()}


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
