"""What the state does to each feature: decoding, and the traversal of Eq. 22."""

import logging
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special, stats

from mmidax.analysis.annotations import (
    FALSE_DISCOVERY_RATE,
    Annotated,
    is_other_level,
    states_by_type,
)
from mmidax.analysis.expression import Moments, expression_of, read_features
from mmidax.analysis.sampling import few_of_each
from mmidax.data.cells import Cells
from mmidax.data.counts import Counts
from mmidax.data.names import examples, match_genes
from mmidax.errors import InputError
from mmidax.threads import in_order

if TYPE_CHECKING:
    from mmidax.mmidas.model import Model

logger = logging.getLogger(__name__)

Axis: TypeAlias = int | Literal["main"]
"""A column of the state, from 1, or the direction in which one type's cells vary most."""
_CELLS_IN_ALL, _CELLS_OF_A_TYPE = 100_000, (50, 3_000)


def all_axes(states: np.ndarray) -> list[Axis]:
    return ["main", *range(1, states.shape[1] + 1)] if states.shape[1] > 1 else ["main"]


def directions(states: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
    """[axes, S] unit vectors, for the `states` of one type's cells."""
    main = np.linalg.eigh(np.atleast_2d(np.cov(states, rowvar=False, ddof=0)))[1][:, -1]
    # An eigenvector's sign is arbitrary. Fix it, so that tables and plots point the same way.
    main *= np.sign(main[np.abs(main).argmax()])
    known = dict(enumerate(np.eye(states.shape[1]), 1)) | {"main": main}
    if unknown := [axis for axis in axes if axis not in known]:
        raise InputError(f"No axis {unknown[0]!r}. Give 'main' or 1 to {states.shape[1]}.")
    return np.array([known[axis] for axis in axes])


def standard_ranks(values: np.ndarray) -> np.ndarray:
    """Each column's ranks with mean 0 and variance 1, or zeros if it is constant."""
    ranks = stats.rankdata(values, axis=0) - (len(values) + 1) / 2
    return ranks / np.maximum(ranks.std(axis=0), 1e-30)


def bounded(groups: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """As many cells of each type as it takes to see what follows the state."""
    return few_of_each(groups, np.clip(_CELLS_IN_ALL // len(groups), *_CELLS_OF_A_TYPE))


def traversal(
    adata: Annotated,
    model: "Model",
    *,
    axis: Axis = "main",
    source: Any = None,
    layer: str | None = None,
    key: str = "mmidax",
    modality: str | None = None,
) -> pd.DataFrame:
    """How much each feature changes along an axis of each type's state, in model and cells alike.

    The two ends are the median states of the lowest and highest third of the type's cells, which
    for a normal cloud is Eq. 22's one sd either side. `source` has the expression if `adata` does
    not. Returns a row for each type and feature, the most variable first within a type:

    - `decoded`: the model's change between the ends, in the feature's sd over all cells (Eq. 22).
    - `correlation`, `q_value`: of the observed values with the cells' order along the axis.
    - `confirmed`: whether that is significant, and in the model's direction.
    - `change`: the smaller of the model's change and the observed one less two standard errors, in
      the feature's sd within the type, or 0 if they disagree. `variation` is its absolute value.

    With no expression at hand nothing is confirmed, and `change` is `decoded`.
    """
    if (cells := expression_of(adata, source, layer)) is None:
        logger.warning("With no expression (source=), the traversal is not checked in the cells.")
    return _traversals(adata, model, [axis], cells, key, modality).drop(columns="axis")


def leading_genes(
    adata: Annotated,
    model: "Model",
    *,
    n_genes: int = 6,
    among: Collection[str] | None = None,
    source: Any = None,
    layer: str | None = None,
    key: str = "mmidax",
    modality: str | None = None,
) -> pd.DataFrame:
    """The first confirmed rows of `traversal` in each direction, for every type and `axis`.

    `among` keeps to those types.
    """
    if (cells := expression_of(adata, source, layer)) is None:
        raise InputError("These cells hold no expression to confirm genes in. Give it as `source`.")
    axes = all_axes(states_by_type(adata, key, modality)[0])
    return _traversals(adata, model, axes, cells, key, modality, n_genes, among)


def _traversals(
    adata: Annotated,
    model: "Model",
    axes: Sequence[Axis],
    cells: Cells | None,
    key: str,
    modality: str | None,
    n_confirmed: int | None = None,
    among: Collection[str] | None = None,
) -> pd.DataFrame:
    """For each type and axis, all features, or `n_confirmed` in each direction."""
    states, groups = states_by_type(adata, key, modality)
    _check_types(adata, key, list(groups), model)
    features = np.asarray(model.features(modality), dtype=object)
    spread, sample = np.asarray(model.feature_spread(modality)), bounded(groups)
    sample = {name: rows for name, rows in sample.items() if among is None or name in among}
    if not sample:
        raise InputError(f"`among` names none of the types {examples(groups)}.")
    observed = None if cells is None else _observed(cells, features)
    n_kept = len(features) if n_confirmed is None else n_confirmed

    def table_of(name: str) -> pd.DataFrame:
        rows = sample[name]
        along = states[rows] @ directions(states[groups[name]], axes).T
        order, third = along.argsort(axis=0).T, -(-len(rows) // 3)
        ends = [np.median(states[rows[part]], 1) for part in (order[:, :third], order[:, -third:])]
        decoded = model.decode([name] * 2 * len(axes), np.concatenate(ends), modality)
        low, high = np.split(np.asarray(decoded, dtype=float), 2)
        change = decoded = (high - low) / np.where(spread > 0, spread, np.inf)
        correlation = q = np.full_like(decoded, np.nan)
        if observed is not None:
            correlation, within = _correlation(*observed, rows, standard_ranks(along))
            # Over all orders of the cells, r has variance 1 / (n - 1), whatever the values are.
            p = 2 * special.ndtr(-np.abs(correlation) * np.sqrt(len(rows) - 1))
            q = stats.false_discovery_control(p, axis=1)
            sure = np.sign(correlation) * (np.abs(correlation) - 2 / np.sqrt(len(rows))).clip(0)
            bound = (high - low) / within
            # Between the ends, a feature linear in the axis changes by twice its correlation.
            change = (2 * sure).clip(bound.clip(None, 0), bound.clip(0))
        confirmed = (q < FALSE_DISCOVERY_RATE) & (change != 0)
        kept = np.argwhere(confirmed | (n_confirmed is None))
        at = tuple(kept[np.lexsort([-np.abs(change[*kept.T]), kept[:, 0]])].T)
        columns = {
            "type": name,
            "axis": np.array(list(map(str, axes)), object)[at[0]],
            "feature": features[at[1]],
            "variation": np.abs(change[at]),
            "change": change[at],
            "decoded": decoded[at],
            "correlation": correlation[at],
            "q_value": q[at],
            "confirmed": confirmed[at],
        }
        return pd.DataFrame(columns).groupby([at[0], change[at] > 0]).head(n_kept)

    table = pd.concat(in_order(table_of, sample), ignore_index=True)
    return table.assign(type=pd.Categorical(table["type"], table["type"].unique()))


def _observed(cells: Cells, features: np.ndarray) -> tuple[Counts, np.ndarray]:
    """The modality that has most of the model's features, and the column of each, or -1."""
    matches = [(each, match_genes(features, each.features)) for each in cells.modalities.values()]
    found, names = max(matches, key=lambda match: len(match[1]))
    if not names:
        raise InputError(
            f"The expression data ({examples(found.features)}) has none of the model's features "
            f"({examples(features)}). Give the data that was annotated."
        )
    return found.counts, found.features.get_indexer([names.get(feature) for feature in features])


def _correlation(
    counts: Counts, columns: np.ndarray, rows: np.ndarray, ranks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[axes, features] Pearson's r with standard `ranks`, and [features] the sd, infinite for 0.

    On ranks, no single cell can make a correlation significant, however far out it lies.
    """
    values, n = read_features(counts, rows, columns), len(rows)
    moments, gaps = Moments.of(values, np.zeros(n, int), 1)[0], np.isnan(values.data)
    values.data[gaps] = np.nan_to_num(moments.mean)[values.indices[gaps]]
    sd = np.sqrt(np.nan_to_num(moments.variance) * np.maximum(moments.n - 1, 0) / n)
    sd = np.where((sd > 1e-6 * np.abs(moments.mean)) & (columns >= 0), sd, np.inf)
    return (values.T @ ranks).T / (n * sd), sd


def _check_types(adata: Annotated, key: str, names: Sequence[str], model: "Model") -> None:
    if is_other_level(adata, key):
        raise InputError("The model decodes only its own types. Annotate without `n_types`.")
    known = set(model.type_names)
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"The model has no type {examples(unknown, 5)}; its types are "
            f"{examples(model.type_names)}. Use the model that annotated these cells."
        )


def decode(
    adata: Annotated,
    model: "Model",
    type_name: str,
    *,
    states: ArrayLike | None = None,
    axis: Axis = "main",
    key: str = "mmidax",
    modality: str | None = None,
) -> pd.DataFrame:
    """The expression of one type at chosen `states` [n, S], a row for each state and feature.

    By default the states are nine steps along `axis` that span 95% of the type's cells, and
    `position` counts sd from their mean. For given states `position` is the row number.
    """
    _check_types(adata, key, [type_name], model)
    observed, groups = states_by_type(adata, key, modality)
    if states is not None:
        chosen = np.atleast_2d(np.asarray(states, dtype=float))
        positions = np.arange(len(chosen), dtype=float)
    elif type_name in groups:
        own = observed[groups[type_name]].astype(float)
        direction = directions(own, [axis])[0]
        along = (own - own.mean(axis=0)) @ direction
        steps = np.linspace(np.quantile(along, 0.025), np.quantile(along, 0.975), 9)
        chosen, positions = own.mean(0) + np.outer(steps, direction), steps / (along.std() or 1)
    else:
        raise InputError(f"No cell here has the type {type_name!r}. Give `states` to decode it.")
    if chosen.shape[1:] != observed.shape[1:]:
        raise InputError(f"`states` must have shape (n, {observed.shape[1]}), not {chosen.shape}.")
    values = np.asarray(model.decode([type_name] * len(chosen), chosen, modality))
    return pd.DataFrame(
        {
            "type": type_name,
            "position": positions.repeat(values.shape[1]),
            "feature": list(model.features(modality)) * len(chosen),
            "expression": values.ravel(),
        }
    )
