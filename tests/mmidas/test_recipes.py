"""Fits beyond the default: modalities, labels, streaming, the paper's recipe."""

import anndata
import jax
import mudata
import numpy as np
import optax
import pytest
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.batch import AXIS
from mmidax.data.survey import measure
from mmidax.engine import Devices, Run, Trainer, make_step
from mmidax.engine.batches import StepInputs
from mmidax.mmidas import objective
from mmidax.mmidas.algorithm import Algorithm
from mmidax.mmidas.augmenters import choose_augmenters
from mmidax.mmidas.initialise import build_network
from mmidax.mmidas.recipe import fit_arrays
from mmidax.mmidas.settings import load_settings
from mmidax.mmidas.start import find_start
from mmidax.mmidas.training_set import TrainingSet


def training_set_of(matrix, settings, devices):
    data, given = {"rna": measure(matrix)}, np.full(matrix.shape[0], -1, np.int32)
    return TrainingSet(data, given, find_start(data, given, settings), settings, devices, True)


def test_modalities_share_types_with_cells_and_values_missing(counts, planted, quick, tmp_path):
    rng, truth = np.random.default_rng(0), planted.obs["cell_type"]
    shape = (
        8 * np.eye(3, 6)[truth.cat.codes] + rng.normal(size=(len(truth), 6))
    ) * 10.0 ** np.arange(6)
    shape[rng.random(shape.shape) < 0.01] = np.nan
    ephys = anndata.AnnData(shape, obs=counts.obs)[rng.permutation(850)].copy()
    paired = mudata.MuData({"ephys": ephys, "rna": counts[50:].copy()})
    mx.fit(paired, config=quick, devices=1).save(tmp_path)
    model = mx.load(tmp_path)
    assert model.summary["consensus"] > 0.9
    for query in (paired, ephys, counts):
        found = model.predict(query).obs["mmidax_type"]
        assert adjusted_rand_score(truth[found.index], found) > 0.9
    model.annotate(paired)
    lacking = np.isnan(paired.obsm["X_mmidax_state_rna"]).all(1)
    assert set(paired.obs_names[lacking]) == set(counts.obs_names[:50])


def test_given_labels_are_kept_and_spread_and_a_new_type_is_found(counts, planted, quick):
    truth = planted.obs["cell_type"].astype(str)
    common, middle, _ = truth.unique()
    names = truth.map({common: "L2/3 IT", middle: "0"})
    adata = counts.copy()
    adata.obs["given"] = names.where(np.arange(len(truth)) % 3 == 0)
    wrong = adata.obs["given"].eq("0").idxmax()
    adata.obs.loc[wrong, "given"] = "L2/3 IT"
    model = mx.fit(adata, label_key="given", config=quick, devices=1)
    found = model.predict(adata).obs["mmidax_type"].astype(str)
    assert set(model.type_names) == {"L2/3 IT", "0", "new_0"}
    assert (found == names.fillna("new_0")).mean() > 0.97
    assert found[wrong] == "L2/3 IT"
    adata = adata[::-1].copy()
    adata.obs_names, adata.obs["given"], found = counts.obs_names, "0", found[::-1]
    assert (model.predict(adata).obs["mmidax_type"].to_numpy() == found.to_numpy()).mean() > 0.99


def test_a_few_labelled_cells_on_a_scale_that_was_named_fit_and_predict_alike(quick):
    kind = np.arange(24) // 3
    values = np.random.default_rng(0).random((24, 8)) + 5 * np.eye(8)[kind]
    adata = anndata.AnnData(values, obs={"given": kind.astype(str)})
    model = mx.fit(adata, label_key="given", scale="real", arms=1, config=quick, devices=1)
    assert model.summary["n_held_out"] == 0
    found = model.predict(anndata.AnnData(values)).obs["mmidax_type"]
    assert list(found) == list(adata.obs["given"])


def test_a_sorted_file_larger_than_the_sample_is_streamed(counts, planted, quick, tmp_path):
    counts[planted.obs["cell_type"].argsort()].copy().write_h5ad(tmp_path / "sorted.h5ad")
    config = quick | {"training": quick["training"] | {"sample_size": 400, "batch_size": 62}}
    model = mx.fit(tmp_path / "sorted.h5ad", config=config, devices=2, likelihood="zinb")
    found = model.predict(counts).obs["mmidax_type"]
    assert adjusted_rand_score(planted.obs["cell_type"], found) > 0.95


@pytest.mark.seeds(2)
def test_a_type_thirty_times_rarer_than_its_neighbour_is_not_learned_by_heart(seed):
    simulated = mx.simulate(7500, 600, 2, seed=seed)
    types, gradient = simulated.obs["cell_type"], simulated.obs["gradient"].to_numpy()
    rare = (types != types.mode()[0]).to_numpy()
    fit = fit_arrays(simulated.X[:1500], devices=Devices.use(1))
    unseen = fit.network.assign({"rna": measure(simulated.X[1500:])})
    assert adjusted_rand_score(rare[1500:], unseen.category) > 0.97
    states, gradient = fit.assignment.states["rna"][rare[:1500]], gradient[:1500][rare[:1500]]
    unexplained = states - np.outer(gradient, np.polyfit(gradient, states, 1)[0])
    assert unexplained.var(0).sum() < 0.15 * states.var(0).sum()


@pytest.mark.seeds(3)
def test_arbitrary_categories_are_pruned_even_though_they_can_be_learned_by_heart(quick, seed):
    truth = np.arange(300) % 2
    settings = load_settings(None, quick, {"arms": 3, "training": {"pruning_round": 100}})
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(300, 100)) + 2 * truth[:, None]
    start = find_start({"rna": measure(points)}, np.full(300, -1), settings)
    arbitrary = np.where(start.held_out, -1, 3 * truth + rng.integers(0, 3, 300))
    start = start._replace(labels=arbitrary)
    fit = fit_arrays(points, settings, start=start, devices=Devices.use(1))
    assert fit.record.path[0]["n_types"] == 6
    assert len(fit.categories) == 2
    assert adjusted_rand_score(truth, fit.assignment.category) > 0.9


def test_the_papers_recipe_trains_its_gan_and_prunes_one_category_a_round(tmp_path):
    rng, truth = np.random.default_rng(0), np.arange(1500) % 3
    counts = rng.poisson(np.exp(rng.normal(size=120) + 1.5 * rng.normal(size=(3, 120)))[truth])
    cells = anndata.AnnData(counts.astype("f4"))
    lengths = {"unit": "steps", "coupling": 2000, "pruning_round": 2000, "augmenter_steps": 1000}
    config = {
        "architecture": {"hidden": 32, "encoder_layers": 1, "decoder_layers": 1},
        "gan": {"wide": 32, "narrow": 16},
        "training": lengths | {"batch_size": 64},
    }
    model = mx.fit(cells, preset="paper-10x", max_types=5, config=config, devices=1)
    path, history = model.results["pruning"], model.results["history"]
    assert list(path["n_types"]) == [5, 4, 3]
    assert path["min_consensus"].iloc[-1] >= 0.99
    assert adjusted_rand_score(truth, model.predict(cells).obs["mmidax_type"]) > 0.9
    assert np.isfinite(history["loss"]).all()
    model.save(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, mx.load(tmp_path).generators, model.generators)
    assert model.generators["rna"]["params"]


def test_no_arm_draws_a_cell_that_is_hidden_from_it(counts, quick):
    settings = load_settings(None, quick)
    training_set = training_set_of(counts.X, settings, Devices.use(1))
    inputs = StepInputs(training_set.resident, training_set.draws(np.ones(3, bool), refining=False))
    draw = jax.jit(training_set.sample_source.draw)
    batch = jax.device_get(draw(inputs, None, np.arange(3000), jax.random.key(0)))
    row_of = {
        cell.astype("f4").tobytes(): row
        for row, cell in enumerate(training_set.sample.values["rna"])
    }
    view, forbidden = batch.views["rna"], training_set.hidden | training_set.start.held_out[:, None]
    for arm in range(2):
        used = view.mask[:, arm]
        seen = [
            row_of[cell.tobytes()] for cell in (*view.values[used], *view.neighbours[used, arm])
        ]
        assert len(set(seen)) > 500
        assert not forbidden[seen, arm].any()


def test_pmap_the_trainer_and_one_device_take_the_same_step(counts, quick):
    settings = load_settings(None, quick, {"n_genes": 40})
    training_set = training_set_of(counts.X, settings, Devices.use(1))
    network = build_network(training_set, settings)
    params, statistics, normalisers, active, *_ = network.variables
    augmenters = choose_augmenters(network, settings, {}, None)
    weights = objective.Weights(distance=0.01, agreement=1.0, labels=1.0)
    context = objective.Context(active, weights, normalisers, augmenters, variance_floor=0.01)
    inputs = StepInputs(training_set.sample, training_set.draws(active, refining=False))
    # With this optimiser the change in the weights is the gradient.
    algorithm = Algorithm(network.modalities, optax.sgd(1.0), context, axis_name=AXIS)
    state = Run(algorithm.init_from(params, statistics), 0, jax.random.key(0))

    results = [
        Trainer(algorithm.step, training_set.sample_source, Devices.use(n)).run(state, inputs, 1)
        for n in (1, 4)
    ]
    step = make_step(algorithm.step, training_set.sample_source)
    mapped = jax.pmap(lambda _: step(state, jax.device_put(inputs), None), AXIS, out_axes=None)
    (one, one_metrics), *others = *results, mapped(np.arange(4))
    for other, metrics in others:
        np.testing.assert_allclose(metrics["loss"], one_metrics["loss"], rtol=1e-5)
        for before, a, b in zip(
            *(jax.tree.leaves(s.params) for s in (state, one, other)), strict=True
        ):
            a, b = np.asarray(a), np.asarray(b)
            np.testing.assert_allclose(a, b, atol=1e-4 * max(np.abs(a - before).max(), 1))
