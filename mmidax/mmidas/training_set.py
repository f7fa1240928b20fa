"""Which cells each stage trains on, and for how long."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.stream import ShuffledRows
from mmidax.engine import Devices, Source
from mmidax.engine.batches import CellArrays, Draws, SampleSource, StreamSource, even_batch
from mmidax.mmidas.settings import Settings
from mmidax.mmidas.start import StartingPoint

_STREAMED, _STREAMED_WITHOUT_START = (0.25, 400), (1, 2000)
"""The share of the cells that refining streams, and its most steps. A start has seen them all."""
_TYPES_PER_SCHEDULE = 30
"""Coupling grows in proportion beyond this many types, so that each is still seen as often."""
_MOST_GROWTH = 2.0
"""The arms begin close to their types, and the state is shared, so more would add little."""
_GOLDEN_RATIO = (5**0.5 + 1) / 2
"""Its multiples, modulo 1, are evenly spread however few are taken."""


class TrainingSet:
    """Holds the sample on the devices, and streams the cells that it leaves out."""

    def __init__(
        self,
        data: Mapping[str, Counts],
        given: np.ndarray,
        start: StartingPoint,
        settings: Settings,
        devices: Devices,
        with_neighbours: bool,
        batches: np.ndarray | None = None,
    ) -> None:
        self.given, self.start, self.settings, self.devices = given, start, settings, devices
        self.batches, self.n_batches = batches, 0 if batches is None else int(batches.max()) + 1
        self.data = {name: measured.columns(start.columns[name]) for name, measured in data.items()}
        self.sample = CellArrays(
            {name: m.dense(start.rows) for name, m in self.data.items()},
            {name: m.present[start.rows] for name, m in self.data.items()},
            start.rows.astype(np.int32),
            start.neighbours.astype(np.int32),
            None if batches is None else batches[start.rows],
        )
        self.hidden = _hidden_cells(start, settings)
        self.resident: CellArrays = devices.replicate(self.sample)
        usable = np.any([m.present for m in data.values()], axis=0)
        self._streams = usable.sum() > len(start.rows)
        usable[start.rows[start.held_out | self.hidden.any(1)]] = False
        self._streamed = usable
        size = even_batch(settings.training.batch_size, devices, self._streams)
        self.sample_source = SampleSource(size, with_neighbours, self.n_batches)

    @cached_property
    def source(self) -> Source:
        if not self._streams:
            return self.sample_source
        share = self.devices.share
        stream = ShuffledRows(self.data, self._streamed, self.settings.seed, share)
        present = {name: m.present for name, m in self.data.items()}
        cells = CellArrays({}, present, np.arange(len(self.given), dtype="i4"), None, self.batches)
        stride = 2 if self.settings.start.enabled else 1
        return StreamSource(self.sample_source, stream, cells, self.given, stride)

    def draws(self, active: np.ndarray, refining: bool) -> Draws:
        """The cells of a pruned category lose their label, and go where the arms agree."""
        start, training = self.start, self.settings.training
        labels = np.where((start.labels >= 0) & active[start.labels], start.labels, -1)
        sizes = np.bincount(start.labels + 1)[start.labels + 1]
        chances = (sizes.max() / sizes) ** self.balance(start.labels)
        chances[start.labels < 0] = 1
        visible = np.ones_like(self.hidden) if refining else ~self.hidden
        visible[start.held_out] = False
        anchored = np.where(refining & (self.given[start.rows] < 0), training.anchored, 1)
        cumulative = np.cumsum(chances * visible.any(1)).astype("f4")
        importance = (chances[visible.any(1)].mean() / chances).astype("f4")
        # With a start, types are settled on the sample and only refined on all cells.
        streamed = np.bool_(refining or not self.settings.start.enabled)
        return Draws(
            cumulative, visible, labels.astype("i4"), anchored.astype("f4"), importance, streamed
        )

    def balance(self, categories: np.ndarray) -> np.ndarray:
        """How far the chance to be drawn makes up for each category's size."""
        training = self.settings.training
        was_given = categories <= self.given.max()
        return np.where(was_given, training.balance_of_labels, training.balance)

    def steps(self, length: int) -> int:
        """A stage's length in steps."""
        if self.settings.training.unit == "steps":
            return length
        return length * -(-int(self._streamed.sum()) // self.sample_source.batch_size)

    def coupling_steps(self) -> int:
        """More types lengthen this stage, within a bound."""
        training = self.settings.training
        growth = (self.start.labels.max() + 1) / _TYPES_PER_SCHEDULE
        growth = np.clip(growth, 1, _MOST_GROWTH) if training.unit == "steps" else 1
        return round(self.steps(training.coupling) * float(growth))

    def refining_steps(self) -> int:
        """Streaming lengthens this stage with the number of cells, within a bound."""
        planned = self.steps(self.settings.training.refining)
        if not (planned and self._streams):
            return planned
        share, most = _STREAMED if self.settings.start.enabled else _STREAMED_WITHOUT_START
        one_pass = 2 * int(self._streamed.sum()) // self.sample_source.batch_size
        return max(planned, min(round(share * one_pass), most))

    def close(self) -> None:
        """Free the devices' copy of the sample."""
        del self.resident


def _hidden_cells(start: StartingPoint, settings: Settings) -> np.ndarray:
    """[cells, arms] true where an arm does not see a cell until pruning is over.

    Cells are dealt out type by type, so that even a rare type has some in every fold.
    """
    pruning, arms = settings.pruning, np.arange(settings.arms)
    shuffled = np.random.default_rng(settings.seed).random(len(start.labels))
    places = np.empty(len(start.labels))
    places[np.lexsort([shuffled, start.labels])] = np.arange(len(places)) * _GOLDEN_RATIO % 1
    share = min(pruning.hidden_share, 1 / len(arms)) if pruning.cross_fit else pruning.hidden_share
    fold = arms if pruning.cross_fit else np.zeros_like(arms)
    return (places[:, None] // share == fold) & ~start.held_out[:, None]
