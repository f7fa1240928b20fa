"""What the state does to each feature: decoding, and the traversal of Eq. 22."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmidax.analysis.annotations import Annotated, states_by_type
from mmidax.data.names import examples
from mmidax.errors import InputError


class Decoder(Protocol):
    """The part of a fitted model that turns a type and a state into expression."""

    @property
    def type_names(self) -> list[str]: ...

    def features(self, modality: str | None = None) -> list[str]: ...

    def feature_spread(self, modality: str | None = None) -> np.ndarray: ...

    def decode(
        self, types: Sequence[str], states: np.ndarray, modality: str | None = None
    ) -> np.ndarray: ...


def principal_axes(states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean [S], the axes in rows [S, S] and the sd along each [S], the main axis first."""
    states = states.astype(np.float64)
    variances, vectors = np.linalg.eigh(np.atleast_2d(np.cov(states, rowvar=False, ddof=0)))
    axes = vectors.T[::-1]
    # An eigenvector's sign is arbitrary. Fix it, so that tables and plots point the same way.
    axes = axes * np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]
    return states.mean(axis=0), axes, np.sqrt(variances[::-1].clip(0))


def _along_main_axis(states: np.ndarray, positions: ArrayLike) -> np.ndarray:
    mean, axes, spread = principal_axes(states)
    return mean + np.outer(np.asarray(positions), spread[0] * axes[0])


def _check_types(names: Sequence[str], model: Decoder) -> None:
    if unknown := [name for name in names if name not in model.type_names]:
        raise InputError(
            f"The model has no type {examples(unknown, 5)}; its types are "
            f"{examples(model.type_names)}. Use the model that annotated these cells."
        )


def traversal(
    adata: Annotated, model: Decoder, *, key: str = "mmidax", modality: str | None = None
) -> pd.DataFrame:
    """How much each feature changes along the main axis of each type's state (Eq. 22).

    Returns a row for each type and feature, the most variable first within a type. `change` is the
    decoded value one sd above the type's mean state less that one sd below, in units of the
    feature's sd over all cells. `variation` is its absolute value.
    """
    states, groups = states_by_type(adata, key, modality)
    names = list(groups)
    _check_types(names, model)
    ends = np.concatenate([_along_main_axis(states[rows], [-1, 1]) for rows in groups.values()])
    decoded = np.asarray(model.decode(np.repeat(names, 2).tolist(), ends, modality))
    spread = np.asarray(model.feature_spread(modality))
    change = (decoded[1::2] - decoded[::2]) / np.where(spread > 0, spread, np.inf)
    order = np.argsort(-np.abs(change), axis=1, kind="stable")
    change = np.take_along_axis(change, order, axis=1).ravel()
    return pd.DataFrame(
        {
            "type": pd.Categorical(names, categories=names).repeat(len(spread)),
            "feature": np.asarray(model.features(modality), dtype=object)[order.ravel()],
            "variation": np.abs(change),
            "change": change,
        }
    )


def decode(
    adata: Annotated,
    model: Decoder,
    type_name: str,
    *,
    states: ArrayLike | None = None,
    key: str = "mmidax",
    modality: str | None = None,
) -> pd.DataFrame:
    """The expression of one type at chosen `states` [n, S], a row for each state and feature.

    By default the states are nine steps along the type's main axis, and `position` counts sd from
    its mean, from -2 to 2. For given states `position` is the row number.
    """
    _check_types([type_name], model)
    observed, groups = states_by_type(adata, key, modality)
    if states is not None:
        chosen = np.atleast_2d(np.asarray(states, dtype=float))
        positions = np.arange(len(chosen), dtype=float)
    elif type_name in groups:
        positions = np.linspace(-2.0, 2.0, 9)
        chosen = _along_main_axis(observed[groups[type_name]], positions)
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
