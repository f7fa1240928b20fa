"""Batches, from the sample on the devices and from a stream over all cells."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.batch import Batch, View
from mmidax.data.stream import ShuffledRows
from mmidax.engine.devices import Devices
from mmidax.nn import noise


class CellArrays(NamedTuple):
    """Every leaf has the cells on its first axis. The mappings are by modality."""

    values: Mapping[str, Any]
    """[cells, features]"""
    present: Mapping[str, Any]
    rows: Any
    neighbours: Any = None
    """[cells, n] places among these cells."""
    batches: Any = None
    """[cells] codes, which a batch gives as one-hot covariates."""
    covariates: Any = None
    """[cells, covariates] in place of `batches`."""


class Draws(NamedTuple):
    """How a stage draws from the sample. It changes without recompiling."""

    cumulative: Any
    """[cells] the running sum of each cell's chance to be drawn."""
    visible: Any
    """[cells, arms]"""
    labels: Any
    anchored: Any
    """[cells] the chance that a cell comes with its label."""
    importance: Any
    """[cells] as in a `Batch`."""
    streamed: Any = True
    """False leaves a stream's cells out, so that stages with and without them share a program."""


class StepInputs(NamedTuple):
    """What a source draws from."""

    resident: CellArrays
    draws: Draws


@dataclass(frozen=True)
class SampleSource:
    """Draws with replacement from the sample, inside the compiled step."""

    batch_size: int
    with_neighbours: bool = True
    n_batches: int = 0

    def feed(self, first_step: int, n_steps: int, slots: range) -> None:
        return None

    def draw(self, inputs: StepInputs, fed: None, slots: jax.Array, key: jax.Array) -> Batch:
        sample, draws = inputs.resident, inputs.draws
        arms = jnp.arange(draws.visible.shape[1])
        chance = noise.uniform(noise.derive(key, slots), 2 + len(arms))
        places = chance[:, 0] * draws.cumulative[-1]
        cells = jax.lax.platform_dependent(
            draws.cumulative,
            places,
            cpu=jnp.searchsorted,
            default=partial(jnp.searchsorted, method="scan_unrolled"),  # One kernel, not a loop.
        )
        labels = jnp.where(chance[:, 1] < draws.anchored[cells], draws.labels[cells], -1)

        def view(values: jax.Array, present: jax.Array) -> View:
            mask = draws.visible[cells] & present[cells, None]
            if not self.with_neighbours:
                return View(values[cells].astype(float), mask)
            picks = (chance[:, 2:] * sample.neighbours.shape[1]).astype(int)
            partners = sample.neighbours[cells[:, None], picks]
            allowed = draws.visible[partners, arms] & present[partners]
            partners = jnp.where(allowed, partners, cells[:, None])
            return View(values[cells].astype(float), mask, values[partners].astype(float))

        views = {name: view(x, sample.present[name]) for name, x in sample.values.items()}
        rows, covariates = sample.rows[cells], self.covariates(sample, cells)
        return Batch(views, rows, slots, labels, covariates, draws.importance[cells])

    def covariates(self, cells: CellArrays, chosen: Any = slice(None)) -> jax.Array | None:
        if self.n_batches:
            return jax.nn.one_hot(cells.batches[chosen], self.n_batches)
        return None if cells.covariates is None else cells.covariates[chosen]


@dataclass(frozen=True)
class StreamSource:
    """Fills every `stride`-th slot from the stream, and the others from the sample.

    The sample's cells keep rare types in every batch. A device's share of the batch must be a
    multiple of `stride`.
    """

    sample: SampleSource
    stream: ShuffledRows
    cells: CellArrays
    """All the cells on the host, dense or sparse, without the values that `stream` reads."""
    labels: np.ndarray
    stride: int = 2

    @property
    def batch_size(self) -> int:
        return self.sample.batch_size

    def feed(self, first_step: int, n_steps: int, slots: range) -> tuple[CellArrays, np.ndarray]:
        n = len(slots) // self.stride
        rows, values = self.stream.read(first_step * n, n_steps * n)
        cells, labels = jax.tree.map(lambda x: x[rows], (self.cells, self.labels))

        def by_step(x: Any) -> Any:
            if 0 in x.shape:  # An array without columns cannot be dealt to the devices.
                return None
            return (x.toarray() if sparse.issparse(x) else x).reshape(n_steps, n, *x.shape[1:])

        return jax.tree.map(by_step, (cells._replace(values={**cells.values, **values}), labels))

    def draw(self, inputs: StepInputs, fed: Any, slots: jax.Array, key: jax.Array) -> Batch:
        def fill(drawn: Any, own: Any) -> jax.Array:
            if drawn is None or own is None:
                return drawn
            chosen = jnp.where(inputs.draws.streamed, own, drawn[:: self.stride])
            return drawn.at[:: self.stride].set(chosen.astype(drawn.dtype))

        cells, labels = fed
        views = {  # A streamed cell stands in for its own neighbour.
            name: View(x, cells.present[name][:, None], None if x is None else x[:, None])
            for name, x in cells.values.items()
        }
        streamed = views, cells.rows, None, labels, self.sample.covariates(cells), 1.0
        batch = self.sample.draw(inputs, None, slots, key)
        return Batch(*jax.tree.map(fill, tuple(batch), streamed, is_leaf=lambda x: x is None))


def even_batch(size: int, devices: Devices, streams: bool) -> int:
    """A batch size that the devices can share, and then halve with a stream if there is one."""
    return 2 * devices.round_batch(-(-size // 2)) if streams else devices.round_batch(size)
