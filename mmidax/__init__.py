"""Discrete cell types, and the continuous state within each, from single-cell data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmidax import analysis, inclust, mmidas, pl
    from mmidax.api import fit, load
    from mmidax.data.simulate import simulate
    from mmidax.errors import InputError
    from mmidax.mmidas.model import Model
    from mmidax.mmidas.settings import Settings

__all__ = [
    "InputError",
    "Model",
    "Settings",
    "analysis",
    "fit",
    "inclust",
    "load",
    "mmidas",
    "pl",
    "simulate",
]

# Imported on first use, so that the core loads without AnnData and `--help` without JAX.
_HOMES = {
    "InputError": "errors",
    "Model": "mmidas.model",
    "Settings": "mmidas.settings",
    "fit": "api",
    "load": "api",
    "simulate": "data.simulate",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"mmidax.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"mmidax.{name}")
    raise AttributeError(f"module 'mmidax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
