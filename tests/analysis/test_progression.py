import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from mmidax.analysis import abundance, donor_shares
from mmidax.errors import InputError

COLUMNS = {"donor_key": "donor", "progression_key": "stage"}


@pytest.fixture
def cells():
    rng = np.random.default_rng(0)
    donor = np.repeat(np.arange(9), 50)
    probabilities = np.array([rng.dirichlet([1, 1, 1.5 - d / 6]) for d in donor])
    types = pd.Categorical.from_codes(probabilities.argmax(axis=1), ["x", "b", "lost"])
    types[0], probabilities[0] = np.nan, np.nan
    obs = {"mmidax_type": types, "donor": donor, "stage": donor / 8}
    obs = pd.DataFrame(obs, index=map(str, range(450)))
    return anndata.AnnData(obs=obs, obsm={"mmidax_probabilities": probabilities})


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_matrix])
def test_expected_shares_and_welch_match_the_formulas(cells, store):
    shares = pd.DataFrame(cells.obsm["mmidax_probabilities"]).groupby(cells.obs["donor"].values)
    early, late = shares.mean().to_numpy()[:3], shares.mean().to_numpy()[6:]
    cells.obsm["mmidax_probabilities"] = store(cells.obsm["mmidax_probabilities"])
    table = abundance(cells, **COLUMNS)
    u, v = early.var(axis=0, ddof=1) / 3, late.var(axis=0, ddof=1) / 3
    t = (late.mean(axis=0) - early.mean(axis=0)) / np.sqrt(u + v)
    p = 2 * stats.t.sf(np.abs(t), 2 * (u + v) ** 2 / (u**2 + v**2))
    assert table["type"].tolist() == ["x", "b", "lost"]
    np.testing.assert_allclose(table["t"], t)
    np.testing.assert_allclose(table["q_value"], stats.false_discovery_control(p))
    np.testing.assert_allclose(table["relative_change"], late.mean(axis=0) / early.mean(axis=0) - 1)


def test_a_label_column_is_counted(cells):
    table = donor_shares(cells, label_key="mmidax_type", **COLUMNS)
    expected = pd.crosstab(cells.obs["donor"], cells.obs["mmidax_type"], normalize="index")
    np.testing.assert_allclose(table["share"], expected.to_numpy().ravel())


def test_a_subset_that_lost_a_type_keeps_the_right_names(cells):
    subset = cells[cells.obs["mmidax_type"] != "x"].copy()
    table = abundance(subset, **COLUMNS).set_index("type")
    assert list(table.index) == ["b", "lost"]
    assert table["relative_change"]["lost"] < 0 < table["relative_change"]["b"]


def test_named_stages_need_an_order(cells):
    expected = abundance(cells, **COLUMNS)["t"]
    names = ["healthy", "onset", "chronic"]
    cells.obs["stage"] = np.array(names)[cells.obs["donor"] // 3]
    with pytest.raises(InputError, match="no order"):
        abundance(cells, **COLUMNS)
    assert abundance(cells, early="healthy", late=["chronic"], **COLUMNS)["t"].equals(expected)
    cells.obs["stage"] = pd.Categorical(cells.obs["stage"], names, ordered=True)
    assert abundance(cells, **COLUMNS)["t"].equals(expected)


def test_two_stages_are_not_ordered_by_the_alphabet(cells):
    cells.obs["stage"] = np.where(cells.obs["donor"] < 4, "mild", "bad")
    with pytest.raises(InputError, match="no order"):
        abundance(cells, **COLUMNS)
    cells.obs["stage"] = np.where(cells.obs["donor"] < 4, "healthy", "bad")
    assert set(abundance(cells, **COLUMNS)["early"]) == {"healthy"}


def test_small_donors_that_lack_a_rare_type_are_no_finding():
    donor = np.repeat(range(8), [2000] * 4 + [50] * 4)
    rare = (donor < 4) & (np.arange(len(donor)) % 2000 < 10 + donor)
    obs = pd.DataFrame({"donor": donor, "stage": donor // 4, "mmidax_type": rare})
    table = abundance(anndata.AnnData(obs=obs.rename(index=str)), **COLUMNS).set_index("type")
    assert table["t"]["True"] < -10 and table["q_value"].min() > 0.05


def test_designs_that_cannot_be_tested_are_refused(cells):
    with pytest.raises(InputError, match="1 are early"):
        abundance(cells, early=[0], late=[0.875, 1], **COLUMNS)
    cells.obs["stage"] = np.arange(450) % 2
    with pytest.raises(InputError, match="several values"):
        abundance(cells, **COLUMNS)


def test_beta_cells_are_lost_in_diabetes(shared):
    cells = anndata.read_h5ad(shared / "data" / "damond2019_t1d_abundance.h5ad")
    columns = {"donor_key": "donor", "progression_key": "progression", "label_key": "cell_type"}
    found = abundance(cells, **columns).query("q_value < 0.05").set_index("type")
    assert found["relative_change"]["beta"] < -0.95
    stages = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], 4))
    cells.obs["progression"] = stages[cells.obs["donor"].cat.codes]
    assert abundance(cells, **columns)["q_value"].min() > 0.05


@pytest.mark.parametrize(
    "names", [{"x": "x", "b": "b", "lost": "lost"}, {"x": "kept", "b": "kept", "lost": "gone"}]
)
def test_probabilities_follow_types_that_were_reordered_or_joined(cells, names):
    expected = pd.DataFrame(cells.obsm["mmidax_probabilities"], columns=["x", "b", "lost"])
    expected = expected.groupby(cells.obs["donor"].to_numpy()).mean().T.groupby(names).sum().T
    cells.obs["mmidax_type"] = cells.obs["mmidax_type"].astype(object).map(names)
    table = donor_shares(cells, **COLUMNS).astype({"type": str})
    found = table.pivot_table("share", "donor", "type")
    np.testing.assert_allclose(found[expected.columns], expected, rtol=1e-5)


def test_a_type_that_was_made_by_hand_is_counted(cells, caplog):
    cells.obs["mmidax_type"] = cells.obs["mmidax_type"].astype(object).replace("b", "x")
    cells.obs.loc[cells.obs_names[1::10], "mmidax_type"] = "mine"
    expected = pd.crosstab(cells.obs["donor"], cells.obs["mmidax_type"], normalize="index")
    np.testing.assert_allclose(donor_shares(cells, **COLUMNS)["share"], expected.to_numpy().ravel())
    assert "are unused" in caplog.text
