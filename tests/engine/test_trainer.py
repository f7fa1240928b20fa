import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mmidax.batch import AXIS
from mmidax.engine import Devices, Task, Trainer, init_state, make_step
from mmidax.errors import InputError, TrainingError


def assert_close(actual, expected):
    chex.assert_trees_all_close(*Devices.to_host((actual, expected)), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def trainer(toy):
    return Trainer(toy.TASKS, toy.Fed(), Devices.use(), steps_per_dispatch=4)


@pytest.mark.parametrize("how", ["pmap", 1, 4])
def test_a_step_follows_the_gradient_of_the_whole_batch(toy, how):
    key = jax.random.key(5)

    def loss(params, statistics, batch, context, _):
        return toy.loss(params, statistics, batch, context, key)

    tasks, source = [Task("model", loss, optax.sgd(1.0))], toy.Fed()
    state = toy.start(tasks)
    fed = jax.tree.map(lambda x: x[0], source.feed(0, 1, range(16)))
    whole = toy.as_batch(fed["values"], fed["rows"], jnp.arange(16))
    (value, (statistics, _)), gradient = jax.jit(
        jax.value_and_grad(
            lambda p: toy.loss(p, state.statistics, whole, toy.CONTEXT, key, lambda x: x.mean(0)),
            has_aux=True,
        )
    )(state.params)

    if how == "pmap":
        step = jax.pmap(make_step(tasks, source), AXIS, in_axes=(None, None, 0), out_axes=None)
        shares = jax.tree.map(lambda x: x.reshape(4, 4, *x.shape[1:]), fed)
        after, metrics = step(state, toy.CONTEXT, shares)
    else:
        after, metrics = Trainer(tasks, source, Devices.use(how)).run(state, toy.CONTEXT, 1)

    assert_close(jax.tree.map(np.subtract, state.params, after.params), gradient)
    assert_close(after.statistics, statistics)
    assert_close(metrics["loss"].squeeze(), value)


def test_data_on_the_device_trains_alike_on_one_device_and_three(toy):
    source = toy.CellArrays(Devices.use(3).round_batch(16))
    assert source.batch_size == 18
    context = toy.CONTEXT | {"data": toy.DATA}
    (one, metrics), (three, _) = (
        Trainer(toy.TASKS, source, Devices.use(n)).run(toy.start(), context, 80) for n in (1, 3)
    )
    assert_close(one.params, three.params)
    assert metrics["error"][-10:].mean() < 0.8 * metrics["error"][:10].mean()


def test_how_a_run_is_cut_up_does_not_change_it(toy, trainer):
    first, counts = toy.start(), []
    whole, metrics = trainer.run(first, toy.CONTEXT, 11, counts.append)
    state, losses = first, []
    for n_steps in (1, 0, 7, 3):
        state, part = trainer.run(state, toy.CONTEXT, n_steps)
        losses.extend(part.get("loss", []))
    chex.assert_trees_all_equal(state.params, whole.params)
    np.testing.assert_array_equal(losses, metrics["loss"])
    assert counts == [4, 4, 3]
    assert state.step == 11


def test_an_accelerators_loop_of_fixed_length_takes_the_same_steps(toy, trainer, monkeypatch):
    monkeypatch.setattr(Devices, "platform", "gpu")
    fixed = Trainer(toy.TASKS, toy.Fed(), Devices.use(), steps_per_dispatch=4)
    known = '"known_trip_count":{"n":"4"}'
    for each, is_fixed in [(fixed, True), (trainer, False)]:
        program = each.trace(toy.start(), toy.CONTEXT).lower().compile().as_text()
        assert (known in program) == is_fixed
    (ours, a), (expected, b) = (each.run(toy.start(), toy.CONTEXT, 6) for each in (fixed, trainer))
    assert_close((ours._replace(key=None), a), (expected._replace(key=None), b))


def test_the_callers_state_outlives_a_run(toy, trainer):
    state, _ = trainer.run(toy.start(), toy.CONTEXT, 1)
    before = Devices.to_host(state.params)
    trainer.run(state, toy.CONTEXT, 9)
    chex.assert_trees_all_equal(Devices.to_host(state.params), before)


@pytest.mark.parametrize("n_devices", [1, 4])
def test_one_trace_and_one_compilation_serve_every_run(toy, n_devices, caplog):
    traces = []

    def loss(*arguments):
        traces.append(None)
        return toy.loss(*arguments)

    trainer = Trainer([toy.TASKS[0]._replace(loss=loss)], toy.Fed(), Devices.use(n_devices))
    state = toy.start()
    with jax.log_compiles():
        for n_steps, weight in [(30, 1.0), (3, np.float32(2)), (26, jnp.asarray(0.0))]:
            state, metrics = trainer.run(state, {"weight": weight}, n_steps)
    assert len(traces) == 1
    assert sum("Compiling" in line and "repeat" in line for line in caplog.messages) == 1
    assert (metrics["loss"] < metrics["error"]).all()  # The last weight, zero, took effect.


def test_later_tasks_see_earlier_updates_and_change_only_their_group(toy):
    def chase(params, statistics, batch, context, key):
        return (params["a"] - params["b"]) ** 2 / 2, (statistics + 1, {})

    tasks = [Task("a", chase, optax.sgd(0.5)), Task("b", chase, optax.sgd(0.25))]
    state = init_state({"a": 0.0, "b": 8.0, "frozen": 1.0}, 0, tasks, jax.random.key(0))
    state, metrics = Trainer(tasks, toy.Fed(), Devices.use()).run(state, None, 1)
    assert Devices.to_host(state.params) == {"a": 4, "b": 7, "frozen": 1}
    assert metrics == {"a_loss": 32, "b_loss": 8, "loss": 40}
    assert state.statistics == 2


@pytest.mark.parametrize(
    ("n_steps", "message"),
    [(50, "loss is not finite at step 7"), (6, "weights are not finite after step 6")],
)
def test_divergence_names_its_step(toy, n_steps, message):
    def loss(params, count, batch, context, key):
        # At the sixth step the root is zero, and its slope infinite.
        return jnp.sqrt(params["a"] ** 2 * (count - 5.0) ** 2), (count + 1, {})

    tasks = [Task("a", loss, optax.sgd(0.01))]
    state = init_state({"a": 1.0}, 0, tasks, jax.random.key(0))
    with pytest.raises(TrainingError, match=message):
        Trainer(tasks, toy.Fed(), Devices.use(1), steps_per_dispatch=4).run(state, None, n_steps)


def test_a_failed_read_reaches_the_caller(toy):
    class Broken(toy.Fed):
        def feed(self, first_step, n_steps, slots):
            raise InputError("truncated")

    with pytest.raises(InputError, match="truncated"):
        Trainer(toy.TASKS, Broken(), Devices.use()).run(toy.start(), toy.CONTEXT, 100)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_dispatch_lowers_for_accelerators(toy, trainer, platform):
    text = trainer.trace(toy.start(), toy.CONTEXT).lower(lowering_platforms=(platform,)).as_text()
    assert "all_reduce" in text
    assert "jax.buffer_donor" in text or "tf.aliasing_output" in text


@pytest.mark.parametrize("n", [0, 5])
def test_devices_that_are_not_there_are_refused(n):
    with pytest.raises(InputError, match="JAX finds 4"):
        Devices.use(n)
