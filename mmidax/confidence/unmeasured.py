"""Genes that a file did not measure: finding them, and filling them in from the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.extmath import randomized_svd

from mmidax.confidence.reference import States
from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups
from mmidax.nn.normalise import Normaliser
from mmidax.preprocess.normalise import count_detections, is_expression, measured_genes

_TYPE_FACTORS = 96
_RUNS, _RUN = 12, 32
"""A group is first judged on a few runs of its cells, which are quick to read from disk."""


class Factors(NamedTuple):
    """Cells as the encoder sees them: `centre + loadings @ standard normals + noise`."""

    centre: np.ndarray
    """[features]"""
    loadings: np.ndarray
    """[features, factors]"""
    noise: np.ndarray
    """[features] a variance."""
    abundance: np.ndarray
    """[features] the mean expression before the log."""
    detection: np.ndarray
    """[features] the share of cells in which it is not zero, or 0 if that is not known."""


class Coverage(NamedTuple):
    """What a query's file says of its features."""

    found: np.ndarray
    """[features] true for those that it names."""
    stretched: bool = False
    """Whether its logs were normalised over the genes that it has, and so are too high."""


class Panel(NamedTuple):
    """Reads cells that have only the `measured` features."""

    measured: np.ndarray
    share: np.ndarray
    """Of a usual cell's detected features."""
    abundance: np.ndarray | None
    """Their share of a usual cell's counts, if the values are to be scaled by it."""
    centre: np.ndarray
    reading: np.ndarray
    """[features, factors] from a centred cell to its factors, with zeros where not measured."""
    loadings: np.ndarray

    def standardise(self, values: jax.Array, normaliser: Normaliser) -> jax.Array:
        """The measured features as they would be in a whole cell."""
        if self.abundance is None:
            return normaliser.standardise(values)
        if normaliser.total is None:
            return normaliser.standardise(jnp.log1p(jnp.expm1(values) * self.abundance))
        return normaliser._replace(total=normaliser.total * self.abundance).standardise(values)

    def fill(self, x: jax.Array) -> jax.Array:
        """Give the other features their expectation."""
        expected = self.centre + (x - self.centre) @ self.reading @ self.loadings.T
        return jnp.where(self.measured, x, expected)


def loadings_of(means: np.ndarray, states: States | None = None) -> np.ndarray:
    """[features, factors] from the types' `means`, each type being as likely as another."""
    offsets = means - means.mean(0)
    _, lengths, axes = randomized_svd(offsets, _TYPE_FACTORS, n_iter=2, random_state=0)
    loadings = axes.T * lengths / np.sqrt(len(means))
    if states is not None:
        loadings = np.hstack([loadings, states.axes.T * np.sqrt(states.variances)])
    return loadings.astype(np.float32)


def panel_of(factors: Factors, measured: np.ndarray, rescale: bool) -> Panel:
    weighted = factors.loadings * (measured / factors.noise.astype(float))[:, None]
    precision = np.eye(weighted.shape[1]) + factors.loadings.T @ weighted
    share, abundance = (
        np.asarray(np.average(measured, weights=weights + 1e-6).clip(1e-3), np.float32)
        for weights in (factors.detection, factors.abundance)
    )
    reading = np.linalg.solve(precision, weighted.T).T.astype(np.float32)
    scaled = abundance if rescale else None
    return Panel(measured, share, scaled, factors.centre, reading, factors.loadings)


def measured_by_group(
    data: Counts, groups: np.ndarray, rates: np.ndarray | None = None
) -> np.ndarray:
    """[groups that occur, features] false where a group's zeros stand for no measurement.

    `rates` [features] is how often a whole cell shows each, by default in the other groups.
    """
    members = [rows[data.present[rows]] for rows in to_groups(groups)]
    measured = np.ones((len(members), data.shape[1]), bool)
    if not is_expression(data.scale):
        return measured
    some = [_runs(rows) for rows in members]
    seen, sizes = _detections(data, some), np.array([len(rows) for rows in some])
    total = seen.sum(0)
    for i, (own, size) in enumerate(zip(seen, sizes, strict=True)):
        usual = (total - own) / max(sizes.sum() - size, 1) if rates is None else rates
        measured[i] = measured_genes(own, size, usual)
    if len(panels := np.flatnonzero(~measured.all(1))):  # A rare gene may show in another cell.
        measured[panels] = _detections(data, [members[i] for i in panels]) > 0
    return measured


def _runs(rows: np.ndarray) -> np.ndarray:
    starts = np.linspace(0, len(rows), _RUNS, endpoint=False, dtype=int)
    places = np.unique(starts[:, None] + np.arange(_RUN))
    return rows[places[places < len(rows)]]


def _detections(data: Counts, members: list[np.ndarray]) -> np.ndarray:
    rows, codes = np.concatenate(members), np.repeat(range(len(members)), [*map(len, members)])
    order = np.argsort(rows)
    return count_detections(data.cells(rows[order]), codes[order], len(members))
