"""What is known of cells besides their expression and labels."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from mmidax.data.counts import Counts
from mmidax.errors import InputError
from mmidax.preprocess.pca import Projection

_BLOCK = 2**16


class Metadata(NamedTuple):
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
    def none(cls, n_cells: int) -> "Metadata":
        return cls(sparse.csr_array((n_cells, 0), dtype=np.float32), np.zeros(n_cells, int))


def added_matrices(
    logs: Counts, metadata: Metadata, projection: Projection, n_neighbours: int
) -> list[np.ndarray]:
    """The auxiliary matrices, after the neighbours' mean of the components if there is one."""
    if metadata.coordinates is None:
        return list(metadata.auxiliary)
    components = np.concatenate([projection(block.toarray()) for _, block in logs.blocks()])
    sections: Any = 0 if metadata.sections is None else metadata.sections
    sections = np.where(logs.present, sections, -1)  # Empty spots are nobody's neighbours.
    near = neighbour_mean(components, metadata.coordinates, sections, n_neighbours=n_neighbours)
    return [near, *metadata.auxiliary]


def as_one_matrix(matrices: list[np.ndarray], n_cells: int) -> np.ndarray:
    return np.hstack([np.empty((n_cells, 0), np.float32), *matrices], dtype=np.float32)


def neighbour_mean(
    values: Any, coordinates: Any, sections: Any = None, *, n_neighbours: int = 18
) -> np.ndarray:
    """[spots, n] the mean of `values` over each spot and its nearest neighbours in its section.

    Args:
        values: [spots, n] dense or sparse, such as principal components.
        coordinates: [spots, 2 or 3]
        sections: [spots] the section of each. By default, they are all in one.
        n_neighbours: 18 is the two rings around a Visium spot.
    """
    values = sparse.csr_array(values) if sparse.issparse(values) else np.asarray(values, "f4")
    coordinates = np.asarray(coordinates, float)
    sections = np.zeros(len(coordinates), int) if sections is None else np.asarray(sections)
    if values.ndim != 2 or not values.shape[0] == len(coordinates) == len(sections):
        raise InputError("The values, coordinates and sections must have one row for each spot.")
    means = np.empty(values.shape, np.float32)
    for section in np.unique(sections):
        spots = np.flatnonzero(sections == section)
        tree, n = KDTree(coordinates[spots]), min(n_neighbours + 1, len(spots))
        for some in np.split(spots, range(_BLOCK, len(spots), _BLOCK)):
            near = spots[tree.query(coordinates[some], n)[1]].ravel()
            weights = np.full(len(near), 1 / n, np.float32), near, np.arange(0, len(near) + 1, n)
            mean = sparse.csr_array(weights, shape=(len(some), len(means))) @ values
            means[some] = mean.toarray() if sparse.issparse(mean) else mean
    return means
