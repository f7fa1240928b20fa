"""Consensus and support can fail, and the levels and the state's axes mean what they say."""

import logging

import anndata
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.cluster.tree import newick
from mmidax.mmidas.batches import confined_types, note_confounding
from mmidax.mmidas.evidence import WEAKNESSES
from mmidax.mmidas.type_tables import failed_tests


def blind(counts):
    return anndata.AnnData(np.asarray(counts, "f4"))


def test_arms_disagree_on_types_forced_on_noise(quick):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(0, 1.2, 400) * rng.lognormal(0, 0.3, (1500, 1)))
    model = mx.fit(blind(counts), n_types=4, config=quick, devices=1)
    assert model.summary["consensus"] < 0.45
    assert not model.types["supported"].any()
    assert set(model.types["failed"]) == {"consensus"}


def test_arms_agree_on_cuts_through_a_gradient_but_none_is_supported(quick):
    counts = mx.simulate(1500, 400, 1).X.toarray()
    model = mx.fit(blind(counts), n_types=4, config=quick, devices=1)
    assert model.summary["consensus"] > 0.45
    assert len(model.types) == 4 and not model.types["supported"].any()


def test_a_gradient_is_one_type_whose_stages_are_marked_as_cuts(quick):
    adata = blind(mx.simulate(1500, 400, 1).X.toarray())
    model = mx.fit(adata, config=quick, devices=1)
    stages = model.predict(adata, n_types=2)
    assert model.type_names == ["0"]
    table = {"subtype": ["0_1", "0_2"], "type": ["0", "0"], "cut": [True, True]}
    assert stages.uns["mmidax"]["subtypes"].to_dict("list") == table
    first, side = stages.obsm["X_mmidax_state"][:, 0], stages.obs["mmidax_type"] == "0_1"
    assert abs(np.corrcoef(first, side)[0, 1]) > 0.6


def test_a_type_that_is_nearly_all_one_donors_says_so():
    types = np.repeat(np.arange(4), [400, 200, 40, 2])
    donors = np.where(types >= 2, 0, np.arange(len(types)) % 4)
    obs = pd.DataFrame({"donor": donors, "cell_type": types, "lane": np.arange(len(types)) < 5})
    assert confined_types(obs, types, None) == ["", "", "one donor", ""]
    assert confined_types(obs.rename(columns={"donor": "tube"}), types, "tube")[2] == "one tube"


def test_each_test_that_a_type_can_fail_is_named():
    types = pd.DataFrame({"supported": [True, False, False, False], "consensus": [1, 0.3, 1, 1]})
    weaknesses = [(0, ""), (1, "valley"), (2, "markers"), (2, ""), (3, "markers"), (3, "valley")]
    gaps = np.array([(k, 0, 5, 0.2, WEAKNESSES[name]) for k, name in weaknesses])
    assert failed_tests(types, gaps, 0.6).tolist() == ["", "consensus", "markers", "valley"]


def test_types_joined_by_a_limit_are_reached_as_subtypes(quick, tmp_path, caplog):
    simulated = mx.simulate(1500, 400, 10)
    adata, truth = blind(simulated.X.toarray()), simulated.obs["cell_type"]
    mx.fit(adata, max_types=2, config=quick, devices=1).save(tmp_path)
    assert "Raise --max-types" in caplog.text
    model = mx.load(tmp_path)
    coarse = model.predict(adata).obs
    assert adjusted_rand_score(simulated.obs["family"], coarse["mmidax_class"]) > 0.95
    for n in (3, model.summary["n_subtypes"]):
        fine = model.predict(adata, n_types=n).obs["mmidax_type"]
        assert fine.nunique() == n
        assert [name.split("_")[0] for name in fine] == list(coarse["mmidax_type"])
    levels = (model.predict(adata, n_types=k) for k in range(n, 2, -1))
    finest = next(each for each in levels if not each.uns["mmidax"]["subtypes"]["cut"].any())
    assert adjusted_rand_score(truth, finest.obs["mmidax_type"]) > 0.9


def test_the_states_first_axis_is_the_stronger_of_two_gradients(quick):
    rng = np.random.default_rng(0)
    gradients, effects = rng.normal(size=(1500, 2)), np.zeros((2, 400))
    effects[0, :40], effects[1, 40:80] = rng.choice([-1, 1], (2, 40)) * [[0.5], [0.25]]
    adata = blind(rng.poisson(np.exp(rng.normal(1.5, 0.5, 400) + gradients @ effects)))
    states = mx.fit(adata, config=quick, devices=1).predict(adata).obsm["X_mmidax_state"]
    likeness = np.abs(np.corrcoef(gradients.T, states[:, :2].T)[:2, 2:])
    assert likeness[0, 0] > 0.9 and likeness[1, 1] > 0.8


@pytest.mark.parametrize(
    ("column", "follows", "key", "message"),
    [
        ("donor_id", True, None, "--batch-key donor_id"),
        ("donor_id", False, None, ""),
        ("cell_type", True, None, ""),
        ("tube", True, "tube", "cannot be told apart"),
    ],
)
def test_types_that_follow_a_sample_are_pointed_out(column, follows, key, message, caplog):
    types = np.arange(600) % 4
    obs = pd.DataFrame({column: (types // 2 if follows else np.arange(600) % 3).astype(str)})
    with caplog.at_level(logging.WARNING):
        note_confounding(obs, types, key)
    assert message in caplog.text and bool(caplog.text) == bool(message)


def test_newick_quotes_names_and_gives_the_trees_heights():
    tree = np.array([[0, 2, 0.25, 2], [1, 3, 1.0, 3]])
    expected = "('B (a, b)':1,('T':0.25,'Paneth''s':0.25):0.75);"
    assert newick(tree, ["T", "B (a, b)", "Paneth's"], {}) == expected
    named = newick(tree, ["T", "B (a, b)", "Paneth's"], {frozenset([0, 1, 2]): "All"})
    assert named == expected.replace(";", "'All';")
    assert newick(np.empty((0, 4)), ["only"], {}) == "'only';"
