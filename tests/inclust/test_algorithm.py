from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import adjusted_rand_score

from mmidax import inclust

G, KEY = 60, jax.random.key(0)
RNG = np.random.default_rng(0)
TYPES, BATCHES = np.arange(120) % 3, np.eye(2)[np.arange(120) % 2]
COUNTS = RNG.poisson(np.exp(RNG.normal(size=(3, G))[TYPES] + BATCHES @ RNG.normal(0, 0.5, (2, G))))


def test_labels_of_one_batch_reach_the_other_for_each_seed():
    algorithm = inclust.algorithm(G, 3, optax.adam(1e-3), n_covariates=2)
    labels = np.where(BATCHES[:, 0], TYPES, -1)

    def train(key):
        def step(state, key):
            return algorithm.step(state, COUNTS, key, labels, BATCHES)

        state, _ = jax.lax.scan(step, algorithm.init(key), jax.random.split(key, 200))
        return algorithm.assign(state, COUNTS, BATCHES)

    for found in jax.jit(jax.vmap(train))(jax.random.split(KEY, 2)):
        assert adjusted_rand_score(TYPES, found) > 0.95


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.Dense(5)(x)


def test_swapped_parts_take_the_same_step_on_four_devices_as_on_one():
    build = partial(
        inclust.algorithm,
        G,
        3,
        optax.sgd(1.0),
        encoder=Encoder(),
        decoder=nn.Dense(G),
        likelihood=lambda x, mean: -jnp.abs(x - 0 * mean),
        extra_loss=lambda params, latent, batch: (latent.unified**2).sum(-1),
    )
    state = build().init(KEY)
    assert state.params["own_decoder"]["kernel"].shape == (32, G)
    assert not {"encoder_0", "decoder", "output_kernel"} & set(state.params)
    mapped = jax.pmap(build(axis_name="i").step, "i", in_axes=(None, 0, None), out_axes=None)
    after, m = jax.device_get(mapped(state, COUNTS.reshape(4, -1, G), KEY))
    alone = jax.device_get(jax.jit(build().step)(state, COUNTS, KEY))
    chex.assert_trees_all_close((after, m), alone, rtol=1e-3, atol=1e-2)
    logs = np.log1p(1e4 * COUNTS / COUNTS.sum(1, keepdims=True))
    assert m["reconstruction"] == pytest.approx(np.abs(logs - logs.mean(0)).sum(1).mean(), rel=1e-5)
    assert m["loss"] == pytest.approx(
        m["reconstruction"] + m["kl"] / 10 - m["entropy"] + m["extra"]
    )


def test_covariates_that_are_left_out_are_refused():
    algorithm = inclust.algorithm(G, 3, optax.sgd(1.0), n_covariates=2)
    with pytest.raises(AssertionError, match=r"\(120, 2\)"):
        jax.eval_shape(lambda: algorithm.step(algorithm.init(KEY), COUNTS, KEY))
