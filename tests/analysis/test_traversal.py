from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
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


def test_variation_is_equation_22(cells):
    table = analysis.traversal(cells, MODEL)
    for name, weights in WEIGHTS.items():
        states = cells.obsm["X_mmidax_state"][cells.obs["mmidax_type"] == name]
        pca = PCA(1).fit(states)
        step = 2 * pca.transform(states).std() * pca.components_[0]
        found = table[table["type"] == name].set_index("feature")
        assert found["variation"].is_monotonic_decreasing
        np.testing.assert_allclose(found["change"][GENES[:3]], (step @ weights)[:3] / SPREAD[:3])
        assert found["variation"]["constant"] == 0


def test_a_modality_uses_its_own_states(cells):
    cells.obsm["X_mmidax_state_ephys"] = 3 * cells.obsm["X_mmidax_state"]
    tripled = analysis.traversal(cells, MODEL, modality="ephys")["variation"]
    np.testing.assert_allclose(tripled, 3 * analysis.traversal(cells, MODEL)["variation"])


def test_decode_at_given_states_and_along_the_axis(cells):
    assert analysis.decode(cells, MODEL, "a", states=[1, 1])["expression"].tolist() == [2, 3, 3, 1]
    curve = analysis.decode(cells, MODEL, "a").pivot_table("expression", "position", "feature")
    change = analysis.traversal(cells, MODEL).set_index(["type", "feature"])["change"]
    assert curve["g0"][1.0] - curve["g0"][-1.0] == pytest.approx(change["a", "g0"])
    with pytest.raises(InputError, match="no type 'c'"):
        analysis.decode(cells, MODEL, "c")
    with pytest.raises(InputError, match="shape"):
        analysis.decode(cells, MODEL, "a", states=[1, 2, 3])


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
