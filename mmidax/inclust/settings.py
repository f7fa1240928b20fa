"""Everything that decides an inClust fit's result, apart from the data."""

from dataclasses import dataclass, field
from typing import Literal

from mmidax.run.settings import Config, SettingsReader, at_least, at_most_one, positive

_RANGES = at_least(1, "length", "neighbours", "window"), positive("novelty"), at_most_one("leak")


@dataclass(frozen=True)
class Architecture:
    """The sizes of the network."""

    hidden: int = 128
    """The width of the encoder's first layer and of the decoder's hidden one."""
    narrow: int = 0
    """The width of the encoder's second layer; 0 for none."""
    latent: int = 32
    input_dropout: float = 0.3
    leak: float = 0.5
    """The linear share of the decoder's activation."""
    dtype: str = "float32"
    """Of the gene-wide products."""


@dataclass(frozen=True)
class Loss:
    """The weight of each term of the loss."""

    reconstruction: float = 1.0
    kl: float = 1.0
    entropy: float = 1.0
    """Applies only when no cell has a label."""
    labels: float = 50.0
    """On the given labels, and on the start's clusters."""


@dataclass(frozen=True)
class Training:
    """The optimiser and the length of the fit."""

    batch_size: int = 128
    learning_rate: float = 2e-3
    decay: bool = True
    """Lower the learning rate to 0 along a cosine."""
    length: int = 800
    unit: Literal["steps", "epochs"] = "steps"
    """What `length` counts. Steps are for up to 30 clusters, and grow beyond."""
    balance: float = 0.5
    """A type is drawn in proportion to its size to the power 1 - balance."""
    sample_size: int = 20_000
    """The most cells that the start sees and the devices hold. The rest are streamed."""


@dataclass(frozen=True)
class Start:
    """How the clusters without a label get their first cells."""

    enabled: bool = True
    novelty: float = 1.0
    """How far from every labelled type a group must lie to be new. Lower finds more."""


@dataclass(frozen=True)
class Spatial:
    """The information that `spatial_key` and `histology` add."""

    neighbours: int = 18
    window: int = 50
    """The side of the square of full-resolution pixels whose colour is averaged."""


@dataclass(frozen=True)
class Settings:
    """The defaults need no tuning. `load_settings` reads presets and files."""

    seed: int = 0
    n_new: int = 0
    """Clusters besides the given labels: at most this many with labels, and this many without."""
    n_genes: int = 2000
    """The most features that the network sees."""
    as_published: bool = False
    """Leave the input uncentred, put the activation on the output too, pass an auxiliary
    matrix that is in the input's own space through the encoder, and generate by decoding alone."""
    architecture: Architecture = field(default_factory=Architecture)
    loss: Loss = field(default_factory=Loss)
    training: Training = field(default_factory=Training)
    start: Start = field(default_factory=Start)
    spatial: Spatial = field(default_factory=Spatial)


def load_settings(preset: str | None = None, *configs: Config | Settings | None) -> Settings:
    """The defaults, changed by a preset and then by each TOML file or nested dict in turn."""
    return SettingsReader("inclust", Settings, _RANGES, "docs/inclust.md").load(preset, *configs)
