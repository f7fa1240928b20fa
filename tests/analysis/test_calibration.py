"""Simulated studies in which the comparisons of conditions must find nothing, or something."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad

from mmidax import analysis
from mmidax.data.cells import open_cells
from mmidax.report.conditions import conditions_section

COLUMNS = {"condition_key": "group", "sample_key": "donor"}


def study(counts, donors, types="T", states=None):
    groups = np.where(donors > donors.max() / 2, "treated", "control")
    obs = pd.DataFrame({"donor": donors, "group": groups, "mmidax_type": types}).rename(index=str)
    var = pd.DataFrame(index=[f"g{i}" for i in range(counts.shape[1])])
    obsm = {} if states is None else {"X_mmidax_state": states}
    return AnnData(counts.astype("f4"), obs, var, obsm=obsm)


def rates_of(donors, rng, n_genes=300, spread=0.1):
    """[cells, genes] with cells of unequal depth, and donors whose spread differs by gene."""
    by_donor = spread * rng.lognormal(0, 0.5, n_genes) * rng.normal(size=(donors[-1] + 1, n_genes))
    means = np.exp(rng.normal(0, 1.3, n_genes) + by_donor)[donors]
    return means * rng.lognormal(0, 0.6, (len(donors), 1)) * rng.gamma(5, 0.2, means.shape)


def found(table):
    return table[table["q_value"] < 0.05]


def genes(*args):
    return analysis.differential_expression(study(*args), **COLUMNS)


def shares(sizes, weights, rng):
    """The test of abundance, for donors of these sizes whose types have these weights."""
    rows = zip(sizes, weights, strict=True)
    types = np.concatenate([rng.choice(len(own), n, p=own / own.sum()) for n, own in rows])
    cells = study(np.empty((len(types), 0)), np.repeat(range(len(sizes)), sizes), types)
    return analysis.differential_abundance(cells, **COLUMNS)


@pytest.mark.parametrize(("n_cells", "depth"), [(150, 1), (15, 1), (150, 0.1)])
def test_p_values_of_genes_are_uniform_whatever_one_sides_size_and_depth(n_cells, depth):
    donors, tables = np.repeat(range(6), [150] * 3 + [n_cells] * 3), []
    for rng in map(np.random.default_rng, range(8)):
        rates = rates_of(donors, rng, spread=0.2) * np.where(donors < 3, 1, depth)[:, None]
        tables.append(genes(rng.poisson(rates), donors))
    assert sum(len(found(table)) > 0 for table in tables) <= 2
    assert 0.03 < (pd.concat(tables)["p_value"] < 0.05).mean() < 0.07


def test_p_values_do_not_depend_on_how_many_reads_a_molecule_gave():
    donors, rng = np.repeat(range(6), 60), np.random.default_rng(0)
    counts = rng.poisson(2 + rates_of(donors, rng))
    once, often = (genes(counts * n, donors).set_index("feature")["p_value"] for n in (1, 50))
    np.testing.assert_allclose(once, often[once.index], rtol=0.02)


def test_small_samples_of_cells_with_unequal_depths_keep_their_power():
    donors, rng = np.repeat(range(6), 20), np.random.default_rng(0)
    rates = rates_of(donors, rng)
    planted = np.flatnonzero(rates.mean(axis=0) > 1)[:30]
    rates[np.ix_(donors >= 3, planted)] *= 2.5
    assert (
        len({f"g{i}" for i in planted} & {*found(genes(rng.poisson(rates), donors)).feature}) > 26
    )


@pytest.mark.parametrize(
    ("by_donor", "differs"),
    [([0.05] * 4 + [2, 2, 2, 12], True), ([0] * 4 + [2] * 4, True), ([1] * 23 + [100], False)],
)
def test_a_gene_differs_if_every_donor_responds_and_not_if_one_does(by_donor, differs):
    donors, rng = np.repeat(range(len(by_donor)), 40), np.random.default_rng(0)
    rates = rates_of(donors, rng)
    rates[:, 0] = np.array(by_donor)[donors]
    assert (genes(rng.poisson(rates), donors).set_index("feature").q_value["g0"] < 0.05) == differs


@pytest.mark.parametrize("treated", [False, True])
def test_genes_that_one_side_never_measured_get_no_p_value(treated, caplog):
    donors, rng = np.repeat(range(6), 100), np.random.default_rng(0)
    counts = rng.poisson(rates_of(donors, rng))
    counts[(donors >= 3) == treated, ::10] = 0
    table = genes(counts, donors).set_index("feature")
    assert found(table).empty and "have no count in any cell of one side" in caplog.text
    assert set(table.index[table["note"] != ""]) == {f"g{i}" for i in range(0, 300, 10)} & {
        *table.index
    }
    states = rng.normal(size=(600, 2)) + 3 * (donors[:, None] >= 3)
    assert analysis.state_shift(study(counts, donors, "T", states), **COLUMNS).p_value.isna().all()


def test_genes_that_only_a_third_condition_has_do_not_hide_one_that_is_switched_on():
    donors, rng = np.repeat(range(9), 100), np.random.default_rng(0)
    rates = rates_of(donors, rng)
    rates[:, :10] = 2 * (donors[:, None] >= 6)
    rates[:, 10] = 2 * (donors // 3 == 1)
    cells = study(rng.poisson(rates), donors)
    cells.obs["group"] = np.array(["control", "transgenic", "infected"])[donors // 3]
    table = analysis.differential_expression(cells, **COLUMNS).query("condition == 'transgenic'")
    assert list(found(table)["feature"]) == ["g10"]


def test_genes_that_interferon_switches_on_in_b_cells_are_not_ambient(shared):
    cells = read_h5ad(shared / "data" / "kang2018_ifnb.h5ad")
    dealt = np.random.default_rng(0).integers(3, size=cells.n_obs).astype(str)
    cells.obs["sample"] = cells.obs["condition"].astype(str) + dealt
    table = analysis.differential_expression(
        cells, condition_key="condition", sample_key="sample", label_key="cell_type"
    )
    own = found(table).query("type == 'B'").set_index("feature").loc[["RSAD2", "OASL"]]
    assert (own["log2_fold_change"] > 5).all() and not own["ambient"].any()


def with_ambient_rna():
    """Each type has 30 markers. In truth only g100 changes, in the type b."""
    donors, types = np.repeat(range(6), 240), np.resize(list("abc"), 1440)
    rates = rates_of(donors, rng := np.random.default_rng(0), spread=0.05)
    for i, name in enumerate("abc"):
        rates[:, 30 * i : 30 * i + 30] *= np.where(types == name, 5, 0.02)[:, None]
    rates[:, 100] = np.where((donors >= 3) & (types == "b"), 8, 2)
    soup = rates.sum(axis=1, keepdims=True) * rates.sum(axis=0) / rates.sum()
    counts = rng.poisson(rates + np.where(donors >= 3, 0.15, 0)[:, None] * (soup - rates))
    return study(counts, donors, types)


def test_without_replicates_only_the_other_types_markers_are_ambient():
    table = analysis.differential_expression(with_ambient_rna(), condition_key="group")
    gene, own = table["feature"].str[1:].astype(int), table["type"].map("abc".index).astype(int)
    foreign = (gene < 90) & (gene // 30 != own)
    assert table["ambient"][foreign].mean() > 0.7 and table["ambient"][gene >= 90].mean() < 0.05
    assert not table.query("type == 'b' and feature == 'g100'")["ambient"].item()


def test_without_replicates_an_effect_is_the_ratio_of_the_counts():
    """A side with no count is given an eighth of one."""
    donors, rates = np.repeat([0, 1], 200), np.full((2, 200), 4.0)
    rates[:, :2] = [[0, 0.1], [0.3, 0.8]]
    counts = np.random.default_rng(0).poisson(rates[donors])
    table = genes(counts, donors).set_index("feature")
    expected = np.log2((counts[200:, :2].sum(0) + 0.125) / (counts[:200, :2].sum(0) + 0.125))
    np.testing.assert_allclose(table["log2_fold_change"][["g0", "g1"]], expected, atol=0.3)
    assert not table["ambient"].any()


def test_ambient_rna_is_marked_and_left_out_of_the_headline():
    table = found(analysis.differential_expression(cells := with_ambient_rna(), **COLUMNS))
    assert table["ambient"].sum() > 100
    unmarked = table.query("not ambient")
    assert (
        "g100" in set(unmarked["feature"]) and unmarked["feature"].str[1:].astype(int).min() >= 90
    )
    source = open_cells(cells)
    overview = conditions_section(cells, source, COLUMNS | {"key": "mmidax"}).parts[0]
    shown = pd.DataFrame(overview.rows, columns=overview.header)
    assert shown["Surest genes"][1] == "g100" and shown["Finding"][2] == "–"
    assert shown["Could be ambient"].astype(int).sum() == table["ambient"].sum()


@pytest.mark.parametrize("follows", [0, 0.5, 1])
@pytest.mark.parametrize("shift", [0, 4])
def test_depth_does_not_shift_the_state_and_a_real_shift_is_still_found(follows, shift):
    """Large cells lie far along the first axis, which `follows` the sequencing more or less."""
    donors, rng = np.repeat(range(8), 150), np.random.default_rng(0)
    size, sequencing = rng.normal(0, 0.5, 1200), np.where(donors < 4, 0, np.log(0.2))
    counts = rng.poisson(np.exp(size + sequencing)[:, None] * np.full(100, 10))
    states = np.column_stack([rng.normal(size=(1200, 2)), np.zeros(1200), np.full(1200, 0.1)])
    states[:, 0] += size + follows * sequencing
    states[:, 1] += shift * (donors >= 4)
    table = analysis.state_shift(study(counts, donors, "T", states), **COLUMNS)
    assert list(found(table)["axis"]) == [2] * (shift > 0)
    bare = analysis.state_shift(study(counts, donors, "T", states[:, :2]), **COLUMNS)
    assert table["p_value"][0] == bare["p_value"][0]


def test_a_type_with_no_axis_has_no_shift():
    donors, counts = np.repeat(range(4), 20), np.random.default_rng(0).poisson(3, (80, 20))
    table = analysis.state_shift(study(counts, donors, "T", np.zeros((80, 3))), **COLUMNS)
    assert (table["shift"][0], table["p_value"][0]) == (0, 1)


def test_fewer_cells_on_one_side_change_no_share():
    weights, rng = np.tile(np.geomspace(1, 0.003, 30), (20, 1)), np.random.default_rng(0)
    assert (
        sum(len(found(shares([1500] * 10 + [150] * 10, weights, rng))) > 0 for _ in range(40)) < 5
    )


def test_a_type_that_one_donor_has_is_no_finding_and_one_that_a_side_lacks_is():
    weights = (rng := np.random.default_rng(0)).lognormal(0, 0.2, (20, 6))
    weights[1:, 0] = weights[10:, 1] = 0
    weights[:, :2] *= 0.2
    q = shares([300] * 20, weights, rng)["q_value"]
    assert q[1] < 0.05 < q[0]


def test_a_twofold_change_in_three_donors_a_side_is_found_half_the_time():
    n_found = 0
    for seed, rng in enumerate(map(np.random.default_rng, range(60))):
        weights = np.geomspace(1, 0.05, 10) * rng.lognormal(0, 0.2, (6, 10))
        weights[3:, seed % 10] *= 2
        n_found += str(seed % 10) in set(found(shares([2000] * 6, weights, rng))["type"])
    assert n_found >= 30


def test_cells_without_expression_judge_depth_by_their_numbers_of_genes():
    donors, rng = np.repeat(range(8), 150), np.random.default_rng(0)
    depth = rng.normal(0, 0.4, 1200) - (donors >= 4)
    cells = study(np.empty((1200, 0)), donors, "T", rng.normal(size=(1200, 2)) + depth[:, None])
    assert len(found(analysis.state_shift(cells, **COLUMNS))) == 1
    cells.obs["mmidax_n_genes"] = (1000 * np.exp(depth)).astype(int)
    assert found(analysis.state_shift(cells, **COLUMNS)).empty
