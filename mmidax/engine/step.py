"""One training step, as a pure function over the named device axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax

from mmidax.batch import AXIS, Batch

PyTree: TypeAlias = Any
Metrics: TypeAlias = dict[str, jax.Array]

LossFn: TypeAlias = Callable[
    [dict[str, PyTree], PyTree, Batch, PyTree, jax.Array],
    tuple[jax.Array, tuple[PyTree, Metrics]],
]
"""`(params, statistics, batch, context, key) -> (loss, (statistics, metrics))`.

`batch` is this device's share, but all three results must be those of the global batch: the
function sums over `AXIS` itself. `key` is the same on every device, so noise for a cell must be
derived from `batch.slots`.
"""


class TrainState(NamedTuple):
    """Everything that training carries from step to step. It is the same on every device."""

    params: dict[str, PyTree]
    """Weights, by group. A group that no task names stays as it is."""
    statistics: PyTree
    """What the losses update without a gradient, such as batch-norm averages."""
    optimiser: dict[str, PyTree]
    """Each task's optimiser state, by group."""
    step: jax.Array
    """The number of steps taken, which is also the position in the data."""
    key: jax.Array
    """Never changes; each step folds its own number into it."""


class Task(NamedTuple):
    """Lower `loss` by changing `params[group]`."""

    group: str
    loss: LossFn
    optimiser: optax.GradientTransformation


class Source(Protocol):
    """Where batches come from: `feed` runs on the host, `draw` inside the compiled step."""

    @property
    def batch_size(self) -> int:
        """Cells in the global batch; a multiple of the devices (see `Devices.round_batch`)."""

    def feed(self, first_step: int, n_steps: int, slots: range, /) -> PyTree | None:
        """Host arrays [n_steps, len(slots), ...], or None for data held on the device.

        A step's arrays depend on its number alone, so a run resumes at the right position.
        Calls come from one background thread, in order of step.
        """

    def draw(self, context: PyTree, fed: PyTree, slots: jax.Array, key: jax.Array, /) -> Batch:
        """This device's batch, from its `slots` [cells] and its share `fed` [cells, ...]."""


Step: TypeAlias = Callable[[TrainState, PyTree, PyTree], tuple[TrainState, Metrics]]


def init_state(
    params: dict[str, PyTree], statistics: PyTree, tasks: Sequence[Task], key: jax.Array
) -> TrainState:
    """The state before the first step."""

    @jax.jit  # One compilation rather than one for each shape of weight.
    def init_optimisers(params: dict[str, PyTree]) -> dict[str, PyTree]:
        return {task.group: task.optimiser.init(params[task.group]) for task in tasks}

    return TrainState(params, statistics, init_optimisers(params), jnp.int32(0), key)


def make_step(tasks: Sequence[Task], source: Source) -> Step:
    """Build `step(state, context, fed) -> (state, metrics)`, to be mapped over `AXIS`.

    Tasks run in order on one batch, each seeing the updates of those before it. `metrics` holds
    the tasks' own metrics, the sum of their losses as `loss` and, if there are several tasks,
    each one's as `<group>_loss`.
    """

    def step(state: TrainState, context: PyTree, fed: PyTree) -> tuple[TrainState, Metrics]:
        keys = jax.random.split(jax.random.fold_in(state.key, state.step), 1 + len(tasks))
        batch = source.draw(context, fed, _device_slots(source.batch_size), keys[0])
        metrics: Metrics = {}
        total = jnp.zeros(())
        for task, key in zip(tasks, keys[1:], strict=True):
            state, loss, task_metrics = _run_task(task, state, batch, context, key)
            total += loss
            metrics |= task_metrics
            if len(tasks) > 1:
                metrics[f"{task.group}_loss"] = loss
        return state._replace(step=state.step + 1), metrics | {"loss": total}

    return step


def _device_slots(batch_size: int) -> jax.Array:
    n_devices = jax.lax.axis_size(AXIS)
    share, remainder = divmod(batch_size, n_devices)
    if remainder:
        raise ValueError(
            f"{n_devices} devices cannot share a batch of {batch_size}; use Devices.round_batch."
        )
    return jax.lax.axis_index(AXIS) * share + jnp.arange(share)


def _run_task(
    task: Task, state: TrainState, batch: Batch, context: PyTree, key: jax.Array
) -> tuple[TrainState, jax.Array, Metrics]:
    def loss_of_group(weights: PyTree) -> tuple[jax.Array, tuple[PyTree, Metrics]]:
        params = {**state.params, task.group: weights}
        return task.loss(params, state.statistics, batch, context, key)

    weights = state.params[task.group]
    (loss, (statistics, metrics)), grads = jax.value_and_grad(loss_of_group, has_aux=True)(weights)
    # Every device differentiates its own copy of the global loss, and psum's transpose adds the
    # copies up. The mean over devices is therefore the gradient of one copy.
    grads = jax.lax.pmean(grads, AXIS)
    updates, moments = task.optimiser.update(grads, state.optimiser[task.group], weights)
    state = state._replace(
        params={**state.params, task.group: optax.apply_updates(weights, updates)},
        statistics=statistics,
        optimiser={**state.optimiser, task.group: moments},
    )
    return state, loss, metrics
