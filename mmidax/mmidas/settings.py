"""Everything that decides a fit's result, apart from the data."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from mmidax.cluster.discovery import Start
from mmidax.errors import InputError
from mmidax.mmidas.objective import Weights
from mmidax.nn.arm import Architecture
from mmidax.nn.gan import GanSettings
from mmidax.run.settings import (
    Config,
    SettingsReader,
    at_least,
    at_most_one,
    below_one,
    positive,
    preset_files,
)

OPEN_CATEGORIES = 256
LikelihoodName = Literal["auto", "gaussian", "nb", "zinb"]
ARCHITECTURE = Architecture(
    hidden=128,
    encoder_layers=0,  # A linear encoder generalises best from the few cells of a rare type.
    decoder_layers=0,
    embedding=64,
    state=10,
    input_dropout=0.0,
    input_noise=1.0,  # As much again as a type's own spread, so that borders hold for new cells.
    state_dropout=0.0,
    tau=None,
    straight_through=True,
    linear_embedding=True,
    profiles=True,
    programmes=128,
    own_genes=True,
    norm_momentum=0.05,
    norm_epsilon=1e-5,
)
_RANGES = (
    at_least(1, "max_types", "n_types", "arms", "repeats", "min_cells", "coupling", "per_round"),
    at_least(1, "embedding", "state", "wide", "narrow"),
    positive("tau", "temperature", "norm_epsilon", "variance_floor"),
    below_one("state_dropout", "hidden_share"),
    at_most_one("min_consensus", "min_consensus_between_modalities"),
    at_most_one("balance_of_labels", "anchored", "norm_momentum"),
)


@dataclass(frozen=True)
class Loss:
    """The weight of each term of the loss."""

    reconstruction: float = 1.0
    kl: float = 1.0
    distance: float = 3e-3
    entropy: float = 1.0
    agreement: float = 50.0
    labels: float = 100.0
    """On the start's types, and on labels that the user gave."""
    variance_floor: float = 1e-2
    """Added to each category's variance in the perturbed distance."""

    def weights(self) -> Weights:
        return Weights(*(getattr(self, term) for term in Weights._fields))


@dataclass(frozen=True)
class Training:
    """The optimiser, and the length of each stage."""

    batch_size: int = 128
    learning_rate: float = 3e-3
    augmenter_steps: int = 1000
    """The GAN's training, if it is the augmenter."""
    unit: Literal["steps", "epochs"] = "steps"
    """What the lengths below count. Steps are for up to 30 first types, and grow beyond."""
    coupling: int = 200
    pruning_round: int = 100
    refining: int = 300
    balance: float = 0.75
    """A type is drawn in proportion to its size to the power 1 - balance."""
    balance_of_labels: float = 0.25
    """Takes its place for given labels. They may overlap, and then abundance is evidence."""
    anchored: float = 0.5
    """The chance that a cell is held to its type from the start while refining."""
    sample_size: int = 40_000
    """The most cells that the start sees and the devices hold. The rest are streamed."""


@dataclass(frozen=True)
class Pruning:
    """Which categories survive."""

    min_consensus: float = 0.6
    min_consensus_between_modalities: float = 0.45
    """Takes its place with several modalities, which never see all that another does."""
    per_round: int = 16
    """The most categories dropped between two rounds of training."""
    cross_fit: bool = True
    """Hide other cells from each arm, rather than the same ones from all."""
    hidden_share: float = 0.3
    """The share of cells that an arm does not see until pruning is over."""

    def bar(self, n_modalities: int) -> float:
        return self.min_consensus if n_modalities == 1 else self.min_consensus_between_modalities


@dataclass(frozen=True)
class Settings:
    """The defaults need no tuning. `load_settings` reads presets and files."""

    seed: int = 0
    max_types: int | None = None
    """No limit, unless every category is open from the beginning: then 256."""
    n_types: int | None = None
    """Find exactly this many types, whatever the evidence."""
    arms: int = 2
    """For each modality."""
    n_genes: int = 2000
    """The most features of a modality that the arms see."""
    likelihood: LikelihoodName = "auto"
    """For the first modality. "auto" is "nb" for counts and "gaussian" for anything else."""
    as_published: bool = False
    """Use the paper's input, log(CPM + 1), and its forms of the likelihoods."""
    augmenter: Literal["neighbour", "gan", "none"] = "neighbour"
    start: Start = field(default_factory=Start)
    architecture: Architecture = ARCHITECTURE
    other_architecture: Architecture = ARCHITECTURE
    """For every modality after the first."""
    loss: Loss = field(default_factory=Loss)
    training: Training = field(default_factory=Training)
    pruning: Pruning = field(default_factory=Pruning)
    gan: GanSettings = field(default_factory=GanSettings)


def presets() -> dict[str, Path]:
    return preset_files("mmidas")


def load_settings(preset: str | None = None, *configs: Config | Settings | None) -> Settings:
    """The defaults, changed by a preset and then by each TOML file or nested dict in turn."""
    reader = SettingsReader("mmidas", Settings, _RANGES, "docs/settings.md", to_dict)
    settings = reader.load(preset, *configs)
    if settings.start.method == "graph" and settings.n_types is None:
        raise InputError('start.method = "graph" needs the number of types. Set n_types.')
    return settings


def to_dict(settings: Settings) -> dict[str, Any]:
    """Nested plain values, as `load_settings` takes them."""
    values = asdict(settings)
    for table in ("architecture", "other_architecture"):
        del values[table]["categories"]  # The fit sets it from max_types and the start.
    return values
