"""Training the network on the shared engine, resumable at any checkpoint."""

from typing import Any

import jax
import optax

from mmidax.batch import AXIS
from mmidax.engine import Checkpoints, Devices, Progress, Run, Trainer
from mmidax.inclust.algorithm import Algorithm
from mmidax.inclust.network import Network, build_objective
from mmidax.inclust.settings import Training
from mmidax.inclust.training_set import TrainingSet, step_inputs

History = list[dict[str, float]]

_CHUNK = 100
"""Steps between looks at the clock and the history."""
_CLUSTERS_PER_SCHEDULE = 30
_MOST_STREAMED_STEPS = 6000


def count_steps(training: Training, n_cells: int, n_clusters: int, streams: bool) -> int:
    """Streaming lengthens a fit that is counted in steps to one pass, within a bound."""
    if training.unit == "epochs":
        return training.length * -(-n_cells // training.batch_size)
    planned = round(training.length * max(1, n_clusters / _CLUSTERS_PER_SCHEDULE))
    one_pass = 2 * n_cells // training.batch_size if streams else 0
    return max(planned, min(one_pass, _MOST_STREAMED_STEPS))


def train(
    training_set: TrainingSet,
    extras: dict[str, Any],
    devices: Devices,
    progress: Progress,
    checkpoints: Checkpoints,
) -> tuple[Network, History]:
    """The network trained on `extras["labels"]`, and each term's mean over every hundred steps."""
    settings, labels, rows = training_set.settings, extras["labels"], training_set.selection.rows
    training, sizes = settings.training, training_set.sizes(labels)
    objective = build_objective(settings, training_set.data.scale, sizes)
    context = devices.broadcast(training_set.context())
    sample = training_set.values, training_set.covariates, training_set.auxiliary[rows], labels
    inputs = devices.replicate(step_inputs(*sample, training.balance))
    n_cells, source = int(training_set.data.present.sum()), training_set.source(labels, devices)
    n_steps = count_steps(training, n_cells, sizes.clusters, streams=n_cells > len(rows))
    rate = training.learning_rate
    schedule = optax.cosine_decay_schedule(rate, n_steps) if training.decay else rate
    algorithm = Algorithm(objective, optax.adam(schedule), context, axis_name=AXIS)
    first, second = jax.random.split(jax.random.key(settings.seed))
    run = Run(algorithm.init(first), 0, second)
    history: History = (checkpoints.latest() or ({}, {}))[1].get("history", [])
    if history:
        run = checkpoints.restore(run)
    progress.stage("Training", n_steps - int(run.step))
    with checkpoints:
        trainer = Trainer(algorithm.step, source, devices)
        while left := n_steps - int(run.step):
            run, metrics = trainer.run(run, inputs, min(_CHUNK, left), progress.advance)
            means = {name: float(values.mean()) for name, values in metrics.items()}
            history.append({"step": int(run.step), **means})
            progress.show(loss=means["loss"])
            if left <= _CHUNK or checkpoints.due():
                checkpoints.save(run, extras, {"history": history})
    return Network(objective, devices.to_host(run.params), context), history
