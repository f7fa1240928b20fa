"""The genes that lead each axis of each type's state, and the names of those programmes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mmidax.mmidas.state_axes import TECHNICAL, UNSUPPORTED
from mmidax.mmidas.type_states import TypeStates
from mmidax.preprocess.programmes import named_programmes

N_FEATURES = 100
_AXES_AT_ONCE = 256
_NAMING_GENES, _OF_A_KIND = 12, 5
"""A programme takes a known name if so many of its leading genes are of that kind."""


def programme_table(
    states: TypeStates, type_names: Sequence[str], features: Sequence[str], only_supported: bool
) -> pd.DataFrame:
    """`Model.programmes` for one modality."""
    first = np.unique(states.leaves.types, return_index=True)[1]
    spreads, programmes = (x[first] for x in states.of_leaves[2:])
    types, axes = np.nonzero((programmes != UNSUPPORTED) | (not only_supported))
    n, numbers = min(N_FEATURES, len(features)), programmes[types, axes]
    columns, loadings = np.zeros((len(types), n), int), np.zeros((len(types), n), np.float32)
    for start in range(0, len(types), _AXES_AT_ONCE):
        here = slice(start, start + _AXES_AT_ONCE)
        steps = np.eye(spreads.shape[1], dtype="f4")[axes[here]] * spreads[types[here]]
        change = (states.decode(types[here], steps) - states.decode(types[here], -steps)) / 2
        best = np.argpartition(-np.abs(change), n - 1, axis=1)[:, :n]
        order = np.argsort(-np.abs(np.take_along_axis(change, best, 1)), axis=1, kind="stable")
        columns[here] = np.take_along_axis(best, order, 1)
        loadings[here] = np.take_along_axis(change, columns[here], 1)

    names = _names(types, numbers, columns, loadings, np.asarray(features, object))
    supported = numbers != UNSUPPORTED
    by_axis = pd.DataFrame(
        {
            "type": pd.Categorical.from_codes(types, pd.Index(type_names, dtype=object)),
            "axis": axes + 1,
            "supported": supported,
            "programme": pd.Categorical(names),
            "technical": supported & (numbers < len(TECHNICAL)),
            "n_types": pd.Series(types).groupby(names).transform("nunique") * supported,
        }
    )
    table = by_axis.loc[by_axis.index.repeat(n)].reset_index(drop=True)
    table.insert(
        2, "feature", pd.Categorical.from_codes(columns.ravel(), pd.Index(features, object))
    )
    table.insert(3, "loading", loadings.ravel())
    return table


def _names(
    types: np.ndarray,
    numbers: np.ndarray,
    columns: np.ndarray,
    loadings: np.ndarray,
    features: np.ndarray,
) -> np.ndarray:
    """[axes] Those of one number are named together, by the genes that rise most along them."""
    kinds, names = named_programmes(features), np.full(len(numbers), "", object)
    for number in np.unique(numbers[numbers != UNSUPPORTED]):
        own = numbers == number
        pooled = np.bincount(columns[own].ravel(), loadings[own].ravel(), len(features))
        leading = np.argsort(-pooled, kind="stable")[:_NAMING_GENES]
        n_known, kind = max((genes[leading].sum(), name) for name, genes in kinds.items())
        is_taken = kind in names[np.isin(types, types[own])]  # By another axis of one of its types.
        by_genes = (
            kind if n_known >= _OF_A_KIND and not is_taken else "/".join(features[leading[:3]])
        )
        names[own] = TECHNICAL[number] if number < len(TECHNICAL) else by_genes
    return names
