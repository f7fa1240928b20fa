import numpy as np
import pytest
from scipy import sparse

from mmidax.data import rows
from mmidax.data.measured import measure
from mmidax.data.stream import ShuffledRows
from mmidax.errors import InputError

DENSE = np.random.default_rng(0).poisson(0.5, (5000, 12)).astype(np.float32)


class Spy:
    """Rows that note which were read."""

    def __init__(self, matrix):
        self.inner, self.shape, self.spans = rows.as_rows(matrix), matrix.shape, []

    def read(self, start, stop):
        self.spans.append((start, stop))
        return self.inner.read(start, stop)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_every_storage_reads_as_canonical_float32(form, dtype):
    pieces = [block for _, block in rows.blocks(rows.as_rows(form(DENSE.astype(dtype))))]
    assert len(pieces) > 1
    assert all(block.dtype == np.float32 and block.has_canonical_format for block in pieces)
    np.testing.assert_array_equal(sparse.vstack(pieces).toarray(), DENSE)


def test_a_messy_matrix_is_tidied_without_being_changed():
    matrix = sparse.csr_matrix((np.float32([1, 2, 0, 3]), [2, 0, 1, 2], [0, 4]), shape=(1, 3))
    block = rows.as_rows(matrix).read(0, 1)
    assert (block.data.tolist(), block.indices.tolist()) == ([2, 4], [0, 2])
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([1, 2, 0, 3], [2, 0, 1, 2])


def test_offsets_past_two_to_the_31():
    n = 2**31 + 10
    data, indices = np.broadcast_to(np.float32(7), n), np.broadcast_to(np.int32(1), n)
    huge = rows.compressed_rows(data, indices, np.array([0, n - 1, n]), 3)
    assert huge.read(1, 2).toarray().tolist() == [[0, 7, 0]]


def test_selecting_and_joining_match_numpy():
    padded = np.pad(DENSE, (0, 1))
    joined = rows.concatenate([rows.as_rows(part) for part in np.split(DENSE, [7, 7, 3000])])
    columns, picked = [5, -1, 0, -1], np.array([4999, -1, 3, 3, 2999])
    chosen = rows.select_rows(rows.select_columns(joined, columns), picked)
    np.testing.assert_array_equal(chosen.read(0, 99).toarray(), padded[picked][:, columns])
    np.testing.assert_array_equal(joined.read(5, 3005).toarray(), DENSE[5:3005])
    assert chosen.read(1, 2).nnz == 0


def test_take_skips_what_it_does_not_need():
    spy = Spy(DENSE)
    np.testing.assert_array_equal(rows.take(spy, [1, 3, 4900]).toarray(), DENSE[[1, 3, 4900]])
    assert spy.spans == [(1, 4), (4900, 4901)]


def test_log_normalised():
    block = sparse.csr_array(np.float32([[1, 3], [0, 0]]))
    expected = np.log1p([[2500, 7500], [0, 0]])
    np.testing.assert_allclose(rows.log_normalised(block, "counts").toarray(), expected, 1e-6)
    assert rows.log_normalised(block, "log") is block


def test_measure_marks_empty_cells_and_places_bad_values():
    matrix = np.array([[1, 2], [0, 0], [0, 5.0]])
    measured = measure(matrix)
    assert (measured.scale, measured.n_nonzero) == ("counts", 3)
    assert measured.present.tolist() == [True, False, True]
    matrix[2] = 0, np.nan
    matrix[0] = np.nan
    assert measure(matrix, "units").present.tolist() == [False, True, True]
    with pytest.raises(InputError, match="NaN at row 1, column 1"):
        measure(matrix[1:])


ELIGIBLE = np.arange(len(DENSE)) % 7 > 0


def stream(matrix=None, seed=0, share=(0, 1), buffer_bytes=50_000):
    matrices = {"x": matrix or rows.as_rows(DENSE)}
    return ShuffledRows(matrices, ELIGIBLE, seed, share, buffer_bytes=buffer_bytes)


@pytest.mark.parametrize("buffer_bytes", [50_000, 2**27])
def test_each_epoch_serves_every_eligible_cell_once(buffer_bytes):
    ids, values = stream(buffer_bytes=buffer_bytes).read(0, 2 * ELIGIBLE.sum())
    first, second = np.split(ids, 2)
    assert sorted(first) == sorted(second) == np.flatnonzero(ELIGIBLE).tolist()
    assert (first != second).mean() > 0.9
    np.testing.assert_array_equal(values["x"].toarray(), DENSE[ids])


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
        spy = Spy(DENSE)
        own = stream(spy, share=(index, 3))
        spy.spans.clear()
        served.append(set(own.read(0, 3000)[0]))
        own.close()
        touched = {row for span in spy.spans for row in range(*span) if ELIGIBLE[row]}
        assert touched == served[-1]
    assert sum(map(len, served)) == len(set.union(*served)) == ELIGIBLE.sum()
