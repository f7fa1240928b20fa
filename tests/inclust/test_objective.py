import jax
import numpy as np
import pytest
from scipy import special, stats

from mmidax.batch import Batch, View
from mmidax.inclust import objective
from mmidax.inclust.objective import ANY_KNOWN, AUXILIARY, VIEW, Context, Objective, Weights
from mmidax.nn import noise
from mmidax.nn.normalise import Normaliser
from mmidax.nn.vae import ArithmeticVae

N, G, K, L = 6, 7, 4, 3
LABELS = np.array([0, 1, -1, ANY_KNOWN, 3, -1])


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


@pytest.mark.parametrize("shares_encoder", [False, True])
def test_the_loss_is_the_papers(shares_encoder, monkeypatch):
    rng = np.random.default_rng(0)
    x, covariates, auxiliary = rng.random((N, G)), rng.random((N, 2)), rng.random((N, G))
    jitter = rng.normal(size=(N, L))
    vae = ArithmeticVae(G, K, 2, G, 5, 4, L, shares_encoder=shares_encoder)
    shapes = jax.eval_shape(lambda: objective.init(jax.random.key(0), vae))
    p = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape), shapes)
    monkeypatch.setattr(noise, "normal", lambda keys, n: jitter)
    mask = np.ones((N, 1), bool)
    views = {VIEW: View(x, mask), AUXILIARY: View(auxiliary, mask)}
    batch = Batch(views, np.arange(N), np.arange(N), LABELS, covariates)
    context, model = Context(Weights(5, 1, 0.7, 50)), Objective(vae, "relu", 0.0, 2)
    total, _ = jax.jit(
        lambda p: objective.loss(p, batch, context, jax.random.key(1), objective=model)
    )(p)

    def encode(values):
        return dense(p["encoder_1"], dense(p["encoder_0"], values).clip(0)).clip(0)

    mean, sd = dense(p["mean"], encode(x)), np.exp(dense(p["log_variance"], encode(x)) / 2)
    added = dense(p["mean"], encode(auxiliary)) if shares_encoder else auxiliary @ p["added"]
    u = mean - covariates @ p["removed"] + added
    y = special.softmax(dense(p["classifier"], u), axis=1)
    hidden = dense(p["decoder"], mean + sd * jitter).clip(0)
    decoded = (hidden @ p["output_kernel"] + p["output_bias"]).clip(0)
    # KL is the cross-entropy less the entropy, which for unit Gaussians is this.
    cross = [(sd**2 / 2 - stats.norm(m).logpdf(u)).sum(1) for m in p["centres"]]
    kl = (y * np.transpose(cross)).sum(1) - stats.norm(u, sd).entropy().sum(1)
    chances = [y[0, 0], y[1, 1], 1, y[3, :2].sum(), y[4, 3], 1]
    expected = 2.5 * ((x - decoded) ** 2).sum(1) + kl - 0.7 * stats.entropy(y, axis=1)
    np.testing.assert_allclose(total, (expected - 50 * np.log(chances)).mean(), rtol=1e-5)


def test_an_output_of_zero_decodes_to_each_genes_mean():
    vae, means = ArithmeticVae(3, 2, hidden=4, latent=2), np.array([0.0, 0.2, 6.0])
    shapes = jax.eval_shape(lambda: objective.init(jax.random.key(0), vae))
    zeros, scaler = jax.tree.map(lambda x: np.zeros(x.shape), shapes), Normaliser(means, 0.5)
    decoded = objective.reconstruct(Objective(vae, "softplus"), zeros, scaler, np.ones((1, 2)))
    np.testing.assert_allclose(scaler.invert(decoded, 1)[0], means, atol=2e-3)
