import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from mmidax.nn import noise
from mmidax.nn.arm import Architecture, Arm, decode, infer, init_arms, with_start
from mmidax.nn.layers import Training
from mmidax.nn.likelihoods import Gaussian, NegativeBinomial, Target

SHAPE = Architecture(
    encoder_layers=0,
    decoder_layers=1,
    hidden=8,
    embedding=3,
    categories=4,
    tau=None,
    linear_embedding=True,
    profiles=True,
)
ARM = Arm(SHAPE, 6, NegativeBinomial())
X = np.float32(np.random.default_rng(0).normal(size=(10, 6)))


@pytest.fixture(scope="module")
def arms():
    return init_arms(jax.random.key(0), ARM, 2)


def test_arms_differ_and_a_cell_does_not_depend_on_its_batch(arms):
    together, alone = infer(ARM, *arms, X), infer(ARM, *arms, X[3:4])
    assert not np.allclose(together.z[0], together.z[1])
    for many, one in zip(together, alone, strict=True):
        np.testing.assert_allclose(many[:, 3:4], one, atol=1e-5)


def test_the_state_is_that_within_the_chosen_category(arms):
    active = np.array([True, False, True, True])
    default = infer(ARM, *arms, X, active)
    assert not default.q[..., 1].any()
    likeliest = default.q[0].argmax(-1)
    same, other = (infer(ARM, *arms, X, active, c) for c in (likeliest, (likeliest + 1) % 4))
    np.testing.assert_allclose(same.state_mean[0], default.state_mean[0], atol=1e-6)
    assert (other.state_mean[0] != default.state_mean[0]).all()


def test_a_start_sets_what_the_arms_infer_and_decode(arms):
    rng = np.random.default_rng(1)
    profiles, encoder, head = (rng.normal(size=shape) for shape in [(4, 6), (6, 3), (3, 4)])
    params = with_start(arms[0], profiles=profiles, encoder_kernel=encoder, category_kernel=head)
    assert jax.tree.structure(params) == jax.tree.structure(arms[0])
    q = special.softmax(X @ encoder @ head, axis=1)
    np.testing.assert_allclose(infer(ARM, params, arms[1], X).q, [q, q], atol=1e-5)
    counts = decode(ARM, params, jnp.arange(4), jnp.zeros((4, 2)), 100.0)
    np.testing.assert_allclose(counts, [100 * special.softmax(profiles, axis=1)] * 2, rtol=0.03)


class Echo(nn.Module):
    def __call__(self, x, training):
        return x


def test_an_encoder_of_ones_own_gets_the_dropped_and_noisy_input():
    arm = Arm(Architecture(input_dropout=0.5, input_noise=0.05), 500, Gaussian(), Echo())
    params, statistics = init_arms(jax.random.key(0), arm, 1)
    x = jnp.ones((20, 500))
    np.testing.assert_array_equal(infer(arm, params, statistics, x).z[0], x)
    training = Training(noise.derive(jax.random.key(1), jnp.arange(20)), jnp.ones(20, bool))
    variables = {"params": jax.tree.map(lambda x: x[0], params)}
    z = np.asarray(jax.jit(arm.apply)(variables, x, Target(x, x), True, training).encoding.z)
    assert (z > 1).mean() == pytest.approx(0.5, abs=0.02)
    assert (z - 2 * (z > 1)).std() == pytest.approx(0.05, rel=0.05)
