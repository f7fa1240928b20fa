"""The input is read once, into a copy that may spill to a scratch file."""

import gc
import tempfile
from collections import Counter

import anndata
import h5py
import numpy as np
import psutil
import pytest
from scipy import sparse

from mmidax.data import hdf5, packed
from mmidax.data.cells import open_cells
from mmidax.data.simulate import simulate, write_simulation
from mmidax.data.survey import measure
from mmidax.errors import InputError

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(0.5, (7000, 12)).astype(np.float32)


@pytest.mark.parametrize("budget", [0, 40_000, 2**29])
@pytest.mark.parametrize("odd", [255, 256, 65_535, 65_536, 2**24, 0.1, -3])
def test_the_copy_is_exact_whatever_one_block_holds(odd, budget, monkeypatch):
    monkeypatch.setattr(packed, "MEMORY_BYTES", budget)
    matrix = COUNTS.copy()
    matrix[4096:6144], matrix[3000, 5] = 0, odd
    copy, rows = measure(matrix, "real"), np.append(RNG.integers(7000, size=900), 3000)
    np.testing.assert_array_equal(copy.take(rows).toarray(), matrix[rows])
    np.testing.assert_array_equal(copy.dense(np.arange(7000)), matrix)
    assert (copy.dtype == np.uint16) == (odd in (255, 256, 65_535))


def test_columns_beyond_65536_are_kept():
    matrix = sparse.csr_array(([1.0, 2, 3], [0, 65_536, 69_999], [0, 2, 3]), (2, 70_000))
    assert (measure(matrix).take([0, 1]) != matrix).nnz == 0


def test_the_scratch_file_has_no_name_and_goes_with_the_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    before, copy = psutil.Process().num_fds(), measure(COUNTS)
    assert psutil.Process().num_fds() == before + 1 and not list(tmp_path.iterdir())
    del copy
    gc.collect()
    assert psutil.Process().num_fds() == before


def test_a_full_scratch_disk_is_named(adata, monkeypatch):
    class Full:
        tell = close = staticmethod(lambda: 0)

        def write(self, _):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(packed, "MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
    with pytest.raises(InputError, match=r"working copy .* No space left .* TMPDIR"):
        open_cells(adata)


@pytest.mark.parametrize("filters", [{}, {"shuffle": True}, {"fletcher32": True}])
@pytest.mark.parametrize(("shape", "chunks"), [((1000,), (64,)), ((100, 10), (7, 4))])
@pytest.mark.parametrize("dtype", ["<f4", ">i8", "u1"])
def test_compressed_rows_are_those_that_h5py_reads(shape, chunks, dtype, filters, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = RNG.integers(200, size=shape).astype(dtype)
        stored = file.create_dataset("x", data=values, chunks=chunks, compression="gzip", **filters)
        ours = hdf5.for_threads(stored)
        assert (ours is stored) == ("fletcher32" in filters)
        for rows in (slice(None), slice(5, 6), slice(7, 64), slice(60, 2000), slice(9, 9)):
            np.testing.assert_array_equal(ours[rows], values[rows])


def test_chunks_that_were_never_written_read_as_zeros(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("x", (100,), "f4", chunks=(10,), compression="gzip")
        stored[:10] = 1
        assert hdf5.for_threads(stored)[5:50].sum() == 5


def test_a_damaged_chunk_is_refused(adata, tmp_path):
    adata.write_h5ad(path := tmp_path / "a.h5ad", compression="gzip")
    with h5py.File(path, "r+") as file:
        file["X/data"].id.write_direct_chunk((0,), b"not deflated")
    with pytest.raises(InputError, match="damaged"):
        open_cells(path)


def test_a_compressed_transcriptome_is_decompressed_once(tmp_path, monkeypatch):
    options = {"depth": 500, "background": 20_000}
    write_simulation(path := tmp_path / "a.h5ad", 2000, 100, 3, compress=True, **options)
    expected, inflated, inflate = (
        simulate(2000, 100, 3, **options),
        Counter(),
        hdf5._Deflated._inflated,
    )

    def counted(self, corner):
        inflated[self, corner] += 1
        return inflate(self, corner)

    monkeypatch.setattr(hdf5._Deflated, "_inflated", counted)
    counts = open_cells(path).modalities["rna"].counts
    assert (anndata.read_h5ad(path).X != expected.X).nnz == 0
    path.write_bytes(b"")
    assert (counts.take(range(2000)) != expected.X).nnz == 0
    # Two threads may come to the chunk between their blocks at the same moment.
    n_borders = 2 * (2000 // counts.block_size)
    assert 20 < len(inflated) <= inflated.total() <= len(inflated) + n_borders
    assert expected.X[:, 100:].sum() == pytest.approx(expected.X[:, :100].sum(), rel=0.02)
    assert (expected.X[:, :100] != simulate(2000, 100, 3, depth=500).X).nnz == 0
