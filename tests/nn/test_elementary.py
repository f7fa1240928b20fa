import jax
import numpy as np
import pytest
from scipy import special

from mmidax.nn import elementary
from mmidax.nn.elementary import row_argmax, row_logsumexp, row_sum

WIDE = np.geomspace(1e-36, 1e36, 5001)
NEAR_ONE = np.linspace(0.5, 2, 5001)


@pytest.mark.parametrize(
    ("name", "exact", "x"),
    [
        ("reciprocal", np.reciprocal, np.r_[WIDE, NEAR_ONE]),
        ("exp", np.exp, np.linspace(-3, 3, 5001)),
        ("log", np.log, np.r_[WIDE, NEAR_ONE]),
        ("log1p", np.log1p, np.r_[0, WIDE, NEAR_ONE, np.nan]),
        ("small_log1p", np.log1p, np.r_[WIDE[WIDE < 1], np.linspace(0, 1, 5001)]),
    ],
)
def test_functions_agree_with_double_precision(name, exact, x):
    x = np.float32(x)
    np.testing.assert_allclose(getattr(elementary, name)(x), exact(np.float64(x)), rtol=6e-7)


@pytest.mark.parametrize("name", ["reciprocal", "exp", "log", "log1p", "small_log1p"])
def test_two_derivatives_are_right_and_only_a_cpu_gets_polynomials(name):
    ours, native = getattr(elementary, name), getattr(jax.numpy, name.removeprefix("small_"))
    x = np.float32([0.01, 0.3, 1.0])

    def slopes(f):
        return jax.jit(jax.vmap(jax.value_and_grad(jax.grad(f))))(x)

    def program(f, platform):
        return jax.jit(f).trace(x).lower(lowering_platforms=(platform,)).as_text()

    np.testing.assert_allclose(slopes(ours), slopes(native), rtol=1e-5)
    assert "stablehlo.multiply" in program(ours, "cpu")
    for platform in ("cuda", "tpu"):
        assert "stablehlo.multiply" not in program(ours, platform)


def test_exp_covers_the_range_of_float32_and_levels_off_below():
    x = np.linspace(-69, 88, 5001, dtype=np.float32)
    np.testing.assert_allclose(elementary.exp(x), np.exp(np.float64(x)), rtol=1e-5)
    np.testing.assert_allclose(elementary.exp(np.float32([-70, -1e4, -np.inf])), 2.0**-100, 1e-6)


def test_sums_over_a_row_and_their_gradients():
    rng = np.random.default_rng(0)
    x, weights = np.float32(30 * rng.normal(size=(2, 3, 50))), np.float32(rng.normal(size=(2, 3)))

    def value_and_slopes(f):
        return jax.jit(lambda x: (f(x), jax.grad(lambda x: (f(x) * weights).sum())(x)))(x)

    value, slopes = value_and_slopes(row_logsumexp)
    np.testing.assert_allclose(value, special.logsumexp(x, axis=-1), rtol=1e-6)
    np.testing.assert_allclose(slopes, weights[..., None] * special.softmax(x, axis=-1), atol=2e-5)
    value, slopes = value_and_slopes(row_sum)
    np.testing.assert_allclose(value, x.sum(-1), rtol=1e-4)
    np.testing.assert_array_equal(slopes, np.broadcast_to(weights[..., None], x.shape))


@pytest.mark.parametrize("width", [3, 65, 96, 1000])
def test_the_argmax_of_a_row_is_numpys_even_among_ties(width):
    x = np.float32(np.random.default_rng(0).integers(-width, 0, size=(2, 200, width)))
    x[0, 0], x[0, 1, -1], x[0, 2] = -np.inf, 1, 0
    np.testing.assert_array_equal(jax.jit(jax.vmap(row_argmax))(x), x.argmax(-1))
