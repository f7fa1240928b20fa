import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat
from scipy import sparse, special, stats

from mmidax import analysis
from mmidax.data.counts import Counts
from mmidax.errors import InputError

COLUMNS = {"condition_key": "group", "sample_key": "donor"}
TESTS = [analysis.differential_expression, analysis.differential_abundance, analysis.state_shift]


@pytest.fixture
def cells():
    """In the cases, type a has five genes tripled and a shifted state, and b has more cells."""
    rng = np.random.default_rng(0)
    donor = np.repeat(np.arange(8), 150)
    case = donor >= 4
    shares = np.where(case, 0.45, 0.15) * rng.lognormal(0, 0.2, 8)[donor]
    types = np.where(rng.random(1200) < shares, "b", "a").astype(object)
    types[::200] = "rare"
    rates = rng.uniform(0.5, 3, 60) * rng.lognormal(0, 0.08, (8, 60))[donor]
    rates[case & (types == "a"), :5] *= 3
    states = rng.normal(size=(1200, 3)) + rng.normal(0, 0.3, (8, 3))[donor]
    states[case & (types == "a"), 1] += 3
    obs = {"mmidax_type": types, "donor": donor, "group": np.where(case, "case", "control")}
    obs = pd.DataFrame(obs | {"age": 30.0 + donor % 3}, index=map(str, range(1200)))
    counts = sparse.csr_matrix(rng.poisson(rates).astype(np.float32))
    return AnnData(counts, obs, obsm={"X_mmidax_state": states})


def test_pseudobulk_sums_each_type_in_each_sample_across_blocks(cells, monkeypatch):
    monkeypatch.setattr(Counts, "block_size", 64)
    cells.obs.loc["1", "mmidax_type"] = None
    groups = cells.to_df().groupby([cells.obs["mmidax_type"], cells.obs["donor"]])
    bare = AnnData(obs=cells.obs.iloc[::-1].assign(noise=np.arange(1200)))
    bulk = analysis.pseudobulk(bare, sample_key="donor", source=cells)
    np.testing.assert_array_equal(bulk.X.toarray(), groups.sum())
    assert list(zip(bulk.obs["type"], bulk.obs["donor"], strict=True)) == list(groups.size().index)
    assert list(bulk.obs["n_cells"]) == list(groups.size())
    assert set(bulk.obs) == {*cells.obs, "type", "n_cells"}


def test_pseudobulk_refuses_logs_and_names_the_counts(cells):
    cells.layers["umis"], cells.X = cells.X, cells.X.log1p()
    with pytest.raises(InputError, match=r"sums counts.*'umis'"):
        analysis.pseudobulk(cells, sample_key="donor")


def test_planted_genes_are_found_in_their_type_alone(cells, caplog):
    table = analysis.differential_expression(cells, **COLUMNS, covariates="age")
    found = table.query("q_value < 0.05")
    assert set(found["type"]) == {"a"} and set(found["feature"][:5]) == set("01234")
    assert len(found) <= 6
    np.testing.assert_allclose(found["log2_fold_change"][:5], np.log2(3), atol=0.3)
    assert set(table["type"]) == {"a", "b"} and "'rare'" in caplog.text
    assert set(table["reference"]) == {"control"}


def test_a_burst_in_one_cell_of_each_case_is_no_finding(cells):
    cells = cells[cells.obs["mmidax_type"] == "a"].copy()
    counts = cells.X.toarray()
    counts[cells.obs.reset_index().groupby("donor").head(1).index[4:], 10] = 500
    cells.X = counts
    table = analysis.differential_expression(cells, **COLUMNS).set_index("feature")
    assert table["log2_fold_change"]["10"] > 1.5 and table["q_value"]["10"] > 0.05


def test_a_donor_in_both_conditions_is_its_own_control(cells):
    """Donors differ tenfold in the planted genes, which only the pairing sees through."""
    cells = cells[cells.obs["mmidax_type"] == "a"].copy()
    cells.obs["sample"], cells.obs["donor"] = cells.obs["donor"], cells.obs["donor"] % 4
    counts = cells.X.toarray()
    counts[:, :5] *= np.array([1, 3, 10, 30])[cells.obs["donor"], None]
    cells.X = counts
    paired = analysis.differential_expression(cells, **COLUMNS)
    assert set(paired.query("q_value < 1e-6")["feature"]) == set("01234")
    apart = {"condition_key": "group", "sample_key": "sample"}
    assert analysis.differential_expression(cells, **apart)["q_value"].min() > 0.05
    named = analysis.differential_expression(cells, **apart, pair_key="donor")
    np.testing.assert_allclose(named["p_value"], paired["p_value"], rtol=1e-3, atol=1e-9)


def test_abundance_compares_the_samples_log_odds(cells):
    table = analysis.differential_abundance(cells, **COLUMNS, reference="case").set_index("type")
    counts = pd.crosstab(cells.obs["donor"], cells.obs["mmidax_type"])["b"].to_numpy()
    odds = special.logit((counts + 0.5) / 151)
    effect = (odds[:4] - odds[4:]).mean()
    assert table["log2_odds_ratio"]["b"] * np.log(2) == pytest.approx(effect, rel=0.02)
    assert table["share"]["b"] == pytest.approx(counts[:4].mean() / 150)
    assert table["q_value"]["b"] < 0.05 < table["q_value"]["rare"]


def test_the_state_shifts_in_the_changed_type_and_not_in_the_one_that_grew(cells):
    table = analysis.state_shift(cells, **COLUMNS).set_index("type")
    assert table["q_value"]["a"] < 0.001 and table["q_value"]["b"] > 0.05
    assert table["axis"]["a"] == 2 and table["shift"]["a"] == pytest.approx(3, abs=0.6)
    own = cells[cells.obs["mmidax_type"] == "a"]
    by_donor = pd.Series(own.obsm["X_mmidax_state"][:, 1]).groupby(own.obs["donor"].to_numpy())
    plain = 3 * stats.ttest_ind(by_donor.mean()[:4], by_donor.mean()[4:]).pvalue
    without_depth = analysis.state_shift(AnnData(obs=own.obs, obsm=dict(own.obsm)), **COLUMNS)
    # Samples are weighted by their cells, which are nearly equal here.
    assert without_depth["p_value"][0] == pytest.approx(plain, rel=0.2)
    assert "sequencing depth" in without_depth.attrs["notes"][-1]


@pytest.mark.parametrize(("batch", "hides"), [("group", True), ("donor", True), ("age", False)])
def test_a_batch_hides_shifts_if_its_groups_lie_within_conditions(cells, batch, hides):
    cells.uns["mmidax"] = {"batch_key": batch}
    notes = analysis.state_shift(cells, **COLUMNS).attrs["notes"]
    assert any(note.startswith(f"The fit took out {batch!r}") for note in notes) == hides


def test_each_condition_is_compared_with_the_reference_even_one_named_none(cells):
    cells.obs["group"] = np.array(["none", "none", "low", "high"])[cells.obs["donor"] // 2]
    table = analysis.differential_abundance(cells, **COLUMNS, reference="none")
    assert table.groupby("condition")["n_samples"].first().to_dict() == {"high": 6, "low": 6}


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_key": "barcode"}, "10 cells or more, there are 0"),
        ({"covariates": ["site"]}, "covariates alone tell"),
        ({"covariates": ["barcode"]}, "one value for each sample"),
        ({"pair_key": "site"}, "not independent replicates"),
        ({"pair_key": "donor"}, "pairs no samples"),
        ({"reference": "ctrl"}, "Choose among 'case', 'control'"),
    ],
)
def test_designs_that_cannot_be_tested_are_refused(cells, test, options, message):
    cells.obs["barcode"], cells.obs["site"] = cells.obs_names, cells.obs["group"].str[:2]
    with pytest.raises(InputError, match=message):
        test(cells, **COLUMNS | options)


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("sample_key", ["group", None])
def test_without_replicates_there_are_effects_and_no_p_values(cells, test, sample_key, caplog):
    table = test(cells, condition_key="group", sample_key=sample_key)
    assert table[["p_value", "q_value"]].isna().all(axis=None) and "no replicates" in caplog.text
    assert set(table["note"]) == {"no replicates"} and not table["paired"].any()
    if test is analysis.differential_expression:
        planted = table.query("type == 'a'").set_index("feature").loc[list("01234")]
        np.testing.assert_allclose(planted["log2_fold_change"], np.log2(3), atol=0.3)
    if test is analysis.differential_abundance:
        shares = pd.crosstab(cells.obs["mmidax_type"], cells.obs["group"], normalize="columns")
        np.testing.assert_allclose(table["share"], shares["case"])


@pytest.mark.parametrize(
    ("control", "case"),
    [("wildtype", "KO"), ("pre", "post"), ("DMSO", "Aspirin"), ("Healthy control", "AD"), (0, 1)],
)
def test_a_control_is_known_by_its_name(cells, control, case):
    cells.obs["group"] = np.where(cells.obs["donor"] < 4, control, case)
    assert set(analysis.differential_abundance(cells, **COLUMNS)["reference"]) == {str(control)}


@pytest.mark.parametrize(
    "names", [("young", "old"), ("not healthy", "well"), ("healthy", "untreated"), (1, 2)]
)
def test_the_alphabet_never_chooses_the_reference(cells, names):
    cells.obs["group"] = np.where(cells.obs["donor"] < 4, *names)
    with pytest.raises(InputError, match="which condition is the control"):
        analysis.differential_abundance(cells, **COLUMNS)


def test_what_is_left_out_or_inferred_is_reported(cells, caplog):
    assert not analysis.differential_abundance(cells, **COLUMNS).attrs["notes"]
    obs = cells.obs.assign(donor=np.array(["w", "x", "Y", "y"], object)[cells.obs["donor"] % 4])
    for name, rows, value in [("donor", 7, None), ("group", 5, None), ("mmidax_type", 3, None)]:
        obs.loc[obs.index[:rows], name] = value
    obs.loc[obs.index[-4:], "donor"] = "nan"
    notes = analysis.differential_abundance(AnnData(obs=obs), **COLUMNS).attrs["notes"]
    expected = ["7 of 1,200 cells have no 'donor'", "5 of 1,200", "3 of 1,200", "4 cells are left"]
    expected += ["'Y', 'y' of 'donor' differ only in case", "paired by them", "is 'nan' count as"]
    for words in expected:
        assert words in " ".join(notes) and words in caplog.text


@pytest.mark.parametrize("test", TESTS)
def test_libraries_of_one_donor_are_not_independent(cells, test, caplog):
    by_donor = test(cells, **COLUMNS)
    cells.obs["library"] = np.arange(1200) // 50
    pd.testing.assert_frame_equal(test(cells, **COLUMNS | {"sample_key": "library"}), by_donor)
    assert "repeats of one 'donor'" in caplog.text
    cells.obs = cells.obs.rename(columns={"donor": "who"}).drop(columns="age")
    notes = test(cells, **COLUMNS | {"sample_key": "library"}).attrs["notes"]
    assert "share their value of 'who'" in notes[0]


@pytest.mark.parametrize("test", TESTS)
def test_donors_that_two_conditions_share_do_not_pair_a_third(cells, test):
    """Patients are seen before and after a treatment, and healthy donors once."""
    after = cells[cells.obs["group"] == "case"].copy()
    after.obs["group"], after.obs_names = "after", after.obs_names + "b"
    three = concat([cells, after])
    table = test(three, **COLUMNS, reference="control").query("condition == 'case'")
    pd.testing.assert_frame_equal(table.reset_index(drop=True), test(cells, **COLUMNS))
    paired = test(three, **COLUMNS, reference="case").groupby("condition")["paired"].all()
    assert paired.to_dict() == {"after": True, "control": False}


def test_a_shift_of_a_label_that_holds_several_types_comes_with_a_warning(cells):
    cells.obs["copy"], cells.obs["all"] = cells.obs["mmidax_type"] + "s", "cells"

    def warns(**options):
        notes = analysis.state_shift(cells, **COLUMNS, **options).attrs["notes"]
        return any("axes of its own" in note for note in notes)

    assert warns(label_key="all") and not warns(label_key="copy") and not warns()
    cells.uns["mmidax"] = {"types": pd.DataFrame({"type": list("wxyz"), "group": list("aabc")})}
    assert warns()
