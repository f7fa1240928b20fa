"""After training: what a network needs to judge its own calls, and which types are artefacts."""

import logging
from dataclasses import replace

import numpy as np
from scipy import sparse, stats
from sklearn.neighbors import NearestNeighbors

from mmidax.confidence.calibration import Calibration, fit_calibration
from mmidax.confidence.flags import (
    DOUBLETS,
    DYING,
    EMPTY,
    FLAGS,
    made_of_doublets,
    made_of_dying_cells,
)
from mmidax.confidence.model import Confidence
from mmidax.confidence.scoring import Scorer, depths, fit_scorer
from mmidax.confidence.simulation import shallower
from mmidax.confidence.type_model import TypeModel
from mmidax.data.counts import Counts
from mmidax.data.groups import group_means
from mmidax.data.scale import is_expression
from mmidax.data.unlog import as_counts
from mmidax.mmidas.network import Network
from mmidax.mmidas.training_set import TrainingSet
from mmidax.nn.normalise import log_normalised
from mmidax.preprocess.ambient import empty_droplets
from mmidax.preprocess.sampling import stratified_sample, thinned

logger = logging.getLogger(__name__)

_MANY_NEW = 0.2
_CELLS, _CELLS_PER_TYPE = 4000, 24
_CELLS_TO_CALIBRATE = 1000
_RATES = (1, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 32)
"""The shares of a held-out cell's counts that are tried. Whole cells matter most."""
_NEIGHBOURS = 15


def calibrated(
    network: Network, training_set: TrainingSet, mitochondrial: np.ndarray | None = None
) -> tuple[Network, np.ndarray]:
    """The network, and [categories] each one's flag.

    `mitochondrial` marks those genes among the first modality's.
    """
    cells = _Cells(network, training_set, mitochondrial)
    flags = cells.flags()
    # Flagged types are no standard for other cells, unless the user named them.
    sound = (flags == "") | (np.arange(len(flags)) <= training_set.given.max())
    fitted = {name: cells.scorer(name, sound[cells.types]) for name in training_set.data}
    confidence = Confidence(
        types={name: model for name, (model, _) in fitted.items()},
        scorers={name: scorer for name, (_, scorer) in fitted.items()},
        calibrations=cells.calibrations(),
    )
    codes = np.array([["", *FLAGS].index(flag) for flag in flags])
    confidence, codes = training_set.devices.broadcast((confidence, codes))
    return network.with_confidence(confidence), np.array(["", *FLAGS], object)[codes]


class _Cells:
    """Some of the sample, with enough of every type and modality."""

    def __init__(
        self, network: Network, training_set: TrainingSet, mitochondrial: np.ndarray | None
    ) -> None:
        self.network, self.training_set = network, training_set
        sample, start = training_set.sample, training_set.start
        strata = [(np.where(has, 0, -1), _CELLS // 4) for has in sample.present.values()]
        strata += [(np.where(start.held_out, 0, -1), _CELLS_TO_CALIBRATE)]
        strata += [(start.labels, _CELLS_PER_TYPE)]
        self.rows = stratified_sample(np.ones(len(start.rows), bool), _CELLS, strata)
        self.values = {
            name: own.take(sample.rows[self.rows]) for name, own in training_set.data.items()
        }
        self.mitochondrial = {name: np.zeros(x.shape[1]) for name, x in self.values.items()}
        if mitochondrial is not None:
            self.mitochondrial[next(iter(training_set.data))] += mitochondrial
        self.present = {name: has[self.rows] for name, has in sample.present.items()}
        self.batches = None if sample.batches is None else sample.batches[self.rows]
        self.given = training_set.given[start.rows[self.rows]]
        data = self._counts(self.values, np.arange(len(self.rows)))
        likeliest, self.embeddings = network.opinion(
            data, self.batches, lambda found: (found.logits.argmax(1), found.embeddings)
        )
        self.types = np.where(self.given >= 0, self.given, likeliest)
        labels = start.labels + 1
        taken = np.bincount(labels[self.rows], minlength=labels.max() + 1)
        self.weights = (np.bincount(labels) / np.maximum(taken, 1))[labels[self.rows]]

    def flags(self) -> np.ndarray:
        flags = np.full(len(self.network.variables.active), "", object)
        name, data = next(iter(self.training_set.data.items()))
        if not is_expression(data.scale):
            return flags
        here = self.present[name]
        counts, weights = as_counts(self.values[name][here], data.scale), self.weights[here]
        categories, types = np.unique(self.types[here], return_inverse=True)
        flags[categories[made_of_doublets(counts, types, np.bincount(types, weights))]] = DOUBLETS
        shares = counts @ self.mitochondrial[name] / np.maximum(counts.sum(axis=1), 1e-6)
        dying = made_of_dying_cells(shares, np.diff(counts.indptr), types, weights)
        flags[categories[dying]] = DYING
        empty = np.bincount(types, empty_droplets(counts, types)) > np.bincount(types) / 2
        flags[categories[empty & (categories > self.training_set.given.max())]] = EMPTY
        return flags

    def scorer(self, name: str, sound: np.ndarray) -> tuple[TypeModel, Scorer]:
        has = self.present[name]
        rows = np.flatnonzero(has & sound if (has & sound).sum() > has.sum() / 2 else has)
        values, scale = self.values[name][rows], self.training_set.data[name].scale
        types = np.unique(self.types[rows], return_inverse=True)[1]
        normaliser = self.network.variables.normalisers[name]

        def prepare(cells: sparse.csr_array, like: np.ndarray) -> np.ndarray:
            batches = None if self.batches is None else self.batches[rows[like]]
            return self.network.inputs(name, cells.toarray(), batches)

        abundance, detection = np.ones((2, values.shape[1]), np.float32)
        if is_expression(scale):
            some = values[thinned(np.arange(len(rows)), _CELLS)].toarray()
            abundance = np.expm1(log_normalised(some, normaliser.total)).mean(0)
            detection = (some > 0).mean(0, np.float32)
        own = abundance * self.mitochondrial[name] * is_expression(scale)
        own = (own * normaliser.spread / (own.sum() or 1)).astype(np.float32)

        x = prepare(values, np.arange(len(rows)))
        model, scorer = fit_scorer(values, x, types, self.weights[rows], scale, prepare, own)
        return model._replace(abundance=abundance, detection=detection), scorer

    def calibrations(self) -> dict[str, Calibration]:
        """From the held-out cells, as they are and with fewer of the first modality's counts."""
        (name, data), *others = self.training_set.data.items()
        held_out = self.training_set.start.held_out[self.rows]
        rows = thinned(np.flatnonzero(held_out), _CELLS_TO_CALIBRATE)
        if not len(rows):
            return {}
        rates = np.repeat(_RATES if is_expression(data.scale) else [1], len(rows))
        copies = np.resize(rows, len(rates))
        values = {key: x[copies] for key, x in self.values.items()}
        values[name] = shallower(values[name], data.scale, rates, np.random.default_rng(0))
        batches = None if self.batches is None else self.batches[copies]
        logits = self.network.opinion(self._counts(values, copies), batches, lambda x: x.logits)

        # With no label, a whole cell's type is its neighbours', and a part's is the whole cell's.
        voted = self._neighbours_types(name, rows, self.present[name] & ~held_out)
        truth = np.where(rates == 1, np.resize(voted, len(rates)), self.types[copies])
        truth = np.where(self.given[copies] >= 0, self.given[copies], truth)
        has = self.present[name]
        usual = group_means(depths(self.values[name])[has, None], self.types[has], logits.shape[1])
        shortfall = usual[logits.argmax(1), 0] - depths(values[name])
        fitted = fit_calibration(logits, truth, shortfall)
        return {name: fitted} | {key: fitted.at_full_depth() for key, _ in others}

    def _neighbours_types(self, name: str, rows: np.ndarray, voters: np.ndarray) -> np.ndarray:
        points = self.embeddings[name]
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, voters.sum())).fit(points[voters])
        votes = self.types[voters][search.kneighbors(points[rows], return_distance=False)]
        return stats.mode(votes, axis=1).mode

    def _counts(self, values: dict[str, sparse.csr_array], rows: np.ndarray) -> dict[str, Counts]:
        return {
            name: replace(
                Counts.of(values[name], m.scale), present=self.present[name][rows], dtype=m.dtype
            )
            for name, m in self.training_set.data.items()
        }


def note_new_cells(novelty: np.ndarray, key: str, without_batch: bool) -> None:
    n_new, n_cells = (novelty > 0.5).sum(), np.isfinite(novelty).sum()
    said = f"{n_new:,} of {n_cells:,} cells look new ({key}_novelty above 0.5)"
    if n_new > _MANY_NEW * n_cells:
        advice = "model.extend or mmidax extend adds types that the model lacks"
        if without_batch:
            advice = f"Their batch has been taken out, so they may be new or damaged: {advice}"
        else:
            advice = f"For a new batch, use model.adapt or predict --adapt; {advice}"
        logger.warning("%s. %s.", said, advice)
    elif n_cells:
        logger.info("%s. Up to about 5%% is usual even if no type is new.", said)
