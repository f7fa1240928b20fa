"""Renaming and joining the types of a fitted model. The network stays as it is."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import pandas as pd

from mmidax.data.features import FeatureSpace
from mmidax.data.labels import spelling
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.mmidas.all_genes import AllGenes
from mmidax.mmidas.leaves import Leaves
from mmidax.mmidas.network import Network
from mmidax.mmidas.settings import Settings
from mmidax.mmidas.subtypes import Subtypes
from mmidax.mmidas.type_states import TypeStates
from mmidax.mmidas.type_tables import Tables

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

Changes = dict[str, Any]
"""New values for fields of the model."""


class Fitted(Protocol):
    """What editing and extending read of a model."""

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
    @property
    def all_genes(self) -> AllGenes | None: ...
    @property
    def gene_ids(self) -> dict[str, str]: ...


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
    tables, leaves = Tables.of(model.results).joined(to_new, consensus_bar(model)), model.leaves
    leaves = leaves._replace(types=to_new[leaves.types])
    joined = np.flatnonzero(np.bincount(to_new) > 1)
    states = {
        name: TypeStates(model.network, name, model.categories, model.leaves).built_on(own)
        for name, own in with_states(model, leaves, joined).states.items()
    }
    leaves = leaves._replace(states=states)
    results, leaves = tables.results(model.results, list(distinct), model.subtypes, leaves)
    return {"results": results, "edits": leaves}


def with_states(model: Fitted, leaves: Leaves, changed: np.ndarray) -> Leaves:
    states = {
        name: TypeStates(model.network, name, model.categories, leaves).placed(changed, spread)
        for name, spread in model.spreads.items()
    }
    return leaves._replace(states=states)


def consensus_bar(model: Fitted) -> float:
    return model.settings.pruning.bar(len(model.spaces))
