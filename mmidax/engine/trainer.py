"""The training loop: many steps a dispatch, with the host one dispatch ahead of the devices."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from mmidax.batch import AXIS
from mmidax.engine.devices import Devices
from mmidax.engine.local import WIDE_VECTORS
from mmidax.engine.step import Metrics, PyTree, Run, Source, Step, Task, Update, make_step
from mmidax.errors import TrainingError
from mmidax.threads import in_order

# XLA's higher levels of optimisation take longer and give a step that is no faster.
_CPU_OPTIONS = WIDE_VECTORS | {"xla_backend_optimization_level": 1}

_Report = tuple[Metrics, jax.Array]
"""A dispatch's metrics, filled as far as it ran, and whether its last weights are finite."""


class Trainer:
    """Runs an algorithm's step, or tasks, on the source's batches, data-parallel over the devices.

    It compiles once, however the number of steps or the context's values vary between runs.
    """

    def __init__(
        self,
        update: Update | Sequence[Task],
        source: Source,
        devices: Devices,
        steps_per_dispatch: int = 25,
    ) -> None:
        self.source = source
        self.devices = devices
        self.steps_per_dispatch = steps_per_dispatch
        whole, on_cpu = PartitionSpec(), devices.platform == "cpu"
        mapped = jax.shard_map(
            # The inner jit lets the loop and the look at its metrics share one trace.
            partial(_repeat, jax.jit(make_step(update, source)), steps_per_dispatch, on_cpu),
            mesh=devices.mesh,
            in_specs=(whole, whole, PartitionSpec(None, AXIS), whole),
            out_specs=whole,
            check_vma=False,  # As under pmap, so that both differentiate the step alike.
        )
        options = _CPU_OPTIONS if on_cpu else None
        self.dispatch = jax.jit(mapped, donate_argnums=0, compiler_options=options)
        self._copy = jax.jit(partial(jax.tree.map, jnp.copy), out_shardings=devices.everywhere)

    def run(
        self,
        state: Run,
        context: PyTree,
        n_steps: int,
        on_progress: Callable[[int], object] | None = None,
    ) -> tuple[Run, dict[str, np.ndarray]]:
        """Take `n_steps` steps. Return the new state and each metric as an array [n_steps].

        `on_progress` is given the number of steps that have just finished. The caller's `state`
        stays valid: it is copied once, and the copy is donated from dispatch to dispatch. Pass
        large parts of `context` through `Devices.replicate` first, or each run transfers them.
        """
        state = self._copy(self.devices.replicate(state))
        context = self.devices.replicate(context)
        steps, length = range(first := int(state.step), first + n_steps), self.steps_per_dispatch
        spans = [steps[start : start + length] for start in range(0, n_steps, length)]
        history: list[dict[str, np.ndarray]] = []

        def finish(span: range, report: _Report) -> None:
            history.append(_checked_metrics(span, report))
            if on_progress is not None:
                on_progress(len(span))

        running = None
        # A thread reads and transfers each span's data while the one before runs.
        with closing(in_order(self._feed, spans, n_threads=1)) as feeds:
            for span, fed in zip(spans, feeds, strict=True):
                state, report = self.dispatch(state, context, fed, np.int32(len(span)))
                if running is not None:
                    finish(*running)
                running = span, report
        if running is None:
            return state, {}
        finish(*running)
        return state, jax.tree.map(lambda *parts: np.concatenate(parts), *history)

    def trace(self, state: Run, context: PyTree) -> jax.stages.Traced:
        """One dispatch, traced and not run.

        `.lower().compile()` gives its cost (which counts the loop's body once) and its memory;
        `.lower(lowering_platforms=("cuda",))` lowers it for hardware that is not at hand.
        """
        state, context = self.devices.replicate((state, context))
        fed = self._feed(range(self.steps_per_dispatch))
        return self.dispatch.trace(state, context, fed, np.int32(self.steps_per_dispatch))

    def _feed(self, span: range) -> PyTree:
        """A dispatch's data on the devices, padded so that a short one has the usual shape."""
        slots = self.devices.local_slots(self.source.batch_size)
        fed = self.source.feed(span.start, len(span), slots)
        return self.devices.spread(fed, self.steps_per_dispatch)


def _repeat(
    step: Step,
    capacity: int,
    stops_early: bool,
    state: Run,
    context: PyTree,
    fed: PyTree,
    n_steps: jax.Array,
) -> tuple[Run, _Report]:
    """Take `n_steps <= capacity` steps, a number that is not compiled in.

    A GPU's host waits for every turn of a loop of unknown length. So unless the loop `stops_early`,
    it takes `capacity` steps and discards those too many.
    """

    def advance(state: Run, index: jax.Array) -> tuple[Run, Metrics]:
        return step(state, context, jax.tree.map(lambda x: x[index], fed))

    def body(index: jax.Array, carry: tuple[Run, jax.Array]) -> tuple[Run, jax.Array]:
        state, metrics = advance(carry[0], index)
        if not stops_early:
            state = jax.tree.map(partial(jnp.where, index < n_steps), state, carry[0])
        return state, carry[1].at[index].set(ravel_pytree(metrics)[0])  # One kernel for them all.

    _, shapes = jax.eval_shape(advance, state, n_steps)
    row, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))
    first = state, jnp.tile(row, (capacity, 1))
    state, log = jax.lax.fori_loop(0, n_steps if stops_early else capacity, body, first)
    finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(state.params)]).all()
    return state, (jax.vmap(unravel)(log), finite)


def _checked_metrics(span: range, report: _Report) -> dict[str, np.ndarray]:
    """Wait for a dispatch, and stop training if it diverged."""
    logs, weights_finite = jax.device_get(report)
    metrics = {name: np.asarray(values)[: len(span)] for name, values in logs.items()}
    finite = np.isfinite(metrics["loss"])
    remedy = "Lower the learning rate, or check the input for extreme values."
    if not finite.all():
        step = span[finite.argmin()] + 1
        raise TrainingError(f"The loss is not finite at step {step}. {remedy}")
    # The last update can spoil the weights before any loss shows it; they must not be saved.
    if not weights_finite:
        raise TrainingError(f"The weights are not finite after step {span.stop}. {remedy}")
    return metrics
