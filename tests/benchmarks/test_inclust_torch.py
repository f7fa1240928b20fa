import jax
import numpy as np
import pytest
from inclust_step import simulate_sample, workload

from mmidax.batch import Batch, View
from mmidax.inclust import objective
from mmidax.inclust.settings import load_settings

torch = pytest.importorskip("torch")
inclust_torch = pytest.importorskip("inclust_torch")


@pytest.mark.parametrize("preset", [None, "paper-inclust"])
def test_the_baseline_gives_our_loss_on_the_same_weights(preset):
    settings = load_settings(preset, {"architecture": {"input_dropout": 0.0}})
    sample, rng = simulate_sample(30), np.random.default_rng(0)
    model, context = workload(settings, sample)
    params = objective.init(jax.random.key(0), model.vae)
    params = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("f4"), params)
    params["log_variance"]["bias"] -= 30  # The two draw different noise, so make it negligible.

    theirs = inclust_torch.InClust(model, context)
    layers = {f"encoder.{i}": f"encoder_{i}" for i in range(len(theirs.encoder))}
    layers |= {name: name for name in ("mean", "log_variance", "classifier", "decoder")}
    weights = {"output.weight": params["output_kernel"].T, "output.bias": params["output_bias"]}
    weights |= {name: params[name] for name in ("centres", "removed")}
    for name, ours in layers.items():
        weights |= {
            f"{name}.weight": params[ours]["kernel"].T,
            f"{name}.bias": params[ours]["bias"],
        }
    theirs.load_state_dict({name: torch.tensor(x) for name, x in weights.items()}, strict=False)

    rows, mask = np.arange(len(sample.labels)), np.ones((len(sample.labels), 1), bool)
    views = {"rna": View(sample.values, mask), "auxiliary": View(sample.auxiliary, mask)}
    batch = Batch(views, rows, rows, sample.labels, sample.covariates)
    expected = objective.loss(params, batch, context, jax.random.key(1), objective=model)[0]
    found = theirs(*map(torch.tensor, (sample.values, sample.covariates, sample.labels)))
    assert found.item() == pytest.approx(float(expected), rel=1e-4)
