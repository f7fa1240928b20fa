import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from mmidax.nn import noise


def cell_keys(seed, n=400):
    return noise.derive(jax.random.key(seed), jnp.arange(n))


@pytest.mark.parametrize(
    ("sampler", "law"),
    [
        (noise.uniform, "uniform"),
        (noise.normal, "norm"),
        (noise.gumbel, "gumbel_r"),
        (noise.jitter, stats.uniform(-(3**0.5), 12**0.5).cdf),
    ],
)
def test_samples_follow_their_law(sampler, law):
    assert stats.kstest(np.ravel(sampler(cell_keys(0), 500)), law).pvalue > 0.001


def test_cells_columns_seeds_and_streams_are_uncorrelated():
    x = np.asarray(noise.normal(cell_keys(0), 400))
    for matrix in (x, x.T):
        scores = np.corrcoef(matrix)[np.triu_indices(400, 1)] * 20
        assert scores.std() == pytest.approx(1, abs=0.02)
        assert np.abs(scores).max() < 5.5
    others = [noise.normal(cell_keys(1), 400), noise.normal(noise.derive(cell_keys(0), 0), 400)]
    for other in [*others, x.T, np.roll(x, 1, 0), np.roll(x, 1, 1)]:
        assert abs(np.corrcoef(x.ravel(), np.ravel(other))[0, 1]) < 0.012


def test_a_cell_gets_the_same_noise_alone_and_in_a_batch():
    alone = noise.uniform(noise.derive(jax.random.PRNGKey(3), 7), 9)
    np.testing.assert_array_equal(alone, noise.uniform(cell_keys(3), 9)[7])


def test_derived_keys_are_distinct_and_work_with_jax_random():
    keys = noise.derive(cell_keys(0, 200)[:, None], jnp.arange(200))
    assert len(np.unique(jax.random.key_data(keys).reshape(-1, 2), axis=0)) == 40_000
    assert jax.random.uniform(keys[0, 1]) != jax.random.uniform(keys[1, 0])


def test_dropout_has_its_rate_and_keeps_the_mean():
    x = np.asarray(noise.dropout(cell_keys(0), jnp.ones((400, 500)), 0.2))
    assert (x == 0).mean() == pytest.approx(0.2, abs=0.004)
    assert x.mean() == pytest.approx(1, abs=0.005)
    assert (x == 0).sum(1).var() == pytest.approx(500 * 0.2 * 0.8, rel=0.25)
