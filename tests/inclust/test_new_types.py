import numpy as np
import pytest

from mmidax.inclust.new_types import seed_new_types


@pytest.mark.parametrize("seed", range(5))
def test_a_donor_that_keeps_its_types_markers_is_no_new_type(seed):
    """Three labelled types lie on three axes. The query adds a donor's cells, and a stranger."""
    rng, axes = np.random.default_rng(seed), 20 * np.eye(10)
    donor, stranger = axes[0] + 0.6 * axes[3], axes[4]
    means = np.vstack([axes[:3], axes[:3], donor, stranger])
    kinds = np.repeat(np.arange(8), [100, 100, 100, 100, 100, 100, 40, 40])
    points = means[kinds] + rng.normal(0, 2, (len(kinds), 10))
    labels, batch = np.where(kinds < 3, kinds, -1), np.eye(2)[(kinds >= 3).astype(int)]
    new = seed_new_types(points, labels, batch, 5, 1.0, seed) > 2
    assert new[kinds == 7].all()
    assert not new[kinds < 7].any()
