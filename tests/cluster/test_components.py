from dataclasses import replace

import jax
import numpy as np
import pytest

from mmidax.cluster.components import components, orthonormal
from mmidax.cluster.contrasts import summarise
from mmidax.data.counts import Counts
from mmidax.engine.local import using_devices
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.expression import Expression


@pytest.fixture
def x():
    rng = np.random.default_rng(0)
    return rng.normal(size=(700, 3)) * [9, 5, 2] @ rng.normal(size=(3, 70)) + rng.normal(
        size=(700, 70)
    )


def exact(x):
    """Cells further out than the median one count only as much as that does."""
    x = x - x.mean(0)
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    shrunk = x * np.minimum(1, np.sort(lengths, 0)[len(x) // 2] / lengths)
    return np.abs(x @ np.linalg.svd(shrunk, full_matrices=False)[2][:3].T)


@pytest.mark.parametrize(("n_devices", "memory"), [(1, None), (4, None), (1, 2**29)])
def test_each_group_gets_the_components_of_its_own_svd(x, n_devices, memory, as_accelerator):
    as_accelerator(memory)
    groups = np.split(np.random.default_rng(0).permutation(700), [25, 100])
    with using_devices(jax.devices()[:n_devices]):
        cells = Expression.of(Counts.of(x, "real"))
        found = components(cells, summarise(cells, groups), np.random.default_rng(0))
    assert [points.shape[1] for points in found] == [5, 15, 40]
    for points, rows in zip(found, groups, strict=True):
        np.testing.assert_allclose(np.abs(points[:, :3]), exact(x[rows]), atol=2e-3)


def test_components_are_those_of_the_cells_less_their_batches_shifts(x):
    batches, kinds = np.arange(700) % 3, (np.arange(700) % 5 > 1).astype(int)
    x += 20 * np.eye(3, 70)[batches]
    cells = replace(Expression.of(Counts.of(x, "real"), batches), kinds=kinds)
    (points,) = components(cells, summarise(cells, [np.arange(700)]), np.random.default_rng(0))
    expected = exact(x - batch_shifts(x, kinds, batches, 3)[batches])
    np.testing.assert_allclose(np.abs(points[:, :3]), expected, atol=2e-3)


def test_orthonormal_columns_span_the_rows(x):
    rows = x[:8].astype("f4")
    axes, theirs = np.asarray(orthonormal(rows)), np.linalg.qr(rows.T)[0]
    np.testing.assert_allclose(axes.T @ axes, np.eye(8), atol=1e-3)
    np.testing.assert_allclose(axes @ axes.T, theirs @ theirs.T, atol=1e-3)
