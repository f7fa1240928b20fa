"""Training the network on the shared engine, resumable at any checkpoint."""

from typing import Any

import jax
import numpy as np
import optax

from mmidax.batch import AXIS, Batch
from mmidax.engine import Checkpoints, Devices, Progress, Task, Trainer, init_state
from mmidax.engine.batches import Inputs
from mmidax.inclust.network import Network, build_objective
from mmidax.inclust.objective import Objective, init, loss
from mmidax.inclust.settings import Training
from mmidax.inclust.training_set import TrainingSet, engine_inputs
from mmidax.nn.layers import Tree

GROUP = "vae"
History = list[dict[str, float]]

_CHUNK = 100
"""Steps between looks at the clock and the history."""
_CLUSTERS_PER_SCHEDULE = 30
_MOST_STREAMED_STEPS = 6000


def task(objective: Objective, optimiser: optax.GradientTransformation) -> Task:
    """The loss in the engine's terms, for a context of `Inputs`."""

    def of_inputs(params: Tree, statistics: Any, batch: Batch, inputs: Inputs, key: Any) -> Any:
        total, terms = loss(
            params[GROUP], batch, inputs.loss, key, objective=objective, axis_name=AXIS
        )
        return total, (statistics, terms)

    return Task(GROUP, of_inputs, optimiser)


def count_steps(training: Training, n_cells: int, n_clusters: int, streams: bool) -> int:
    """Streaming lengthens a fit that is counted in steps to one pass, within a bound."""
    if training.unit == "epochs":
        return training.length * -(-n_cells // training.batch_size)
    planned = round(training.length * max(1, n_clusters / _CLUSTERS_PER_SCHEDULE))
    one_pass = 2 * n_cells // training.batch_size if streams else 0
    return max(planned, min(one_pass, _MOST_STREAMED_STEPS))


def chances(labels: np.ndarray, balance: float) -> np.ndarray:
    """[cells] the running sum of the chances, where cells without a label count as one group."""
    groups = np.maximum(labels, -1) + 1
    return np.cumsum(np.bincount(groups)[groups] ** -float(balance)).astype(np.float32)


def train(
    training_set: TrainingSet,
    extras: dict[str, Any],
    devices: Devices,
    progress: Progress,
    checkpoints: Checkpoints,
) -> tuple[Network, History]:
    """The network trained on `extras["labels"]`, and each term's mean over every hundred steps."""
    settings, labels = training_set.settings, extras["labels"]
    training, sizes = settings.training, training_set.sizes(labels)
    objective = build_objective(settings, training_set.data.scale, sizes)
    context = devices.broadcast(training_set.context())
    sample = training_set.sample._replace(labels=labels)
    inputs = devices.replicate(engine_inputs(sample, chances(labels, training.balance), context))
    n_steps = count_steps(
        training, training_set.n_cells, sizes.clusters, training_set.n_cells > len(labels)
    )
    rate = training.learning_rate
    schedule = optax.cosine_decay_schedule(rate, n_steps) if training.decay else rate
    tasks = [task(objective, optax.adam(schedule))]
    first, second = jax.random.split(jax.random.key(settings.seed))
    state = init_state({GROUP: init(first, objective.vae)}, {}, tasks, second)
    history: History = (checkpoints.latest() or ({}, {}))[1].get("history", [])
    if history:
        state = checkpoints.restore(state)
    progress.stage("Training", n_steps - int(state.step))
    with training_set.source(labels, devices) as source, checkpoints:
        trainer = Trainer(tasks, source, devices)
        while left := n_steps - int(state.step):
            state, metrics = trainer.run(state, inputs, min(_CHUNK, left), progress.advance)
            means = {name: float(values.mean()) for name, values in metrics.items()}
            history.append({"step": int(state.step), **means})
            progress.show(loss=means["loss"])
            if left <= _CHUNK or checkpoints.due():
                checkpoints.save(state, extras, {"history": history})
    return Network(objective, devices.to_host(state.params[GROUP]), context), history
