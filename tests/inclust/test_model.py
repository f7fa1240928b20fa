from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mmidax as mx
from mmidax.errors import InputError

SAVED = Path(__file__).parent / "saved" / "format-1"


def logged(adata, total=1e4):
    counts = adata.X.toarray()
    return np.log1p(counts * total / counts.sum(1, keepdims=True))


def accuracy(obs):
    return (obs["inclust_type"].astype(str) == obs["truth"].replace("stranger", "new_0")).mean()


def test_labels_are_transferred_and_the_missing_type_gets_a_cluster(guided, cells):
    obs = guided.predict(cells).obs
    assert accuracy(obs) > 0.99
    assert ((obs["inclust_novelty"] > 0.5) == (obs["truth"] == "stranger")).mean() > 0.95
    assert guided.summary["mode"] == "guided"
    types = guided.types.set_index("type")
    assert types["new"].to_dict() == {"B": False, "T/NK": False, "mono": False, "new_0": True}
    assert types["n_cells"].to_dict() == obs["inclust_type"].value_counts().to_dict()
    means = pd.DataFrame(logged(cells), columns=cells.var_names).groupby(obs["truth"].values).mean()
    assert set(means[types["markers"]["new_0"].split(", ")[:3]].idxmax()) == {"stranger"}


def test_annotate_writes_keys_that_can_be_saved(guided, cells, tmp_path):
    adata = cells.copy()
    guided.annotate(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    again = anndata.read_h5ad(tmp_path / "cells.h5ad")
    probabilities = again.obsm["inclust_probabilities"].toarray()
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities.max(1), again.obs["inclust_confidence"], atol=1e-6)
    assert again.obsm["X_inclust"].shape == (cells.n_obs, 16)
    assert list(again.uns["inclust"]["types"]["type"]) == guided.type_names


def test_covariates_are_gone_from_the_embedding(guided, cells):
    result = guided.predict(cells)
    groups = pd.DataFrame(result.obsm["X_inclust"]).groupby(
        [cells.obs[key].to_numpy() for key in ("truth", "batch")]
    )
    means = groups.mean()
    between_batches = np.linalg.norm(means.loc["mono", "query"] - means.loc["mono", "reference"])
    assert between_batches < 0.2 * np.linalg.norm(
        means.loc["mono", "query"] - means.loc["B", "query"]
    )


def test_a_result_depends_on_neither_order_nor_other_cells(guided, cells):
    whole, some = guided.predict(cells), cells[::-7, ::-1].copy()
    some.obs["batch"] = pd.Categorical(some.obs["batch"], ["unused", "reference", "query"])
    for part in (some, some[:1]):
        found = guided.predict(part)
        np.testing.assert_allclose(
            found.obsm["X_inclust"], whole[part.obs_names].obsm["X_inclust"], atol=1e-4
        )


def test_only_training_cells_keep_their_label(guided, cells):
    changed = cells[:2].copy()
    changed.X = cells.X[[1, 0]]
    assert list(guided.predict(changed).obs["inclust_type"]) == list(changed.obs["label"])
    changed.obs_names = ["other", "cells"]
    assert list(guided.predict(changed).obs["inclust_type"]) == list(changed.obs["label"][::-1])


def test_an_empty_cell_gets_no_type(guided, cells):
    adata = cells[:4].copy()
    adata.X = adata.X.multiply(np.array([[1], [0], [1], [1]])).tocsr()
    result = guided.predict(adata)
    for column in ("inclust_type", "inclust_confidence", "inclust_novelty"):
        assert list(result.obs[column].isna()) == [False, True, False, False]


def test_an_unseen_batch_is_named_and_can_be_adapted_to(guided, planted, tmp_path):
    later = planted(120, 4, "later")
    with pytest.raises(InputError, match=r"not seen the batch 'later'.*--adapt"):
        guided.predict(later)
    guided.adapt(later).save(tmp_path)
    result, known = mx.load(tmp_path).predict(later), guided.predict(planted(120, 4))
    assert accuracy(result.obs) > 0.97
    later.obs["batch"] = "query"
    adapted, misnamed = (
        np.linalg.norm((each.obsm["X_inclust"] - known.obsm["X_inclust"]).mean(0))
        for each in (result, guided.predict(later))
    )
    assert adapted < 0.5 * misnamed
    del later.obs["batch"]
    with pytest.raises(InputError, match="no column 'batch'"):
        guided.predict(later)
    assert accuracy(guided.adapt(later).predict(later).obs) > 0.97


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ({"batch": "query", "stimulated": False}, {"condition": "stim"}),
        ({"batch": "reference", "stimulated": True}, {"batch": "query"}),
    ],
    ids=["across conditions", "across batches"],
)
def test_generation_predicts_cells_that_were_never_seen(guided, planted, source, change):
    before = planted(200, 5, **source, n_types=1)
    truth = logged(planted(400, 6, "query", True, n_types=1)).mean(0)
    generated = guided.generate(before, change)
    assert list(generated.var_names) == list(before.var_names)
    assert generated.X.min() >= 0
    key = next(iter(change))
    assert set(generated.obs[key]) == {change[key]}
    assert generated.obs[f"source_{key}"].equals(before.obs[key])
    error, unchanged = (np.mean((x.mean(0) - truth) ** 2) for x in (generated.X, logged(before)))
    assert error < 0.5 * unchanged


def test_generation_without_a_change_gives_the_cells_back(guided, cells):
    np.testing.assert_allclose(guided.generate(cells, {}).X, logged(cells), atol=1e-4)


def test_generation_keeps_the_scale_of_a_logged_input(guided, planted):
    counts = planted(30, 7)
    logs = anndata.AnnData(logged(counts, 1e6) / np.log(2), counts.obs, counts.var)
    expected = np.log2(1 + 100 * np.expm1(guided.generate(counts, {"age": 60}).X))
    np.testing.assert_allclose(guided.generate(logs, {"age": 60}).X, expected, atol=0.01)


def test_counts_are_generated_per_10_000_by_a_model_of_other_logs(guided, cells):
    of_logs = replace(guided, space=replace(guided.space, scale="log", log_total=1e6))
    np.testing.assert_allclose(of_logs.generate(cells, {}).X, logged(cells), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"donor": "a"}, "not a covariate.*'batch'"),
        ({"condition": "Stim"}, "not seen the condition 'Stim'.*'ctrl', 'stim'"),
        ({"age": "old"}, "numeric"),
        ({"age": [1, 2]}, "one value"),
        ("stim", "dict"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(guided, cells, change, message):
    with pytest.raises(InputError, match=message):
        guided.generate(cells, change)


@pytest.mark.parametrize("form", ["alone", "logged", "zeros", "NaN"])
def test_a_panel_that_the_fit_never_saw_is_read(guided, planted, form):
    whole = planted(80, 8, "later")
    panel = whole[:, :30].copy()
    if form == "logged":
        panel.X = sparse.csr_matrix(logged(panel))
    if form in ("zeros", "NaN"):
        padding = np.full((80, 90), 0 if form == "zeros" else np.nan)
        panel = anndata.AnnData(np.hstack([panel.X.toarray(), padding]), whole.obs, whole.var)
        panel = anndata.concat([planted(40, 9), panel])[np.random.default_rng(0).permutation(120)]
    assert accuracy(guided.predict(panel).obs) > 0.95


def test_adapting_to_a_panel_corrects_its_efficiency_for_each_gene(guided, planted):
    panel, rng = planted(200, 8)[:, :30].copy(), np.random.default_rng(0)
    panel.X = rng.poisson(panel.X.toarray() * np.exp(rng.normal(-1, 1.5, 30)))
    before, after = (accuracy(m.predict(panel).obs) for m in (guided, guided.adapt(panel)))
    assert after > max(before, 0.9)


def test_other_gene_names_are_refused(guided, planted):
    other = planted(30, 1)
    other.var_names = [*other.var_names[:12], *(f"ENSG{i}" for i in range(108))]
    with pytest.raises(InputError, match=r"12 of the model's 120.*gene12.*same species"):
        guided.predict(other)


def test_a_saved_model_gives_the_same_results(guided, cells, tmp_path):
    guided.save(tmp_path)
    loaded = mx.load(tmp_path)
    assert loaded.predict(cells).obs.equals(guided.predict(cells).obs)
    first, second = (model.generate(cells, {"condition": "stim"}).X for model in (guided, loaded))
    np.testing.assert_array_equal(first, second)
    assert loaded.types.equals(guided.types)
    with pytest.raises(InputError, match="holds a model"):
        guided.save(tmp_path)


def test_a_model_of_format_1_still_opens():
    model, expected = mx.inclust.load(SAVED), anndata.read_h5ad(SAVED / "expected.h5ad")
    found = model.predict(expected)
    assert list(found.obs["inclust_type"]) == list(expected.obs["inclust_type"])
    np.testing.assert_allclose(found.obsm["X_inclust"], expected.obsm["X_inclust"], atol=1e-3)
    generated = model.generate(expected, {"condition": "stim"})
    np.testing.assert_allclose(generated.X, expected.layers["generated"], atol=1e-3)
    assert list(model.predict(expected[:, :40]).obs["inclust_type"]) == list(
        expected.obs["as_panel"]
    )
