import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmidax.data.counts import Counts
from mmidax.data.survey import measure
from mmidax.engine import Devices, blocks
from mmidax.engine.blocks import joined, longest, on_cells, on_items, padded_size
from mmidax.engine.local import local_mesh, using_devices
from mmidax.engine.resident import keeping_cells

VALUES = np.random.default_rng(0).poisson(0.5, (5000, 12)).astype(np.float32)


@pytest.fixture(params=[(1, None), (4, None), (1, 2**22), (4, 2**22)], ids=str)
def hardware(request, as_accelerator):
    """One or four devices, which are CPUs or else are treated as accelerators of that memory."""
    n_devices, memory = request.param
    as_accelerator(memory)
    with using_devices(jax.devices()[:n_devices]), keeping_cells():
        yield memory


def weighed(block, weights):
    return {"sums": block[0].astype(float) @ weights, "marks": block[1]}


def repeated(item, base):
    turns = longest(item["n"])
    return jax.lax.fori_loop(0, turns, lambda i, x: x + (i < item["n"]) * base, item["x"])


@pytest.mark.parametrize("n_cells", [0, 1, 5000])
def test_every_cell_gets_its_own_result(n_cells, hardware):
    cells, weights = (
        (measure(VALUES).cells(np.arange(n_cells)), np.arange(n_cells)),
        np.arange(12.0),
    )
    found = joined(on_cells(weighed, cells, weights))
    np.testing.assert_array_equal(found["sums"], VALUES[:n_cells] @ weights)
    np.testing.assert_array_equal(found["marks"], np.arange(n_cells))


def test_items_of_two_shapes_come_back_in_their_order(hardware):
    items = [{"n": np.int32(i % 7), "x": np.full(2 + i % 2, i, "f4")} for i in range(50)]
    found = on_items(repeated, items, np.float32(10), item_bytes=lambda _: 2**15, cpu_items=4)
    assert [x.tolist() for x in found] == [(i["x"] + 10 * i["n"]).tolist() for i in items]


def test_cells_that_fit_an_accelerator_are_read_once_for_any_of_their_genes(hardware):
    rows_read = []

    def fetch(rows):
        rows_read.extend(rows)
        return Counts.of(VALUES).fetch(rows)

    counts, marks = Counts(fetch, 12, np.ones(5000, bool)), np.zeros(5000)
    for genes, keep in [([1, 2, 5, 7], True), ([1, 2, 5, 7], True), ([7, 2], False), ([0], False)]:
        weights = np.arange(1.0, len(genes) + 1)
        found = joined(on_cells(weighed, (counts.columns(genes), marks), weights, keep=keep))
        np.testing.assert_array_equal(found["sums"], VALUES[:, genes] @ weights)
    assert len(rows_read) == 5000 * (2 if hardware else 4)  # The gene 0 was not kept.


def test_products_have_full_precision():
    compiled = blocks._compiled(weighed, (), 256, False, local_mesh())
    cells = jnp.ones((2048, 12)), jnp.ones(2048)
    text = compiled.lower(cells, np.ones(1, "i4"), (jnp.ones(12),)).as_text()
    assert re.findall(r"dot_general.*precision = \[(\w+)", text) == ["HIGHEST"]


def test_padded_sizes_are_few_and_large_enough():
    sizes = np.array([padded_size(n, 2048) for n in range(41_000)])
    assert (sizes >= np.arange(41_000)).all()
    assert np.unique(sizes).tolist() == [2048, 8192, 16384, 24576, 32768, 40960, 49152]


@pytest.mark.parametrize("n_devices", [1, 4])
def test_a_short_feed_is_padded_and_dealt_by_slot(n_devices):
    values = np.arange(3 * 8 * 5, dtype="u2").reshape(3, 8, 5)
    fed = Devices.use(n_devices).spread(values, 4)
    assert [shard.data.shape for shard in fed.addressable_shards] == [
        (4, 8 // n_devices, 5)
    ] * n_devices
    np.testing.assert_array_equal(fed, np.pad(values, [(0, 1), (0, 0), (0, 0)]))
