"""What the step benchmarks train on, and the engine's step set up as a fit sets it up."""

import tomllib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from mmidax.batch import AXIS
from mmidax.engine import Devices, Run, Trainer
from mmidax.engine.batches import CellArrays, Draws, SampleSource, StepInputs
from mmidax.mmidas.algorithm import Algorithm
from mmidax.mmidas.augmenters import swap_with_neighbour
from mmidax.mmidas.objective import Context, Modality, init
from mmidax.mmidas.settings import Loss, Settings
from mmidax.nn.arm import MARKER_SCALE, Architecture, with_markers
from mmidax.nn.layers import Tree
from mmidax.nn.likelihoods import LIKELIHOODS, Gaussian
from mmidax.nn.normalise import Normaliser

SHAPES = ("smartseq", "10x")
WORKLOADS = {"default": ("10x", "default"), "10x": ("10x",), "smartseq": ("smartseq",)}
"""The arguments of `choose_workload`, by a short name."""
MILLION = 1e6
_PRESETS = Path(__file__).parents[1] / "configs"
_FEWEST_CELLS = 4096
_N_NEIGHBOURS = 10


@dataclass(frozen=True)
class Workload:
    """One training step, apart from who runs it."""

    modality: Modality
    loss: Loss
    batch: int
    learning_rate: float
    is_paper: bool

    @property
    def on_counts(self) -> bool:
        """Whether the step is given counts. Otherwise it is given log(CPM + 1)."""
        return not isinstance(self.modality.likelihood, Gaussian)

    def resized(self, batch: int | None, genes: int | None, dtype: str) -> "Workload":
        modality = replace(
            self.modality,
            architecture=replace(self.modality.architecture, dtype=dtype),
            n_features=genes or self.modality.n_features,
        )
        return replace(self, modality=modality, batch=batch or self.batch)


def choose_workload(shape: str, recipe: str = "paper") -> Workload:
    """The paper's preset for `shape`, or the default settings with as many categories."""
    preset = tomllib.loads((_PRESETS / f"paper-{shape}.toml").read_text())
    if recipe == "default":
        s = Settings()
        architecture = replace(s.architecture, categories=preset["max_types"])
        modality = Modality(architecture, s.arms, s.n_genes, LIKELIHOODS["nb"])
        return Workload(modality, s.loss, s.training.batch_size, s.training.learning_rate, False)
    architecture = Architecture(**preset["architecture"], categories=preset["max_types"])
    likelihood = LIKELIHOODS[f"paper-{preset['likelihood']}"]
    modality, training = (
        Modality(architecture, 2, preset["n_genes"], likelihood),
        preset["training"],
    )
    loss = Loss(**preset["loss"])
    return Workload(modality, loss, training["batch_size"], training["learning_rate"], True)


def simulate_cells(workload: Workload) -> np.ndarray:
    """[cells, genes] the pool that batches are drawn from, with a fifth of it non-zero."""
    rng = np.random.default_rng(0)
    shape = max(workload.batch, _FEWEST_CELLS), workload.modality.n_features
    cells = np.zeros(shape, np.float32)
    detected = rng.random(shape, np.float32) < 0.2
    cells[detected] = rng.geometric(0.3, detected.sum())
    if workload.on_counts:
        return cells
    return np.log1p(cells * (MILLION / np.maximum(cells.sum(1, keepdims=True), 1)))


def loss_context(workload: Workload) -> Context:
    weights, floor = workload.loss.weights(), workload.loss.variance_floor
    normaliser = Normaliser(total=MILLION if workload.on_counts else None)
    augmenter = None
    if not workload.is_paper:
        ones = np.ones(workload.modality.n_features, np.float32)
        normaliser, augmenter = Normaliser(0.5 * ones, ones, 1e3), Partial(swap_with_neighbour)
    active = np.ones(workload.modality.architecture.categories, bool)
    return Context(active, weights, {"rna": normaliser}, {"rna": augmenter}, None, floor)


class EngineStep:
    """Trains through `Trainer`, on batches drawn from `cells` on the devices."""

    def __init__(self, workload: Workload, cells: np.ndarray, devices: Devices) -> None:
        modalities = {"rna": workload.modality}
        adam = optax.inject_hyperparams(optax.adam)(workload.learning_rate)
        self.algorithm = algorithm = Algorithm(
            modalities, adam, loss_context(workload), axis_name=AXIS
        )
        self.source = partial(SampleSource, with_neighbours=not workload.is_paper)
        params, statistics = init(jax.random.key(0), modalities)
        if workload.modality.architecture.own_genes:
            params["rna"], statistics["rna"] = _with_genes_dealt(params["rna"], statistics["rna"])
        self.state = Run(algorithm.init_from(params, statistics), 0, jax.random.key(1))
        self.inputs = devices.replicate(_inputs(workload, cells))
        self.trainer = Trainer(algorithm.step, self.source(workload.batch), devices)

    def trace(self) -> jax.stages.Traced:
        return self.trainer.trace(self.state, self.inputs)

    def __call__(self, n_steps: int) -> None:
        self.state, _ = self.trainer.run(self.state, self.inputs, n_steps)
        jax.block_until_ready(self.state)


def _with_genes_dealt(params: Tree, statistics: Tree) -> tuple[Tree, Tree]:
    kernel, bias = params["markers"]["kernel"], params["markers"]["bias"]
    hands = np.arange(kernel.shape[1]) % len(kernel) == np.arange(len(kernel))[:, None]
    kernels = [MARKER_SCALE * own[hand] for own, hand in zip(kernel, hands, strict=True)]
    return with_markers(params, statistics, hands, kernels, bias)


def _inputs(workload: Workload, cells: np.ndarray) -> StepInputs:
    rng, n = np.random.default_rng(1), len(cells)
    neighbours = rng.integers(n, size=(n, _N_NEIGHBOURS))
    resident = CellArrays({"rna": cells}, {"rna": np.ones(n, bool)}, np.arange(n), neighbours)
    draws = Draws(
        cumulative=np.arange(1.0, n + 1),
        visible=np.ones((n, workload.modality.n_arms), bool),
        labels=rng.integers(workload.modality.architecture.categories, size=n),
        anchored=np.full(n, 0.0 if workload.is_paper else 0.5),
        importance=np.ones(n),
    )
    return StepInputs(resident, draws)
