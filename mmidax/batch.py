"""What a source hands to a training step. Every leaf has the cells on its first axis."""

from typing import NamedTuple

import jax

AXIS = "data"
"""The name of the device axis that the cells of a batch are spread over."""


class View(NamedTuple):
    """One modality of a batch."""

    values: jax.Array
    """[cells, features] as measured; NaN marks a missing value."""
    mask: jax.Array
    """[cells, arms or 1] true where that arm may learn from that cell."""
    neighbours: jax.Array | None = None
    """[cells, arms, features] a similar cell for each arm's augmenter."""


class Batch(NamedTuple):
    """This device's share of a batch."""

    views: dict[str, View]
    rows: jax.Array
    """[cells] each cell's row in the data."""
    slots: jax.Array
    """[cells] each cell's place in the global batch. Noise depends on it, not on the device."""
    labels: jax.Array | None = None
    """[cells] a known category, or -1. MMIDAS also takes [cells, arms], for each arm its own."""
    covariates: jax.Array | None = None
    """[cells, covariates]"""
    importance: jax.Array | None = None
    """[cells] a cell's share of the data over its chance to be drawn, if the two differ."""
