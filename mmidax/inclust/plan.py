"""Choosing the cells and genes that a fit holds in memory."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mmidax.data.groups import streamed_sums, to_groups
from mmidax.data.measured import Measured
from mmidax.data.rows import Rows, select_columns, select_rows, take, transformed
from mmidax.inclust.genes import Genes, is_expression, normalised, survey_genes
from mmidax.inclust.settings import Settings
from mmidax.inclust.side import N_COMPONENTS, Projection, Side, standardiser
from mmidax.inclust.start.points import principal_axes

logger = logging.getLogger(__name__)

_CELLS_PER_GROUP = 100


class Plan(NamedTuple):
    """What a fit has chosen before it trains."""

    rows: np.ndarray
    """The sampled cells, in order."""
    groups: np.ndarray
    """[sampled cells] its batch, with the labelled cells of a batch apart from the others."""
    measured: np.ndarray
    """[groups, features] false where a group did not measure a gene."""
    genes: Genes
    projection: Projection

    def to_arrays(self) -> dict[str, Any]:
        nested = {"genes": self.genes._asdict(), "projection": self.projection._asdict()}
        return self._asdict() | nested

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> "Plan":
        genes, projection = Genes(**arrays["genes"]), Projection(**arrays["projection"])
        return cls(arrays["rows"], arrays["groups"], arrays["measured"], genes, projection)


def make_plan(data: Measured, labels: np.ndarray, side: Side, settings: Settings) -> Plan:
    groups = 2 * side.groups + (labels >= 0)
    rows = _choose_cells(data.present, [labels, groups], settings.training.sample_size)
    groups = np.unique(groups[rows], return_inverse=True)[1]
    sample = replace(data, rows=select_rows(data.rows, rows))
    genes, measured = survey_genes(sample, groups)
    if not genes.shared.all():
        n_shared = f"{genes.shared.sum():,}"
        logger.info("Some cells have a gene panel. Using the %s genes that all have.", n_shared)
    logs = normalised(sample, genes)
    genes = genes._replace(columns=_choose_genes(logs, labels[rows], genes, settings.n_genes))
    values = take(select_columns(logs, genes.columns), np.arange(len(rows)))
    return Plan(rows, groups, measured, genes, _projection(values.toarray(), data.scale))


def _choose_cells(present: np.ndarray, partitions: list[np.ndarray], size: int) -> np.ndarray:
    """A random sample, with some of every label and batch."""
    usable = np.random.default_rng(0).permutation(np.flatnonzero(present))
    chosen = [usable[:size]]
    for codes in partitions:
        members = to_groups(codes[usable])
        each = max(1, min(_CELLS_PER_GROUP, size // max(len(members), 1)))
        chosen += [usable[rows[:each]] for rows in members]
    return np.unique(np.concatenate(chosen))


def _choose_genes(logs: Rows, labels: np.ndarray, genes: Genes, n_genes: int) -> np.ndarray:
    """The shared genes that vary most, among cells and among labelled types of any size."""
    if genes.shared.sum() <= n_genes:
        return np.flatnonzero(genes.shared)
    sizes = np.bincount(labels + 1)
    sums = streamed_sums(logs, labels + 1, len(sizes))
    squares = streamed_sums(transformed(logs, lambda block: block.power(2)), 0 * labels, 1)[0]
    variance = squares / len(labels) - (sums.sum(0) / len(labels)) ** 2
    score = variance + (sums[sizes > 0] / (sizes[sizes > 0, None] + 3)).var(0)
    return np.sort(np.argsort(np.where(genes.shared, -score, np.inf), kind="stable")[:n_genes])


def _projection(values: np.ndarray, scale: str) -> Projection:
    """Components of scaled genes. A few real features, such as components, are left as they are."""
    centre, spread = map(np.asarray, standardiser(values, by_column=scale != "real")[:2])
    if scale == "real" and values.shape[1] <= N_COMPONENTS:
        return Projection(centre, np.eye(values.shape[1], dtype=np.float32))
    if is_expression(scale):  # Genes that are hardly seen would be all noise.
        spread = spread + 0.2 * spread.mean()
    with threadpool_limits(1):  # Threads slow down small products on a busy machine.
        axes = principal_axes(np.nan_to_num((values - centre) / spread, copy=False), N_COMPONENTS)
    return Projection(centre, axes / spread[:, None])
