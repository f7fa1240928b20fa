"""Types beyond the sample: every cell goes to a type so far, and each type is sampled afresh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.cluster.contrasts import Cluster, summarise
from mmidax.cluster.criterion import CELLS_PER_LOOK, OUTLIER_SHARE, Criterion
from mmidax.cluster.discovery import divide
from mmidax.cluster.discriminant import fit_discriminant, within_covariance
from mmidax.cluster.joining import Comparer, join
from mmidax.data.counts import Counts
from mmidax.data.groups import Groups, group_means, group_sizes, to_groups, to_labels
from mmidax.engine import Progress
from mmidax.engine.blocks import joined, on_cells
from mmidax.engine.local import device_memory
from mmidax.nn.elementary import row_argmax, row_sum
from mmidax.nn.normalise import log_normalised
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.sampling import thinned
from mmidax.threads import in_order

_CELLS_FOR_NOISE = 8000
_DEPTH_STRATA = 10
_FRESH_SHARE = 1 / 16
"""Of an accelerator's memory, for the fresh samples that are looked into together."""
_MOST_FRESH = 2**18
"""The host holds those cells too."""


class Found(NamedTuple):
    """Types as rows of the data, with what is needed to go on from them."""

    labels: np.ndarray
    """[all cells] the type of the cells that have been looked at, and -1 for the others."""
    sums: np.ndarray
    """[types, 3, genes] as in a `Cluster`."""
    settled: np.ndarray
    """[types] true once a fresh sample has shown it to be one type, or has held all its cells."""
    open_cells: np.ndarray
    """[all cells] true until the type that a cell was placed in is settled."""


@dataclass(frozen=True)
class Atlas:
    """All cells, on the genes of `sample`, wherever they are kept."""

    counts: Counts
    usable: np.ndarray
    """[all cells] those that may inform the types."""
    batches: np.ndarray | None
    sample: Expression
    sample_rows: np.ndarray
    sample_types: Groups
    criterion: Criterion

    def first(self) -> Found:
        labels = to_labels([self.sample_rows[g] for g in self.sample_types], len(self.usable))
        sums = np.array([cluster.sums for cluster in summarise(self.sample, self.sample_types)])
        return Found(labels, sums, np.zeros(len(sums), bool), self.usable)

    def deepen(self, found: Found, rng: np.random.Generator, progress: Progress) -> Found:
        """One round: look for cleanly separate types within each that is not yet settled."""
        nearest, misfit, detected = self._route(found, progress)
        clusters = list(map(Cluster, to_groups(found.labels), found.sums))
        settled = {cluster for cluster, done in zip(clusters, found.settled, strict=True) if done}
        members = [rows for rows in to_groups(nearest) if not found.settled[nearest[rows[0]]]]
        members.sort(key=np.median)  # In a file sorted by type, those read together lie together.
        looks = [_fresh_sample(rows, misfit, detected, rng) for rows in members]
        clusters = [cluster for cluster in clusters if cluster in settled]
        sampled = to_labels([self.sample_rows], len(self.usable)) == 0
        open_cells = np.zeros_like(self.usable)
        progress.stage("Looking within types", len(looks))
        divided = self._divided(looks, members, rng)
        for whole, rows, parts in zip(members, looks, divided, strict=True):
            if len(parts) == 1:  # The sample's cells are trained on, so they keep their type.
                kept = np.union1d(rows, whole[sampled[whole]])
                clusters.append(Cluster(kept, parts[0].sums * np.float32(len(kept) / len(rows))))
            else:
                clusters += parts
            if len(parts) == 1 or len(rows) == len(whole):
                settled.update(clusters[-len(parts) :])
            else:
                open_cells[whole] = True
            progress.show(types=len(clusters))
            progress.advance()
        # Cells that strayed to a neighbour have now been found twice.
        comparer = Comparer(replace(self.sample, batches=None), self.criterion, rng)
        unsettled = set(clusters) - settled
        (clusters,) = join(comparer, [clusters], lambda pair: comparer.may_differ(pair.markers))
        return self._as_found(
            clusters, np.array([c not in unsettled for c in clusters]), open_cells
        )

    def _divided(
        self, looks: Groups, members: Groups, rng: np.random.Generator
    ) -> Iterator[list[Cluster]]:
        """The parts of each fresh sample. As many are looked into together as a device can hold."""
        table, memory = self.sample.table, device_memory() or 0
        fitting = min(
            int(memory * _FRESH_SHARE * len(table) / table.nbytes), len(self.usable), _MOST_FRESH
        )
        room, waves = max(len(table), fitting + -fitting % 8192), [[]]  # type: ignore[var-annotated]
        for rows in looks:
            if sum(map(len, waves[-1])) + len(rows) > room:
                waves.append([])
            waves[-1].append(rows)

        # The parts of a sample that is not all of its type get fresh samples in the next round.
        whole = (
            to_labels(
                [a for a, b in zip(looks, members, strict=True) if len(a) == len(b)],
                len(self.usable),
            )
            >= 0
        )

        def look(job: tuple[Groups, np.random.Generator]) -> list[list[Cluster]]:
            wave, own_rng = job
            rows = np.sort(np.concatenate(wave))
            batches = None if self.batches is None else self.batches[rows]
            cells = self.sample.alike(self.counts.cells(rows), batches, room)
            groups = [rows.searchsorted(own) for own in wave]
            owners, parts = to_labels(groups, len(rows)), [[] for _ in wave]  # type: ignore[var-annotated]
            comparer = Comparer(cells, self.criterion, own_rng)
            for part in divide(comparer, summarise(cells, groups), further=whole[rows]):
                parts[owners[part.rows[0]]].append(Cluster(rows[part.rows], part.sums.copy()))
            return parts

        # The host steers one wave while the devices work on another.
        jobs = [job for job in zip(waves, rng.spawn(len(waves)), strict=True) if job[0]]
        return chain.from_iterable(in_order(look, jobs, n_threads=2))

    def _as_found(
        self, clusters: list[Cluster], settled: np.ndarray, open_cells: np.ndarray
    ) -> Found:
        labels = to_labels([cluster.rows for cluster in clusters], len(self.usable))
        sizes = group_sizes(labels, len(clusters))
        # A settled type may have lost some of its cells to a fresh one. Its means stay.
        sums = np.array([c.sums * (n / len(c)) for c, n in zip(clusters, sizes, strict=True)], "f4")
        kept = sizes > 0
        return Found(
            np.append(np.cumsum(kept) - 1, -1)[labels], sums[kept], settled[kept], open_cells
        )

    @cached_property
    def _noise(self) -> tuple[np.ndarray, np.ndarray]:
        """[batches, genes] their shifts, and the covariance of what is left within types."""
        sample, some = self.sample, thinned(np.arange(len(self.sample)), _CELLS_FOR_NOISE)
        x, types = sample.logged(some), to_labels(self.sample_types, len(sample))[some]
        shifts = np.zeros((1, x.shape[1]), np.float32)
        if self.batches is not None and sample.batches is not None:
            shifts = batch_shifts(x, types, sample.batches[some], self.batches.max() + 1)
            x -= shifts[sample.batches[some]]
        return shifts, within_covariance(x, types, group_means(x, types, len(self.sample_types)))

    def _route(self, found: Found, progress: Progress) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[all cells] an open one's nearest type, two measures of misfit, and its genes seen."""
        # An accelerator may hold every cell already, and then it is quicker to place them all.
        n_cells = len(self.usable)
        rows = np.arange(n_cells) if device_memory() else np.flatnonzero(found.open_cells)
        progress.stage("Placing every cell", len(rows))
        (shifts, within), groups = self._noise, to_groups(found.labels)
        sizes = np.array([len(rows) for rows in groups])
        batches = np.zeros(len(self.usable), np.int32) if self.batches is None else self.batches
        means = found.sums[:, 0] / sizes[:, None].astype("f4")
        means -= (
            np.array([np.bincount(batches[rows], None, len(shifts)) / len(rows) for rows in groups])
            @ shifts
        )
        kernel, bias = fit_discriminant(means, sizes, within)
        spare = -len(means) % 64  # So that rounds share a compiled program.
        kernel, means = np.pad(kernel, [(0, 0), (0, spare)]), np.pad(means, [(0, spare), (0, 0)])
        bias, depth = np.pad(bias, (0, spare), constant_values=-1e30), np.float32(self.sample.depth)
        shared, static = (depth, kernel, bias, means, shifts), (self.counts.scale == "log",)
        parts = []
        for part in on_cells(
            _place, (self.counts.cells(rows), batches[rows]), *shared, static=static, keep=True
        ):
            parts.append(part)
            progress.advance(len(part))
        placed = np.zeros((n_cells, 4), np.float32)
        placed[rows] = joined(parts)
        return (
            np.where(found.open_cells, placed[:, 0].astype(int), -1),
            placed[:, 1:3],
            placed[:, 3],
        )


def _place(
    block: tuple[jax.Array, jax.Array],
    depth: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    means: jax.Array,
    shifts: jax.Array,
    are_logs: bool,
) -> jax.Array:
    values, batches = block[0].astype(jnp.float32), block[1]
    x = log_normalised(jnp.expm1(values) if are_logs else values, depth) - shifts[batches]
    scores = x @ kernel + bias
    nearest = row_argmax(scores)
    next_best = jnp.where(jnp.arange(len(bias)) == nearest[:, None], -jnp.inf, scores).max(1)
    # A cell of an unknown type is far from its nearest, or else hardly nearer than to the next.
    misfit = row_sum(jnp.square(x - means[nearest])), next_best - scores.max(1)
    return jnp.column_stack([nearest, *misfit, row_sum(jnp.sign(values))])


def _fresh_sample(
    rows: np.ndarray, misfit: np.ndarray, detected: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Random cells, and those that fit worst for their depth, among which a rare type would be."""
    if len(rows) <= CELLS_PER_LOOK:
        return rows
    strata = np.array_split(rows[np.argsort(detected[rows], kind="stable")], _DEPTH_STRATA)
    n = int(OUTLIER_SHARE * CELLS_PER_LOOK / _DEPTH_STRATA / misfit.shape[1])
    worst = np.unique([stratum[np.argsort(-misfit[stratum], axis=0)[:n]] for stratum in strata])
    return np.union1d(worst, rng.choice(rows, CELLS_PER_LOOK - len(worst), replace=False))
