"""What a fit trains on: the sample, its first labels and scales, and the stream."""

import logging
from dataclasses import asdict
from typing import Any, NamedTuple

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
from mmidax.inclust.metadata import Metadata, Table, added_matrices, joined
from mmidax.inclust.network import Sizes
from mmidax.inclust.objective import AUXILIARY, VIEW, Context, Weights
from mmidax.inclust.settings import Settings
from mmidax.inclust.start import extend_labels, first_clusters
from mmidax.nn.normalise import at_depth
from mmidax.preprocess.normalise import (
    Genes,
    normalised,
    standardiser,
    survey_genes,
    usual_depth,
)
from mmidax.preprocess.pca import Projection, fit_projection, one_thread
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

    def to_arrays(self) -> dict[str, Any]:
        nested = {"genes": self.genes._asdict(), "projection": self.projection._asdict()}
        return self._asdict() | nested

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> "Selection":
        genes, projection = Genes(**arrays["genes"]), Projection(**arrays["projection"])
        return cls(arrays["rows"], arrays["groups"], arrays["measured"], genes, projection)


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
    """`sample` holds only the labels that were given."""

    def __init__(
        self,
        data: Counts,
        given: np.ndarray,
        metadata: Metadata,
        selection: Selection,
        settings: Settings,
    ) -> None:
        self.data, self.given, self.metadata = data, given, metadata
        self.selection, self.settings, self.n_cells = selection, settings, int(data.present.sum())
        self._rows = normalised(data, selection.genes).columns(selection.genes.columns)
        n_neighbours, rows = settings.spatial.neighbours, selection.rows
        added = added_matrices(
            self._rows, data.present, metadata, selection.projection, n_neighbours
        )
        self._auxiliary, self._added = joined(added, len(given)), [x[rows] for x in added]
        values, covariates = self._rows.take(rows).toarray(), metadata.covariates[rows].toarray()
        self.sample = Table(values, covariates, self._auxiliary[rows], given[rows], rows)
        self._depth = usual_depth(values) if data.is_expression else None

    def first_labels(self) -> np.ndarray:
        """[sampled cells] the given labels, and the start's for the other cells."""
        sample, settings = self.sample, self.settings
        if not settings.start.enabled or sample.labels.min() >= 0:
            return sample.labels
        components, added = self.selection.projection(sample.values), self._added
        with one_thread():
            if sample.labels.max() >= 0:
                labels = extend_labels(sample, components, added, self._views(), settings)
            else:
                # A neighbourhood's mean includes the cell, whose own values would only add noise.
                matrices = [components, *added] if self.metadata.coordinates is None else added
                labels = first_clusters(matrices, sample.covariates, settings.n_new, settings.seed)
        return labels.astype(np.int32)

    def sizes(self, first_labels: np.ndarray) -> Sizes:
        """After a start, only the clusters that it gave cells are built."""
        settings, n_known = self.settings, int(self.given.max()) + 1
        n_clusters = max(n_known, int(first_labels.max()) + 1)
        n_clusters = n_clusters if settings.start.enabled else n_known + settings.n_new
        n_features, n_covariates, n_auxiliary = (x.shape[1] for x in self.sample[:3])
        shares = settings.as_published and len(self._added) == 1 and n_auxiliary == n_features
        return Sizes(n_features, n_clusters, n_known, n_covariates, n_auxiliary, shares)

    def context(self) -> Context:
        weights = Weights(**asdict(self.settings.loss))
        context = Context(weights._replace(entropy=0.0) if self.given.max() >= 0 else weights)
        if self.settings.as_published:
            return context
        values, by_column = self.sample.values, self.data.scale == "units"
        target = encoder = standardiser(values, by_column=by_column)
        if self._depth is not None:
            encoder = standardiser(at_depth(values, self._depth), by_column=by_column)
        if self._added:
            context = context._replace(
                auxiliary=standardiser(self.sample.auxiliary, by_column=True)
            )
        return context._replace(normaliser=target, encoder=encoder, depth=self._depth)

    def source(self, first_labels: np.ndarray, devices: Devices) -> Source:
        """Streams if the sample leaves cells out."""
        streams = self.n_cells > len(self.selection.rows)
        size = even_batch(self.settings.training.batch_size, devices, streams)
        source = SampleSource(size, with_neighbours=False)
        if not streams:
            return source
        labels = self.given.copy()
        labels[self.selection.rows] = first_labels
        share, seed = (devices.process_index, devices.process_count), self.settings.seed
        cells = CellArrays(
            {AUXILIARY: self._auxiliary},
            dict.fromkeys([VIEW, AUXILIARY], self.data.present),
            np.arange(len(labels), dtype=np.int32),
            covariates=self.metadata.covariates,
        )
        stream = ShuffledRows({VIEW: self._rows}, self.data.present, seed, share)
        return StreamSource(source, stream, cells, labels)

    def _views(self) -> list[np.ndarray]:
        values = self.sample.values
        if self._depth is None:
            centre, spread, _ = standardiser(values, by_column=self.data.scale == "units")
            return [np.nan_to_num((values - centre) / spread)]
        return [values] if self._depth > 0.9 else [values, at_depth(values, self._depth)]


def engine_inputs(sample: Table, cumulative: np.ndarray) -> StepInputs:
    """`cumulative` [cells] is the running sum of each sampled cell's chance to be drawn."""
    every, ones = np.ones(len(cumulative), bool), np.ones_like(cumulative)
    values = {VIEW: sample.values, AUXILIARY: sample.auxiliary}
    present = dict.fromkeys(values, every)
    cells = CellArrays(values, present, sample.rows, covariates=sample.covariates)
    return StepInputs(cells, Draws(cumulative, every[:, None], sample.labels, ones, ones))
