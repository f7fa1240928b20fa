"""inClust's settings from presets, TOML files and keywords."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmidax.config import Range, Reader
from mmidax.inclust.settings import Settings

Config = str | Path | Mapping[str, Any] | Settings

_COUNTS = ["n_genes", "hidden", "latent", "batch_size", "length", "neighbours", "window"]
_RANGES = [
    Range(_COUNTS, lambda x: x >= 1, "at least 1"),
    Range(["learning_rate", "novelty"], lambda x: x > 0, "above 0"),
    Range(["input_dropout"], lambda x: x < 1, "below 1"),
    Range(["balance", "leak"], lambda x: x <= 1, "at most 1"),
    Range(["sample_size"], lambda x: x >= 100, "at least 100"),
]


def load_settings(preset: str | None = None, *configs: Config | None) -> Settings:
    """The defaults, changed by a preset and then by each TOML file or nested dict in turn."""
    return Reader("inclust", Settings, _RANGES, "docs/inclust.md").load(preset, *configs)
