"""Batches for the engine, from the sample on the devices and from a stream over all cells."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mmidax.batch import Batch, View
from mmidax.data.stream import ShuffledRows
from mmidax.engine import Task
from mmidax.nn import noise


class Resident(NamedTuple):
    """The sample, as the devices hold it. The mappings are by modality."""

    values: Mapping[str, Any]
    """[cells, features]"""
    present: Mapping[str, Any]
    rows: Any
    neighbours: Any
    """[cells, n]"""
    batches: Any = None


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


class Inputs(NamedTuple):
    """The engine's context: what the source needs, and what the loss needs."""

    resident: Resident
    draws: Draws
    loss: Any


def on_inputs(task: Task) -> Task:
    """The same task, taking its own context from `Inputs`."""

    def loss(params: Any, statistics: Any, batch: Batch, inputs: Inputs, key: jax.Array) -> Any:
        return task.loss(params, statistics, batch, inputs.loss, key)

    return task._replace(loss=loss)


@dataclass(frozen=True)
class SampleSource:
    """Draws with replacement from the sample, inside the compiled step."""

    batch_size: int
    with_neighbours: bool = True
    n_batches: int = 0

    def feed(self, first_step: int, n_steps: int, slots: range) -> None:
        return None

    def draw(self, inputs: Inputs, fed: None, slots: jax.Array, key: jax.Array) -> Batch:
        resident, draws = inputs.resident, inputs.draws
        arms = jnp.arange(draws.visible.shape[1])
        chance = noise.uniform(noise.derive(key, slots), 2 + len(arms))
        cells = jnp.searchsorted(draws.cumulative, chance[:, 0] * draws.cumulative[-1])
        labels = jnp.where(chance[:, 1] < draws.anchored[cells], draws.labels[cells], -1)
        picks = (chance[:, 2:] * resident.neighbours.shape[1]).astype(int)
        partners = resident.neighbours[cells[:, None], picks]

        def view(values: jax.Array, present: jax.Array) -> View:
            mask = draws.visible[cells] & present[cells, None]
            if not self.with_neighbours:
                return View(values[cells], mask)
            allowed = draws.visible[partners, arms] & present[partners]
            return View(values[cells], mask, values[jnp.where(allowed, partners, cells[:, None])])

        views = {name: view(x, resident.present[name]) for name, x in resident.values.items()}
        covariates = None
        if self.n_batches:
            covariates = jax.nn.one_hot(resident.batches[cells], self.n_batches)
        rows, importance = resident.rows[cells], draws.importance[cells]
        return Batch(views, rows, slots, labels, covariates, importance)


class Streamed(NamedTuple):
    """Cells from the stream. Leaves are [steps, cells, ...] on the host."""

    values: dict[str, ArrayLike]
    present: dict[str, ArrayLike]
    rows: ArrayLike
    labels: ArrayLike
    batches: ArrayLike | None


@dataclass(frozen=True)
class StreamSource:
    """Fills every `stride`-th slot from the stream, and the others from the sample.

    The sample's cells keep rare types in every batch. A device's share of the batch must be a
    multiple of `stride`.
    """

    sample: SampleSource
    stream: ShuffledRows
    present: Mapping[str, np.ndarray]
    labels: np.ndarray
    stride: int
    batches: np.ndarray | None = None

    @property
    def batch_size(self) -> int:
        return self.sample.batch_size

    def feed(self, first_step: int, n_steps: int, slots: range) -> Streamed:
        n = len(slots) // self.stride
        rows, values = self.stream.read(first_step * n, n_steps * n)
        flat = Streamed(
            {name: block.toarray() for name, block in values.items()},
            {name: present[rows] for name, present in self.present.items()},
            rows.astype(np.int32),
            self.labels[rows],
            None if self.batches is None else self.batches[rows],
        )
        return jax.tree.map(lambda x: x.reshape(n_steps, n, *x.shape[1:]), flat)

    def draw(self, inputs: Inputs, fed: Any, slots: jax.Array, key: jax.Array) -> Batch:
        batch = self.sample.draw(inputs, None, slots, key)

        def fill(drawn: Any, streamed: ArrayLike) -> jax.Array:
            return drawn.at[:: self.stride].set(streamed)

        views = {}
        for name, (values, mask, neighbours) in batch.views.items():
            own = fed.values[name]  # A streamed cell stands in for its own neighbour.
            neighbours = None if neighbours is None else fill(neighbours, own[:, None])
            views[name] = View(
                fill(values, own), fill(mask, fed.present[name][:, None]), neighbours
            )
        covariates = batch.covariates
        if covariates is not None:
            covariates = fill(covariates, jax.nn.one_hot(fed.batches, self.sample.n_batches))
        rows, labels = fill(batch.rows, fed.rows), fill(batch.labels, fed.labels)
        return Batch(views, rows, slots, labels, covariates, fill(batch.importance, 1.0))
