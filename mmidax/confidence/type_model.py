"""Cells as the encoder sees them, and what that says of the genes that a query lacks.

    cell = its type's mean + its state + its batch's shift + noise

Novelty, doublets, unmeasured genes and new batches all read this one table of means.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.extmath import randomized_svd

from mmidax.data.groups import group_means
from mmidax.nn.normalise import Normaliser
from mmidax.preprocess.sampling import thinned

TYPE_FACTORS = 96
_STATE_AXES = 30
_CELLS_FOR_STATES = 3000


class TypeModel(NamedTuple):
    means: np.ndarray
    """[types, features] Flagged types have no row, and added ones come last."""
    states: np.ndarray
    """[axes, features] the principal axes within types, each one standard deviation long."""
    noise: np.ndarray
    """[features] the pooled variance within types."""
    abundance: np.ndarray
    """[features] the mean expression before the log."""
    detection: np.ndarray
    """[features] the share of cells in which it is not zero, or 0 if that is not known."""

    def loadings(self) -> np.ndarray:
        """[features, factors] of standard normals, each type being as likely as another."""
        offsets = self.means - self.means.mean(0)
        _, lengths, axes = randomized_svd(offsets, TYPE_FACTORS, n_iter=2, random_state=0)
        return np.hstack([axes.T * lengths / np.sqrt(len(offsets)), self.states.T], dtype="f4")


def find_states(x: np.ndarray, types: np.ndarray) -> np.ndarray:
    """`TypeModel.states` of the cells `x`, whose `types` go from 0 up."""
    some = thinned(np.arange(len(x)), _CELLS_FOR_STATES)
    within = x[some] - group_means(x, types, types.max() + 1)[types[some]]
    _, lengths, axes = randomized_svd(within, _STATE_AXES, n_iter=2, random_state=0)
    return axes * lengths[:, None] / len(some) ** 0.5


class Imputer(NamedTuple):
    """Reads cells that have only the `measured` features."""

    measured: np.ndarray
    share: np.ndarray
    """Of a usual cell's detected features."""
    abundance: np.ndarray | None
    """Their share of a usual cell's counts, if the values are to be scaled by it."""
    centre: np.ndarray
    projection: np.ndarray
    """[features, factors] from a centred cell to its factors, with zeros where not measured."""
    loadings: np.ndarray

    @classmethod
    def of(cls, model: TypeModel, measured: np.ndarray, rescale: bool) -> "Imputer":
        loadings = model.loadings()
        weighted = loadings * (measured / model.noise.astype(float))[:, None]
        precision = np.eye(weighted.shape[1]) + loadings.T @ weighted
        share, abundance = (
            np.asarray(np.average(measured, weights=weights + 1e-6).clip(1e-3), np.float32)
            for weights in (model.detection, model.abundance)
        )
        projection = np.linalg.solve(precision, weighted.T).T.astype(np.float32)
        scaled = abundance if rescale else None
        return cls(measured, share, scaled, model.means.mean(0), projection, loadings)

    def standardise(self, values: jax.Array, normaliser: Normaliser) -> jax.Array:
        """The measured features as they would be in a whole cell."""
        if self.abundance is None:
            return normaliser.standardise(values)
        if normaliser.total is None:
            return normaliser.standardise(jnp.log1p(jnp.expm1(values) * self.abundance))
        return normaliser._replace(total=normaliser.total * self.abundance).standardise(values)

    def fill(self, x: jax.Array) -> jax.Array:
        """Give the other features their expectation."""
        expected = self.centre + (x - self.centre) @ self.projection @ self.loadings.T
        return jnp.where(self.measured, x, expected)
