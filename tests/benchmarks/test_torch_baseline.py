from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from step_workload import SHAPES, choose_workload, loss_context, simulate_cells

from mmidax.batch import Batch, View
from mmidax.mmidas import objective
from mmidax.nn import noise

torch = pytest.importorskip("torch")
torch_baseline = pytest.importorskip("torch_baseline")

N, G = 48, 30


def shallow(shape):
    """Two hidden layers compile sooner than eight, and a milder tau keeps float32 comparable."""
    workload = choose_workload(shape).resized(N, G, "float32")
    small = {"hidden": 12, "encoder_layers": 1, "decoder_layers": 1, "categories": 7, "tau": 0.2}
    architecture = replace(workload.modality.architecture, **small)
    return replace(workload, modality=replace(workload.modality, architecture=architecture))


def layers(arm, tree):
    """Each of the baseline's layers, with our kernel and bias for it."""
    named = [(getattr(arm, name), tree[name]) for name in ("category", "state_mean")]
    named.append((arm.state_variance, tree["state_variance"]))
    for part in ("encoder", "decoder"):
        named += [(layer, tree[part][f"dense{i}"]) for i, layer in enumerate(getattr(arm, part))]
    for layer, ours in named:
        yield layer, ours["kernel"], ours["bias"]
    for i, layer in enumerate(arm.outputs):
        yield layer, tree["decoder"][f"kernel{i}"], tree["decoder"][f"bias{i}"]


@pytest.fixture
def same_noise(monkeypatch):
    def draw(kind, n):
        return np.float32(getattr(np.random.default_rng(n), kind)(size=(N, n)))

    def like(kind):
        return lambda x: torch.from_numpy(draw(kind, x.shape[-1]))

    monkeypatch.setattr(noise, "gumbel", lambda _, n: draw("gumbel", n))
    monkeypatch.setattr(noise, "normal", lambda _, n: draw("normal", n))
    monkeypatch.setattr(noise, "keep_mask", lambda _, n, rate: draw("random", n) >= rate)
    monkeypatch.setattr(torch_baseline, "gumbel_like", like("gumbel"))
    monkeypatch.setattr(torch, "randn_like", like("normal"))
    monkeypatch.setattr(
        torch_baseline.F, "dropout", lambda x, rate: x * (like("random")(x) >= rate) / (1 - rate)
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_baseline_gives_our_loss_and_gradients_on_the_same_weights(shape, same_noise):
    workload, key, rng = shallow(shape), jax.random.key(0), np.random.default_rng(0)
    modalities, cells = {"rna": workload.modality}, simulate_cells(workload)[:N]
    shapes = jax.eval_shape(lambda: objective.init(key, modalities))
    params, statistics = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.4, x.shape)), shapes)
    batch = Batch({"rna": View(cells, np.ones((N, 1), bool))}, np.arange(N), np.arange(N))
    ours = jax.value_and_grad(partial(objective.loss, modalities=modalities), has_aux=True)
    (loss, _), grads = jax.jit(ours)(params, statistics, batch, loss_context(workload), key)

    model = torch_baseline.Mmidas(workload)

    def paired(tree):
        for i, arm in enumerate(model.arms):
            for layer, kernel, bias in layers(arm, jax.device_get(tree["rna"])):
                yield from ((layer.weight, kernel[i].T), (layer.bias, bias[i]))

    for theirs, value in paired(params):
        theirs.data = torch.tensor(value)
    assert len(list(paired(params))) == len(list(model.parameters()))
    total = model(torch.from_numpy(cells))
    total.backward()
    assert total.item() == pytest.approx(float(loss), rel=1e-5)
    for theirs, slope in paired(grads):
        np.testing.assert_allclose(theirs.grad, slope, atol=1e-3 * np.abs(slope).max())
