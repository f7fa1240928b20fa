"""Training the arms: coupling, pruning and refining, resumable at any checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mmidax.batch import AXIS
from mmidax.engine import Checkpoints, Progress, Run, Trainer
from mmidax.engine.batches import StepInputs
from mmidax.mmidas.algorithm import Algorithm
from mmidax.mmidas.network import Network
from mmidax.mmidas.objective import Augmenter, Context
from mmidax.mmidas.parts import Parts
from mmidax.mmidas.pruning import prune
from mmidax.mmidas.settings import Settings
from mmidax.mmidas.training_set import TrainingSet

_CHUNK = 100
"""Steps between looks at the clock, the learning rate and the history."""
_SET_BY_THE_START, _SLOWER = {"profiles", "dictionary", "mixing"}, 0.15
"""These weights begin near their best. At the full rate they would learn the cells' noise."""
_MOST_ROUNDS = 4
"""Of pruning after a start, which leaves few categories to drop."""
_STAGE_NAMES = {"coupling": "Training", "pruning": "Dropping weak types", "refining": "Refining"}


@dataclass
class Record:
    """Where training stands, and what it has seen. It is saved as JSON."""

    active: list[bool]
    stage: str = "coupling"
    steps_taken: int = 0
    """In this stage or round of pruning."""
    history: list[dict[str, Any]] = field(default_factory=list)
    path: list[dict[str, float]] = field(default_factory=list)
    """One entry for each check of the consensus."""
    consensus: list[float] = field(default_factory=list)
    """Each category's, at the last check."""
    n_checked: list[int] = field(default_factory=list)


@dataclass
class Stages:
    """Takes a network through the stages that its `record` has yet to finish."""

    network: Network
    training_set: TrainingSet
    augmenters: Mapping[str, Augmenter | None]
    settings: Settings
    record: Record
    progress: Progress
    checkpoints: Checkpoints
    extras: dict[str, Any]
    parts: Parts

    def __post_init__(self) -> None:
        v, loss, parts = self.network.variables, self.settings.loss, self.parts
        context = Context(jnp.asarray(v.active), loss.weights(), v.normalisers, self.augmenters)
        context = context._replace(variance_floor=loss.variance_floor, shifts=v.shifts)
        optimiser = _adjustable(parts.optimiser, self.network, self.settings)
        own = parts.distance, parts.extra_loss, AXIS, parts.state_prior
        self.algorithm = Algorithm(self.network.modalities, optimiser, context, *own)
        self.devices = self.training_set.devices
        self._trainer = Trainer(self.algorithm.step, self.training_set.source, self.devices)

    def run(self, resuming: bool) -> Network:
        variables, record = self.network.variables, self.record
        key = jax.random.fold_in(jax.random.key(self.settings.seed), 1)
        run = Run(self.algorithm.init_from(variables.params, variables.statistics), 0, key)
        if resuming:
            run = self.checkpoints.restore(run)
        if record.stage == "coupling":
            run = self._train(run, self.training_set.coupling_steps())
            record.stage = "pruning" if self._drop_categories(run) else "refining"
        while record.stage == "pruning":
            run = self._train(run, self.training_set.steps(self.settings.training.pruning_round))
            record.stage = "pruning" if self._drop_categories(run) else "refining"
        if record.stage == "refining":
            run = self._train(run, self.training_set.refining_steps())
            record.stage = "done"
            self._save(run)
        return self._network_of(run)

    def _train(self, run: Run, n_steps: int) -> Run:
        record, refining = self.record, self.record.stage == "refining"
        active = np.array(record.active)
        draws = self.training_set.draws(active, refining)
        inputs = self.devices.replicate(StepInputs(self.training_set.resident, draws))
        context = run.state.context._replace(active=active)
        run = run._replace(state=run.state._replace(context=context))
        n_left = n_steps - record.steps_taken
        self.progress.stage(_STAGE_NAMES[record.stage], n_left, types=active.sum())
        while record.steps_taken < n_steps:
            if refining:
                left = 1 - record.steps_taken / n_steps
                run = _with_learning_rate(run, self.settings.training.learning_rate * left**2)
            n = min(_CHUNK, n_steps - record.steps_taken)
            run, metrics = self._trainer.run(run, inputs, n, self.progress.advance)
            means = {name: float(values.mean()) for name, values in metrics.items()}
            record.history.append({"step": int(run.step), "stage": record.stage, **means})
            record.steps_taken += n
            self.progress.show(agreement_in_training=means["view_consensus"])
            if self.checkpoints.due():
                self._save(run)
        record.steps_taken = 0
        return run

    def _drop_categories(self, run: Run) -> bool:
        """Check the consensus on hidden cells, and say whether any category fell short."""
        sample, hidden, record = self.training_set.sample, self.training_set.hidden, self.record
        before = np.array(record.active)
        settled = self.settings.start.enabled and len(record.path) >= _MOST_ROUNDS
        protected = np.arange(len(before)) <= self.training_set.given.max()
        protected |= settled or bool(self.settings.n_types)
        cells = ~self.training_set.start.held_out
        ranked = self._network_of(run).ranked_choices(sample.values, sample.batches)[:, :, cells]
        present = np.stack([sample.present[name][cells] for name in self.network.modalities])
        decided = prune(ranked, present, hidden[cells].T, before, protected, self.settings.pruning)
        active, found = self.devices.broadcast(decided)
        scores = found.by_category[before & ~np.isnan(found.by_category)]
        record.active, record.consensus = active.tolist(), found.by_category.tolist()
        record.n_checked = found.n_cells.tolist()
        record.path.append(
            {
                "step": int(run.step),
                "n_types": int(before.sum()),
                "min_consensus": float(scores.min()) if len(scores) else np.nan,
                "mean_consensus": float(scores.mean()) if len(scores) else np.nan,
            }
        )
        return bool((active != before).any())

    def _network_of(self, run: Run) -> Network:
        params, statistics = self.devices.to_host((run.params, run.statistics))
        effects = {
            name: params[name]["decoder"]["covariate_profiles"][0]
            for name, modality in self.network.modalities.items()
            if modality.arm.has_programmes and modality.n_covariates
        }
        variables = self.network.variables._replace(
            params=params,
            statistics=statistics,
            active=np.array(self.record.active),
            effects=effects,
        )
        return replace(self.network, variables=variables)

    def _save(self, run: Run) -> None:
        self.checkpoints.save(run, self.extras, asdict(self.record))


def _adjustable(
    own: optax.GradientTransformation | None, network: Network, settings: Settings
) -> optax.GradientTransformation:
    """Adam, with its learning rate in its state. Another's updates shrink along with it."""
    first_rate = settings.training.learning_rate

    def at(learning_rate: float) -> optax.GradientTransformation:
        def scaled(path: tuple, update: jax.Array) -> jax.Array:
            started = settings.start.enabled and network.modalities[path[0].key].arm.has_programmes
            share = _SLOWER if started and path[-1].key in _SET_BY_THE_START else 1.0
            return update * (share * learning_rate / first_rate)

        scale = optax.stateless(lambda updates, _: jax.tree.map_with_path(scaled, updates))
        return optax.chain(own or optax.adam(first_rate), scale)

    return optax.inject_hyperparams(at)(first_rate)


def _with_learning_rate(run: Run, rate: float) -> Run:
    moments = run.state.optimiser._replace(hyperparams={"learning_rate": np.float32(rate)})
    return run._replace(state=run.state._replace(optimiser=moments))
