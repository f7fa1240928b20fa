"""Information from a spot's place: its neighbours' values, and the colour of the image there."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from mmidax.errors import InputError

_BLOCK = 2**16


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


def window_mean(image: np.ndarray, points: np.ndarray, window: float) -> np.ndarray:
    """[spots, 3] the mean of a square of pixels around each (x, y), cut off at the image's edge."""
    pixels = np.atleast_3d(image)[..., :3]
    height, width = pixels.shape[:2]
    outside = ((points < -0.5) | (points >= [width, height])).any(1)
    if outside.any():
        raise InputError(
            f"{outside.sum():,} spots lie outside the image of {width} × {height} pixels. "
            "Give the image that the coordinates refer to, with x first."
        )
    side = max(1, round(window))
    corners = np.rint(points).clip(0, [width - 1, height - 1]).astype(int) - side // 2
    squares = (pixels[max(y, 0) : y + side, max(x, 0) : x + side] for x, y in corners)
    means = np.array([square.mean((0, 1), dtype=float) for square in squares])
    full = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    return np.broadcast_to(means / full, (len(points), 3)).astype(np.float32)
