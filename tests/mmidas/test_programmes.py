"""Three types with none, one and three planted programmes, and one default fit of them."""

from dataclasses import replace

import anndata
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import mmidax as mx
from mmidax.mmidas import training
from mmidax.mmidas.state_axes import varimax

INTERFERON = "ISG15 ISG20 IFI6 IFI27 IFI44 IFIT1 IFIT2 IFIT3 MX1 MX2 OAS1 OAS2 RSAD2 IRF7 STAT1"
GENES = [*INTERFERON.split(), *(f"RPL{i}" for i in range(3, 33)), *(f"g{i}" for i in range(355))]
PROGRAMMES = {"interferon": slice(0, 15), "ribosomal": slice(15, 45), "private": slice(45, 75)}
SIZES = {"interferon": 0.7, "ribosomal": 0.7, "private": 0.35}
RUN = {"0": [*PROGRAMMES], "1": ["interferon"], "2": []}


def planted(seed):
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(3), [500, 400, 300])
    effects = np.zeros((3, len(GENES)))
    effects[0, 100:130] = effects[1, 130:160] = effects[2, 160:190] = 2.5
    logs, obs = effects[truth], pd.DataFrame({"truth": truth}, map(str, range(len(truth))))
    for name, genes in PROGRAMMES.items():
        obs[name] = rng.normal(size=len(truth)) * [name in RUN[str(k)] for k in truth]
        logs[:, genes] += 1 + SIZES[name] * obs[[name]].to_numpy()
    counts = rng.poisson(np.exp(logs + rng.normal(0, 0.3, (len(truth), 1))))
    return anndata.AnnData(counts.astype("f4"), obs, pd.DataFrame(index=GENES))


@pytest.fixture(scope="module")
def fitted():
    """The model, and the stages that trained it from its first weights."""
    stages, run = [], training.Stages.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training.Stages, "run", lambda *a, **k: stages.append(a[0]) or run(*a, **k))
        return mx.fit(planted(0), devices=1), stages[0]


@pytest.fixture(scope="module")
def model(fitted):
    return fitted[0]


@pytest.fixture(scope="module")
def fresh():
    return planted(1)


def supported(model):
    axes = model.programmes.query("supported").drop_duplicates(["type", "axis"])
    return {name: list(axes["programme"][axes["type"] == name]) for name in model.type_names}


def test_each_type_supports_its_own_programmes_and_the_technical_one_does_not_lead(model):
    found = supported(model)
    assert found["1"] == ["interferon"] and found["2"] == []
    assert len(found["0"]) == 3 and found["0"][::2] == ["interferon", "ribosomal"]
    table = model.programmes
    assert len(table) == 3 * 10 * 100
    private = table.query("type == '0' and axis == 2").head(25)
    assert private["feature"].isin(GENES[PROGRAMMES["private"]]).all()
    assert (private["loading"] > 0).all() and (private["n_types"] == 1).all()
    assert set(table.query("programme == 'interferon'")["n_types"]) == {2}
    assert set(table.query("technical")["programme"]) == {"ribosomal"}


def test_the_axes_follow_the_usage_in_new_cells_with_one_sign(model, fresh):
    states, obs = model.predict(fresh).obsm["X_mmidax_state"], fresh.obs
    for k, axis, name in [(0, 0, "interferon"), (1, 0, "interferon"), (0, 1, "private")]:
        rows = obs["truth"] == k
        assert np.corrcoef(states[rows, axis], obs[name][rows])[0, 1] > 0.85
    assert states[obs["truth"] == 1, 0].std() == pytest.approx(1, abs=0.15)
    assert states[obs["truth"] == 1, 1:].std(0).max() < 0.15
    assert states[obs["truth"] == 2].std(0).max() < 0.15


def test_depth_does_not_move_the_state(model, fresh):
    shallow = fresh.copy()
    shallow.X = np.random.default_rng(0).binomial(fresh.X.astype(int), 0.2).astype("f4")
    rows = fresh.obs["truth"] == 0
    whole, thin = (model.predict(x).obsm["X_mmidax_state"][rows, :3] for x in (fresh, shallow))
    assert (np.abs(whole.mean(0) - thin.mean(0)) < 0.15 * whole.std(0)).all()
    assert np.corrcoef(whole[:, 0], thin[:, 0])[0, 1] > 0.85


def test_a_new_batch_is_taken_out_of_the_state(model, fresh):
    shifted, rows = fresh.copy(), fresh.obs["truth"] == 1
    shifted.X[:, PROGRAMMES["interferon"]] *= 2
    assert model.predict(shifted).obsm["X_mmidax_state"][rows, 0].mean() > 0.5
    assert abs(model.adapt(shifted).predict(shifted).obsm["X_mmidax_state"][rows, 0].mean()) < 0.2


def test_training_raises_the_likelihood_of_unseen_cells(fitted, fresh):
    model, stages = fitted
    algorithm = replace(stages.algorithm, optimiser=optax.sgd(0.0), axis_name=None)
    score = jax.jit(algorithm.log_likelihood)
    before, after = (
        score(algorithm.init_from(*network.variables[:2]), fresh.X, jax.random.key(0))
        for network in (stages.network, model.network)
    )
    assert (after - before).mean() > 5 * (after - before).std() / len(fresh) ** 0.5


def test_a_collapsed_state_is_small_and_unsupported(fresh):
    def collapse(params, encoding, batch):
        return 1e5 * (encoding.state_mean**2).sum(-1)

    model = mx.fit(fresh, extra_loss=collapse, learning_rate=0.02, devices=1)
    assert not model.programmes["supported"].any()
    assert model.predict(fresh).obsm["X_mmidax_state"].std(0).max() < 0.1


def test_a_joined_type_keeps_its_members_programmes_under_their_names(model, fresh):
    joined = model.rename({"0": "both", "1": "both"})
    names, rows = supported(joined)["both"], fresh.obs["truth"] < 2
    assert len(names) == 4 and {"interferon", "ribosomal"} < set(names[1:])
    states = joined.predict(fresh).obsm["X_mmidax_state"][rows]
    assert abs(np.corrcoef(states[:, 0], fresh.obs["truth"][rows])[0, 1]) > 0.95
    assert (
        np.corrcoef(states[:, names.index("interferon")], fresh.obs["interferon"][rows])[0, 1] > 0.8
    )


def test_the_plots_show_the_supported_programmes(model):
    ax = mx.pl.programmes(model.programmes)
    assert ax.get_yticklabels()[0].get_text() == "interferon"
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1"]
    assert mx.pl.programmes(model.programmes, type_name="0").images[0].get_array().shape[0] == 3
    with pytest.raises(mx.InputError, match="No axis"):
        mx.pl.programmes(model.programmes, type_name="2")
    plt.close("all")


def test_varimax_undoes_a_rotation_of_separate_programmes():
    sparse = np.kron(np.eye(3), np.ones(5)) * [[3], [2], [1]]
    mixed = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0] @ sparse
    found = np.abs(varimax(mixed).T @ mixed)
    np.testing.assert_allclose(found[np.argsort(-found.max(1))], sparse, atol=0.02)
