from dataclasses import dataclass, replace
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax import mmidas
from mmidax.mmidas.objective import Weights
from mmidax.mmidas.settings import ARCHITECTURE
from mmidax.nn.simplex import aitchison_distance

jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

G, K = 60, 6
KEY = jax.random.key(0)
SMALL = replace(ARCHITECTURE, hidden=8, embedding=4)
RNG = np.random.default_rng(0)
TYPES = np.arange(400) % 3
COUNTS = RNG.poisson(np.exp(RNG.normal(size=G) + RNG.normal(size=(3, G)))[TYPES])


@pytest.fixture(scope="module")
def trained():
    """Two seeds at once, with the defaults, on the first 300 cells."""
    algorithm = mmidas.algorithm(G, K, optax.adam(1e-3))

    def step(state, key):
        return algorithm.step(state, jax.random.choice(key, COUNTS[:300], (64,)), key)

    def train(key):
        return jax.lax.scan(step, algorithm.init(key), jax.random.split(key, 400))

    return algorithm, *jax.jit(jax.vmap(train))(jax.random.split(KEY, 2))


def test_the_defaults_learn_types_from_raw_counts_for_each_seed(trained):
    algorithm, states, metrics = trained
    assert metrics["loss"][0, -1] != metrics["loss"][1, -1]
    for found in jax.vmap(algorithm.assign, (0, None))(states, COUNTS[300:]):
        assert adjusted_rand_score(TYPES[300:], found) > 0.95


def test_pruning_drops_one_category_at_a_time_and_stops_at_the_types(trained):
    algorithm, states, _ = trained
    state, prune, left = jax.tree.map(lambda x: x[0], states), jit(algorithm.prune), []
    for _ in range(K):
        state = prune(state, COUNTS[300:], 0.9)
        left.append(int(state.context.active.sum()))
    assert left == [5, 4, 3, 3, 3, 3]
    for _ in range(K):
        state = prune(state, COUNTS[300:], 2.0)
    assert set(algorithm.assign(state, COUNTS).tolist()) == {int(state.context.active.argmax())}


def test_shard_map_takes_the_step_of_one_device():
    # With this optimiser the change in the weights is the gradient.
    build = partial(mmidas.algorithm, G, K, optax.sgd(1.0), architecture=SMALL)
    whole, cells = PartitionSpec(), PartitionSpec("cells")
    mapped = jax.shard_map(
        build(axis_name="cells").step,
        mesh=Mesh(np.array(jax.devices()), ("cells",)),
        in_specs=(whole, cells, whole),
        out_specs=whole,
    )
    arguments = build().init(KEY), COUNTS[:32], KEY
    results = jax.device_get([jit(step)(*arguments) for step in (mapped, build().step)])
    chex.assert_trees_all_close(*results, rtol=1e-3, atol=1e-3)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.Dense(3, name="mine")(x)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, c, state, covariates, n_features):
        return nn.Dense(n_features, name="mine")(c)


@dataclass(frozen=True)
class Poisson:
    n_outputs = 1

    def init(self, n_features):
        return {}

    def log_prob(self, params, outputs, target):
        return (target.values * outputs[0] - jnp.exp(outputs[0])).sum(-1)


def test_every_part_can_be_swapped_and_each_arm_follows_its_own_labels():
    algorithm = mmidas.algorithm(
        G,
        K,
        optax.chain(optax.adam(0.02), optax.contrib.reduce_on_plateau(patience=1000)),
        arms=3,
        architecture=replace(ARCHITECTURE, state=2),
        encoder=Encoder(),
        decoder=Decoder(),
        likelihood=Poisson(),
        augmenter=lambda key, cell, neighbour: 2 * cell,
        distance=lambda *arguments: 0 * aitchison_distance(*arguments) + 7,
        extra_loss=lambda params, encoding, batch: (params["state_mean"]["bias"] - 1).sum() ** 2,
        weights=Weights(reconstruction=0.1, labels=1000.0),
    )
    labels = TYPES[:60, None] + np.arange(3)

    def step(state, key):
        return algorithm.step(state, COUNTS[:60], key, labels)

    keys = jax.random.split(KEY, 600)
    state, metrics = jax.jit(lambda state: jax.lax.scan(step, state, keys))(algorithm.init(KEY))
    np.testing.assert_allclose(metrics["distance"], 7, rtol=1e-5)
    assert metrics["extra"][0] == pytest.approx(36) and metrics["extra"][-1] < 0.1
    np.testing.assert_array_equal(algorithm.encode(state, COUNTS[:60]).q.argmax(-1).T, labels)
    assert state.params["rna"]["encoder"]["mine"]["kernel"].shape == (3, G, 3)
    decoder = state.params["rna"]["decoder"]["mine"]
    rates = np.exp(decoder["kernel"][0, 0] + decoder["bias"][0])
    assert rates.sum() == pytest.approx(2 * COUNTS[:60:3].sum(1).mean(), rel=0.1)


def test_a_line_search_lowers_the_loss_of_a_fixed_batch():
    parts = {"encoder": Encoder(), "decoder": Decoder(), "likelihood": "gaussian", "arms": 1}
    smooth = replace(SMALL, straight_through=False)
    algorithm = mmidas.algorithm(G, K, optax.lbfgs(), architecture=smooth, **parts)
    state, step, losses = algorithm.init(KEY), jit(algorithm.step), []
    for _ in range(5):
        state, metrics = step(state, COUNTS[:32], KEY)
        losses.append(metrics["loss"])
    assert (np.diff(losses) < 0).all()
    assert step._cache_size() == 1


@pytest.mark.parametrize(
    ("parts", "cells", "labels", "message"),
    [
        ({}, COUNTS.T, None, "60"),
        ({}, COUNTS[0], None, "rank"),
        ({}, COUNTS, TYPES[:9], "400"),
        ({"decoder": Decoder(), "likelihood": "zinb"}, COUNTS, None, "decoder must give"),
        ({"distance": lambda a, b, active: a - b}, COUNTS, None, "distance must give"),
    ],
)
def test_wrong_shapes_are_named(parts, cells, labels, message):
    algorithm = mmidas.algorithm(G, K, optax.sgd(1.0), architecture=SMALL, **parts)
    with pytest.raises(AssertionError, match=message):
        jax.eval_shape(lambda: algorithm.step(algorithm.init(KEY), cells, KEY, labels))


def test_an_unknown_likelihood_is_refused():
    with pytest.raises(mx.InputError, match="zinb"):
        mmidas.algorithm(G, K, optax.sgd(1.0), likelihood="poisson")
