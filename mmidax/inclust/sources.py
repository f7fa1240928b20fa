"""Batches for the engine, from the sample on the devices and from a stream over all cells."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.batch import Batch, View
from mmidax.data.stream import ShuffledRows
from mmidax.inclust.objective import AUXILIARY, VIEW, Context
from mmidax.nn import noise


class Table(NamedTuple):
    """Cells as the loss takes them. Every leaf has the cells on its first axis."""

    values: Any
    covariates: Any
    auxiliary: Any
    labels: Any
    rows: Any


class Inputs(NamedTuple):
    """The engine's context."""

    sample: Table
    cumulative: Any
    """[cells] the running sum of each sampled cell's chance to be drawn."""
    loss: Context


@dataclass(frozen=True)
class Stream:
    """All the cells, read from wherever they are kept."""

    shuffled: ShuffledRows
    covariates: sparse.csr_array
    auxiliary: np.ndarray
    labels: np.ndarray

    def read(self, position: int, n: int) -> Table:
        rows, values = self.shuffled.read(position, n)
        covariates, auxiliary = self.covariates[rows].toarray(), self.auxiliary[rows]
        labels = self.labels[rows]
        return Table(values[VIEW].toarray(), covariates, auxiliary, labels, rows.astype(np.int32))


@dataclass(frozen=True)
class CellSource:
    """Draws from the sample with replacement. A stream, if there is one, fills every second slot.

    The sample keeps rare labels and the start's clusters in every batch. With a stream, a device's
    share of the batch must be even.
    """

    batch_size: int
    stream: Stream | None = None

    def feed(self, first_step: int, n_steps: int, slots: range) -> Table | None:
        if self.stream is None:
            return None
        n = len(slots) // 2
        flat = self.stream.read(first_step * n, n_steps * n)
        # An array without columns cannot be dealt to the devices.
        return Table(*(x.reshape(n_steps, n, *x.shape[1:]) if x.size else None for x in flat))

    def draw(self, inputs: Inputs, fed: Table | None, slots: jax.Array, key: jax.Array) -> Batch:
        chance = noise.uniform(noise.derive(key, slots), 1)[:, 0]
        drawn = jnp.searchsorted(inputs.cumulative, chance * inputs.cumulative[-1])
        cells = Table(*(x[drawn] for x in inputs.sample))
        if fed is not None:
            pairs = zip(cells, fed, strict=True)
            cells = Table(*(x if new is None else x.at[::2].set(new) for x, new in pairs))
        mask = jnp.ones((len(slots), 1), bool)
        views = {VIEW: View(cells.values, mask), AUXILIARY: View(cells.auxiliary, mask)}
        return Batch(views, cells.rows, slots, cells.labels, cells.covariates)
