"""One training step, as a pure function: draw a batch, and descend the gradient."""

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

Update: TypeAlias = Callable[[Any, Batch, jax.Array], tuple[Any, Metrics]]
"""An algorithm's `step(state, batch, key)`, over `AXIS`. Its state has `params`."""


class Run(NamedTuple):
    """An algorithm's state, and how far it has come. It is the same on every device."""

    state: Any
    step: Any
    """The number of steps taken, which is also the position in the data."""
    key: jax.Array
    """Never changes; each step folds its own number into it."""

    @property
    def params(self) -> PyTree:
        return self.state.params

    @property
    def statistics(self) -> PyTree:
        return self.state.statistics


class TrainState(NamedTuple):
    """The state of tasks. The mappings are by group, and one that no task names stays as it is."""

    params: dict[str, PyTree]
    statistics: PyTree
    """What the losses update without a gradient, such as batch-norm averages."""
    optimiser: dict[str, PyTree]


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
        Calls come one at a time, in order of step, and may come from another thread.
        """

    def draw(self, context: PyTree, fed: PyTree, slots: jax.Array, key: jax.Array, /) -> Batch:
        """This device's batch, from its `slots` [cells] and its share `fed` [cells, ...]."""


Step: TypeAlias = Callable[[Run, PyTree, PyTree], tuple[Run, Metrics]]


def init_state(
    params: dict[str, PyTree], statistics: PyTree, tasks: Sequence[Task], key: jax.Array
) -> Run:
    """A run of `tasks` before its first step."""
    moments = {task.group: jax.jit(task.optimiser.init)(params[task.group]) for task in tasks}
    return Run(TrainState(params, statistics, moments), jnp.int32(0), key)


def descend(
    loss: Callable[[PyTree], tuple[jax.Array, Any]],
    params: PyTree,
    optimiser: optax.GradientTransformation,
    moments: optax.OptState,
    axis_name: str | None = None,
) -> tuple[PyTree, optax.OptState, tuple[jax.Array, Any]]:
    """One update against the gradient of `loss(params) -> (global loss, anything)`.

    Returns the new parameters, the optimiser's new state, and the result of `loss`.
    """

    def mean(tree: PyTree) -> PyTree:
        alone = axis_name is None or jax.lax.axis_size(axis_name) == 1  # A CPU would copy it.
        return tree if alone else jax.lax.pmean(tree, axis_name)

    result, grads = jax.value_and_grad(loss, has_aux=True)(params)
    # Every device differentiates its own copy of the global loss, and psum's transpose adds the
    # copies up. The mean over devices is therefore the gradient of one copy.
    grads = mean(grads)
    for_line_search = {"value": result[0], "grad": grads, "value_fn": lambda p: loss(mean(p))[0]}
    update = optax.with_extra_args_support(optimiser).update
    updates, moments = update(grads, moments, params, **for_line_search)
    return optax.apply_updates(params, updates), moments, result


def strongly_typed(state: PyTree) -> PyTree:
    """Python's numbers as arrays of a fixed type, so that no second step is compiled anew."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)


def batch_slots(n_cells: int, axis_name: str | None = None) -> jax.Array:
    """The places in the global batch of this device's `n_cells` cells."""
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    return device * n_cells + jnp.arange(n_cells)


def make_step(update: Update | Sequence[Task], source: Source) -> Step:
    """Build `step(run, context, fed) -> (run, metrics)`, to be mapped over `AXIS`.

    It draws a batch, and hands it to an algorithm's step or to each task in turn. A task sees the
    updates of those before it. The metrics are then the tasks' own, the sum of their losses as
    `loss` and, if there are several, each one's as `<group>_loss`.
    """

    def step(run: Run, context: PyTree, fed: PyTree) -> tuple[Run, Metrics]:
        share, remainder = divmod(source.batch_size, n_devices := jax.lax.axis_size(AXIS))
        if remainder:
            raise ValueError(
                f"{n_devices} devices cannot share a batch of {source.batch_size}; "
                "use Devices.round_batch."
            )
        n_keys = 2 if callable(update) else 1 + len(update)
        keys = jax.random.split(jax.random.fold_in(run.key, run.step), n_keys)
        batch = source.draw(context, fed, batch_slots(share, AXIS), keys[0])
        if callable(update):
            state, metrics = update(run.state, batch, keys[1])
        else:
            state, metrics = _in_turn(update, run.state, batch, context, keys[1:])
        return Run(state, run.step + 1, run.key), metrics

    return step


def _in_turn(
    tasks: Sequence[Task], state: TrainState, batch: Batch, context: PyTree, keys: jax.Array
) -> tuple[TrainState, Metrics]:
    params, statistics, moments = dict(state.params), state.statistics, dict(state.optimiser)
    metrics: Metrics = {}
    losses = {}

    def of_group(group: str, loss: LossFn, key: jax.Array) -> Callable[[PyTree], Any]:
        return lambda weights: loss(params | {group: weights}, statistics, batch, context, key)

    for (group, loss, optimiser), key in zip(tasks, keys, strict=True):
        params[group], moments[group], (losses[f"{group}_loss"], (statistics, own)) = descend(
            of_group(group, loss, key), params[group], optimiser, moments[group], AXIS
        )
        metrics |= own
    metrics |= losses if len(tasks) > 1 else {}
    metrics["loss"] = sum(losses.values(), jnp.zeros(()))
    return TrainState(params, statistics, moments), metrics
