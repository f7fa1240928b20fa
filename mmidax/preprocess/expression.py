"""A bounded sample of cells, and the principal components of any group of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
from scipy import sparse

from mmidax.data.measured import Measured
from mmidax.data.rows import select_columns, take, with_values
from mmidax.data.scale import Scale
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.pca import leading_components, noise_edge

GENES_PER_GROUP = 1000
MAX_COMPONENTS = 20
_DEEPEST = 20_000
"""Deeper cells are scaled down, or the jump from no count to one would drown all else."""
_LOG_DEPTHS = np.linspace(-3, 3, 49)
_LOG_MEANS = np.linspace(-7, 7, 281)


@dataclass(frozen=True)
class Expression:
    """Cells by features: either counts, or real values that are used as they are."""

    values: sparse.csr_array
    counts: bool
    batches: np.ndarray | None = None
    """[cells] each cell's batch, if batches are to be taken out."""
    kinds: np.ndarray | None = None
    """[cells] groups that hold the same mix of cells in every batch, if any are known."""

    @classmethod
    def of(cls, values: sparse.csr_array, scale: Scale, batches: np.ndarray | None = None) -> Self:
        """Logs become counts again, and features with units of their own are standardised."""
        if scale in ("real", "units"):
            dense = np.ma.masked_invalid(values.toarray())
            spread = np.maximum(dense.std(0), 1e-12) if scale == "units" else 1
            standard = ((dense - dense.mean(0)) / spread).filled(0)
            return cls(sparse.csr_array(standard.astype(np.float32)), False, batches)
        if scale == "log":
            values = _recovered_counts(values)
        excess = max(1, np.median(values.sum(axis=1)) / _DEEPEST)
        return cls(with_values(values, values.data / excess), True, batches)

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, cells: np.ndarray) -> Self:
        batches, kinds = (None if x is None else x[cells] for x in (self.batches, self.kinds))
        return replace(self, values=self.values[cells], batches=batches, kinds=kinds)

    def batch_counts(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        """[groups, batches] the number of cells."""
        batches = np.zeros(len(self), int) if self.batches is None else self.batches
        return np.array([np.bincount(batches[g], minlength=batches.max() + 1) for g in groups])

    @cached_property
    def depths(self) -> np.ndarray:
        return np.maximum(self.values.sum(axis=1), 1e-6)

    def logged(self) -> sparse.csr_array:
        """Counts scaled to these cells' median depth, then log1p."""
        if not self.counts:
            return self.values
        depths = self.depths
        factors = np.repeat(
            (np.median(depths) / depths).astype(np.float32), np.diff(self.values.indptr)
        )
        return with_values(self.values, np.log1p(self.values.data * factors))

    def centroids(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        """[groups, features] on the scale of `logged`. Counts are pooled before the log."""
        sums = np.array([self.values[group].sum(axis=0) for group in groups])
        if not self.counts:
            return sums / np.array([len(group) for group in groups])[:, None]
        shares = sums / np.maximum(sums.sum(1, keepdims=True), 1e-6)
        return np.log1p(shares * np.median(self.depths))

    def components(self, rng: np.random.Generator) -> np.ndarray:
        """[cells, n] the principal components of these cells alone that stand above noise."""
        residuals = self._residuals()
        if self.batches is None or np.ptp(self.batches) == 0:
            return self._scores(residuals, rng)
        batches = np.unique(self.batches, return_inverse=True)[1]
        kinds = np.zeros(len(self), int) if self.kinds is None else self.kinds
        within = residuals - batch_shifts(residuals, kinds, batches, batches.max() + 1)[batches]
        within -= within.mean(0)
        if self.kinds is not None:
            return self._scores(within, rng)
        # The axes come from differences within batches, which no batch effect can cause.
        return residuals @ np.linalg.qr(within.T @ self._scores(within.copy(), rng))[0]

    def _scores(self, residuals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Outlying cells would each claim a component, so they count for less in finding them.
        norms = np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-12
        weights = np.minimum(1, np.median(norms) / norms)
        residuals *= weights
        scores = leading_components(residuals, min(MAX_COMPONENTS, max(2, len(self) // 5)), rng)
        noise = noise_edge(np.mean(residuals**2, axis=0), len(self))
        # Real values may be components already, which would look like noise of unequal size.
        least = 2 if self.counts else MAX_COMPONENTS // 2
        n = max(least, int((np.mean(scores**2, axis=0) > 1.05 * noise).sum()))
        return (scores / weights)[:, :n].astype(float)

    def _residuals(self) -> np.ndarray:
        """The group's most variable genes, centred, without the trend that depth alone gives."""
        logged = self.logged()
        genes = np.sort(np.argsort(-moments(logged)[1])[:GENES_PER_GROUP])
        residuals = logged[:, genes].toarray()
        if self.counts:
            depths = self.depths
            means = self.values.sum(axis=0)[genes] * np.median(depths) / depths.sum()
            expected = _expected_logs()[:, _nearest(_LOG_MEANS, np.log(means + 1e-9))]
            residuals -= expected[_nearest(_LOG_DEPTHS, np.log(depths / np.median(depths)))]
        residuals -= residuals.mean(0)
        return residuals


def moments(values: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance."""
    weights = np.full(values.shape[0], 1 / values.shape[0], np.float32)
    squares = sparse.csr_array((values.data**2, values.indices, values.indptr), values.shape)
    mean = weights @ values
    return mean, np.maximum(weights @ squares - mean**2, 0)


def _recovered_counts(logs: sparse.csr_array) -> sparse.csr_array:
    """Undo log-normalisation, taking each cell's smallest value for one count."""
    linear = with_values(logs, np.expm1(logs.data))
    one_count = 1 / np.maximum(with_values(logs, 1 / linear.data).max(axis=1).toarray(), 1e-6)
    one_count = np.maximum(one_count.ravel(), linear.sum(axis=1) / (10 * _DEEPEST))
    return with_values(logs, linear.data / np.repeat(one_count, np.diff(logs.indptr)))


def _nearest(grid: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.rint(np.interp(values, grid, np.arange(len(grid)))).astype(int)


@cache
def _expected_logs() -> np.ndarray:
    """[relative depth, mean count] the mean of `logged` under negative binomial sampling."""
    shape, counts = 10.0, np.arange(1, 200)[:, None]
    means, table = np.exp(_LOG_MEANS), []
    for depth in np.exp(_LOG_DEPTHS):
        rate = np.minimum(means * depth, 40)  # Above this, depth no longer matters.
        ratios = (counts - 1 + shape) / counts * rate / (rate + shape)
        mass = (shape / (rate + shape)) ** shape * np.cumprod(ratios, axis=0)
        table.append((mass * np.log1p(counts * means / rate)).sum(0))
    return np.array(table, np.float32)


def read_expression(
    measured: Measured, rows: np.ndarray, columns: np.ndarray, batches: np.ndarray | None
) -> Expression:
    """`batches` is [all cells]."""
    theirs = None if batches is None else batches[rows]
    return Expression.of(take(select_columns(measured.rows, columns), rows), measured.scale, theirs)
