from functools import partial
from itertools import combinations

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special, stats

from mmidax.batch import AXIS, Batch, View
from mmidax.mmidas import objective
from mmidax.mmidas.objective import Context, Modality, Weights
from mmidax.nn import noise
from mmidax.nn.arm import Architecture
from mmidax.nn.likelihoods import Gaussian, ZeroInflated
from mmidax.nn.normalise import Normaliser

# Compiling takes far longer here than running. Later versions of JAX lack the last option.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    QUICKLY["xla_cpu_use_fusion_emitters"] = False
jit = partial(jax.jit, compiler_options=QUICKLY)

N, K = 24, 5
SHAPE = Architecture(
    hidden=8,
    encoder_layers=0,
    decoder_layers=0,
    embedding=3,
    categories=K,
    tau=None,
    linear_embedding=True,
    profiles=True,
)
MODALITIES = {
    "rna": Modality(SHAPE, 2, 12, ZeroInflated()),
    "ephys": Modality(SHAPE, 1, 4, Gaussian()),
}
KEY = jax.random.key(0)
ACTIVE = np.arange(K) != 2
WEIGHTS = Weights(reconstruction=0.7, kl=0.3, distance=0.01, entropy=0.9, agreement=2.0, labels=1.5)


def blend(share, key, cell, neighbour):
    return jnp.where(noise.uniform(key, len(cell)) < share, neighbour, cell)


CONTEXT = Context(
    ACTIVE,
    WEIGHTS,
    {"rna": Normaliser(1.0, 2.0, 20.0), "ephys": Normaliser()},
    {"rna": Partial(blend, 0.5)},
    {"rna": 1.0, "ephys": 1.0},
)
evaluate = jit(jax.value_and_grad(partial(objective.loss, modalities=MODALITIES), has_aux=True))


@pytest.fixture(scope="module")
def model():
    return jit(lambda key: objective.init(key, MODALITIES))(KEY)


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    counts, ephys = np.float32(rng.poisson(2, (N, 3, 12))), np.float32(rng.normal(size=(N, 4)))
    counts[8], ephys[:6], ephys[9, 1] = 0, np.nan, np.nan
    views = {
        "rna": View(counts[:, 0], rng.random((N, 2)) < 0.8, counts[:, 1:]),
        "ephys": View(ephys, np.arange(N)[:, None] >= 6),
    }
    return Batch(views, np.arange(N), np.arange(N), rng.integers(-1, K, N))


def test_the_loss_weighs_its_terms_as_eq_19_does(model, batch):
    (loss, (_, m)), grads = evaluate(*model, batch, CONTEXT, KEY)
    arms = 3 * (2 * (0.7 * m["reconstruction"] + 0.3 * m["kl"]) + 1.5 * m["labels"])
    pairs = 3 * (0.01 * m["distance"] - 0.9 * 2 * m["entropy"] + 2 * m["agreement"])
    assert loss == pytest.approx(float(arms + pairs), rel=1e-5)
    assert all(np.isfinite(g).all() and g.any() for g in jax.tree.leaves(grads))
    assert not grads["rna"]["category"]["kernel"][..., 2].any()
    assert not grads["rna"]["decoder"]["profiles"][:, 2].any()


def test_a_scale_weighs_one_modalitys_reconstruction(model, batch):
    _, plain = evaluate(*model, batch, CONTEXT, KEY)
    _, scaled = evaluate(*model, batch, CONTEXT._replace(scales={"rna": 1.0, "ephys": 3.0}), KEY)
    for name, factor in [("rna", 1), ("ephys", 3)]:
        expected = factor * plain[name]["decoder"]["bias0"]
        np.testing.assert_allclose(scaled[name]["decoder"]["bias0"], expected, rtol=1e-4)


def test_importance_weighs_a_cells_likelihood_and_state_but_not_its_category(model, batch):
    def terms(importance):
        weighed = batch._replace(importance=np.float32(importance))
        return evaluate(*model, weighed, CONTEXT, KEY)[0][1][1]

    odd = np.arange(N) % 2
    whole, first, second = terms(np.ones(N)), terms(3 * odd), terms(1 - odd)
    for name in ("reconstruction", "kl"):
        assert 0 < second[name] < whole[name]
        assert first[name] / 3 + second[name] == pytest.approx(float(whole[name]), rel=1e-5)
    for name in ("labels", "distance", "agreement"):
        assert first[name] == whole[name]


def test_coupling_and_labels_match_loops_over_the_allowed_cells():
    rng = np.random.default_rng(1)
    log_q = special.log_softmax(np.where(ACTIVE, rng.normal(size=(3, N, K)), -1e30), axis=-1)
    mask, labels = rng.random((3, N)) < 0.7, rng.integers(-1, K, N)
    q = np.exp(log_q)[..., ACTIVE]
    scaled = [np.log(q[a]) / np.sqrt(q[a, mask[a]].var(0, ddof=1) + 1e-3) for a in range(3)]
    expected = []
    for a, b in combinations(range(3), 2):
        terms = [
            ((scaled[a] - scaled[b]) ** 2).sum(1),
            stats.entropy(q[a], axis=1) + stats.entropy(q[b], axis=1),
            -np.log((q[a] * q[b]).sum(1)),
            q[a].argmax(1) == q[b].argmax(1),
        ]
        expected.append([term[mask[a] & mask[b]].mean() for term in terms])
    ours = jit(objective.couple)(log_q, mask, ACTIVE, 1e-3)
    np.testing.assert_allclose(np.transpose(ours), expected, rtol=1e-4)
    known = mask & (labels >= 0) & (labels != 2)
    expected = [-log_q[a, known[a], labels[known[a]]].mean() for a in range(3)]
    ours = jit(objective.label_loss)(log_q, labels, mask, ACTIVE)
    np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_masked_cells_change_nothing(model, batch):
    before = jax.block_until_ready(evaluate(*model, batch, CONTEXT, KEY))
    rna, ephys = batch.views["rna"], batch.views["ephys"]
    assert not rna.mask.all()
    rna.neighbours[~rna.mask], ephys.values[:6] = 1e6, 50
    chex.assert_trees_all_equal(evaluate(*model, batch, CONTEXT, KEY), before)


def test_a_batch_with_every_cell_masked_teaches_nothing(model, batch):
    views = {name: v._replace(mask=np.zeros_like(v.mask)) for name, v in batch.views.items()}
    (_, (statistics, metrics)), grads = evaluate(*model, batch._replace(views=views), CONTEXT, KEY)
    assert not any(leaf.any() for leaf in jax.tree.leaves((metrics, grads)))
    chex.assert_trees_all_equal(statistics, model[1])


def test_noise_follows_the_key_and_the_slots(model, batch):
    def loss(batch, key):
        return float(evaluate(*model, batch, CONTEXT, key)[0][0])

    flipped = jax.tree.map(lambda x: x[::-1], batch)
    assert loss(flipped, KEY) == pytest.approx(loss(batch, KEY), rel=1e-5)
    assert loss(batch, jax.random.key(1)) != pytest.approx(loss(batch, KEY), rel=1e-4)


def test_each_arm_gets_its_own_neighbour_or_else_the_cell(batch):
    view, keys = batch.views["rna"], jax.random.split(KEY, (2, N))
    copies = jit(objective.augment)(Partial(blend, 1.0), keys, view)
    np.testing.assert_array_equal(copies, view.neighbours.swapaxes(0, 1))
    copies = jit(objective.augment)(Partial(blend, 1.0), keys, view._replace(neighbours=None))
    np.testing.assert_array_equal(copies, [view.values] * 2)


def test_four_devices_give_the_loss_and_gradients_of_one(model, batch):
    loss = partial(objective.loss, modalities=MODALITIES, axis_name=AXIS)

    def on_device(batch):
        result, grads = jax.value_and_grad(loss, has_aux=True)(*model, batch, CONTEXT, KEY)
        return result, jax.lax.pmean(grads, AXIS)

    shares = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    results = jax.device_get(jax.pmap(on_device, AXIS).lower(shares).compile(QUICKLY)(shares))
    last = jax.tree.map(lambda x: x[3], results)
    chex.assert_trees_all_close(last, evaluate(*model, batch, CONTEXT, KEY), rtol=1e-4, atol=2e-5)


def test_one_arm_has_no_coupling(model, batch):
    loss = jit(partial(objective.loss, modalities={"ephys": MODALITIES["ephys"]}))
    total, (_, m) = loss(*model, batch._replace(labels=None), CONTEXT, KEY)
    assert total == pytest.approx(float(0.7 * m["reconstruction"] + 0.3 * m["kl"]), rel=1e-5)
    assert (m["distance"], m["agreement"], m["view_consensus"]) == (0, 0, 1)
