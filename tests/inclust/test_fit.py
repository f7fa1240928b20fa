from dataclasses import asdict
from pathlib import Path

import anndata
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mmidax as mx
from mmidax.data.cells import open_cells
from mmidax.data.survey import measure
from mmidax.engine import Checkpoints, Devices, Trainer
from mmidax.engine.local import local_mesh
from mmidax.errors import InputError
from mmidax.inclust.covariates import choose_design, design_matrix
from mmidax.inclust.method import on_shared_genes
from mmidax.inclust.predictor import Predictor
from mmidax.inclust.recipe import fit_arrays
from mmidax.inclust.settings import load_settings
from mmidax.preprocess.normalise import measured_genes, normalised, survey_genes


def test_a_panel_joined_to_the_reference_is_fitted_on_the_shared_genes(planted, tiny_settings):
    reference, whole = planted(200, 1, "reference", n_types=3), planted(200, 2)
    reference.obs["label"] = reference.obs["truth"]
    parts = [reference, whole[:, :40]]
    zeros = anndata.concat(parts, join="outer")
    dense = [anndata.AnnData(part.X.toarray(), part.obs, part.var) for part in parts]
    with_nan = anndata.concat(dense, join="outer")
    model = mx.inclust.fit(
        with_nan, covariates="batch", label_key="label", config=tiny_settings, devices=1
    )
    assert set(model.features()) == set(whole.var_names[:40])
    obs = model.predict(zeros).obs
    stranger = obs["truth"] == "stranger"
    assert (obs["inclust_type"].astype(str) == obs["truth"])[~stranger].mean() > 0.98
    # With no cluster to spare, a new type is flagged and gets no confident label.
    assert set(model.type_names) == {"B", "T/NK", "mono"}
    assert obs["inclust_novelty"][stranger].median() > 0.9
    assert obs["inclust_confidence"][stranger].median() < 0.5
    for same in (with_nan, anndata.concat(parts), parts):
        np.testing.assert_allclose(
            model.predict(same).obs["inclust_novelty"], obs["inclust_novelty"], atol=1e-4
        )
    # The genes that the panel lacks are filled in from the reference.
    imputed = model.generate(whole[~stranger[200:].to_numpy(), :40], {})[:, whole.var_names[40:]]
    for name in ("B", "mono"):
        truth = np.log1p(whole[whole.obs["truth"] == name, 40:].X.toarray()).mean(0)
        assert np.corrcoef(imputed[imputed.obs["truth"] == name].X.mean(0), truth)[0, 1] > 0.7
    opened = open_cells(zeros)
    assert set(on_shared_genes(model, opened).modalities["rna"].features) == set(model.features())


def test_a_panel_is_normalised_as_the_same_cells_are_whole():
    counts = np.tile(np.arange(1.0, 41), (60, 1))
    counts[30:, 20:] = 0
    data = measure(counts)
    genes, measured = survey_genes(data, np.arange(60) // 30)
    assert measured.sum(1).tolist() == [40, 20]
    values = normalised(data, genes).take(range(60)).toarray()
    np.testing.assert_allclose(values[0], np.log1p(1e4 * counts[0] / counts[0].sum()), rtol=1e-5)
    np.testing.assert_allclose(values[-1, :20], values[0, :20], rtol=1e-5)


def test_a_batch_of_one_type_is_not_taken_for_a_panel():
    rng = np.random.default_rng(0)
    elsewhere = rng.uniform(0.1, 0.9, 1000)
    detections = rng.binomial(100, np.where(np.arange(1000) < 400, 0.01, elsewhere))
    assert (detections == 0).sum() > 100
    assert measured_genes(detections, 100, elsewhere).all()


def test_a_streamed_fit_resumes_to_the_same_weights(planted, tmp_path, monkeypatch):
    adata = planted(300, 1)
    labels = np.where(np.arange(300) < 150, np.arange(300) % 4, -1)
    small = {"architecture": {"hidden": 8, "latent": 4}, "start": {"enabled": False}}
    settings = load_settings(
        None, small, {"training": {"length": 200, "sample_size": 100, "batch_size": 30}}
    )

    def fit(folder):
        options = {"labels": labels, "devices": Devices.use(2), "checkpoint_folder": folder}
        return fit_arrays(adata.X, settings, **options)

    whole, run, firsts = fit(None), Trainer.run, []
    assert len(whole.selection.rows) < 300

    def stop_once(trainer, state, *arguments):
        firsts.append(int(state.step))
        if len(firsts) == 2:
            raise KeyboardInterrupt
        return run(trainer, state, *arguments)

    monkeypatch.setattr(Checkpoints, "due", lambda _: True)
    monkeypatch.setattr(Trainer, "run", stop_once)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path)
    resumed = fit(tmp_path)
    assert firsts == [0, 100, 100]
    jax.tree.map(
        np.testing.assert_array_equal, *(f.predictor.network.params for f in (whole, resumed))
    )
    assert resumed.history == whole.history


def test_cells_are_assigned_on_the_devices_that_were_asked_for(planted, monkeypatch):
    monkeypatch.setattr(Predictor, "assign", lambda *_: local_mesh().size)
    small = {"architecture": {"hidden": 8, "latent": 4}, "training": {"length": 1}}
    settings, labels = load_settings(None, small), np.arange(60) % 4
    fit = fit_arrays(planted(60, 1).X, settings, labels=labels, devices=Devices.use(2))
    assert fit.assignment == 2


def test_the_published_recipe_learns_labels_and_shares_its_encoder():
    rng, kind = np.random.default_rng(0), np.arange(90) % 3
    values = (3 * np.eye(3, 12)[kind] + rng.normal(size=(90, 12))).astype("f4")
    adata = anndata.AnnData(values, obsm={"near": values + rng.normal(size=(90, 12))})
    adata.obs["label"] = np.where(np.arange(90) < 60, kind, -1)
    options = {"label_key": "label", "auxiliary_key": "near", "batch_size": 64, "devices": 1}
    model = mx.inclust.fit(adata, preset="paper-inclust", **options)
    assert "added" not in model.predictor.network.params
    assert model.results["history"]["step"].iloc[-1] == 100
    assert (model.predict(adata).obs["inclust_type"].astype(int) == kind)[60:].mean() > 0.85
    adata.obsm["near"] = values[:, :5]
    with pytest.raises(InputError, match="5 columns, but had 12"):
        model.predict(adata)


def test_covariates_of_any_type_give_the_expected_columns():
    obs = pd.DataFrame({"lane": [2, 1, 2, 1], "dose": [0.0, 0, 2, 2], "sick": [True] + [False] * 3})
    design = choose_design(obs, list(obs))
    expected = [[0, 1, -1, 0, 1], [1, 0, -1, 1, 0], [0, 1, 1, 1, 0], [1, 0, 1, 1, 0]]
    np.testing.assert_array_equal(design_matrix(design, obs).toarray(), expected)
    np.testing.assert_array_equal(design_matrix(design, obs.astype(str)).toarray(), expected)


def spoilt(cells, what):
    adata = cells.copy()
    adata.obs["barcode"], adata.obs["none"] = adata.obs_names, "Unknown"
    adata.obs["holes"] = adata.obs["age"].mask(np.arange(adata.n_obs) == 3)
    adata.obsm["wide"], adata.obsm["holes"] = (
        np.ones((adata.n_obs, 5)),
        adata.obs[["holes"] * 2].to_numpy(),
    )
    if what == "NaN":
        adata.X = adata.X.toarray()
        adata.X[5, 7:20] = np.nan
    if what == "disjoint":
        halves = (adata.obs["batch"] == "query").to_numpy()[:, None] == (np.arange(120) < 60)
        adata.X = sparse.csr_matrix(adata.X.multiply(halves))
    return adata[:10] if what == "few" else adata


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        (None, {"n_new": None}, "needs the number of clusters"),
        (None, {"n_new": -1}, "n_new must be"),
        (None, {"covariates": ["donor"]}, "no column 'donor'"),
        (None, {"covariates": ["barcode"]}, "different values"),
        (None, {"covariates": ["holes"]}, r"1 cell\(s\) have no value of 'holes'"),
        (None, {"covariates": ["label"], "label_key": "label"}, "holds the labels"),
        (None, {"label_key": "none"}, "No cell has a label"),
        (None, {"spatial_key": "spatial"}, "obsm has no 'spatial'.*'wide'"),
        (None, {"spatial_key": "wide"}, "coordinates have 2 or 3"),
        (None, {"auxiliary_key": "holes"}, "NaN or infinite for 1 cell"),
        (None, {"section_key": "batch"}, "needs --spatial-key"),
        (None, {"preset": "paper-10x"}, "Choose from paper-inclust"),
        (None, {"config": {"latent": 3}}, "Did you mean architecture.latent"),
        (None, {"batch_size": 10**9}, "GB of memory.*training.batch_size"),
        ("few", {}, "Only 10 cells"),
        ("NaN", {}, "NaN at cell .*gene7"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cells, tmp_path, what, options, message):
    with pytest.raises(InputError, match=message):
        mx.inclust.fit(spoilt(cells, what), **{"n_new": 2} | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_batches_with_no_genes_in_common_are_refused(cells):
    with pytest.raises(InputError, match="Only 0 genes were measured in every batch"):
        mx.inclust.fit(spoilt(cells, "disjoint"), covariates=["batch"], n_new=2)


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "inclust.md").read_text("utf-8")
    paths = jax.tree.leaves_with_path(asdict(mx.inclust.Settings()))
    assert [path[-1].key for path, _ in paths if f"{path[-1].key}`" not in page] == []
