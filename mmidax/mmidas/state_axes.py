"""Turning each type's state so that its axes can be read as programmes.

The supported axes come first, each with few genes, and the technical ones last among them. An axis
varies in proportion to the expression that it explains, and an unsupported one hardly at all.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mmidax.mmidas.reproduction import reproduced
from mmidax.preprocess.programmes import programme_genes
from mmidax.preprocess.residuals import Axes, Residuals, TypedCells, map_type_axes

TECHNICAL = ("mitochondrial", "ribosomal")
UNSUPPORTED = -1
_NOISE = 0.1
"""How much an unsupported axis is shrunk."""
_COLLAPSED = 0.25
"""An axis says nothing if its posterior means spread less than this, the prior's spread being 1."""
_LED_BY = 0.3
"""The share of an axis's effect that makes it a technical one, if it lies in such genes."""
_DOMINANT = 2.0
"""It is not technical if its other genes alone make it this many times any other axis."""
_ALIKE = 0.4
"""The cosine from which two types' axes are one programme."""
_MOST_RECURRING = 256


class StateAxes(NamedTuple):
    """Every leaf has a row for each category."""

    turns: np.ndarray
    """[S, S] from the first arm's state to the reported one."""
    spreads: np.ndarray
    """[S] the standard deviation of the reported state."""
    programmes: np.ndarray
    """[S] The axes that are one programme have one number: the place in `TECHNICAL`, a higher one,
    or `UNSUPPORTED`."""

    @classmethod
    def untested(cls, n_categories: int, n_axes: int) -> "StateAxes":
        turns = np.tile(_NOISE * np.eye(n_axes, dtype="f4"), (n_categories, 1, 1))
        return cls(turns, turns.max(1), np.full((n_categories, n_axes), UNSUPPORTED))


class _Turned(NamedTuple):
    turn: np.ndarray
    spreads: np.ndarray
    programmes: np.ndarray
    """Those that are neither technical nor unsupported all have the next number."""
    marks: np.ndarray
    """[supported axes, features] the effects that stand out from noise, of unit length."""
    evidence: np.ndarray
    """[supported axes]"""


def fit_state_axes(
    cells: TypedCells, states: np.ndarray, branches: np.ndarray, technical: Mapping[str, np.ndarray]
) -> StateAxes:
    """A row for each of the `cells`' types, from their `states` [cells, S] in the first arm.

    `technical` has a mask [features] for those of `TECHNICAL` whose genes are known.
    """

    def of_type(k: int, residuals: Residuals, axes: Axes) -> _Turned:
        found = reproduced(axes.directions, Residuals(*(x[1::2] for x in residuals)))
        return _turned(states[cells.types[k]], residuals, axes.directions[found], technical)

    types = map_type_axes(of_type, cells, branches, states.shape[1], every=2)
    _match_programmes(types)
    return StateAxes(*map(np.array, list(zip(*types, strict=True))[:3]))


def technical_genes(names: Iterable[str]) -> dict[str, np.ndarray]:
    return {kind: genes for kind, genes in programme_genes(names).items() if kind in TECHNICAL}


def turned_states(states: np.ndarray, rows: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Each of the `states` [cells, S] times its own one of `turns`, whatever cells come along."""
    return sum(states[:, [axis]] * turns[rows, axis] for axis in range(states.shape[1]))  # type: ignore[return-value]


def varimax(effects: np.ndarray) -> np.ndarray:
    """[axes, axes] the rotation of `effects` [axes, features] that leaves each the fewest genes."""
    turn = np.eye(len(effects))
    for _ in range(50 * (len(effects) > 1)):
        now = turn.T @ effects
        squares = now * now
        left, _, right = np.linalg.svd(effects @ (now * (squares - squares.mean(1)[:, None])).T)
        turn, before = left @ right, turn
        if np.abs(turn - before).max() < 1e-3:
            break
    return turn


def signs_of(effects: np.ndarray) -> np.ndarray:
    """[axes] the sign with which each one's leading genes rise."""
    return np.where((effects * effects * effects).sum(1) < 0, -1, 1)


def spreads_of(explained: np.ndarray, programmes: np.ndarray) -> np.ndarray:
    """[axes] by the variance that each explains, and none above the one before it."""
    spreads = np.sqrt(explained / explained[0]).clip(0.05, 1)
    return np.minimum.accumulate(spreads * np.where(programmes == UNSUPPORTED, _NOISE, 1))


def _turned(
    states: np.ndarray, residuals: Residuals, real: np.ndarray, technical: Mapping[str, np.ndarray]
) -> _Turned:
    """`real` [n, features] are the directions that were reproduced."""
    n, x, centred = len(states), residuals.values, states - states.mean(0, dtype=float)
    variances, directions = np.linalg.eigh(centred.T @ centred / n)
    whiten = directions / np.sqrt(variances.clip(0) + 1e-3 * variances.max() + 1e-12)
    effects = (centred @ whiten).T.astype("f4") @ x / n

    # A reproduced direction counts only if the trained state holds it.
    held, lengths, _ = np.linalg.svd(effects @ (real / ((x @ real.T).std(0)[:, None] + 1e-9)).T)
    alive = np.linalg.norm(whiten @ held[:, : len(lengths)], axis=0) < 1 / _COLLAPSED
    supported = held[:, : len(lengths)][:, alive & (lengths > 0.5)]
    rest, apart, kinds = _beside(supported), [], []
    for kind, genes in ((TECHNICAL.index(name), mask) for name, mask in technical.items()):
        along = supported.T @ effects @ (genes * residuals.weights.mean(0))
        squares = np.square(supported @ along @ effects)
        others = supported @ _beside(along[:, None])
        strongest = np.linalg.svd(others.T @ effects, compute_uv=False).max(initial=0) ** 2
        # Ribosomes also change along real gradients, as from the crypt to the villus.
        dominates = squares @ ~genes > _DOMINANT * strongest * (along @ along) > 0
        if squares @ genes > _LED_BY * squares.sum() and not dominates:
            apart.append(supported @ along / np.linalg.norm(along))
            supported = others
            kinds.append(kind)
    own = supported @ varimax(supported.T @ effects)
    own = own[:, np.argsort(-np.square(own.T @ effects).sum(1))]
    rest = rest @ np.linalg.eigh(rest.T @ effects @ effects.T @ rest)[1][:, ::-1]
    axes = np.column_stack([own, *apart, rest])
    programmes = np.array([len(TECHNICAL)] * own.shape[1] + kinds + [UNSUPPORTED] * rest.shape[1])

    signs, is_supported = signs_of(axes.T @ effects), programmes != UNSUPPORTED
    for place, kind in enumerate(kinds, own.shape[1]):
        signs[place] = np.sign(axes[:, place] @ effects @ technical[TECHNICAL[kind]]) or 1
    axes, noise = axes * signs, np.sqrt(np.square(x).mean(0) / n)
    effects = axes.T @ effects
    explained = np.square(effects).sum(1)
    explained = np.maximum(explained - noise @ noise, 0.05 * explained) + 1e-12
    spreads = spreads_of(explained, programmes)
    marks = (np.sign(effects) * (np.abs(effects) - 2 * noise).clip(0))[is_supported]
    marks /= np.linalg.norm(marks, axis=1, keepdims=True) + 1e-12
    turn = whiten @ axes * spreads
    # A state that has collapsed is not blown up to look like a healthy one.
    shrink = np.minimum(1, np.sqrt(variances.max().clip(1e-12)) / _COLLAPSED)
    arrays = (turn * shrink).astype("f4"), (spreads * shrink).astype("f4")
    return _Turned(*arrays, programmes, marks.astype("f2"), n * explained[is_supported])


def _beside(columns: np.ndarray) -> np.ndarray:
    """Orthonormal columns for the rest of the space."""
    return linalg.null_space(columns.T) if columns.shape[1] else np.eye(len(columns))


def _match_programmes(types: list[_Turned]) -> None:
    """Give axes that are alike one number and one sign, in place. The surest set the pattern."""
    waiting = [
        (-own.evidence[axis], k, axis)
        for k, own in enumerate(types)
        for axis in np.flatnonzero(own.programmes == len(TECHNICAL))
    ]
    sums = np.zeros((_MOST_RECURRING, types[0].marks.shape[1]), np.float32)
    patterns, taken, n_found = sums.copy(), [set[int]() for _ in types], 0
    for _, k, axis in sorted(waiting):
        marks = types[k].marks[axis].astype("f4")
        cosines = patterns[: n_found + 1] @ marks
        cosines[[found for found in taken[k] if found < len(cosines)]] = 0
        best = int(np.abs(cosines).argmax())
        if abs(cosines[best]) < _ALIKE:
            best, n_found = n_found, n_found + 1
        elif cosines[best] < 0:
            marks, types[k].turn[:, axis] = -marks, -types[k].turn[:, axis]
        taken[k].add(best)
        types[k].programmes[axis] = len(TECHNICAL) + best
        if best < len(sums):
            sums[best] += marks
            patterns[best] = sums[best] / (np.linalg.norm(sums[best]) + 1e-12)
