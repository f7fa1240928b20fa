"""A bounded sample of cells on the devices, of which a group is only its rows."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.data.counts import Counts, padded
from mmidax.data.groups import Groups
from mmidax.data.unlog import DEEPEST, as_counts
from mmidax.engine.blocks import on_host, on_items, padded_size
from mmidax.engine.local import replicated
from mmidax.nn.normalise import log_normalised
from mmidax.preprocess.depth import depth_bins, depth_trend, sampling_moments

_SAME_DEPTH = 0.15
"""Logs at depths this close are so alike that a group's sums need not be taken again."""
_RUN, _RUNS = 32, 8
"""A device adds up this many rows at a time, and each group begins a new run."""
_FEW_CELLS, _ANY_GENES = 4096, 5120
"""A small fit is mostly compiling, so its tables of many genes all have this shape."""


class Residuals(NamedTuple):
    """Some cells' logs in some genes, centred and less what depth alone would show.

    It says how a device is to make them from the table. Padding has the row -1, or the scale 0.
    """

    rows: Any
    depths: Any
    """[cells] each one's total over the one that it is scaled to."""
    bins: Any
    genes: Any
    levels: Any
    offsets: Any
    scale: Any

    def cells(self, start: jax.Array, n: int) -> "Residuals":
        """Of `n` of the cells."""
        rows, depths, bins = (jax.lax.dynamic_slice_in_dim(x, start, n) for x in self[:3])
        return self._replace(rows=rows, depths=depths, bins=bins)

    def of(self, table: jax.Array, counts: bool) -> jax.Array:
        """[cells, genes]"""

        def looked_up() -> tuple[jax.Array, Any]:
            whole = len(self.genes) == table.shape[1]
            values = table[self.rows] if whole else _looked_up(table, self.rows, self.genes)
            return values, jnp.asarray(sampling_moments()[0])[:, self.levels] if counts else 0.0

        # The branch keeps the lookups apart from the logs, which a CPU would else take singly.
        nothing = partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(looked_up))
        values, trend = jax.lax.cond(self.rows[0] >= 0, looked_up, nothing)
        trend = trend[self.bins] if counts else trend
        logs = _logs(values, self.depths, counts)
        return jnp.where(self.rows[:, None] >= 0, (logs - trend - self.offsets) * self.scale, 0)


@dataclass(frozen=True)
class Expression:
    """Cells by features: either counts, or real values that are used as they are."""

    values: np.ndarray
    table: jax.Array
    """The same on every device, with zeros up to one of a few shapes."""
    totals: np.ndarray
    """[cells]"""
    counts: bool
    state_genes: np.ndarray
    """[features] true for the genes of programmes and responses, which make no type."""
    depth: float
    """The total that cells are scaled to before the log."""
    batches: np.ndarray | None = None
    """[cells] each cell's batch, if batches are to be taken out."""
    kinds: np.ndarray | None = None
    """[cells] types so far, within which the batches' effects can be measured."""
    excess: float = 1.0
    """The median total over `depth`."""

    @classmethod
    def of(
        cls,
        cells: Counts,
        batches: np.ndarray | None = None,
        state_genes: np.ndarray | None = None,
        room: int = 0,
    ) -> Self:
        """Logs become counts again, and features with units of their own are standardised.

        The table has at least `room` rows.
        """
        n_cells, n_features = cells.shape
        if state_genes is None or state_genes.all():
            state_genes = np.zeros(n_features, bool)
        cells = in_counts(cells) if cells.is_expression else replace(cells, dtype=np.float32)
        room, width = max(padded_size(n_cells, _FEW_CELLS), room), padded_width(n_features)
        if room == _FEW_CELLS and width > 1024:
            width = max(width, _ANY_GENES)
        table = cells.dense(np.arange(n_cells), (room, width))
        values = table[:n_cells, :n_features]
        if not cells.is_expression:
            known = np.ma.masked_invalid(values)
            spread = np.maximum(known.std(0), 1e-12) if cells.scale == "units" else 1
            values[:] = ((known - known.mean(0)) / spread).filled(0)
        totals = np.maximum(values.sum(1, dtype=np.float32), 1e-6)
        median = float(np.median(totals))
        sample = values, replicated(table), totals, cells.is_expression, state_genes
        return cls(*sample, min(median, DEEPEST), batches, excess=max(1, median / DEEPEST))

    def alike(self, cells: Counts, batches: np.ndarray | None, room: int) -> Self:
        """More cells of the same data, whose logs compare with this one's."""
        kinds = None if batches is None else np.zeros(len(batches), int)
        other = self.of(cells, batches, self.state_genes, room)
        return replace(other, depth=self.depth, excess=self.excess, kinds=kinds)

    def only(self, rows: np.ndarray) -> Self:
        """These cells of counts, as if there were no others."""
        cells = replace(Counts.of(self.values[rows]), dtype=self.values.dtype.type)
        batches = None if self.batches is None else self.batches[rows]
        return self.of(cells, batches, self.state_genes, len(self.table))

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def batch_sizes(self) -> np.ndarray:
        return np.array([len(self)]) if self.batches is None else np.bincount(self.batches)

    def own_depth(self, rows: np.ndarray) -> float:
        """What a group would be scaled to if it were all the data, or `depth` if that is close."""
        own = float(np.median(self.totals[rows])) / self.excess
        return own if self.counts and abs(np.log(own / self.depth)) > _SAME_DEPTH else self.depth

    def bins(self, rows: np.ndarray, depth: float) -> np.ndarray:
        return depth_bins(self.totals[rows] / (self.excess * depth))

    def logged(self, rows: np.ndarray, genes: np.ndarray | None = None) -> np.ndarray:
        """[rows, genes] on the host."""
        columns = np.arange(self.values.shape[1]) if genes is None else genes

        def logs(here: slice) -> np.ndarray:
            values, totals = self.values[rows[here]].take(columns, 1), self.totals[rows[here], None]
            return log_normalised(values, self.depth if self.counts else None, totals)

        return on_host(logs, (len(rows), len(columns)))

    def sums(self, groups: Groups, depths: np.ndarray | None = None) -> np.ndarray:
        """[groups, 3, features] of the logs, their squares, and the values before the log.

        `depths` [groups] are what to scale their cells to, in place of `depth`.
        """
        n_runs = np.array([-(-len(rows) // _RUN) for rows in groups], int)
        owners = np.repeat(np.arange(len(groups)), n_runs)
        rows = np.full(_RUN * (len(owners) + -len(owners) % _RUNS), -1, np.int32)
        for start, own in zip(_RUN * (n_runs.cumsum() - n_runs), groups, strict=True):
            rows[start : start + len(own)] = own
        wanted = self.depth if depths is None else padded(depths[owners].repeat(_RUN), len(rows), 1)
        relative = (self.totals[rows] / wanted).astype(np.float32)
        items = list(zip(*(x.reshape(-1, _RUNS * _RUN) for x in (rows, relative)), strict=True))
        sums = np.zeros((len(groups), 3, self.values.shape[1]), "f4")
        found = on_items(
            _run_sums,
            items,
            self.table,
            static=(self.counts,),
            item_bytes=lambda _: 4096 * self.table.shape[1],
            cpu_items=32,
        )
        for group, run in zip(owners, (run for runs in found for run in runs), strict=False):
            sums[group] += run[:, : sums.shape[2]]
        return sums

    def residuals(
        self,
        rows: np.ndarray,
        genes: np.ndarray,
        means: np.ndarray,
        scale: np.ndarray,
        shape: tuple[int, int],
        depth: float | None = None,
    ) -> Residuals:
        """Padded to `shape`. At the `padded_width` of all features, genes keep their columns.

        `means` [genes] are those of these rows at `depth`, and the result is times `scale` [genes].
        """
        depth = depth or self.depth
        bins = self.bins(rows, depth)
        levels, offsets = depth_trend(bins, means) if self.counts else (0 * genes, means)
        places = genes if shape[1] == padded_width(self.values.shape[1]) else slice(len(genes))
        by_gene = [np.zeros(shape[1], kind) for kind in ("i4", "i4", "f4", "f4")]
        for array, values in zip(by_gene, (genes, levels, offsets, scale), strict=True):
            array[places] = values
        depths = padded((self.totals[rows] / depth).astype(np.float32), shape[0], 1)
        return Residuals(
            padded(rows.astype("i4"), shape[0], -1), depths, padded(bins, shape[0]), *by_gene
        )

    def centroids(self, groups: Groups) -> np.ndarray:
        """[groups, features] on the scale of the logs. Counts are pooled before the log."""
        sums = np.array([self.values[rows].sum(0, dtype=np.float32) for rows in groups])
        if not self.counts:
            return sums / np.array([max(len(rows), 1) for rows in groups])[:, None]
        return log_normalised(sums, self.depth)


def in_counts(cells: Counts) -> Counts:
    if cells.scale != "log":
        return cells
    return cells.transformed(partial(as_counts, scale="log", most=10 * DEEPEST), scale="counts")


def padded_width(n_features: int) -> int:
    """One of few widths, so that different genes share their compiled programs."""
    return 512 if n_features <= 512 else n_features + -n_features % 1024


def _looked_up(table: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    place = table.at[jnp.maximum(rows, 0)[:, None], columns]
    return place.get(mode="promise_in_bounds", wrap_negative_indices=False)


def _logs(values: jax.Array, depths: jax.Array, counts: bool) -> jax.Array:
    return log_normalised(values.astype(jnp.float32), 1 if counts else None, depths[:, None])


def _run_sums(item: tuple[jax.Array, jax.Array], table: jax.Array, counts: bool) -> jax.Array:
    rows, depths = item
    values = jnp.where(rows[:, None] >= 0, table[rows], 0)
    logs = _logs(values, depths, counts)
    parts = logs, logs**2, values / depths[:, None] if counts else logs
    return jnp.stack([x.reshape(_RUNS, _RUN, -1).sum(1) for x in parts], 1)
