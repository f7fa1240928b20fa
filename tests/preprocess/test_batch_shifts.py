import numpy as np
import pytest

from mmidax.preprocess.batch_shifts import batch_shifts, new_shift


def test_shifts_are_the_ridge_regression_on_types_and_batches():
    rng = np.random.default_rng(0)
    x, types, batches = rng.normal(size=(60, 4)), rng.integers(-1, 3, 60), rng.integers(3, size=60)
    design = np.c_[np.eye(4)[types], np.eye(3)[batches]]
    weights = np.linalg.solve(design.T @ design + np.diag([0] * 4 + [2] * 3), design.T @ x)
    np.testing.assert_allclose(batch_shifts(x, types, batches, 3), weights[4:], atol=1e-5)


@pytest.mark.parametrize(("mix", "size"), [([0, 0, 1], 0.3), ([0.3, 0.3, 0.4], 30)])
def test_a_new_shift_is_found_for_one_type_alone_and_when_it_is_large(mix, size):
    rng = np.random.default_rng(0)
    means, shift = rng.normal(size=(3, 50)), size * rng.normal(size=50)
    x = means[rng.choice(3, 5000, p=mix)] + shift + rng.normal(size=(5000, 50))
    np.testing.assert_allclose(new_shift(x, means), shift, atol=0.1)
