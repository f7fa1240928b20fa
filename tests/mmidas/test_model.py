"""One default fit, and all that its model can do."""

import json
from dataclasses import replace
from pathlib import Path

import anndata
import jax
import mudata
import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.mmidas import objective


@pytest.fixture(scope="module")
def model(counts):
    return mx.fit(counts, devices=1)


@pytest.fixture(scope="module")
def cells(model, counts):
    return model.predict(counts)


def recovery(cells, planted):
    states, gradient = cells.obsm["X_mmidax_state"], planted.obs["gradient"]
    r2 = LinearRegression().fit(states, gradient).score(states, gradient)
    return adjusted_rand_score(planted.obs["cell_type"], cells.obs["mmidax_type"]), r2


def assert_same_prediction(found, expected):
    assert list(found.obs["mmidax_type"]) == list(expected.obs["mmidax_type"])
    np.testing.assert_allclose(found.obsm["X_mmidax"], expected.obsm["X_mmidax"], atol=1e-3)


def test_planted_types_and_gradient_are_recovered(model, cells, planted):
    ari, r2 = recovery(cells, planted)
    assert ari > 0.95
    assert r2 > 0.8
    assert model.summary["consensus"] > 0.95
    assert (model.types["consensus"] >= model.settings.pruning.min_consensus).all()
    assert (model.types["separation"] > 4).all()
    assert model.types["supported"].all()


def test_untrained_arms_recover_neither(model, counts, planted):
    params, statistics = objective.init(jax.random.key(0), model.network.modalities)
    variables = model.network.variables._replace(params=params, statistics=statistics)
    untrained = replace(model, network=replace(model.network, variables=variables))
    assert max(recovery(untrained.predict(counts), planted)) < 0.5


def test_four_devices_find_the_same_types(cells, counts):
    spread = mx.fit(counts, devices=4)
    assert spread.summary["n_devices"] == 4
    found = spread.predict(counts).obs["mmidax_type"]
    assert adjusted_rand_score(cells.obs["mmidax_type"], found) >= 0.98


def test_annotations_are_consistent_and_can_be_written(model, counts, planted, tmp_path):
    assert (counts.X != planted.X).nnz == 0 and not counts.obs.shape[1]
    adata = counts.copy()
    model.annotate(adata, key_added="k")
    adata.write_h5ad(tmp_path / "annotated.h5ad")
    back = anndata.read_h5ad(tmp_path / "annotated.h5ad")
    sizes = back.obs["k_type"].value_counts()
    assert list(sizes.index) == ["0", "1", "2"]
    assert list(sizes) == list(back.uns["k"]["types"]["n_cells"])
    probabilities = back.obsm["k_probabilities"].toarray()
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(1), back.obs["k_type"].cat.codes)
    known = probabilities.max(1) * (1 - back.obs["k_novelty"])
    assert (back.obs["k_confidence"] <= known + 1e-6).all()
    single = back.obs["k_doublet"] < 0.01
    np.testing.assert_allclose(back.obs["k_confidence"][single], known[single], atol=0.01)
    assert single.mean() > 0.3


@pytest.mark.parametrize("form", [sparse.csc_matrix, lambda x: x.toarray().astype(float)])
def test_order_storage_and_batch_mates_do_not_change_a_prediction(model, counts, cells, form):
    rng = np.random.default_rng(0)
    for rows in (rng.permutation(counts.n_obs)[:513], [7]):
        query = counts[rows, rng.permutation(counts.n_vars)].copy()
        query.X = form(query.X)
        assert_same_prediction(model.predict(query), cells[rows])


def test_log_normalised_cells_are_not_logged_again(model, counts, cells):
    query = counts.copy()
    query.X = np.log1p(query.X.toarray() / query.X.toarray().sum(1, keepdims=True) * 1e4)
    assert_same_prediction(model.predict(query), cells)


def test_an_empty_cell_gets_no_type_and_a_huge_count_a_finite_one(model, counts):
    query = counts[:30].copy()
    query.X = query.X.toarray()
    query.X[0], query.X[1, 0] = 0, 10**6
    found = model.predict(query)
    assert found.obs["mmidax_type"].isna().tolist() == [True] + [False] * 29
    assert not found.obs["mmidax_agree"].iloc[0]
    assert np.isfinite(found.obsm["X_mmidax_state"][1:]).all()


def test_a_coarser_level_joins_whole_types(model, counts, cells):
    coarse = model.predict(counts, n_types=2).obs
    assert list(coarse["mmidax_type"]) == [model.level(2)[t] for t in cells.obs["mmidax_type"]]
    assert list(coarse["mmidax_type"].value_counts().index) == ["0", "1"]
    assert (coarse["mmidax_confidence"] >= cells.obs["mmidax_confidence"] - 1e-6).all()
    with pytest.raises(mx.InputError, match="has 3 types"):
        model.predict(counts, n_types=model.summary["n_subtypes"] + 1)


def test_a_type_decodes_to_its_own_mean(model, counts, cells):
    types = cells.obs["mmidax_type"].to_numpy()
    states = [cells.obsm["X_mmidax_state"][types == name].mean(0) for name in model.type_names]
    sums = np.array([counts.X.toarray()[types == name].sum(0) for name in model.type_names])
    means = np.log1p(1e4 * sums / sums.sum(1, keepdims=True))
    errors = np.abs(model.decode(model.type_names, states)[:, None] - means).mean(2)
    assert list(errors.argmin(1)) == [0, 1, 2]
    assert errors[0, 0] < 0.1


def test_a_saved_model_predicts_the_same_and_is_not_overwritten(model, counts, cells, tmp_path):
    model.save(tmp_path)
    loaded = mx.load(tmp_path)
    assert_same_prediction(loaded.predict(counts), cells)
    assert loaded.types.equals(model.types)
    assert loaded.settings == model.settings
    with pytest.raises(mx.InputError, match="holds a model"):
        model.save(tmp_path)
    file = tmp_path / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(mx.InputError, match="Upgrade mmidax"):
        mx.load(tmp_path)


def test_a_model_saved_in_format_1_still_opens():
    folder = Path(__file__).parent / "saved" / "format-1"
    expected = anndata.read_h5ad(folder / "expected.h5ad")
    assert_same_prediction(mx.load(folder).predict(expected), expected)


def test_unusable_input_is_refused_before_training(counts):
    with pytest.raises(mx.InputError, match="Only 10 cells"):
        mx.fit(counts[:10])
    with pytest.raises(mx.InputError, match=r"need at least [\d,.]+ GB.*training.batch_size"):
        mx.fit(counts, batch_size=10**9)
    apart = counts.copy()
    apart.obs_names += "-1"
    with pytest.raises(mx.InputError, match="Only 0 cells have both"):
        mx.fit(mudata.MuData({"rna": counts.copy(), "atac": apart}))
    logged = anndata.AnnData(counts.X.astype("f4").log1p(), layers={"raw_counts": counts.X})
    with pytest.raises(mx.InputError, match=r"needs counts.*raw_counts"):
        mx.fit(logged, likelihood="zinb")


def test_an_accelerators_large_calls_give_the_cpus_types_and_scores(model, counts, as_accelerator):
    expected = model.predict(counts).obs
    as_accelerator(2**30)
    found = model.predict(counts).obs
    assert found["mmidax_type"].equals(expected["mmidax_type"])
    np.testing.assert_allclose(found["mmidax_confidence"], expected["mmidax_confidence"], atol=1e-4)
