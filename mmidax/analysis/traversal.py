"""What the state does to each feature: decoding, and the traversal of Eq. 22."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse, special, stats

from mmidax.analysis.annotations import (
    FALSE_DISCOVERY_RATE,
    Annotated,
    is_other_level,
    states_by_type,
)
from mmidax.analysis.expression import Moments, read_features, source_of
from mmidax.analysis.sampling import at_most
from mmidax.data.matching import locate
from mmidax.data.names import examples, match_genes
from mmidax.errors import InputError
from mmidax.threads import in_order

logger = logging.getLogger(__name__)

Axis: TypeAlias = int | Literal["main"]
"""A column of the state, from 1, or the direction in which one type's cells vary most."""
_CELLS_IN_ALL, _CELLS_OF_A_TYPE = 100_000, (50, 3_000)


class Decoder(Protocol):
    """The part of a fitted model that turns a type and a state into expression."""

    @property
    def type_names(self) -> list[str]: ...

    def features(self, modality: str | None = None) -> list[str]: ...

    def feature_spread(self, modality: str | None = None) -> np.ndarray: ...

    def decode(
        self, types: Sequence[str], states: np.ndarray, modality: str | None = None
    ) -> np.ndarray: ...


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
    most, rng = np.clip(_CELLS_IN_ALL // len(groups), *_CELLS_OF_A_TYPE), np.random.default_rng(0)
    return {name: at_most(rows, most, rng) for name, rows in groups.items()}


def traversal(
    adata: Annotated,
    model: Decoder,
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
    if (source := source_of(adata, source)) is None:
        logger.warning("With no expression (source=), the traversal is not checked in the cells.")
    parts = _traversals(adata, model, [axis], source, layer, key, modality)
    return _joined(parts).drop(columns="axis")


def leading_genes(
    adata: Annotated,
    model: Decoder,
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
    if (source := source_of(adata, source)) is None:
        raise InputError("These cells hold no expression to confirm genes in. Give it as `source`.")
    axes = all_axes(states_by_type(adata, key, modality)[0])
    return _joined(_traversals(adata, model, axes, source, layer, key, modality, n_genes, among))


def _joined(parts: Iterable[dict[str, np.ndarray]]) -> pd.DataFrame:
    parts = list(parts)
    table = pd.DataFrame({name: np.concatenate([x[name] for x in parts]) for name in parts[0]})
    return table.assign(type=pd.Categorical(table["type"], table["type"].unique()))


def _traversals(
    adata: Annotated,
    model: Decoder,
    axes: Sequence[Axis],
    source: Any,
    layer: str | None,
    key: str,
    modality: str | None,
    n_confirmed: int | None = None,
    among: Collection[str] | None = None,
) -> Iterator[dict[str, np.ndarray]]:
    """The columns of a table for each type: all features, or `n_confirmed` in each direction."""
    states, groups = states_by_type(adata, key, modality)
    _check_types(adata, key, list(groups), model)
    features = np.asarray(model.features(modality), dtype=object)
    spread, sample = np.asarray(model.feature_spread(modality)), bounded(groups)
    sample = {name: rows for name, rows in sample.items() if among is None or name in among}
    if not sample:
        raise InputError(f"`among` names none of the types {examples(groups)}.")
    observed = None if source is None else _read(adata, source, layer, features, sample)

    def columns_of(name: str) -> dict[str, np.ndarray]:
        rows = sample[name]
        along = states[rows] @ directions(states[groups[name]], axes).T
        order, third = along.argsort(axis=0).T, -(-len(rows) // 3)
        ends = [np.median(states[rows[part]], 1) for part in (order[:, :third], order[:, -third:])]
        decoded = model.decode([name] * 2 * len(axes), np.concatenate(ends), modality)
        low, high = np.split(np.asarray(decoded, dtype=float), 2)
        change = decoded = (high - low) / np.where(spread > 0, spread, np.inf)
        correlation = q = np.full_like(decoded, np.nan)
        if observed:
            correlation, within = _correlation(observed(name), standard_ranks(along))
            q = stats.false_discovery_control(_p_values(correlation, len(rows)), axis=1)
            sure = np.sign(correlation) * (np.abs(correlation) - 2 / np.sqrt(len(rows))).clip(0)
            bound = (high - low) / within
            # Between the ends, a feature linear in the axis changes by twice its correlation.
            change = (2 * sure).clip(bound.clip(None, 0), bound.clip(0))
        confirmed = (q < FALSE_DISCOVERY_RATE) & (change != 0)
        best = [_most_changed(*pair, n_confirmed) for pair in zip(change, confirmed, strict=True)]
        at = np.repeat(np.arange(len(axes)), list(map(len, best))), np.concatenate(best)
        return {
            "type": np.full(len(at[0]), name, object),
            "axis": np.array(list(map(str, axes)), object)[at[0]],
            "feature": features[at[1]],
            "variation": np.abs(change[at]),
            "change": change[at],
            "decoded": decoded[at],
            "correlation": correlation[at],
            "q_value": q[at],
            "confirmed": confirmed[at],
        }

    return in_order(columns_of, sample)


def _most_changed(change: np.ndarray, confirmed: np.ndarray, n: int | None) -> np.ndarray:
    among = np.flatnonzero(confirmed | (n is None))
    best = among[np.argsort(-np.abs(change[among]), kind="stable")]
    rises = change[best] > 0
    return best if n is None else best[np.where(rises, rises.cumsum(), (~rises).cumsum()) <= n]


def _read(
    adata: Annotated,
    source: Any,
    layer: str | None,
    features: np.ndarray,
    sample: dict[str, np.ndarray],
) -> Callable[[str], sparse.csr_array]:
    """Each type's cells by the model's features, from the modality that has most of them."""
    cells, places = locate(source, adata.obs, layer)
    matches = [(each, match_genes(features, each.features)) for each in cells.modalities.values()]
    found, names = max(matches, key=lambda match: len(match[1]))
    columns = found.features.get_indexer([names.get(feature) for feature in features])
    if (columns < 0).all():
        raise InputError(
            f"The expression data ({examples(found.features)}) has none of the model's features "
            f"({examples(features)}). Give the data that was annotated."
        )
    rows = np.sort(places[np.concatenate(list(sample.values()))])
    values = read_features(found.counts, rows, columns)
    if (columns < 0).any():
        values.data[columns[values.indices] < 0] = 0
    return lambda name: values[rows.searchsorted(places[sample[name]])]


def _correlation(values: sparse.csr_array, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[axes, features] Pearson's r with standard `ranks`, and [features] the sd, infinite for 0.

    On ranks, no single cell can make a correlation significant, however far out it lies.
    """
    n, gaps = len(ranks), np.isnan(values.data)
    moments = Moments.of(values, np.zeros(n, int), 1)[0]
    values.data[gaps] = np.nan_to_num(moments.mean)[values.indices[gaps]]
    sd = np.sqrt(np.nan_to_num(moments.variance) * np.maximum(moments.n - 1, 0) / n)
    sd = np.where(sd > 1e-6 * np.abs(moments.mean), sd, np.inf)
    return (values.T @ ranks).T / (n * sd), sd


def _p_values(correlation: np.ndarray, n: int) -> np.ndarray:
    """Over all orders of the cells, r has variance 1 / (n - 1), whatever the values are."""
    return 2 * special.ndtr(-np.abs(correlation) * np.sqrt(n - 1))


def _check_types(adata: Annotated, key: str, names: Sequence[str], model: Decoder) -> None:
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
    model: Decoder,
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
