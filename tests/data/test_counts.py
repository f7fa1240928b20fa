from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from mmidax.data.counts import Counts, concatenate
from mmidax.data.stream import ShuffledRows
from mmidax.data.survey import measure
from mmidax.errors import InputError
from mmidax.nn.normalise import log_normalised

DENSE = np.random.default_rng(0).poisson(0.5, (5000, 12)).astype(np.float32)


def spied(matrix):
    """Counts that note which rows were read."""
    inner, read = Counts.of(matrix), []

    def fetch(rows):
        read.extend(rows.tolist())
        return inner.fetch(rows)

    return replace(inner, fetch=fetch), read


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_every_storage_reads_as_canonical_float32(form, dtype):
    pieces = [block for _, block in Counts.of(form(DENSE.astype(dtype))).blocks()]
    assert len(pieces) > 1
    assert all(block.dtype == np.float32 and block.has_canonical_format for block in pieces)
    np.testing.assert_array_equal(sparse.vstack(pieces).toarray(), DENSE)


def test_a_messy_matrix_is_tidied_without_being_changed():
    matrix = sparse.csr_matrix((np.float32([1, 2, 0, 3]), [2, 0, 1, 2], [0, 4]), shape=(1, 3))
    block = Counts.of(matrix).take([0])
    assert (block.data.tolist(), block.indices.tolist()) == ([2, 4], [0, 2])
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([1, 2, 0, 3], [2, 0, 1, 2])


def test_offsets_past_two_to_the_31():
    n = 2**31 + 10
    data, indices = np.broadcast_to(np.float32(7), n), np.broadcast_to(np.int32(1), n)
    huge = Counts.of_csr(data, indices, np.array([0, n - 1, n]), 3)
    assert huge.take([1]).toarray().tolist() == [[0, 7, 0]]


def test_selecting_and_joining_match_numpy():
    padded = np.pad(DENSE, (0, 1))
    joined = concatenate([Counts.of(part) for part in np.split(DENSE, [7, 7, 3000])])
    columns, picked = [5, -1, 0, -1], np.array([4999, -1, 3, 3, 2999])
    chosen = joined.columns(columns).cells(picked)
    np.testing.assert_array_equal(chosen.take(range(5)).toarray(), padded[picked][:, columns])
    np.testing.assert_array_equal(joined.take(range(5, 3005)).toarray(), DENSE[5:3005])
    assert chosen.take([1]).nnz == 0 and chosen.present.tolist() == (picked >= 0).tolist()
    np.testing.assert_array_equal(
        joined.columns(columns).columns([2, 1, 0]).dense([7]), padded[[7]][:, [0, -1, 5]]
    )


def test_take_skips_what_it_does_not_need():
    spy, read = spied(DENSE)
    np.testing.assert_array_equal(spy.take([1, 3, 4900]).toarray(), DENSE[[1, 3, 4900]])
    assert read == [1, 3, 4900]


def test_log_normalised():
    block = sparse.csr_array(np.float32([[1, 3], [0, 0]]))
    expected = np.log1p([[2500, 7500], [0, 0]])
    np.testing.assert_allclose(log_normalised(block).toarray(), expected, 1e-6)
    for form in (np.asarray, jnp.asarray):
        np.testing.assert_allclose(log_normalised(form(block.toarray())), expected, 1e-6)
    assert log_normalised(block, None) is block
    tiny = np.geomspace(1e-9, 1e6, 99, dtype="f4")
    np.testing.assert_allclose(log_normalised(tiny, 1, library=1), np.log1p(tiny), 1e-6)


def test_measure_marks_empty_cells_and_places_bad_values():
    matrix = np.array([[1, 2], [0, 0], [0, 5.0]])
    measured = measure(matrix)
    assert (measured.scale, measured.take(range(3)).nnz) == ("counts", 3)
    assert measured.present.tolist() == [True, False, True]
    matrix[2] = 0, np.nan
    matrix[0] = np.nan
    assert measure(matrix, "units").present.tolist() == [False, True, True]
    with pytest.raises(InputError, match="NaN at row 1, column 1"):
        measure(matrix[1:])


ELIGIBLE = np.arange(len(DENSE)) % 7 > 0


def stream(matrix=None, seed=0, share=(0, 1)):
    matrices = {"x": matrix or Counts.of(DENSE)}
    return ShuffledRows(matrices, ELIGIBLE, seed, share)


def test_each_epoch_serves_every_eligible_cell_once():
    ids, values = stream().read(0, 2 * ELIGIBLE.sum())
    first, second = np.split(ids, 2)
    assert sorted(first) == sorted(second) == np.flatnonzero(ELIGIBLE).tolist()
    assert (first != second).mean() > 0.9
    np.testing.assert_array_equal(values["x"], DENSE[ids])


def test_the_stream_resumes_from_any_position():
    whole = stream().read(0, 9000)[0]
    resumed = stream()
    for position in (8000, 4200, 0):
        np.testing.assert_array_equal(resumed.read(position, 500)[0], whole[position:][:500])
    assert (stream(seed=1).read(0, 9000)[0] != whole).mean() > 0.9


def test_batches_from_a_sorted_file_are_mixed():
    batches = stream().read(0, 4000)[0].reshape(-1, 200)
    assert min(np.bincount(batch // 1000, minlength=5).min() for batch in batches) > 15


def test_processes_read_only_their_own_share():
    served = []
    for index in range(3):
        spy, read = spied(DENSE)
        served.append(set(stream(spy, share=(index, 3)).read(0, 3000)[0]))
        assert set(read) == served[-1]
    assert sum(map(len, served)) == len(set.union(*served)) == ELIGIBLE.sum()
