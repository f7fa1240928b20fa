"""inClust: covariates are subtracted, and other information added, in a VAE's latent space."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmidax.inclust.algorithm import algorithm

if TYPE_CHECKING:
    from mmidax.api import fit_inclust as fit
    from mmidax.inclust.histology import histology_colour
    from mmidax.inclust.metadata import neighbour_mean
    from mmidax.inclust.model import Model, load
    from mmidax.inclust.settings import Settings

__all__ = ["Model", "Settings", "algorithm", "fit", "histology_colour", "load", "neighbour_mean"]

# Imported on first use, so that the objective and `recipe` load without AnnData.
_HOMES = {
    "Model": "model",
    "Settings": "settings",
    "histology_colour": "histology",
    "load": "model",
    "neighbour_mean": "metadata",
}


def __getattr__(name: str) -> Any:
    if name == "fit":  # It may write a report, so it lives above this package.
        return import_module("mmidax.api").fit_inclust
    if name not in _HOMES:
        raise AttributeError(f"module 'mmidax.inclust' has no attribute {name!r}")
    return getattr(import_module(f"mmidax.inclust.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
