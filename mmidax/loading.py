"""`mmidax.load`: from a folder to a model of either kind."""

from importlib import import_module
from pathlib import Path
from typing import Any

from mmidax.saved import model_kind


def load(folder: str | Path) -> Any:
    """Open a saved model, or the model of a run folder: a `Model` or an `inclust.Model`."""
    package = "inclust" if model_kind(folder) == "inclust" else "mmidas"
    return import_module(f"mmidax.{package}.storage").load(folder)
