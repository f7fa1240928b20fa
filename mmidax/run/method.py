"""All that a run needs to know of MMIDAS or inClust."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from anndata import AnnData

from mmidax.data.cells import Cells


class Fitted(Protocol):
    """What the two kinds of model have in common."""

    @property
    def summary(self) -> dict[str, Any]: ...

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None: ...


Model = TypeVar("Model", bound=Fitted)


@dataclass(frozen=True)
class Method(Generic[Model]):
    """A method with its settings and columns chosen, waiting for cells."""

    key: str
    """The prefix of its results in `obs`, `obsm` and `uns`."""
    choices: dict[str, Any]
    """The settings and the names of the columns, as plain values."""
    side_information: Callable[[Cells], bytes]
    """What the fit reads of the cells besides their expression."""
    check: Callable[[Cells], object]
    """Refuses at once what `fit` would, so that no earlier run is touched for it."""
    fit: Callable[[Cells, Path | None], tuple[Model, AnnData]]
    """From cells and a folder for checkpoints to the model and its results for those cells."""
    load: Callable[[Path], Model]
    comparable: Callable[[Model, Cells], Cells] = lambda _, cells: cells
    """The values in which the types' markers are looked for."""
