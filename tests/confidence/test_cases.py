"""Queries and fits on which a model must not be confidently wrong."""

import logging
from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import mmidax as mx
from mmidax.confidence.model import Confidence
from mmidax.run.migration import model_from_means

QUICK = {
    "architecture": {"hidden": 32, "embedding": 8},
    "training": {"coupling": 100, "refining": 50, "pruning_round": 50, "batch_size": 64},
}
SCORES = ["mmidax_confidence", "mmidax_novelty", "mmidax_doublet"]


@pytest.fixture(scope="module")
def model(blood):
    """It has never seen a B cell."""
    return mx.fit(blood(0, T=200, NK=120, Mono=100), config=QUICK, devices=1)


@pytest.fixture(scope="module")
def known(blood):
    return blood(1, T=120, NK=120, Mono=80)


def with_counts(counts, like):
    names = [f"made_{i}" for i in range(counts.shape[0])]
    return anndata.AnnData(
        sparse.csr_matrix(counts, dtype="f4"), pd.DataFrame(index=names), like.var
    )


def test_a_missing_type_is_novel_and_counted(model, blood, caplog):
    with caplog.at_level(logging.INFO, "mmidax"):
        obs = model.predict(blood(2, T=100, B=100, NK=100, Mono=100)).obs
    new = obs["truth"] == "B"
    assert (obs["mmidax_novelty"][new] > 0.5).mean() > 0.95
    assert (obs["mmidax_confidence"][new] < 0.5).mean() > 0.95
    assert obs["mmidax_confidence"][~new].mean() > 0.95
    assert f"{(obs['mmidax_novelty'] > 0.5).sum()} of 400 cells look new" in caplog.text


def test_doublets_and_debris_are_told_from_cells(model, known):
    rng, totals = np.random.default_rng(0), np.asarray(known.X.sum(0), float).ravel()
    made = {
        "doublet": known.X[:100] + known.X[120:220],
        "ambient": rng.multinomial(300, totals / totals.sum(), 100),
        "noise": rng.poisson(1, (100, known.n_vars)),
    }
    obs = {name: model.predict(with_counts(x, known)).obs for name, x in made.items()}
    for name, found in obs.items():
        assert (found["mmidax_confidence"] < 0.5).mean() > 0.9, name
    assert (obs["doublet"]["mmidax_doublet"] > 0.5).mean() > 0.9
    assert (model.predict(known).obs["mmidax_doublet"] > 0.5).mean() < 0.03


def test_a_cell_with_none_of_the_genes_has_no_confidence(model, known):
    other = anndata.AnnData(np.full((20, 1), 500, "f4"), known.obs[:20], pd.DataFrame(index=["X"]))
    query = anndata.concat([known[:20], other], axis=1)
    query.X = query.X.toarray()
    query.X[0, :-1] = 0
    obs = model.predict(query).obs
    assert obs["mmidax_confidence"].iloc[0] == 0 and obs["mmidax_novelty"].iloc[0] == 1


@pytest.mark.parametrize("rate", [0.25, 4])
def test_depth_alone_makes_no_cell_new_or_two(model, known, blood, rate):
    counts = np.random.default_rng(0).binomial(known.X.toarray().astype(int), min(rate, 1))
    counts = counts + sum(
        blood(3 + i, T=120, NK=120, Mono=80).X.toarray() for i in range(int(rate - 1))
    )
    obs = model.predict(with_counts(counts, known)).obs
    assert (obs["mmidax_confidence"] < 0.5).mean() < 0.08
    assert (obs["mmidax_doublet"] > 0.5).mean() < 0.08


def test_zero_filled_genes_are_read_as_absent_ones(model, known):
    kept, whole = np.random.default_rng(0).random(known.n_vars) < 0.5, model.predict(known)
    absent = model.predict(known[:, kept].copy())
    filled = model.predict(with_counts(known.X.multiply(kept), known))
    np.testing.assert_allclose(filled.obs[SCORES], absent.obs[SCORES], atol=0.01)
    assert list(filled.obs["mmidax_type"]) == list(absent.obs["mmidax_type"])
    assert (absent.obs["mmidax_type"] == whole.obs["mmidax_type"]).mean() > 0.97
    assert absent.obs["mmidax_confidence"].mean() > 0.92
    errors = absent.obsm["X_mmidax"] - whole.obsm["X_mmidax"]
    assert errors.var(0).sum() < 0.1 * whole.obsm["X_mmidax"].var(0).sum()
    adapted = model.adapt(known[:, kept].copy()).predict(known[:, kept].copy())
    assert adapted.obs["mmidax_confidence"].mean() > 0.92


def test_scores_depend_on_no_other_cell_and_are_saved(model, known, tmp_path):
    expected = model.predict(known).obs[SCORES]
    model.save(tmp_path)
    for rows in ([7], np.arange(120), np.arange(320)[::-3]):  # The second is of one type.
        query = known[rows].copy()
        mx.load(tmp_path).annotate(query)
        np.testing.assert_allclose(query.obs[SCORES], expected.iloc[rows], atol=1e-4)


def test_a_model_of_format_1_says_what_it_cannot_know():
    folder = Path(__file__).parents[1] / "mmidas" / "saved" / "format-1"
    old, cells = mx.load(folder), anndata.read_h5ad(folder / "expected.h5ad")
    obs = old.predict(cells[:, ::2].copy()).obs
    assert obs[SCORES[1:]].isna().all(axis=None) and obs["mmidax_confidence"].notna().all()
    assert set(old.types["flag"]) == {""}


def test_the_types_means_alone_fill_in_absent_genes(model, known):
    """As for a model of format 1."""
    variables = model.network.variables
    means = variables.confidence.types["rna"].means
    types = model_from_means(means, variables.normalisers["rna"], "counts")
    old = replace(model, network=model.network.with_confidence(Confidence({"rna": types})))
    whole = model.predict(known)
    absent = old.predict(known[:, ::2].copy())
    assert (absent.obs["mmidax_type"] == whole.obs["mmidax_type"]).mean() > 0.97
    errors = absent.obsm["X_mmidax"] - whole.obsm["X_mmidax"]
    assert np.square(errors).mean(0).sum() < 0.15 * whole.obsm["X_mmidax"].var(0).sum()


def test_empty_droplets_are_flagged_and_doubted_and_the_cells_are_not(blood):
    cells, rng = blood(0, T=200, NK=120, Mono=100), np.random.default_rng(0)
    empty = rng.poisson(np.ravel(cells.X.mean(0)) * rng.uniform(0.04, 0.12, (320, 1)))
    counts = sparse.vstack([cells.X, sparse.csr_matrix(empty)], "csr", "f4")
    droplets = anndata.AnnData(counts, var=cells.var)
    model = mx.fit(droplets, config=QUICK, devices=1)
    assert sorted(model.types["flag"]) == ["", "", "", "empty droplets"]
    confident = model.predict(droplets).obs["mmidax_confidence"] > 0.5
    assert confident[: len(cells)].mean() > 0.9 and confident[len(cells) :].mean() < 0.05


def test_doublets_and_dying_cells_are_flagged_and_erase_no_rare_type(blood, dying):
    sizes = {"T": 450, "B": 150, "NK": 100, "Mono": 200}
    clean, spare, rng = blood(0, DC=25, **sizes), blood(1, **sizes), np.random.default_rng(0)
    first, second, leaky = rng.integers(spare.n_obs, size=(3, 50))
    counts = sparse.vstack([clean.X, spare.X[first] + spare.X[second], dying(spare.X[leaky])])
    kinds = spare.obs["truth"].to_numpy()
    pairs = np.where(kinds[first] == kinds[second], "alike", "doublet")
    truth, cells = np.r_[clean.obs["truth"], pairs, ["dying"] * 50], with_counts(counts, clean)
    model = mx.fit(cells, config=QUICK, devices=1)
    obs, flags = model.predict(cells).obs, model.types.set_index("type")["flag"]
    types, sound = obs["mmidax_type"].astype(str), np.arange(len(truth)) < clean.n_obs
    assert types.notna().all() and adjusted_rand_score(truth[sound], types[sound]) > 0.97
    rare = types[truth == "DC"].mode()[0]
    assert (
        (types[truth == "DC"] == rare).mean() > 0.9 > 0.1 > (types[truth == "Mono"] == rare).mean()
    )
    for name, flag in flags.items():
        assert (flag == "") == (sound[types == name].mean() > 0.5), name
    assert (obs["mmidax_doublet"][truth == "doublet"] > 0.5).mean() > 0.8
    assert roc_auc_score(~sound[truth != "dying"], obs["mmidax_doublet"][truth != "dying"]) > 0.9
    assert (obs["mmidax_confidence"][truth == "dying"] < 0.5).mean() > 0.9
    assert (obs["mmidax_confidence"][sound] < 0.5).mean() < 0.03


def test_genes_that_one_batch_lacks_make_no_type(blood):
    whole, panel = (blood(seed, T=100, NK=60, Mono=60) for seed in (0, 1))
    cells = anndata.concat([whole, panel[:, ::2]], join="outer", label="batch")
    model = mx.fit(cells, batch_key="batch", config=QUICK, devices=1)
    assert set(model.features()) <= set(panel.var_names[::2])
    assert adjusted_rand_score(cells.obs["truth"], model.predict(cells).obs["mmidax_type"]) > 0.97
    # In a query, each batch is read on the genes that it has.
    fewer = anndata.concat([whole, panel[:, ::4]], join="outer", label="batch")[::-1].copy()
    obs = model.predict(fewer).obs
    assert adjusted_rand_score(obs["truth"], obs["mmidax_type"]) > 0.9
    alone = model.predict(cells[:220]).obs
    np.testing.assert_allclose(obs.loc[alone.index, SCORES], alone[SCORES], atol=1e-4)
