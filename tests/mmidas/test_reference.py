"""The paper's architecture against one float64 forward pass of the authors' model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from mmidax.mmidas.objective import couple, state_kl
from mmidax.nn.arm import Architecture, Arm, decode, init_arms
from mmidax.nn.layers import STATISTICS, Training
from mmidax.nn.likelihoods import Gaussian, PaperZeroInflated, Target

SHAPE = Architecture(hidden=16, embedding=4, categories=6, tau=0.1, input_dropout=0)
ARM = Arm(SHAPE, 40, Gaussian(relu=True))


@pytest.fixture(scope="module")
def reference(shared):
    with jax.enable_x64():
        yield dict(np.load(shared / "reference" / "mmidas_forward.npz"))


@pytest.fixture(scope="module")
def params(reference):
    def dense(name):
        return {"kernel": reference[f"{name}_w"], "bias": reference[f"{name}_b"]}

    output = {"kernel0": reference["output_w"], "bias0": reference["output_b"]}
    return {
        "encoder": {f"dense{i}": dense(f"encoder{i}") for i in range(5)},
        "category": dense("category"),
        "state_mean": dense("state_mean"),
        "state_variance": dense("state_var"),
        "decoder": {f"dense{i}": dense(f"decoder{i}") for i in range(5)} | output,
    }


@pytest.fixture(scope="module")
def encoding(reference, params):
    training = Training(jax.random.split(jax.random.key(0), 32), jnp.ones(32, bool))

    def encode(params, x, category):
        variables = {"params": params}
        return ARM.apply(
            variables, x, True, training, category, method="encode", mutable=[STATISTICS]
        )[0]

    return jax.jit(jax.vmap(encode))(params, reference["x"], reference["c"].argmax(-1))


def test_the_architecture_has_the_same_weights(params):
    ours, _ = jax.eval_shape(lambda: init_arms(jax.random.key(0), ARM, 3))
    assert jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, params)


def test_encoder(reference, encoding):
    for name in ("z", "q", "state_mean"):
        np.testing.assert_allclose(getattr(encoding, name), reference[name], atol=1e-9)
    np.testing.assert_allclose(encoding.state_log_variance, reference["state_logvar"], atol=1e-6)


def test_decoder(reference, params):
    for arm in range(3):
        output = decode(ARM, params, reference["c"][arm].argmax(-1), reference["state"])
        np.testing.assert_allclose(output[arm], reference["output"][arm], atol=1e-9)


def test_loss_terms(reference, encoding):
    kl = state_kl(encoding.state_mean, encoding.state_log_variance).mean(-1)
    np.testing.assert_allclose(kl, reference["kl"], rtol=1e-6)
    pairs = jax.jit(couple)(encoding.log_q, jnp.ones((3, 32), bool), jnp.ones(6, bool))
    np.testing.assert_allclose(pairs.distance.mean(), reference["mean_pair_distance"], rtol=1e-7)
    np.testing.assert_allclose(-pairs.entropy.mean(), reference["mean_pair_neg_entropy"], rtol=1e-7)


def test_zinb(reference):
    # The authors' code mirrors p, averages over genes and leaves out log x!.
    p, pi = (special.logit((1 - 1e-6) * (reference[k] + 1e-6)) for k in ("zinb_p", "zinb_pi"))
    counts = reference["counts"]
    log_prob = jax.jit(PaperZeroInflated().log_prob)(
        {}, (reference["output"], -p, pi), Target(counts, reference["x"])
    )
    loss = -(log_prob + special.gammaln(counts + 1).sum(-1)).mean(-1) / 40
    np.testing.assert_allclose(loss, reference["zinb_loss"], rtol=1e-6)
