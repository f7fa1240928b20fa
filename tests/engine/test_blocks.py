import time

import jax
import numpy as np
import pytest
from scipy import sparse

from mmidax.engine import Devices
from mmidax.engine.blocks import chosen_devices, dealing_to, densified, side_by_side


@pytest.mark.parametrize("density", [0, 0.01, 0.9])
def test_sparse_values_are_made_dense_on_the_device(density):
    values = sparse.random_array((300, 500), density=density, format="csr", dtype="f4", rng=0)
    dense = densified(values, (320, 512), jax.devices()[2])
    assert dense.device == jax.devices()[2]
    np.testing.assert_array_equal(dense, np.pad(values.toarray(), [(0, 20), (0, 12)]))


@pytest.mark.parametrize("n_devices", [1, 4])
def test_a_sparse_feed_is_dealt_as_its_dense_form_is(n_devices):
    values = sparse.random_array((3 * 8, 5), density=0.5, format="csr", dtype="f4", rng=0)
    ours, plain = Devices.use(n_devices).spread((values, values.toarray().reshape(3, 8, 5)), 3, 4)
    assert ours.sharding == plain.sharding and ours.shape == (4, 8, 5)
    np.testing.assert_array_equal(ours, plain)


def test_work_side_by_side_draws_the_same_whatever_finishes_first():
    def draws(devices, delay):
        def work(item, rng):
            time.sleep(delay * (item % 3))
            inner = side_by_side(lambda _, rng: rng.random(), range(2), rng)
            return chosen_devices(), (item, rng.random(), *inner)

        with dealing_to(devices):
            return zip(*side_by_side(work, range(12), np.random.default_rng(0)), strict=True)

    (_, alone), (places, together) = draws(jax.devices()[:1], 0), draws(jax.devices(), 0.01)
    assert alone == together and len({x for each in alone for x in each[1:]}) == 36
    assert places == tuple([device] for device in jax.devices() * 3)
