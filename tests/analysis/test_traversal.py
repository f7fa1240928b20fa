from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats
from sklearn.decomposition import PCA

from mmidax import analysis
from mmidax.errors import InputError

WEIGHTS = {
    "a": np.array([[1.0, 0.0, 3.0, 0.0], [0.0, 2.0, -1.0, 0.0]]),
    "b": np.array([[0.5, -4.0, 0.0, 0.0], [1.0, 1.0, 1.0, 0.0]]),
}
SPREAD = np.array([1.0, 2.0, 0.5, 0.0])
GENES = ["g0", "g1", "g2", "constant"]
MODEL = SimpleNamespace(
    type_names=["a", "b"],
    features=lambda modality=None: GENES,
    feature_spread=lambda modality=None: SPREAD,
    decode=lambda types, states, modality=None: np.array(
        [1 + state @ WEIGHTS[name] for name, state in zip(types, states, strict=True)]
    ),
)


@pytest.fixture
def cells():
    states = np.random.default_rng(0).normal(size=(201, 2)) @ [[2.0, 1.0], [0.0, 0.3]] + 5
    states[-1] = np.nan
    types = pd.Categorical(["a", "b"] * 100 + [None])
    obs = pd.DataFrame({"mmidax_type": types}, index=map(str, range(201)))
    return AnnData(obs=obs, obsm={"X_mmidax_state": states})


def test_the_decoded_change_is_equation_22_for_a_normal_cloud(caplog):
    states = np.random.default_rng(0).normal(size=(3000, 2)) @ [[2.0, 1.0], [0.0, 0.3]] + 5
    cells = AnnData(obs={"mmidax_type": ["a"] * 3000}, obsm={"X_mmidax_state": states})
    found = analysis.traversal(cells, MODEL).set_index("feature")
    pca = PCA(1).fit(states)
    step = 2 * pca.transform(states).std() * pca.components_[0]
    expected = (step @ WEIGHTS["a"])[:3] / SPREAD[:3]
    np.testing.assert_allclose(found["decoded"][GENES[:3]], expected, rtol=0.08)
    assert found["variation"].is_monotonic_decreasing and found["variation"]["constant"] == 0
    assert not found["confirmed"].any() and "not checked" in caplog.text


@pytest.fixture
def observed(cells):
    """g0 follows the model. g1 is high in one far cell alone, and g2 goes against the model."""
    cells, rng = cells[:200].copy(), np.random.default_rng(1)
    states = cells.obsm["X_mmidax_state"]
    values = np.column_stack([states[:, 0], np.zeros(200), -states[:, 0], np.ones(200)])
    values[:, [0, 2]] += rng.normal(size=(200, 2))
    states[0], values[0, 1] = [40, 25], 50
    return AnnData(values, cells.obs, pd.DataFrame(index=GENES), obsm={"X_mmidax_state": states})


def test_only_what_the_cells_confirm_leads(observed):
    found = analysis.traversal(observed, MODEL).query("type == 'a'").set_index("feature")
    assert found.index[0] == "g0"
    assert found["confirmed"].to_dict() == {"g0": True} | dict.fromkeys(GENES[1:], False)
    assert found["decoded"]["g1"] > 1 and (found["variation"][GENES[1:]] == 0).all()
    own = observed[observed.obs["mmidax_type"] == "a"]
    order = stats.rankdata(PCA(1).fit_transform(own.obsm["X_mmidax_state"]))
    expected = [stats.pearsonr(order, column).statistic for column in own.X.T[:3]]
    np.testing.assert_allclose(found["correlation"][GENES[:3]], expected, atol=1e-5)


def test_one_far_cell_does_not_take_the_traversal_out_of_the_type(observed):
    asked = []
    model = SimpleNamespace(**vars(MODEL))
    model.decode = lambda *arguments: asked.append(arguments[1]) or MODEL.decode(*arguments)
    analysis.traversal(observed, model)
    analysis.decode(observed, model, "a")
    states = observed.obsm["X_mmidax_state"][1:]
    assert states.min() < np.concatenate(asked).min() < np.concatenate(asked).max() < states.max()


def test_leading_genes_are_the_confirmed_ones_of_every_axis(observed):
    bare = AnnData(obs=observed.obs, obsm=dict(observed.obsm))
    table = analysis.leading_genes(bare, MODEL, source=observed[::-1].copy())
    for axis in ("main", 1, 2):
        expected = analysis.traversal(observed, MODEL, axis=axis).query("confirmed")
        found = table[table["axis"] == str(axis)]
        assert len(found) and list(found["feature"]) == list(expected["feature"])
    own = analysis.leading_genes(observed, MODEL, among=["a"])
    assert len(own) and list(own["feature"]) == list(table.query("type == 'a'")["feature"])
    with pytest.raises(InputError, match="none of the types"):
        analysis.leading_genes(observed, MODEL, among=["absent"])
    with pytest.raises(InputError, match="No axis 3"):
        analysis.traversal(observed, MODEL, axis=3)


def test_a_modality_uses_its_own_states(cells):
    cells.obsm["X_mmidax_state_ephys"] = 3 * cells.obsm["X_mmidax_state"]
    tripled = analysis.traversal(cells, MODEL, modality="ephys")["variation"]
    np.testing.assert_allclose(tripled, 3 * analysis.traversal(cells, MODEL)["variation"])


def test_decode_at_given_states_and_along_the_axis(cells):
    assert analysis.decode(cells, MODEL, "a", states=[1, 1])["expression"].tolist() == [2, 3, 3, 1]
    curve = analysis.decode(cells, MODEL, "a").pivot_table("expression", "position", "feature")
    pca = PCA(1).fit(cells.obsm["X_mmidax_state"][:200:2])
    slope = np.sqrt(0.99 * pca.explained_variance_[0]) * pca.components_[0, 0]
    np.testing.assert_allclose(curve["g0"], 1 + pca.mean_[0] + slope * curve.index)
    with pytest.raises(InputError, match="no type 'c'"):
        analysis.decode(cells, MODEL, "c")
    with pytest.raises(InputError, match="shape"):
        analysis.decode(cells, MODEL, "a", states=[1, 2, 3])
    cells.uns["mmidax"] = {"types": pd.DataFrame({"type": ["a", "b"], "group": "a"})}
    with pytest.raises(InputError, match="without `n_types`"):
        analysis.traversal(cells, MODEL)


def test_gene_sets_from_a_file_as_a_spreadsheet_saves_it(cells, tmp_path):
    path = tmp_path / "sets.gmt"
    text = '\ufeffpair\t"one, two"\tg0\t g2 \tg0\tabsent\t\r\n\r\nother\t\tg1\t\t\t\r\n'
    path.write_bytes(text.encode())
    assert analysis.read_gmt(path) == {"pair": ["g0", "g2", "absent"], "other": ["g1"]}
    table = analysis.traversal(cells, MODEL)
    variation = table[table["type"] == "b"].set_index("feature")["variation"]
    row = analysis.gene_set_variation(table, path).set_index(["type", "gene_set"]).loc["b", "pair"]
    assert row["n_genes"] == 2
    assert row["median"] == pytest.approx(variation[["g0", "g2"]].mean())
    assert row["background"] == pytest.approx(variation.median())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("set,about,g0,g1\n", "Line 1 .* tabs"),
        ("set\t\tg0\nset\t\tg1\n", "Line 2 .* repeats"),
        ("set\t\tG0\n", "'G0'.* share no gene"),
    ],
)
def test_unusable_gene_sets_are_refused(cells, tmp_path, text, message):
    (tmp_path / "sets.gmt").write_text(text)
    with pytest.raises(InputError, match=message):
        analysis.gene_set_variation(analysis.traversal(cells, MODEL), tmp_path / "sets.gmt")
