from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mmidax.batch import AXIS, Batch, View
from mmidax.engine.step import init_state, make_step
from mmidax.mmidas import gan
from mmidax.mmidas.objective import augment
from mmidax.nn.gan import GanSettings, binarise
from mmidax.nn.normalise import Normaliser

# Compiling takes far longer here than running. Later versions of JAX lack the last option.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    QUICKLY["xla_cpu_use_fusion_emitters"] = False
jit = partial(jax.jit, compiler_options=QUICKLY)

N, G = 60, 30
SETTINGS = GanSettings(wide=24, narrow=12, latent=4, noise=3, norm_momentum=0.1)
NORMALISER = Normaliser(0.5, 1.5, 100.0)
KEY = jax.random.key(0)
TYPES = np.arange(N) % 3
MARKERS = np.arange(G) % 3 == np.arange(3)[:, None]
COUNTS = np.float32(np.random.default_rng(0).poisson(0.2 + 6 * MARKERS[TYPES]))
BATCH = Batch({"rna": View(COUNTS, np.ones((N, 1), bool))}, np.arange(N), np.arange(N))


class Everything:
    batch_size = N

    def draw(self, context, fed, slots, key):
        return jax.tree.map(lambda x: jnp.asarray(x)[slots], BATCH)


@pytest.fixture(scope="module")
def model():
    return jit(lambda key: gan.init_gan(key, SETTINGS, G))(KEY)


@pytest.fixture(scope="module")
def trained(model):
    tasks = gan.gan_tasks(SETTINGS, "rna", NORMALISER, optax.adam(1e-2))
    step = make_step(tasks, Everything())

    def run(_):
        state = init_state(*model, tasks, KEY)
        return jax.lax.scan(lambda state, _: step(state, None, None), state, length=200)

    return jit(lambda: jax.tree.map(lambda x: x[0], jax.vmap(run, axis_name=AXIS)(jnp.zeros(1))))()


def both_losses(axis_name=None):
    return [task.loss for task in gan.gan_tasks(SETTINGS, "rna", NORMALISER, None, axis_name)]


def test_every_term_gives_the_generator_a_gradient(model):
    def terms(generator):
        params = model[0] | {"generator": generator}
        total, (_, terms) = both_losses()[1](params, model[1], BATCH, None, KEY)
        return terms, (total, terms)

    slopes, (total, t) = jit(jax.jacrev(terms, has_aux=True))(model[0]["generator"])
    weights = {"adversarial": 1, "triplet": 0.5, "distance": 0.1, "reconstruction": 0.5}
    assert total == pytest.approx(sum(w * float(t[name]) for name, w in weights.items()), rel=1e-5)
    for name in weights:
        assert 1e-3 < np.abs(slopes[name]["encoder"]["Dense_0"]["kernel"]).max() < np.inf


def test_binarising_is_exact_and_passes_a_gradient():
    x = jnp.array([-1.0, -0.5, 2.0])
    np.testing.assert_array_equal(binarise(x, -1.0), [0, 1, 1])
    assert (jax.grad(lambda x: binarise(x, -1.0).sum())(x) > 0).all()


def test_four_devices_give_the_losses_of_one(model):
    def losses(batch, axis_name=None):
        return [loss(*model, batch, None, KEY) for loss in both_losses(axis_name)]

    shares = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), BATCH)
    mapped = jax.pmap(partial(losses, axis_name=AXIS), AXIS).lower(shares).compile(QUICKLY)
    results = jax.device_get(mapped(shares))
    last = jax.tree.map(lambda x: x[3], results)
    chex.assert_trees_all_close(last, jit(losses)(BATCH), rtol=1e-4, atol=1e-5)


def test_both_networks_learn(trained):
    _, metrics = trained
    assert metrics["reconstruction"][-1] < 0.3 * metrics["reconstruction"][0]
    assert metrics["discriminator_loss"][-1] < 0.8 * metrics["discriminator_loss"][0]


def test_copies_keep_the_type_and_the_library_size(trained):
    variables = gan.gan_variables(trained[0].params, trained[0].statistics)
    augmenter = gan.gan_augmenter(variables, NORMALISER, SETTINGS)
    copies = np.asarray(jit(augment)(augmenter, jax.random.split(KEY, (8, N)), BATCH.views["rna"]))
    real = (copies == COUNTS).all(-1)
    assert real.mean() == pytest.approx(0.5, abs=0.08)
    assert len(np.unique(copies[~real], axis=0)) == (~real).sum()
    assert copies.min() >= 0
    np.testing.assert_allclose(copies.sum(-1), [COUNTS.sum(-1)] * 8, rtol=1e-4)
    assert ((copies @ MARKERS.T).argmax(-1) == TYPES)[~real].mean() > 0.95
