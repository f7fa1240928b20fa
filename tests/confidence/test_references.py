"""A reference that others map onto and extend."""

import logging

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import mmidax as mx
from mmidax.cli import main
from mmidax.cluster.labelled import trusted_labels
from mmidax.confidence import profiles
from mmidax.mmidas.disputes import disputed_labels

QUICK = {"training": {"coupling": 100, "refining": 50, "pruning_round": 50, "batch_size": 64}}


@pytest.fixture(scope="module")
def reference(blood):
    """Its first two cells are T cells that are labelled NK."""
    cells = blood(0, T=200, NK=40, Mono=120)
    cells.obs["label"] = np.where(np.arange(len(cells)) < 2, "NK", cells.obs["truth"])
    return cells


@pytest.fixture(scope="module")
def fitted(reference, tmp_path_factory):
    """And its run's folder. The arms have 60 of the 500 genes."""
    run = tmp_path_factory.mktemp("reference") / "run"
    return mx.fit(reference, label_key="label", n_genes=60, config=QUICK, devices=1, out=run), run


@pytest.fixture(scope="module")
def model(fitted):
    return mx.load(fitted[1] / "model")


@pytest.fixture(scope="module")
def query(blood):
    return on_another_platform(blood(1, T=120, NK=80, Mono=80, B=70, DC=50))


@pytest.fixture(scope="module")
def grown(model, query):
    return model.extend(query)


def on_another_platform(cells):
    rng = np.random.default_rng(5)
    chances = rng.lognormal(-1, 0.6, cells.n_vars).clip(0, 1)
    counts = rng.binomial(cells.X.toarray().astype(int), chances)
    return anndata.AnnData(sparse.csr_matrix(counts, dtype="f4"), cells.obs, cells.var)


def right_and_confident(obs):
    return (
        (obs["mmidax_type"].astype(str) == obs["truth"]) & (obs["mmidax_confidence"] > 0.5)
    ).mean()


def test_the_likelihood_is_scipys_negative_binomial():
    rng = np.random.default_rng(0)
    shares, dispersions = rng.dirichlet(np.ones(30)), rng.uniform(0.1, 2, 30)
    x = rng.poisson(200 * shares, (5, 30)).astype(float)
    means, shapes = profiles.expected_counts(x, shares, dispersions), 1 / dispersions
    found = profiles.log_likelihood(x, shares, dispersions, np.zeros((1, 30)))
    found += profiles.log_normaliser(sparse.csr_array(x), dispersions).sum(axis=1)
    wanted = (
        stats.nbinom.logpmf(x, shapes, shapes / (shapes + means)) - stats.poisson.logpmf(x, 1) - 1
    )
    np.testing.assert_allclose(found, wanted.sum(1), rtol=1e-5)


def test_genes_that_the_arms_never_saw_are_mapped(model, blood):
    cells = blood(2, T=100, NK=100, Mono=100)
    panel = cells[:, ~cells.var_names.isin(model.features())].copy()
    result = model.predict(panel)
    assert right_and_confident(result.obs) > 0.9
    assert np.isfinite(result.obsm["X_mmidax_state"]).all()
    alone = model.predict(panel[7:8].copy()).obs["mmidax_confidence"]
    np.testing.assert_allclose(alone, result.obs["mmidax_confidence"][7:8], atol=1e-4)


def test_confidence_falls_as_far_as_a_panel_fails(model, blood):
    cells = blood(2, T=400, NK=80, Mono=240)
    obs = model.predict(cells[:, 100:112].copy()).obs
    right = (obs["mmidax_type"].astype(str) == obs["truth"]).mean()
    assert right < 0.95 and abs(obs["mmidax_confidence"].mean() - right) < 0.08
    obs = obs[obs["mmidax_type"].notna()]  # The others have no counts of these genes.
    within = obs["mmidax_branch"].str.split(" or ")
    assert np.mean([t in names for t, names in zip(obs["truth"], within, strict=True)]) > 0.9
    assert 1 < within.map(len).mean() < 3


def test_logs_of_a_panel_from_another_platform_are_confident_once_adapted(model, blood):
    panel = on_another_platform(blood(2, T=100, NK=100, Mono=100))
    panel = panel[:, ~panel.var_names.isin(model.features()[10:])].copy()
    panel.X = np.log1p(1e4 * panel.X.toarray() / np.asarray(panel.X.sum(1)))
    assert right_and_confident(model.adapt(panel).predict(panel).obs) > 0.9


def test_whole_cells_lose_the_branch_that_a_panel_gave_them(model, blood):
    cells = blood(2, T=30)
    cells.obs["mmidax_branch"] = "T or NK"
    assert "mmidax_branch" not in model.predict(cells).obs
    model.annotate(cells)
    assert "mmidax_branch" not in cells.obs


def test_a_refusal_of_genes_gives_the_true_reason(model, blood):
    cells = blood(2, T=30)
    with pytest.raises(mx.InputError, match="types do not differ"):
        model.predict(cells[:, :4].copy())
    cells.var_names = [f"other{i}" for i in range(cells.n_vars)]
    with pytest.raises(mx.InputError, match="same species"):
        model.predict(cells)


def test_other_biology_is_no_batch_effect(model, blood, caplog):
    with pytest.raises(mx.InputError, match="lack the markers"):
        model.adapt(blood(2, B=200))
    mixed = on_another_platform(blood(2, B=200, T=60, Mono=60))
    with caplog.at_level(logging.WARNING, "mmidax"):
        obs = model.adapt(mixed).predict(mixed).obs
    assert (obs["mmidax_confidence"][:200] > 0.5).mean() < 0.1
    assert right_and_confident(obs[200:]) > 0.9
    assert "model.extend" in caplog.text and "model.adapt" not in caplog.text


def test_predict_tells_of_new_groups_only(model, query):
    adapted = model.adapt(query)
    groups = adapted.predict(query).uns["mmidax"]["new_groups"]
    assert list(groups["n_cells"]) == pytest.approx([70, 50], abs=8)
    assert groups["called"][1] == "Mono"
    known = query[query.obs["truth"].isin(model.type_names)].copy()
    assert "new_groups" not in model.predict(known).uns["mmidax"]


def test_extend_adds_the_new_types_and_keeps_the_old(model, grown, reference, blood, tmp_path):
    grown.save(tmp_path)
    grown, fresh = mx.load(tmp_path), blood(3, T=50, NK=50, Mono=50, B=50, DC=50)
    types = grown.types.set_index("type")
    assert set(types.index) == {"T", "NK", "Mono", "new_0", "new_1"}
    assert types["supported"].all() and types["nearest"]["new_1"] == "Mono"
    assert grown.level(4)["new_1"] == grown.level(4)["Mono"]
    means = (
        pd.DataFrame(fresh.X.toarray(), columns=fresh.var_names)
        .groupby(fresh.obs["truth"].values)
        .mean()
    )
    markers = means[types["markers"]["new_1"].split(", ")]
    assert (markers.loc["DC"] > 3 * markers.loc["Mono"]).all()
    named = grown.rename({"new_0": "B", "new_1": "DC"})
    assert right_and_confident(named.predict(fresh).obs) > 0.95
    decoded = np.expm1(named.decode(["B"], np.zeros((1, 10)))[0])
    assert np.corrcoef(decoded, means.loc["B", model.features()])[0, 1] > 0.9
    before, after = model.predict(reference), grown.predict(reference)
    assert list(before.obs["mmidax_type"]) == list(after.obs["mmidax_type"])
    for name in ("X_mmidax", "X_mmidax_state"):
        np.testing.assert_allclose(after.obsm[name], before.obsm[name], atol=1e-4)


def test_logs_give_the_states_that_counts_give(grown, query):
    counts, logs = query.X.toarray(), query.copy()
    logs.X = np.log1p(1e4 * counts / counts.sum(1, keepdims=True))
    states = (grown.predict(cells).obsm["X_mmidax_state"] for cells in (query, logs))
    np.testing.assert_allclose(*states, atol=1e-3)


def test_an_added_types_genes_are_no_batch_effect(grown, blood):
    cells = blood(3, T=40, B=300)
    before, after = (x.predict(cells).obsm["X_mmidax_state"] for x in (grown, grown.adapt(cells)))
    assert np.abs(after - before).mean() < before.std() / 3


def test_an_edited_model_is_extended_twice(model, reference, query, blood):
    edited = model.split(reference, "T").rename({"NK": "other", "Mono": "other"})
    first = edited.extend(query[query.obs["truth"] != "DC"].copy()).rename({"new_0": "B"})
    second = first.extend(query)
    assert set(second.type_names) == {"T_1", "T_2", "other", "B", "new_1"}
    before, after = edited.predict(reference), second.predict(reference)
    assert list(before.obs["mmidax_type"]) == list(after.obs["mmidax_type"])
    np.testing.assert_allclose(*(x.obsm["X_mmidax_state"] for x in (before, after)), atol=1e-4)
    assert set(second.programmes["type"]) == set(second.type_names)


def test_known_types_on_another_platform_add_none(model, query):
    known = query[query.obs["truth"].isin(model.type_names)].copy()
    assert model.extend(known).type_names == model.type_names


def test_doublets_are_no_new_type(model, blood):
    cells, spare = blood(4, T=150, Mono=150), blood(5, T=50, Mono=50)
    counts = sparse.vstack([cells.X, spare.X[:50] + spare.X[50:]], format="csr")
    assert model.extend(anndata.AnnData(counts, var=cells.var)).type_names == model.type_names


def test_the_commands_map_and_extend(model, query, tmp_path, capsys):
    model.rename({"Mono": "<b>Mono"}).save(saved := tmp_path / "model")
    query.write_h5ad(data := tmp_path / "query.h5ad")
    predict = ["predict", str(saved), str(data), "--adapt", "--out", str(tmp_path / "mapped")]
    assert main(predict) == 0
    page = (tmp_path / "mapped" / "report.html").read_text("utf-8")
    assert "Groups that look new" in page and "&lt;b&gt;Mono" in page and "<b>" not in page
    assert main(predict) != 0 and "--overwrite" in capsys.readouterr().err
    assert main(["extend", str(saved), str(data), "--out", str(tmp_path), "--overwrite"]) != 0
    assert main(["extend", str(saved), str(data), "--out", str(tmp_path / "grown")]) == 0
    assert capsys.readouterr().err.count("of the model's 60 features") == 1
    assert len(mx.load(tmp_path / "grown").types) == 5
    assert anndata.read_h5ad(tmp_path / "grown" / "cells.h5ad").obs["mmidax_type"].nunique() == 5
    assert main(["report", str(tmp_path / "grown")]) == 1
    assert "holds mapped cells" in capsys.readouterr().err


def test_wrong_labels_are_kept_and_listed(fitted, model, reference):
    disputed = fitted[0].disputed_labels
    assert sorted(disputed["cell"]) == list(reference.obs_names[:2])
    assert set(disputed["label"]) == {"NK"} and set(disputed["likelier"]) == {"T"}
    assert list(model.predict(reference).obs["mmidax_type"]) == list(reference.obs["label"])
    none = disputed_labels(
        pd.Index(["a"]), np.array([-1]), sparse.csr_array([[1.0]]), np.array(["T"])
    )
    assert none.empty and list(none) == list(disputed)


def test_disputed_cells_are_named_in_the_run_and_not_in_its_model(fitted, model, reference):
    listed = anndata.read_h5ad(fitted[1] / "cells.h5ad").uns["mmidax"]["disputed_labels"]
    assert sorted(listed["cell"]) == list(reference.obs_names[:2])
    described = (fitted[1] / "model" / "model.json").read_text("utf-8")
    assert not any(f'"{name}"' in described for name in reference.obs_names)
    assert model.disputed_labels is None


def test_a_rare_label_is_not_learnt_from_its_wrong_cells():
    truth = np.repeat([0, 1, 2], [100, 100, 3])
    points = np.random.default_rng(0).normal(size=(203, 10)) + 8 * np.eye(3, 10)[truth]
    given = np.where(np.arange(203) < 2, 2, truth)
    assert list(np.flatnonzero(trusted_labels(points, given) != given)) == [0, 1]
