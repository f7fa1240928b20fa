from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import adjusted_rand_score

import mmidax as mx


class Encoder(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x, training):
        return nn.Dense(self.width)(x)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, c, state, covariates, n_features):
        return nn.Dense(n_features)(jnp.concatenate([c, state], -1))


@dataclass(frozen=True)
class Multinomial:
    n_outputs = 1

    def init(self, n_features):
        return {}

    def log_prob(self, params, outputs, target):
        return (target.values * jax.nn.log_softmax(outputs[0])).sum(-1) / 10

    def mean(self, params, outputs, library):
        return library * jax.nn.softmax(outputs[0])


OF_MODEL = {"encoder": Encoder(), "decoder": Decoder(), "likelihood": Multinomial()}
OF_TRAINING = {
    "distance": lambda a, b, active: jnp.full(a.shape[:-1], 7.0),
    "extra_loss": lambda params, encoding, batch: (encoding.z**2).mean(-1),
    "optimiser": optax.rmsprop(3e-3),
}


@pytest.fixture(scope="module")
def fitted(counts, quick, tmp_path_factory):
    options = {"config": quick, "devices": 2, "out": tmp_path_factory.mktemp("parts")}
    options |= OF_MODEL | OF_TRAINING
    return mx.fit(counts, **options), options


def test_a_fit_trains_with_every_part_of_ones_own(fitted, counts, planted):
    model, history = fitted[0], fitted[0].results["history"]
    found = model.predict(counts).obs["mmidax_type"]
    assert adjusted_rand_score(planted.obs["cell_type"], found) > 0.9
    np.testing.assert_allclose(history["distance"], 7, rtol=1e-5)
    assert history["extra"].min() > 0
    params = model.network.variables.params["rna"]
    assert set(params["encoder"]) == set(params["decoder"]) == {"Dense_0"}


def test_its_run_opens_and_resumes_with_the_same_parts(fitted, counts):
    model, options = fitted
    for opened in (mx.load(options["out"], **OF_MODEL), mx.fit(counts, resume=True, **options)):
        states = (each.predict(counts).obsm["X_mmidax_state"] for each in (opened, model))
        np.testing.assert_array_equal(*states)
    with pytest.raises(mx.InputError, match="other data or settings"):
        mx.fit(counts, resume=True, **options | {"distance": None})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, r"mmidax.load\(folder, encoder=Encoder\(...\), decoder=Decoder"),
        (OF_MODEL | {"likelihood": None}, "likelihood=Multinomial"),
        (OF_MODEL | {"encoder": Encoder(9)}, "weights do not fit"),
    ],
)
def test_it_is_refused_with_other_parts(fitted, parts, message):
    with pytest.raises(mx.InputError, match=message):
        mx.load(fitted[1]["out"], **parts)


@pytest.mark.parametrize(
    "parts",
    [
        {"encoder": Encoder},
        {"decoder": Encoder([8])},
        {"likelihood": Multinomial},
        {"optimiser": optax.adam},
        {"optimiser": optax.adam(1e-3), "learning_rate": 1e-3},
        {"distance": "aitchison"},
    ],
)
def test_a_part_that_cannot_work_is_refused_before_anything_is_read(parts, tmp_path):
    with pytest.raises(mx.InputError, match=next(iter(parts))):
        mx.fit("absent.h5ad", out=tmp_path / "run", **parts)
    assert not list(tmp_path.iterdir())
