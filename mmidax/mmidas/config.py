"""MMIDAS's settings from presets, TOML files and keywords."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmidax.config import Range, Reader, preset_files
from mmidax.errors import InputError
from mmidax.mmidas.settings import Settings

Config = str | Path | Mapping[str, Any] | Settings

_COUNTS = ["max_types", "n_types", "arms", "n_genes", "repeats", "min_cells", "hidden", "embedding"]
_COUNTS += ["state", "wide", "narrow", "latent", "batch_size", "coupling", "per_round"]
_POSITIVE = ["learning_rate", "tau", "temperature", "norm_epsilon", "variance_floor"]
_BELOW_ONE = ["input_dropout", "state_dropout", "hidden_share"]
_SHARES = [
    "min_consensus",
    "min_consensus_between_modalities",
    "balance",
    "balance_of_labels",
    "anchored",
    "norm_momentum",
]
_RANGES = [
    Range(_COUNTS, lambda x: x >= 1, "at least 1"),
    Range(_POSITIVE, lambda x: x > 0, "above 0"),
    Range(_BELOW_ONE, lambda x: x < 1, "below 1"),
    Range(_SHARES, lambda x: x <= 1, "at most 1"),
    Range(["sample_size"], lambda x: x >= 100, "at least 100"),
]


def presets() -> dict[str, Path]:
    return preset_files("mmidas")


def load_settings(preset: str | None = None, *configs: Config | None) -> Settings:
    """The defaults, changed by a preset and then by each TOML file or nested dict in turn."""
    reader = Reader("mmidas", Settings, _RANGES, "docs/settings.md", to_dict)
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
