"""What a fit trains on: the sample, its genes and scales, and the stream over the other cells."""

import logging
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.stream import ShuffledRows
from mmidax.engine import Devices, Source
from mmidax.engine.batches import (
    CellArrays,
    Draws,
    SampleSource,
    StepInputs,
    StreamSource,
    even_batch,
)
from mmidax.inclust.metadata import Metadata, added_matrices, as_one_matrix
from mmidax.inclust.network import Sizes
from mmidax.inclust.objective import AUXILIARY, VIEW, Context, Weights
from mmidax.inclust.settings import Settings
from mmidax.nn.normalise import at_depth
from mmidax.preprocess.normalise import Genes, normalised, standardiser, survey_genes, usual_depth
from mmidax.preprocess.pca import Projection, fit_projection
from mmidax.preprocess.sampling import stratified_sample
from mmidax.preprocess.variable_genes import streamed_variable_genes

logger = logging.getLogger(__name__)

_CELLS_PER_GROUP = 100


class Selection(NamedTuple):
    """The cells and genes that a fit holds in memory."""

    rows: np.ndarray
    """The sampled cells, in order."""
    groups: np.ndarray
    """[sampled cells] its batch, with the labelled cells of a batch apart from the others."""
    measured: np.ndarray
    """[groups, features] false where a group did not measure a gene."""
    genes: Genes
    projection: Projection


def select_cells_and_genes(
    data: Counts, labels: np.ndarray, metadata: Metadata, settings: Settings
) -> Selection:
    groups = 2 * metadata.groups + (labels >= 0)
    size = settings.training.sample_size
    strata = [(codes, _share(codes[data.present], size)) for codes in (labels, groups)]
    rows = stratified_sample(data.present, size, strata)
    groups = np.unique(groups[rows], return_inverse=True)[1]
    sample = data.cells(rows)
    genes, measured = survey_genes(sample, groups)
    if not genes.shared.all():
        n_shared = f"{genes.shared.sum():,}"
        logger.info("Some cells have a gene panel. Using the %s genes that all have.", n_shared)
    logs = normalised(sample, genes)
    columns = streamed_variable_genes(logs, labels[rows], genes.shared, settings.n_genes)
    genes = genes._replace(columns=columns)
    values = logs.columns(genes.columns).take(np.arange(len(rows)))
    return Selection(rows, groups, measured, genes, fit_projection(values.toarray(), data.scale))


def _share(codes: np.ndarray, size: int) -> int:
    """The fewest cells that a sample of `size` takes of each group."""
    return max(1, min(_CELLS_PER_GROUP, size // max(len(np.unique(codes[codes >= 0])), 1)))


class TrainingSet:
    """`values`, `covariates`, `added` and the given `labels` are those of the sample."""

    def __init__(
        self,
        data: Counts,
        given: np.ndarray,
        metadata: Metadata,
        selection: Selection,
        settings: Settings,
    ) -> None:
        self.data, self.given, self.metadata = data, given, metadata
        self.selection, self.settings, rows = selection, settings, selection.rows
        self.logs = normalised(data, selection.genes).columns(selection.genes.columns)
        n_neighbours = settings.spatial.neighbours
        added = added_matrices(self.logs, metadata, selection.projection, n_neighbours)
        self.auxiliary, self.added = as_one_matrix(added, len(given)), [x[rows] for x in added]
        self.values, self.labels = self.logs.take(rows).toarray(), given[rows]
        self.covariates = metadata.covariates[rows].toarray()
        self.depth = usual_depth(self.values) if data.is_expression else None

    def sizes(self, first_labels: np.ndarray) -> Sizes:
        """After a start, only the clusters that it gave cells are built."""
        settings, n_known = self.settings, int(self.given.max()) + 1
        n_clusters = max(n_known, int(first_labels.max()) + 1)
        n_clusters = n_clusters if settings.start.enabled else n_known + settings.n_new
        n_features, n_auxiliary = self.values.shape[1], self.auxiliary.shape[1]
        shares = settings.as_published and len(self.added) == 1 and n_auxiliary == n_features
        return Sizes(n_features, n_clusters, n_known, self.covariates.shape[1], n_auxiliary, shares)

    def context(self) -> Context:
        weights = Weights(**asdict(self.settings.loss))
        context = Context(weights._replace(entropy=0.0) if self.given.max() >= 0 else weights)
        if self.settings.as_published:
            return context
        target = encoder = standardiser(self.values, by_column=self.data.scale == "units")
        if self.depth is not None:
            encoder = standardiser(at_depth(self.values, self.depth), by_column=False)
        if self.added:
            auxiliary = standardiser(self.auxiliary[self.selection.rows], by_column=True)
            context = context._replace(auxiliary=auxiliary)
        return context._replace(normaliser=target, encoder=encoder, depth=self.depth)

    def source(self, first_labels: np.ndarray, devices: Devices) -> Source:
        """Streams if the sample leaves cells out."""
        present, labels = self.data.present, self.given.copy()
        streams = present.sum() > len(first_labels)
        size = even_batch(self.settings.training.batch_size, devices, streams)
        source = SampleSource(size, with_neighbours=False)
        if not streams:
            return source
        labels[self.selection.rows], rows = first_labels, np.arange(len(labels), dtype=np.int32)
        views, masks = {AUXILIARY: self.auxiliary}, {VIEW: present, AUXILIARY: present}
        cells = CellArrays(views, masks, rows, covariates=self.metadata.covariates)
        stream = ShuffledRows({VIEW: self.logs}, present, self.settings.seed, devices.share)
        return StreamSource(source, stream, cells, labels)


def step_inputs(
    values: np.ndarray,
    covariates: np.ndarray,
    auxiliary: np.ndarray,
    labels: np.ndarray,
    balance: float,
) -> StepInputs:
    """A sample to draw from. In `balance`, the cells without a label count as one group."""
    groups, views = np.maximum(labels, -1) + 1, {VIEW: values, AUXILIARY: auxiliary}
    cumulative = np.cumsum(np.bincount(groups)[groups] ** -float(balance)).astype(np.float32)
    every, ones = np.ones(len(labels), bool), np.ones_like(cumulative)
    present, rows = dict.fromkeys(views, every), np.arange(len(labels))
    cells = CellArrays(views, present, rows, covariates=covariates)
    return StepInputs(cells, Draws(cumulative, every[:, None], labels, ones, ones))
