"""A bounded sample of cells, log-normalised and rid of the trend that depth alone gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import jax
import numpy as np
from scipy import sparse

from mmidax.data.groups import Groups
from mmidax.data.measured import Measured
from mmidax.data.rows import select_columns, take, with_values
from mmidax.data.scale import Scale
from mmidax.preprocess.resident import Resident

_DEEPEST = 20_000
"""Deeper cells are scaled down, or the jump from no count to one would drown all else."""
_LOG_DEPTHS = np.linspace(-3, 3, 49)
_LOG_MEANS = np.linspace(-7, 7, 281)


@dataclass(frozen=True)
class Expression:
    """Cells by features: either counts, or real values that are used as they are."""

    resident: Resident
    state_genes: np.ndarray
    """[features] true for the genes of programmes and responses, which make no type."""
    batches: np.ndarray | None = None
    """[cells] each cell's batch, if batches are to be taken out."""
    kinds: np.ndarray | None = None
    """[cells] types so far, within which the batches' effects can be measured."""
    recover: bool = False
    """Whether the values were logs."""
    excess: float = 1.0
    """What the counts were divided by."""
    depth: float | None = None
    """What `logged` scales each cell to, if not to these cells' own median."""
    places: np.ndarray | None = None
    """[cells] their rows in `resident`, if they are not all of them."""

    @classmethod
    def of(
        cls,
        values: sparse.csr_array,
        scale: Scale,
        batches: np.ndarray | None = None,
        state_genes: np.ndarray | None = None,
    ) -> Self:
        """Logs become counts again, and features with units of their own are standardised."""
        if state_genes is None or state_genes.all():
            state_genes = np.zeros(values.shape[1], bool)
        if scale in ("real", "units"):
            dense = np.ma.masked_invalid(values.toarray())
            spread = np.maximum(dense.std(0), 1e-12) if scale == "units" else 1
            standard = ((dense - dense.mean(0)) / spread).filled(0)
            values = sparse.csr_array(standard.astype(np.float32))
            return cls(Resident(values, counts=False), state_genes, batches)
        if scale == "log":
            values = _recovered_counts(values)
        if (excess := max(1, np.median(values.sum(axis=1)) / _DEEPEST)) > 1:
            values = with_values(values, values.data / excess)
        return cls(
            Resident(values, counts=True), state_genes, batches, None, scale == "log", excess
        )

    def alike(self, values: sparse.csr_array, batches: np.ndarray | None = None) -> Self:
        """More counts or logs from the same data, whose `logged` compares with this one's."""
        values = _recovered_counts(values) if self.recover else values
        values = like(values, values.data / np.float32(self.excess)) if self.excess > 1 else values
        kinds = None if batches is None else np.zeros(len(batches), int)
        resident = Resident(values, self.counts)
        return replace(
            self,
            resident=resident,
            batches=batches,
            kinds=kinds,
            depth=self.usual_depth,
            places=None,
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, cells: np.ndarray) -> Self:
        batches, kinds = (None if x is None else x[cells] for x in (self.batches, self.kinds))
        return replace(self, batches=batches, kinds=kinds, depth=None, places=self._rows[cells])

    @property
    def counts(self) -> bool:
        return self.resident.counts

    @cached_property
    def values(self) -> sparse.csr_array:
        return self.resident.values if self.places is None else self.resident.values[self.places]

    @cached_property
    def depths(self) -> np.ndarray:
        return self.resident.depths[self._rows]

    @cached_property
    def usual_depth(self) -> float:
        return self.depth or float(np.median(self.depths))

    @cached_property
    def batch_sizes(self) -> np.ndarray:
        return np.array([len(self)]) if self.batches is None else np.bincount(self.batches)

    @cached_property
    def logged(self) -> sparse.csr_array:
        """Counts scaled to the usual depth, then log1p."""
        if not self.counts:
            return self.values
        factors = (self.usual_depth / self.depths).astype(np.float32)
        scaled = self.values.data * np.repeat(factors, np.diff(self.values.indptr))
        return like(self.values, np.log1p(scaled, out=scaled))

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each feature of `logged`, found sparse, as they may be many."""
        weights = np.full(len(self), 1 / len(self), np.float32)
        mean = weights @ self.logged
        return mean, np.maximum(weights @ like(self.logged, self.logged.data**2) - mean**2, 0)

    def noise_variance(self, means: np.ndarray) -> np.ndarray:
        """[genes] the variance of `logged` that sampling gives to genes of these `means`."""
        shares = np.bincount(self._depth_bins, minlength=len(_LOG_DEPTHS)) / len(self)
        return np.interp(means, *(shares @ table for table in _sampling_moments()))

    def sums(self, groups: Groups) -> np.ndarray:
        """[groups, 3, features] of `logged`, its squares, and the values before the log."""
        return self.resident.sums([self._rows[rows] for rows in groups], self.usual_depth)

    def residuals(
        self, genes: np.ndarray, means: np.ndarray, scale: np.ndarray, rows: np.ndarray
    ) -> list[jax.Array]:
        """Blocks of `logged[rows, genes]`, centred and less what depth alone would show.

        `means` [features] is that of those rows. The blocks are as wide as `scale`, which they are
        multiplied by, and zero in the row -1.
        """
        bins, expected = (
            self._depth_bins[rows],
            np.tile(means[genes].astype("f4"), (len(_LOG_DEPTHS), 1)),
        )
        if self.counts:
            table, real = _sampling_moments()[0], bins[rows >= 0]
            typical = np.bincount(real, minlength=len(_LOG_DEPTHS)) @ table / len(real)
            levels = _nearest(np.maximum.accumulate(typical), means[genes])
            expected += (table - typical.astype(np.float32))[:, levels]
        places = np.where(rows >= 0, self._rows[rows], -1)
        return self.resident.residuals(places, self.usual_depth, genes, expected, bins, scale)

    def centroids(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        """[groups, features] on the scale of `logged`. Counts are pooled before the log."""
        sums = np.array([self.values[group].sum(axis=0) for group in groups])
        if not self.counts:
            return sums / np.array([max(len(group), 1) for group in groups])[:, None]
        shares = sums / np.maximum(sums.sum(1, keepdims=True), 1e-6)
        return np.log1p(shares * self.usual_depth)

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.arange(self.resident.values.shape[0]) if self.places is None else self.places

    @cached_property
    def _depth_bins(self) -> np.ndarray:
        return _nearest(_LOG_DEPTHS, np.log(self.depths / self.usual_depth))


def read_expression(
    measured: Measured,
    rows: np.ndarray,
    columns: np.ndarray,
    batches: np.ndarray | None = None,
    state_genes: np.ndarray | None = None,
) -> Expression:
    """`batches` is [all cells], and `state_genes` [all features]."""
    return Expression.of(
        take(select_columns(measured.rows, columns), rows),
        measured.scale,
        None if batches is None else batches[rows],
        None if state_genes is None else state_genes[columns],
    )


def like(matrix: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Other values in the same places. The two share their indices, so change neither."""
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _recovered_counts(logs: sparse.csr_array) -> sparse.csr_array:
    """Undo log-normalisation, taking each cell's smallest value for one count."""
    linear = with_values(logs, np.expm1(logs.data))
    one_count = 1 / np.maximum(with_values(logs, 1 / linear.data).max(axis=1).toarray(), 1e-6)
    one_count = np.maximum(one_count.ravel(), linear.sum(axis=1) / (10 * _DEEPEST))
    return with_values(logs, linear.data / np.repeat(one_count, np.diff(logs.indptr)))


def _nearest(grid: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.rint(np.interp(values, grid, np.arange(len(grid)))).astype(int)


@cache
def _sampling_moments() -> tuple[np.ndarray, np.ndarray]:
    """[relative depth, mean count] the mean and variance of `logged`, for negative binomials."""
    shape, counts = 10.0, np.arange(1, 200)[:, None]
    levels, moments = np.exp(_LOG_MEANS), []
    for depth in np.exp(_LOG_DEPTHS):
        rate = np.minimum(levels * depth, 40)  # Above this, depth no longer matters.
        ratios = (counts - 1 + shape) / counts * rate / (rate + shape)
        mass = (shape / (rate + shape)) ** shape * np.cumprod(ratios, axis=0)
        logs = np.log1p(counts * levels / rate)
        moments.append([(mass * logs).sum(0), (mass * logs**2).sum(0)])
    means, squares = np.array(moments, np.float32).transpose(1, 0, 2)
    return means, squares - means**2
