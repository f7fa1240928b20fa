"""What a fit trains on: the sample, its first labels and scales, and the stream."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict

import numpy as np
from threadpoolctl import threadpool_limits

from mmidax.data.measured import Measured
from mmidax.data.rows import select_columns, take
from mmidax.data.stream import ShuffledRows
from mmidax.engine import Devices
from mmidax.inclust.genes import at_depth, is_expression, normalised, usual_depth
from mmidax.inclust.network import Sizes
from mmidax.inclust.objective import VIEW, Context, Weights
from mmidax.inclust.plan import Plan
from mmidax.inclust.settings import Settings
from mmidax.inclust.side import Side, added_matrices, joined, standardiser
from mmidax.inclust.sources import CellSource, Stream, Table
from mmidax.inclust.start import cluster_unlabelled, extend_labels


class Supply:
    """`sample` holds only the labels that were given."""

    def __init__(
        self, data: Measured, given: np.ndarray, side: Side, plan: Plan, settings: Settings
    ) -> None:
        self.data, self.given, self.side = data, given, side
        self.plan, self.settings, self.n_cells = plan, settings, int(data.present.sum())
        self._rows = select_columns(normalised(data, plan.genes), plan.genes.columns)
        n_neighbours, rows = settings.spatial.neighbours, plan.rows
        added = added_matrices(self._rows, data.present, side, plan.projection, n_neighbours)
        self._auxiliary, self._added = joined(added, len(given)), [x[rows] for x in added]
        values, covariates = take(self._rows, rows).toarray(), side.covariates[rows].toarray()
        self.sample = Table(values, covariates, self._auxiliary[rows], given[rows], rows)
        self._depth = usual_depth(values) if is_expression(data.scale) else None

    def first_labels(self) -> np.ndarray:
        """[sampled cells] the given labels, and the start's for the other cells."""
        sample, settings = self.sample, self.settings
        if not settings.start.enabled or sample.labels.min() >= 0:
            return sample.labels
        known = sample, self.plan.projection(sample.values), self._added
        with threadpool_limits(1):  # Threads slow down small products on a busy machine.
            if sample.labels.max() < 0:
                labels = cluster_unlabelled(*known, self.side.coordinates is not None, settings)
            else:
                labels = extend_labels(*known, self._views(), settings)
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

    @contextmanager
    def source(self, first_labels: np.ndarray, devices: Devices) -> Iterator[CellSource]:
        """Streams if the sample leaves cells out."""
        size = self.settings.training.batch_size
        if self.n_cells == len(self.plan.rows):
            yield CellSource(devices.round_batch(size))
            return
        labels = self.given.copy()
        labels[self.plan.rows] = first_labels
        share, seed = (devices.process_index, devices.process_count), self.settings.seed
        with closing(ShuffledRows({VIEW: self._rows}, self.data.present, seed, share)) as shuffled:
            stream = Stream(shuffled, self.side.covariates, self._auxiliary, labels)
            yield CellSource(2 * devices.round_batch(-(-size // 2)), stream)

    def _views(self) -> list[np.ndarray]:
        values = self.sample.values
        if self._depth is None:
            centre, spread, _ = standardiser(values, by_column=self.data.scale == "units")
            return [np.nan_to_num((values - centre) / spread)]
        return [values] if self._depth > 0.9 else [values, at_depth(values, self._depth)]
