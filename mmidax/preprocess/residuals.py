"""What is left of cells once their type and batch are known, and the axes along which it varies.

A type's axes are the principal components of its own cells, together with those of its branch of
the tree. A branch borrows in the same way from what all types share.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from sklearn.utils.extmath import randomized_svd

from mmidax.data.groups import Groups, to_groups
from mmidax.nn.normalise import Normaliser, fill_missing
from mmidax.nn.programmes import pearson_residuals
from mmidax.preprocess.sampling import thinned
from mmidax.threads import in_order

_BORROWED_CELLS = 200
"""The axes of a type's relatives count for as many of its own cells."""
_BORROWED_AXES = 30
CELLS_PER_BRANCH = 600
_MOST_CELLS = 3000
_FEW_ROWS = 300

Result = TypeVar("Result")


class Residuals(NamedTuple):
    """Of one type's cells."""

    values: np.ndarray
    """[cells, features] Pearson residuals of counts, or else differences from the mean."""
    weights: np.ndarray
    """[cells, features] what a unit change in the decoder's output adds to a residual."""


class Axes(NamedTuple):
    directions: np.ndarray
    """[axes, features] of unit length, the strongest first."""
    variances: np.ndarray
    """[axes] beyond what noise alone would give."""


@dataclass(frozen=True)
class TypedCells:
    """A sample of one modality."""

    values: np.ndarray
    """[cells, features] as measured."""
    types: Groups
    normaliser: Normaliser | None
    """None if the values are to be read as counts."""
    batches: np.ndarray | None = None
    effects: np.ndarray | None = None
    """[batches, features] what each adds to the log of a mean count, or to a normalised value."""

    def profile(self, rows: np.ndarray) -> np.ndarray:
        """[features] the cells' mean without their batches: for counts, each gene's share."""
        return self._about_profile(rows)[1]

    def residuals(self, rows: np.ndarray) -> Residuals:
        x, profile, exposure = self._about_profile(rows)
        if self.normaliser is not None:
            return Residuals(fill_missing(x - profile), (~np.isnan(x)).astype(np.float32))
        expected = exposure * profile
        if self.batches is not None:
            expected *= (x.sum(1) / (expected.sum(1) + 1e-9))[:, None]
        return Residuals(*pearson_residuals(x, expected))

    def _about_profile(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shift = np.float32(0) if self.effects is None else self.effects[self.batches[rows]]  # type: ignore[index]
        if self.normaliser is not None:
            x = self.normaliser.standardise(self.values[rows]) - shift
            return x, np.nansum(x, axis=0) / (len(x) + np.float32(1e-3)), x
        x = self.values[rows].astype(np.float32)
        exposure = x.sum(1, keepdims=True) * np.exp(shift)
        # One average cell is added to each type, so that no gene is impossible in it.
        shares = (x.sum(0) + self._average) / (exposure.sum(0) + self._average.sum())
        return x, shares / shares.sum(), exposure

    @cached_property
    def _average(self) -> np.ndarray:
        some = self.values[thinned(np.arange(len(self.values)), _MOST_CELLS)]
        return ((some.sum(0, dtype=float) + 1) / len(some)).astype(np.float32)


def map_type_axes(
    work: Callable[[int, Residuals, Axes], Result],
    cells: TypedCells,
    branches: np.ndarray,
    n_axes: int,
    every: int = 1,
) -> list[Result]:
    """`work(type, residuals, axes)` for each type. The axes learn from only `every`-th cell.

    `branches` [types] groups the relatives. One branch's residuals are held at a time.
    """
    n_cells = sum(map(len, cells.types))
    step = every * -(-n_cells // (every * _MOST_CELLS))
    some = [rows[::step] if len(rows) > 8 * step else rows[::every][:8] for rows in cells.types]
    some = [some[k] for k in thinned(np.arange(len(some)), _MOST_CELLS // 8)]
    shared = _axes(np.vstack([cells.residuals(rows).values for rows in some]), None, _BORROWED_AXES)

    def of_branch(members: np.ndarray) -> Iterator[tuple[int, Result]]:
        own, borrowed = [cells.residuals(cells.types[k]) for k in members], shared
        if len(members) > 1 and branches.max() > 0:
            pooled = np.vstack([residuals.values[::every] for residuals in own])
            borrowed = _axes(pooled[:: len(pooled) // _MOST_CELLS + 1], shared, _BORROWED_AXES)
        for k, residuals in zip(members, own, strict=True):
            yield k, work(k, residuals, _axes(residuals.values[::every], borrowed, n_axes))

    parts = in_order(lambda members: list(of_branch(members)), to_groups(branches))
    found = dict(pair for part in parts for pair in part)
    return [found[k] for k in range(len(branches))]


def _axes(residuals: np.ndarray, borrowed: Axes | None, n_axes: int) -> Axes:
    """Exactly `n_axes`. Those beyond the rank of the data are zero."""
    (n, n_features), rows, total = residuals.shape, residuals, len(residuals)
    if borrowed is not None:
        sizes = np.sqrt(_BORROWED_CELLS * borrowed.variances)
        rows, total = np.vstack([rows, borrowed.directions * sizes[:, None]]), n + _BORROWED_CELLS
    if len(rows) > _FEW_ROWS:
        _, lengths, directions = randomized_svd(rows, n_axes, n_iter=3, random_state=0)
    else:
        scaled = np.linalg.eigh(rows @ rows.T)[1][:, ::-1][:, : min(n_axes, n_features)].T @ rows
        lengths = np.linalg.norm(scaled, axis=1)
        directions = scaled / (lengths[:, None] + np.float32(1e-6))
    variances = lengths**2 / total
    # The Marchenko-Pastur edge, which an axis reaches by fitting the noise of these cells alone.
    noise = max(np.square(residuals).sum() / total - variances.sum(), 0) / n_features
    edge = noise * (1 + np.sqrt(n_features / n)) ** 2
    variances = np.maximum(variances - edge, 0.1 * variances).astype(np.float32)
    more = 0, n_axes - len(variances)
    return Axes(np.pad(directions, [more, (0, 0)]), np.pad(variances, more))
