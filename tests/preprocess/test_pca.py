import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA

from mmidax.preprocess.depth import sampling_moments
from mmidax.preprocess.pca import principal_axes


def test_depth_trend_matches_scipy():
    depth, mean = np.exp(-1), np.exp(0.5)
    cell = stats.nbinom(10, 10 / (10 + depth * mean))
    first, second = (cell.expect(lambda x, n=n: np.log1p(x / depth) ** n) for n in (1, 2))
    found = [table[16, 150] for table in sampling_moments()]
    assert found == pytest.approx([first, second - first**2], rel=1e-5)


@pytest.mark.parametrize("n_cells", [100, 600])
def test_components_match_scikit_learns_up_to_sign(n_cells):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_cells, 3)) * [9, 5, 2] @ rng.normal(size=(3, 40))
    x += rng.normal(size=x.shape)
    x -= x.mean(0)
    expected = np.abs(PCA(3, svd_solver="full").fit_transform(x))
    np.testing.assert_allclose(np.abs(x @ principal_axes(x, 3)), expected, atol=1e-3)
