"""The columns and `obsm` entries that a model reads besides the expression."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmidax.data.cells import Cells, Modality
from mmidax.data.labels import categories, read_column
from mmidax.errors import InputError
from mmidax.inclust.covariates import Design, batches, choose_design, design_matrix
from mmidax.inclust.histology import read_matrix, stored_colour
from mmidax.inclust.side import Side

_MOST_AUXILIARY = 5000


def expression(cells: Cells) -> Modality:
    """inClust reads one matrix: of a MuData, the RNA."""
    return next(iter(cells.modalities.values()))


@dataclass(frozen=True)
class Keys:
    """The arguments of `fit` with the same names."""

    covariates: tuple[str, ...] = ()
    label_key: str | None = None
    spatial_key: str | None = None
    section_key: str | None = None
    auxiliary_key: str | None = None
    histology: bool = False

    def __post_init__(self) -> None:
        keys = [self.covariates] if isinstance(self.covariates, str) else self.covariates
        object.__setattr__(self, "covariates", tuple(dict.fromkeys(keys)))
        if self.label_key in self.covariates:
            raise InputError(
                f"{self.label_key!r} holds the labels, so it cannot be removed as a covariate too."
            )
        if self.section_key is not None and self.spatial_key is None and not self.histology:
            raise InputError("--section-key needs --spatial-key. For batches, use --covariate.")

    @property
    def adds(self) -> bool:
        return self.histology or self.spatial_key is not None or self.auxiliary_key is not None

    def design(self, cells: Cells) -> Design:
        """Sections are batches too: averaging over neighbours magnifies their differences."""
        sections = [] if self.section_key is None else [self.section_key]
        return choose_design(
            cells.obs, list(dict.fromkeys([*self.covariates, *sections])), sections
        )

    def side(self, design: Design, cells: Cells, source: Any, window: int) -> Side:
        """`source` is what `cells` were opened from, which holds any images."""
        obs, auxiliary, coordinates, sections = cells.obs, [], None, None
        if self.auxiliary_key is not None:
            auxiliary.append(self._auxiliary(cells, self.auxiliary_key))
        if self.histology:
            points = self._coordinates(cells, self.spatial_key or "spatial")
            auxiliary.append(stored_colour(source, obs, points, self.section_key, window))
        if self.spatial_key is not None:
            coordinates = self._coordinates(cells, self.spatial_key)
            if self.section_key is not None:
                sections = categories(read_column(obs, self.section_key))[0]
            elif isinstance(source, list | tuple) and len(source) > 1:
                sections = categories(obs["file"])[0]
        groups = batches(design, obs, expression(cells).n_unmeasured)
        return Side(design_matrix(design, obs), groups, tuple(auxiliary), coordinates, sections)

    def check_width(self, side: Side, n_trained: int) -> None:
        if (more := sum(x.shape[1] for x in side.auxiliary) - n_trained) != 0:
            width = side.auxiliary[0].shape[1]
            raise InputError(
                f"obsm[{self.auxiliary_key!r}] has {width} columns, but had {width - more} in "
                "training. Make it as it was made for the fit."
            )

    @staticmethod
    def _auxiliary(cells: Cells, key: str) -> np.ndarray:
        values = read_matrix(cells.obsm, key, cells.obs.index)
        if values.shape[1] > _MOST_AUXILIARY:
            raise InputError(f"obsm[{key!r}] has {values.shape[1]:,} columns. Reduce it by PCA.")
        return values.astype(np.float32)

    @staticmethod
    def _coordinates(cells: Cells, key: str) -> np.ndarray:
        values = read_matrix(cells.obsm, key, cells.obs.index)
        if values.shape[1] not in (2, 3):
            raise InputError(
                f"obsm[{key!r}] has {values.shape[1]} columns, but coordinates have 2 or 3. "
                "Give any other matrix as --auxiliary-key."
            )
        return values
