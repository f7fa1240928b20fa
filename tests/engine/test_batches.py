import jax
import numpy as np
import pytest
from scipy import sparse

from mmidax.data.counts import Counts
from mmidax.data.stream import ShuffledRows
from mmidax.engine import Devices
from mmidax.engine.batches import CellArrays, Draws, SampleSource, StepInputs, StreamSource

ROWS = np.arange(40, dtype=np.int32)
VALUES = np.outer(ROWS, [1, 2]).astype("f4")
ONE_HOT = np.eye(3, dtype="f4")[ROWS % 3]
PRESENT = {"rna": ROWS % 5 > 0}


def inputs_of_ten(chances, **covariates):
    cells = CellArrays({"rna": VALUES}, PRESENT, ROWS, **covariates)
    ones = np.ones(10, "f4")
    draws = Draws(np.cumsum(chances, dtype="f4"), np.ones((10, 1), bool), ROWS[:10], ones, ones)
    return StepInputs(jax.tree.map(lambda x: x[:10], cells), draws)


def test_cells_are_drawn_by_their_chances():
    chances = np.arange(10) / 45
    draw = jax.jit(SampleSource(20_000, with_neighbours=False).draw)
    batch = draw(inputs_of_ten(chances), None, np.arange(20_000), jax.random.key(0))
    np.testing.assert_allclose(np.bincount(batch.rows) / 20_000, chances, atol=0.01)


@pytest.mark.parametrize("n_batches", [0, 3])
def test_streamed_and_sampled_cells_alternate_and_keep_their_own_rows(n_batches):
    sampled = {"batches": ROWS % 3} if n_batches else {"covariates": ONE_HOT}
    streamed = sampled if n_batches else {"covariates": sparse.csr_array(ONE_HOT)}
    inputs, cells = inputs_of_ten(np.ones(10), **sampled), CellArrays({}, PRESENT, ROWS, **streamed)
    stream = ShuffledRows({"rna": Counts.of(VALUES)}, ROWS >= 10, 0)
    source = StreamSource(SampleSource(60, False, n_batches), stream, cells, ROWS)
    fed = jax.tree.map(lambda x: x[0], Devices.use(1).spread(source.feed(0, 1, range(60)), 1))
    batch = jax.device_get(jax.jit(source.draw)(inputs, fed, np.arange(60), jax.random.key(0)))
    assert sorted(batch.rows[::2]) == list(range(10, 40)) and batch.rows[1::2].max() < 10
    np.testing.assert_array_equal(batch.views["rna"].values, VALUES[batch.rows])
    np.testing.assert_array_equal(batch.views["rna"].mask[:, 0], PRESENT["rna"][batch.rows])
    np.testing.assert_array_equal(batch.covariates, ONE_HOT[batch.rows])
    np.testing.assert_array_equal(batch.labels, batch.rows)
