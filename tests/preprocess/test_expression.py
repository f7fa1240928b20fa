import jax
import numpy as np
import pytest

from mmidax.data.counts import Counts
from mmidax.engine.local import using_devices
from mmidax.preprocess.expression import Expression, Residuals


@pytest.fixture
def counts():
    rng = np.random.default_rng(0)
    return rng.poisson(rng.lognormal(0, 0.7, (900, 1)) * np.geomspace(0.2, 30, 70)).astype("f4")


def logged(counts):
    return np.log1p(counts / counts.sum(1, keepdims=True) * np.median(counts.sum(1)))


@pytest.mark.parametrize(("n_devices", "memory"), [(1, None), (4, None), (4, 2**28)])
def test_sums_are_at_the_depth_of_the_cells_chosen(counts, n_devices, memory, as_accelerator):
    as_accelerator(memory)
    groups = [np.array([5]), np.arange(0), np.arange(32), np.arange(440, 10, -1)]
    with using_devices(jax.devices()[:n_devices]):
        cells, chosen = Expression.of(Counts.of(counts)), np.arange(1, 900, 2)
        sums = cells.sums(
            [chosen[rows] for rows in groups], np.full(4, np.median(counts[chosen].sum(1)))
        )
    x = logged(counts[1::2])
    expected = [[y[rows].sum(0) for y in (x, x**2, np.expm1(x))] for rows in groups]
    np.testing.assert_allclose(sums, expected, rtol=1e-4)


def test_residuals_are_centred_and_no_longer_follow_depth(counts):
    cells, genes, x = Expression.of(Counts.of(counts)), np.arange(30), logged(counts)
    recipe = cells.residuals(np.arange(900), genes, x.mean(0)[genes], np.full(30, 2), (901, 64))
    blocks = np.asarray(jax.jit(Residuals.of, static_argnums=2)(recipe, cells.table, True))
    residuals, depth = blocks[:900, :30] / 2, np.log(counts.sum(1))
    assert not blocks[900:].any() and not blocks[:, 30:].any()
    np.testing.assert_allclose(residuals.mean(0), 0, atol=1e-4)
    before, after = (np.corrcoef(y.mean(1), depth)[0, 1] for y in (x[:, :30], residuals))
    assert before > 0.4 and abs(after) < 0.2
