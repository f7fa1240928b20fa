"""What is known of cells besides their expression and labels."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmidax.data.rows import Rows, blocks
from mmidax.inclust.spatial import neighbour_mean
from mmidax.nn.normalise import Normaliser

N_COMPONENTS = 50


class Side(NamedTuple):
    """Every array has a row for each cell."""

    covariates: sparse.csr_array
    """[cells, C] one-hot and standardised columns, whose effect is removed."""
    groups: np.ndarray
    """Codes from 0 for cells that may have measured the same genes, such as a batch."""
    auxiliary: tuple[np.ndarray, ...] = ()
    """Matrices that are added."""
    coordinates: np.ndarray | None = None
    """Adds the mean expression of each cell's neighbours."""
    sections: np.ndarray | None = None

    @classmethod
    def none(cls, n_cells: int) -> "Side":
        return cls(sparse.csr_array((n_cells, 0), dtype=np.float32), np.zeros(n_cells, int))


class Projection(NamedTuple):
    """From the network's features to their principal components."""

    centre: np.ndarray
    axes: np.ndarray
    """[features, components]"""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(values - self.centre) @ self.axes


def added_matrices(
    rows: Rows, present: np.ndarray, side: Side, projection: Projection, n_neighbours: int
) -> list[np.ndarray]:
    """The auxiliary matrices, after the neighbours' mean of the components if there is one."""
    if side.coordinates is None:
        return list(side.auxiliary)
    components = np.concatenate([projection(block.toarray()) for _, block in blocks(rows)])
    sections = np.zeros(len(present), int) if side.sections is None else side.sections
    # Empty spots are nobody's neighbours.
    sections = np.where(present, sections, -1)
    near = neighbour_mean(components, side.coordinates, sections, n_neighbours=n_neighbours)
    return [near, *side.auxiliary]


def joined(matrices: list[np.ndarray], n_cells: int) -> np.ndarray:
    return np.hstack([np.empty((n_cells, 0), np.float32), *matrices], dtype=np.float32)


def standardiser(values: np.ndarray, *, by_column: bool) -> Normaliser:
    """Centres `values` and gives each column, or the average column, a variance of 1."""
    known = np.ma.masked_invalid(values) if np.isnan(values).any() else values
    centre, variance = (np.ma.filled(x, 0) for x in (known.mean(0), known.var(0)))
    variance = variance if by_column else np.full_like(variance, variance.mean())
    spread = np.where(variance > 1e-10 * centre**2, np.sqrt(variance), 1)
    return Normaliser(centre.astype(np.float32), spread.astype(np.float32))
