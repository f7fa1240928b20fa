import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import special, stats

from mmidax.nn.likelihoods import LIKELIHOODS, Target, nb_log_prob, zinb_log_prob


def grid(*axes):
    return [np.float32(x).ravel() for x in np.meshgrid(*axes)]


def scipy_nb(x, mean, shape):
    shape = np.float64(shape)
    return stats.nbinom.logpmf(np.float64(x), shape, shape / (shape + mean))


def inflate(x, nb, dropout):
    dropout = np.float64(dropout)
    return np.where(x == 0, np.logaddexp(nb, dropout), nb) + special.log_expit(-dropout)


def plain_nb(x, logits, r):
    binomial = gammaln(x + r) - gammaln(r) - gammaln(x + 1)
    return binomial - r * jax.nn.softplus(logits) - x * jax.nn.softplus(-logits)


def plain_zinb(x, logits, r, dropout):
    nb = plain_nb(x, logits, r)
    return jnp.where(x == 0, jnp.logaddexp(nb, dropout), nb) - jax.nn.softplus(dropout)


def value_and_slopes(f, *args):
    wrt = tuple(range(1, len(args)))
    value, slopes = jax.jit(jax.vmap(jax.value_and_grad(f, wrt)))(*args)
    return np.stack([value, *slopes])


def test_counts_agree_with_scipy():
    x, logits, r, dropout = grid(
        [0, 1, 2, 3, 7, 40, 1000], [-9, -2, 0, 0.3, 5], [1e-6, 0.01, 0.7, 1, 5, 300], [-8, 0, 3]
    )
    nb = scipy_nb(x, r * np.exp(np.float64(logits)), r)
    np.testing.assert_allclose(jax.jit(nb_log_prob)(x, logits, r), nb, rtol=1e-5, atol=1e-5)
    zinb = jax.jit(zinb_log_prob)(x, logits, r, dropout)
    np.testing.assert_allclose(zinb, inflate(x, nb, dropout), rtol=1e-5, atol=1e-5)


def test_precision_holds_at_a_count_of_a_million_and_in_the_poisson_limit():
    x, mean, r = np.array([1e6, 1e6, 3]), np.array([1e6, 2e6, 2]), np.array([2, 30, 1e6])
    ours = jax.jit(nb_log_prob)(x, np.log(mean / r), r)
    np.testing.assert_allclose(ours, scipy_nb(x, mean, r), rtol=2e-5)


@pytest.mark.parametrize(
    ("fast", "plain", "n"), [(nb_log_prob, plain_nb, 3), (zinb_log_prob, plain_zinb, 4)]
)
def test_derivatives_agree_with_autodiff_in_double_precision(fast, plain, n):
    args = grid([0, 0.3, 1, 2, 9, 500], [-7, -1, 0.1, 4], [1e-4, 0.2, 1, 8, 200], [-5, 0.2, 6])[:n]
    with jax.enable_x64():
        expected = value_and_slopes(plain, *map(np.float64, args))
    np.testing.assert_allclose(value_and_slopes(fast, *args), expected, rtol=2e-5, atol=2e-5)


def test_extremes_are_finite():
    args = grid([0, 1e-6, 1, 1e6], [-1e4, -90, 0, 90, 1e4], [1e-8, 1, 1e8], [-1e4, 0, 1e4])
    assert np.isfinite(value_and_slopes(nb_log_prob, *args[:3])).all()
    assert np.isfinite(value_and_slopes(zinb_log_prob, *args)).all()


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_heads_agree_with_scipy(name):
    rng = np.random.default_rng(0)
    x, normalised = np.float32(rng.poisson(1.5, (5, 7))), rng.normal(size=(5, 7))
    a, b, c = outputs = rng.normal(size=(3, 5, 7))
    log_shape, library = rng.normal(size=7), x.sum(1, keepdims=True)
    mean = library * special.softmax(a, axis=1)
    nb = scipy_nb(x, mean, np.exp(log_shape))
    r, p, rectified = np.maximum(a, 0) + 1e-6, special.expit(b), np.maximum(a, 0)
    constant = stats.norm.logpdf(0)
    log_prob, expected = {
        "gaussian": (stats.norm.logpdf(normalised, a) - constant, a),
        "paper-gaussian": (stats.norm.logpdf(normalised, rectified) - constant, rectified),
        "nb": (nb, mean),
        "zinb": (inflate(x, nb, b), mean * special.expit(-b)),
        "paper-zinb": (
            inflate(x, stats.nbinom.logpmf(x, r, p), c),
            stats.nbinom.mean(r, p) * special.expit(-c),
        ),
    }[name]
    head, params = LIKELIHOODS[name], {"log_shape": log_shape}
    outputs = tuple(outputs[: head.n_outputs])
    ours = jax.jit(head.log_prob)(params, outputs, Target(x, normalised))
    np.testing.assert_allclose(ours, log_prob.sum(1), rtol=1e-5)
    np.testing.assert_allclose(jax.jit(head.mean)(params, outputs, library), expected, rtol=1e-5)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_heads_are_finite_on_empty_huge_and_missing_cells(name):
    head = LIKELIHOODS[name]
    x = np.float32([[0, 0, 0], [1e6, 0, 1], [np.nan, 2, 0]])
    outputs = (np.float32([[-200, 0, 200]] * 3),) * head.n_outputs

    def total(params, outputs):
        return head.log_prob(params, outputs, Target(x, np.log1p(x))).sum()

    params = {"log_shape": np.float32([-100, 0, 100])}
    results = jax.jit(jax.value_and_grad(total, (0, 1)))(params, outputs)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_the_gaussian_skips_missing_values():
    x = jnp.array([[np.nan, 3.0]])
    value, slope = jax.value_and_grad(
        lambda mean: LIKELIHOODS["gaussian"].log_prob({}, (mean,), Target(x, x))[0]
    )(jnp.ones((1, 2)))
    assert value == -2
    np.testing.assert_array_equal(slope, [[0, 2]])
