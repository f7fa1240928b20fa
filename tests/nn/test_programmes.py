"""The linear decoder and its posterior, against their formulas."""

import jax
import numpy as np
import optax
import pytest
from scipy import special, stats

from mmidax import mmidas
from mmidax.mmidas import objective
from mmidax.mmidas.settings import ARCHITECTURE
from mmidax.nn.arm import Architecture, Arm, decode, infer, init_arms, with_start
from mmidax.nn.likelihoods import NegativeBinomial, Target
from mmidax.nn.normalise import Normaliser
from mmidax.nn.programmes import MIXING_SCALE

KEY = jax.random.key(0)
SHAPE = Architecture(decoder_layers=0, categories=3, profiles=True, programmes=4)
ARM = Arm(SHAPE, 30, NegativeBinomial())


@pytest.fixture(scope="module")
def arm():
    params, statistics = init_arms(KEY, ARM, 1)
    profiles = np.random.default_rng(0).normal(size=(3, 30))
    return with_start(params, profiles=profiles), statistics


def test_the_log_mean_is_the_profile_and_the_types_own_loadings(arm):
    own = jax.tree.map(lambda x: np.asarray(x[0]), arm[0]["decoder"])
    loadings = MIXING_SCALE * own["mixing"].reshape(3, 2, 4) @ own["dictionary"]
    states = np.random.default_rng(1).normal(0, 20, (3, 2))
    logs = own["profiles"] + np.einsum("ks,ksg->kg", states, loadings)
    found = decode(ARM, arm[0], np.arange(3), states, 100.0)[0]
    np.testing.assert_allclose(found, 100 * special.softmax(logs, axis=1), rtol=1e-3)


def test_a_gene_that_was_not_measured_is_left_out_and_not_taken_for_zero(arm):
    counts = np.tile(1000 * special.softmax(arm[0]["decoder"]["profiles"][0, 0]), (3, 1))
    counts[1, :10], counts[2, :10] = np.nan, 0
    found = infer(ARM, *arm, np.zeros((3, 30)), True, np.zeros(3, int), Target(counts, counts))
    sizes = np.abs(found.state_mean[0]).max(1)
    assert sizes[0] < 1e-5 and sizes[1] < 1e-5 and sizes[2] > 1e-4
    assert (found.state_log_variance[0, 1] > found.state_log_variance[0, 0]).all()


def test_memory_does_not_grow_with_types_times_axes_times_genes():
    shape = Architecture(**vars(ARCHITECTURE) | {"categories": 5000})
    modalities = {"rna": objective.Modality(shape, 1, 2000, NegativeBinomial())}
    decoder = jax.eval_shape(lambda: objective.init(KEY, modalities))[0]["rna"]["decoder"]
    assert sum(x.size for x in decoder.values()) < 2 * decoder["profiles"].size


def test_the_bound_is_close_under_the_exact_likelihood_of_a_factor_model():
    rng = np.random.default_rng(0)
    loadings = np.linalg.qr(rng.normal(size=(20, 2)))[0].T * [[4], [3]]
    cells = rng.normal(size=(6000, 2)) @ loadings + rng.normal(size=(6000, 20))
    shape = Architecture(**vars(ARCHITECTURE) | {"state": 2})
    parts = {"likelihood": "gaussian", "normaliser": Normaliser(), "architecture": shape}
    algorithm = mmidas.algorithm(20, 1, optax.sgd(0.0), **parts)
    state = algorithm.init_from_types(KEY, cells[:3000], np.zeros(3000, int))
    exact = stats.multivariate_normal(cov=loadings.T @ loadings + np.eye(20)).logpdf(cells[3000:])
    bound = algorithm.log_likelihood(state, cells[3000:], KEY) - 10 * np.log(2 * np.pi)
    assert -0.15 < bound.mean() - exact.mean() < 0.03


def test_a_standard_normal_prior_of_ones_own_gives_the_exact_divergence_on_average():
    counts = np.random.default_rng(0).poisson(3, (4000, 12))

    def kl(prior):
        algorithm = mmidas.algorithm(12, 2, optax.sgd(0.0), state_prior=prior)
        return float(jax.jit(algorithm.step)(algorithm.init(KEY), counts, KEY)[1]["kl"])

    def normal(mean):
        return lambda state, c: jax.scipy.stats.norm.logpdf(state, mean).sum(-1)

    assert kl(normal(0)) == pytest.approx(kl(None), abs=0.1)
    assert kl(normal(1)) == pytest.approx(kl(None) + ARCHITECTURE.state / 2, abs=0.3)
