from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmidax.nn import layers
from mmidax.nn.layers import (
    STATISTICS,
    BatchNorm,
    Dense,
    Training,
    chosen_rows,
    product,
    wide_affine,
)

X = np.float32(np.random.default_rng(0).normal(3, 2, (12, 4)))
NORM = BatchNorm(momentum=0.25)


@jax.jit
def train(x, mask):
    return NORM.apply(NORM.init({}, x), x, Training(None, mask), mutable=[STATISTICS])


def test_batch_norm_uses_the_unmasked_cells_alone():
    mask = np.arange(12) < 8
    y, variables = train(np.where(mask[:, None], X, 1e30), mask)
    seen = X[mask]
    np.testing.assert_allclose(y[:8], (seen - seen.mean(0)) / seen.std(0), atol=1e-5)
    mean, variance = 0.25 * seen.mean(0), 0.75 + 0.25 * seen.var(0, ddof=1)
    np.testing.assert_allclose(NORM.apply(variables, X), (X - mean) / np.sqrt(variance), atol=1e-5)


def test_devices_pool_a_small_variance_in_one_exchange_even_if_one_has_no_cells():
    x, mask = np.float32(100 + X / 100), np.arange(12) >= 4
    pooled = jax.pmap(lambda x, mask: layers.masked_moments(x, mask, "i"), "i", out_axes=None)
    shares = x.reshape(4, 3, 4), mask.reshape(4, 3)
    count, mean, variance = pooled(*shares)
    assert count == 8
    np.testing.assert_allclose(mean, np.float64(x[mask]).mean(0), rtol=1e-6)
    np.testing.assert_allclose(variance, np.float64(x[mask]).var(0), rtol=2e-3)
    assert pooled.lower(*shares).compile().as_text().count(" all-reduce(") == 1


def test_an_empty_batch_leaves_the_running_statistics():
    y, variables = train(X, np.zeros(12, bool))
    assert not y.any()
    np.testing.assert_allclose(NORM.apply(variables, X), X)


def test_a_bfloat16_product_sums_in_float32():
    x, kernel = jnp.ones((2, 1001)), jnp.ones((1001, 3))  # bfloat16 cannot hold 1001.
    np.testing.assert_array_equal(product(x, kernel, "bfloat16"), np.full((2, 3), 1001))
    slope = jax.jit(jax.grad(lambda k: (product(X, k, "bfloat16") ** 2).sum()))
    np.testing.assert_allclose(slope(X.T), 2 * X.T @ X @ X.T, rtol=0.02)
    assert "bf16" in slope.lower(X.T).as_text()


def test_the_fast_gradients_of_large_layers_are_the_plain_ones():
    rng = np.random.default_rng(0)
    shapes = [(512, 520), (520, 3), (3,), (3, 40), (40,)]
    arrays = [np.float32(rng.normal(size=shape)) for shape in shapes]

    def fast(x, first, first_bias, second, second_bias):
        h = Dense(3).apply({"params": {"kernel": first, "bias": first_bias}}, x)
        return (wide_affine(h, second, second_bias, "float32") ** 2).mean()

    def plain(x, first, first_bias, second, second_bias):
        return (((x @ first + first_bias) @ second + second_bias) ** 2).mean()

    ours, expected = (jax.jit(jax.value_and_grad(f, range(5)))(*arrays) for f in (fast, plain))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


def test_looking_rows_up_has_the_value_and_gradients_of_the_product():
    one_hot = np.eye(12, dtype="f4")[[3, 0, 3, 7]]
    ours, expected = (
        jax.value_and_grad(lambda c, k, f=f: jnp.sin(f(c, k, "float32")).sum(), (0, 1))(one_hot, X)
        for f in (chosen_rows, product)
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize(("capability", "rounds"), [("7.5", False), ("8.0", True), ("12.0", True)])
def test_bfloat16_is_asked_only_of_a_gpu_that_has_it(capability, rounds, monkeypatch, caplog):
    gpu = SimpleNamespace(compute_capability=capability, device_kind="GPU")
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(layers, "_has_bfloat16", layers._has_bfloat16.__wrapped__)
    program = jax.make_jaxpr(lambda x: product(x, x, "bfloat16"))(np.eye(2))
    assert ("BF16" in str(program)) == rounds
    assert ("no bfloat16" in caplog.text) != rounds
