"""Types beyond the sample: every cell goes to a type so far, and each type is sampled afresh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.cluster.contrasts import Cluster, summarise
from mmidax.cluster.criterion import CELLS_PER_LOOK, OUTLIER_SHARE, Criterion
from mmidax.cluster.discovery import divide
from mmidax.cluster.discriminant import class_means, fit_discriminant, within_covariance
from mmidax.cluster.joining import Judge, join
from mmidax.data.groups import Groups, to_groups, to_labels
from mmidax.data.rows import Rows, blocks, padded, take
from mmidax.engine import Progress
from mmidax.engine.blocks import BLOCK, side_by_side, streamed
from mmidax.nn.normalise import Normaliser
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.sampling import thinned

_VALUES_IN_MEMORY = 60_000_000
_CELLS_FOR_NOISE = 8000
_DEPTH_STRATA = 10


class Found(NamedTuple):
    """Types as rows of the data, with what is needed to go on from them."""

    labels: np.ndarray
    """[all cells] the type of the cells that have been looked at, and -1 for the others."""
    sums: np.ndarray
    """[types, 3, genes] as in a `Cluster`."""
    settled: np.ndarray
    """[types] true once a fresh sample has shown it to be one type, or has held all its cells."""


@dataclass(frozen=True)
class Atlas:
    """All cells, on the genes of `sample`, wherever they are kept."""

    rows: Rows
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
        return Found(labels, sums, np.zeros(len(sums), bool))

    def deepen(self, found: Found, rng: np.random.Generator, progress: Progress) -> Found:
        """One round: look for cleanly separate types within each that is not yet settled."""
        nearest, misfit, sizes = self._route(found, progress)
        clusters = list(map(Cluster, to_groups(found.labels), found.sums))
        settled = {cluster for cluster, done in zip(clusters, found.settled, strict=True) if done}
        members = [rows for rows in to_groups(nearest) if not found.settled[nearest[rows[0]]]]
        members.sort(key=np.median)  # A file sorted by type is then read once.
        looks = [_fresh_sample(rows, misfit, sizes, rng) for rows in members]
        clusters = [cluster for cluster in clusters if cluster in settled]
        sampled = to_labels([self.sample_rows], len(self.usable)) == 0
        progress.stage("Looking within types", len(looks))
        divided = side_by_side(self._look, self._read(looks, sizes), rng)
        for whole, rows, parts in zip(members, looks, divided, strict=True):
            if len(parts) == 1:  # The sample's cells are trained on, so they keep their type.
                kept = np.union1d(rows, whole[sampled[whole]])
                clusters.append(Cluster(kept, parts[0].sums * np.float32(len(kept) / len(rows))))
            else:
                clusters += [Cluster(rows[part.rows], part.sums) for part in parts]
            if len(parts) == 1 or len(rows) == len(whole):
                settled.update(clusters[-len(parts) :])
            progress.show(types=len(clusters))
            progress.advance()
        # Cells that strayed to a neighbour have now been found twice.
        judge = Judge(replace(self.sample, batches=None), self.criterion, rng)
        joined = join(judge, clusters, lambda a, b, _: judge.may_differ(judge.markers(a, b)))
        unsettled = set(clusters) - settled
        done = [cluster not in unsettled for cluster in joined]
        return self._as_found(joined, np.array(done))

    def _look(self, cells: Expression, rng: np.random.Generator) -> list[Cluster]:
        judge = Judge(cells, self.criterion, rng)
        return divide(judge, summarise(cells, [np.arange(len(cells))]))

    def _as_found(self, clusters: list[Cluster], settled: np.ndarray) -> Found:
        labels = to_labels([cluster.rows for cluster in clusters], len(self.usable))
        sizes = np.bincount(labels + 1, minlength=len(clusters) + 1)[1:]
        # A settled type may have lost some of its cells to a fresh one. Its means stay.
        sums = np.array([c.sums * (n / len(c)) for c, n in zip(clusters, sizes, strict=True)], "f4")
        kept = sizes > 0
        return Found(np.append(np.cumsum(kept) - 1, -1)[labels], sums[kept], settled[kept])

    def _route(self, found: Found, progress: Progress) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[all cells] the nearest type, two measures of misfit to it, and the genes detected."""
        sample, sizes = self.sample, np.array([len(g) for g in to_groups(found.labels)])
        some = thinned(np.arange(len(sample)), _CELLS_FOR_NOISE)
        x, types = (
            replace(sample[some], depth=sample.usual_depth).logged.toarray(),
            to_labels(self.sample_types, len(sample))[some],
        )
        means, shifts = found.sums[:, 0] / sizes[:, None].astype("f4"), np.zeros((1, x.shape[1]))
        batches = np.zeros(len(self.usable), np.int32) if self.batches is None else self.batches
        if sample.batches is not None:
            shifts = batch_shifts(x, types, sample.batches[some], batches.max() + 1)
            x -= shifts[sample.batches[some]]
            means -= np.array([shifts[batches[rows]].mean(0) for rows in to_groups(found.labels)])
        within = within_covariance(x, types, class_means(x, types, len(self.sample_types))[0])
        kernel, bias = fit_discriminant(means, sizes, within)
        spare = -len(means) % 64  # So that rounds share a compiled program.
        kernel, means = np.pad(kernel, [(0, 0), (0, spare)]), np.pad(means, [(0, spare), (0, 0)])
        shared = kernel, np.pad(bias, (0, spare), constant_values=-1e30), means, shifts.astype("f4")
        size, n_cells = 2 * BLOCK, len(self.usable)

        def read() -> Iterator[tuple]:
            for start, block in blocks(self.rows, size):
                yield padded(block, size), padded(batches[start : start + size], size)
                progress.advance(block.shape[0])

        progress.stage("Placing every cell", n_cells)
        place = partial(_place, are_logs=sample.recover)
        placed = streamed(place, read(), Normaliser(total=sample.usual_depth), *shared)
        nearest, misfit, detected = (np.concatenate(x)[:n_cells] for x in zip(*placed, strict=True))
        return np.where(self.usable, nearest, -1), misfit, detected

    def _read(self, looks: Groups, sizes: np.ndarray) -> Iterator[Expression]:
        """As many samples in each pass over the data as memory allows."""
        passes = np.cumsum([sizes[rows].sum() for rows in looks]) // _VALUES_IN_MEMORY
        for together in to_groups(passes):
            rows = np.sort(np.concatenate([looks[i] for i in together]))
            values = take(self.rows, rows)
            for i in together:
                theirs = None if self.batches is None else self.batches[looks[i]]
                yield self.sample.alike(values[np.searchsorted(rows, looks[i])], theirs)


@partial(jax.jit, static_argnames="are_logs")
def _place(
    block: tuple[jax.Array, jax.Array],
    normaliser: Normaliser,
    kernel: jax.Array,
    bias: jax.Array,
    means: jax.Array,
    shifts: jax.Array,
    are_logs: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    values, batches = block
    x = normaliser(jnp.expm1(values) if are_logs else values) - shifts[batches]
    scores = x @ kernel + bias
    nearest = scores.argmax(1)
    next_best = jnp.where(jnp.arange(len(bias)) == nearest[:, None], -jnp.inf, scores).max(1)
    # A cell of an unknown type is far from its nearest, or else hardly nearer than to the next.
    misfit = jnp.square(x - means[nearest]).sum(1), next_best - scores.max(1)
    return nearest, jnp.stack(misfit, 1), jnp.count_nonzero(values, axis=1)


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
