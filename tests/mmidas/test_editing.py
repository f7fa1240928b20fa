"""Renaming, joining and splitting, on a fit that was held to three of four planted types."""

from itertools import combinations
from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy
from scipy.cluster import hierarchy
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.mmidas.subtypes import Subtypes

SIZES = [300, 240, 120, 80]


def planted(seed=0):
    """The last two types are sisters. A gradient runs through all, on genes of its own."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(4), SIZES)
    effects = np.zeros((5, 200))
    effects[0, :25] = effects[1, 25:50] = effects[2:4, 50:75] = 3
    effects[2, 75:87] = effects[3, 87:99] = 2.5
    effects[4, 100:130] = np.tile([0.4, -0.4], 15)
    gradient = rng.uniform(-1.7, 1.7, len(truth))
    base = np.where(np.arange(200) < 100, -1.0, 1.0)
    counts = rng.poisson(np.exp(base + effects[truth] + gradient[:, None] * effects[4]))
    obs = pd.DataFrame({"truth": truth, "gradient": gradient}, [f"c{i}" for i in range(len(truth))])
    return anndata.AnnData(
        counts.astype("f4"), obs, pd.DataFrame(index=[f"g{i}" for i in range(200)])
    )


@pytest.fixture(scope="module")
def adata():
    return planted()


@pytest.fixture(scope="module")
def model(adata, quick):
    return mx.fit(adata, max_types=3, config=quick, devices=1)


def types(model, adata, **options):
    return model.predict(adata, **options).obs["mmidax_type"].astype(str)


def assert_consistent(model, adata):
    """The tables describe these cells, which are the fitted ones, and so does every level."""
    cells, table, n = model.predict(adata), model.types, len(model.type_names)
    found, results = cells.obs["mmidax_type"], model.results
    assert list(found.cat.categories) == model.type_names
    assert list(found.value_counts(sort=False)) == list(table["n_cells"])
    assert table["n_cells"].is_monotonic_decreasing
    assert set(table["nearest"]) <= {*model.type_names, ""}
    assert (table["nearest"] != table["type"]).all()
    classes = table.set_index("type")["class"]
    assert list(cells.obs["mmidax_class"].dropna()) == list(classes[found.dropna()])
    assert (model.summary["n_types"], model.summary["n_classes"]) == (n, classes.nunique())
    matrix = results["consensus_matrix"]
    assert matrix.shape == (n, n) and matrix.min() >= 0
    assert model.summary["consensus"] == pytest.approx(np.trace(matrix) / matrix.sum())
    assert len(results["tree"]) == n - 1 and (n == 1 or hierarchy.is_monotonic(results["tree"]))
    probabilities = cells.obsm["mmidax_probabilities"].toarray()[found.notna()]
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert (probabilities.argmax(1) == found.dropna().cat.codes).mean() > 0.97
    for level in {1, max(n - 1, 1), model.summary["n_subtypes"]}:
        other = model.predict(adata, n_types=level).obs["mmidax_type"]
        assert len(other.cat.categories) == level
        assert (pd.crosstab(found, other).gt(0).sum(axis=int(level < n)) <= 1).all()


def test_edits_hold_through_saving_and_other_cells_keep_their_types(model, adata, tmp_path):
    edited = model.rename({"0": "B/plasma", 1: "T", "2": "T"}).split(adata, "T", n_types=3)
    edited.save(tmp_path)
    loaded, before = mx.load(tmp_path), types(model, adata)
    after = types(loaded, adata)
    assert loaded.type_names == ["B/plasma", "T_1", "T_2", "T_3"]
    assert model.type_names == ["0", "1", "2"]
    assert list(after == "B/plasma") == list(before == "0")
    assert list(after == "T_1") == list(before == "1")
    assert loaded.types.equals(edited.types) and loaded.types["supported"].all()
    assert list(loaded.types["class"][:3]) == list(model.types["class"])
    assert_consistent(loaded, adata)
    fresh = planted(seed=1)
    assert adjusted_rand_score(fresh.obs["truth"], types(loaded, fresh)) > 0.98
    assert types(loaded.adapt(fresh), fresh).equals(types(loaded, fresh))


def test_names_alone_change_nothing_else(model, adata):
    swapped = model.rename({"0": "1", "1": "0"})
    before, after = model.predict(adata), swapped.predict(adata)
    assert swapped.type_names == ["1", "0", "2"]
    for key in before.obsm:
        assert abs(after.obsm[key] - before.obsm[key]).max() == 0
    figures = model.types.drop(columns=["type", "nearest"])
    pd.testing.assert_frame_equal(swapped.types[figures.columns], figures)
    np.testing.assert_allclose(*(hierarchy.cophenet(m.results["tree"]) for m in (model, swapped)))


def test_a_split_finds_a_hidden_type_that_the_fit_did_not_keep(model, adata):
    bare = type(model)(**vars(model) | {"subtypes": Subtypes.none(len(model.features()))})
    edited, fresh = bare.split(adata, "2"), planted(seed=1)
    assert adjusted_rand_score(fresh.obs["truth"], types(edited, fresh)) > 0.98
    assert edited.types["supported"].all()
    assert types(model.split(adata, "2"), adata).equals(types(model, adata, n_types=4))


def test_a_forced_split_is_unsupported_and_joining_undoes_it(model, adata):
    edited = model.split(adata, "0")
    table, cells = edited.types.set_index("type"), edited.predict(adata)
    assert table["supported"].to_dict() == {"0_1": False, "0_2": False, "1": True, "2": True}
    assert table["nearest"]["0_1"] == "0_2" and table["valley"]["0_1"] > 0.6
    assert edited.summary["n_supported"] == 2
    assert list(table["failed"][["0_1", "1"]]) == ["valley", ""]
    inside = cells.obs[cells.obs["truth"] == 0]
    assert abs(np.corrcoef(inside["gradient"], inside["mmidax_type"] == "0_1")[0, 1]) > 0.7
    assert_consistent(edited, adata)

    undone = edited.rename({"0_1": "0", "0_2": "0"})
    before, after = model.predict(adata), undone.predict(adata)
    pd.testing.assert_frame_equal(after.obs, before.obs, atol=1e-5)
    np.testing.assert_array_equal(after.obsm["X_mmidax_state"], before.obsm["X_mmidax_state"])
    np.testing.assert_array_equal(*(m.results["consensus_matrix"] for m in (undone, model)))
    evidence = ["type", "class", "n_cells", "supported", "consensus", "n_held_out"]
    assert undone.types[evidence].equals(model.types[evidence])
    # The cells on the border were torn between the parts, and are now sure of the whole.
    torn = cells.obs["mmidax_confidence"] < 0.7 * after.obs["mmidax_confidence"]
    assert torn.any() and after.obs["mmidax_confidence"][torn].median() > 0.9


def test_a_part_joins_another_type_and_all_types_join(model, adata):
    split = model.split(adata, "2")
    joined = split.rename({"2_2": "1"})
    assert types(joined, adata).equals(types(split, adata).replace("2_2", "1"))
    assert_consistent(joined, adata)
    assert_consistent(joined.split(adata, "1", n_types=3), adata)
    one = joined.rename(dict.fromkeys(joined.type_names, "all"))
    assert_consistent(one, adata)
    assert adjusted_rand_score(adata.obs["truth"], types(one.split(adata, "all", 4), adata)) > 0.98


def test_joined_and_split_types_decode_to_their_own_cells(model, adata):
    edited = model.split(adata, "2").rename({"0": "joined", "1": "joined"})
    cells, counts = edited.predict(adata), adata[:, edited.features()].X
    shares = 1e4 * counts / counts.sum(1, keepdims=True)
    found, states = cells.obs["mmidax_type"].to_numpy(), cells.obsm["X_mmidax_state"]
    groups = [adata.obs["truth"].to_numpy() == k for k in range(4)] + [found == "joined"]
    observed = np.log1p([shares[rows].mean(0) for rows in groups])
    decoded = edited.decode(
        [found[rows][0] for rows in groups], [states[r].mean(0) for r in groups]
    )
    errors = np.abs(decoded[:, None] - observed).mean(2)
    assert list(errors.argmin(1)) == [0, 1, 2, 3, 4] and np.diag(errors).max() < 0.15

    annotated = adata.copy()
    edited.annotate(annotated)
    leading = mx.analysis.traversal(annotated, edited).query("type == 'joined'").head(20)
    assert leading["confirmed"].all()
    assert leading["feature"].isin(adata.var_names[:50]).all()  # What parts the two members.


def test_types_joined_one_after_another_decode_as_if_joined_at_once(quick):
    """Real types have more programmes than a state has axes, so a second join is not exact."""
    cells = scanpy.datasets.pbmc68k_reduced().raw.to_adata()
    model = mx.fit(cells, config=quick, devices=1)
    found = types(model, cells).to_numpy()

    def decoded(edited, names):
        states = edited.predict(cells).obsm["X_mmidax_state"]
        return edited.decode(["all"] * 3, [states[found == name].mean(0) for name in names])

    for names in combinations(model.type_names[:5], 3):
        at_once = model.rename(dict.fromkeys(names, "all"))
        in_turn = model.rename(dict.fromkeys(names[:2], "all")).rename({names[2]: "all"})
        assert np.abs(decoded(in_turn, names) - decoded(at_once, names)).mean(1).max() < 0.03


def test_joining_the_halves_of_a_gradient_makes_it_whole(adata, quick):
    halves = adata.copy()
    halves.obs["label"] = adata.obs["truth"].map({0: "low", 1: "b", 2: "c", 3: "c"})
    halves.obs.loc[adata.obs.eval("truth == 0 and gradient > 0"), "label"] = "high"
    halves.obs["batch"] = np.arange(len(adata)) % 2
    model = mx.fit(halves, label_key="label", batch_key="batch", config=quick, devices=1)
    assert not model.types.set_index("type")["supported"][["low", "high"]].any()
    joined = model.rename({"low": "a", "high": "a", "b": "high"})
    assert joined.types["supported"].all()
    cells = joined.predict(halves)
    assert list(cells.obs["mmidax_type"]) == list(
        adata.obs["truth"].map(["a", "high", "c", "c"].__getitem__)
    )
    states, gradient = cells.obsm["X_mmidax_state"], adata.obs["gradient"].to_numpy()
    mended, whole = (adata.obs["truth"].to_numpy() == k for k in (0, 1))
    along = states[:, np.abs((gradient[whole] - gradient[whole].mean()) @ states[whole]).argmax()]
    assert abs(np.corrcoef(gradient[mended], along[mended])[0, 1]) > 0.9
    assert along[mended].std() == pytest.approx(along[whole].std(), rel=0.2)
    split = joined.split(halves, "c")
    assert adjusted_rand_score(adata.obs["truth"], types(split, halves)) > 0.98
    assert_consistent(split, halves)


def test_a_split_follows_named_genes_though_the_type_has_subtypes(model, adata):
    edited, sisters = model.split(adata, "2", genes=["g100", "G102"]), adata.obs["truth"] >= 2
    first = types(edited, adata)[sisters] == "2_1"
    assert abs(np.corrcoef(first, adata.obs["gradient"][sisters])[0, 1]) > 0.7
    assert_consistent(edited, adata)
    with pytest.raises(mx.InputError, match="no gene 'CD8A'"):
        model.split(adata, "2", genes=["g100", "CD8A"])


def test_a_split_follows_a_types_own_programme_and_not_the_treatment(adata, quick):
    rng, cells, first = np.random.default_rng(0), adata.copy(), adata.obs["truth"] == 0
    treated, own = rng.random(len(adata)) < 0.5, rng.normal(size=len(adata)) * first.to_numpy()
    logs = np.c_[np.outer(treated, np.ones(25)), np.outer(own, np.full(25, 0.3))]
    cells.X[:, 150:] = rng.poisson(np.exp(1 + logs))
    labels = {"label_key": "truth", "config": quick, "devices": 1}
    edited = mx.fit(cells, **labels).split(cells, "0")
    side = types(edited, cells)[first] == "0_1"
    assert abs(np.corrcoef(side, own[first])[0, 1]) > 0.6
    assert abs(np.corrcoef(side, treated[first])[0, 1]) < 0.25


def test_a_split_takes_the_fits_stages_if_they_are_the_types_own(adata, quick):
    rng, cells, first = np.random.default_rng(1), adata.copy(), adata.obs["truth"] == 0
    own = rng.uniform(-1.7, 1.7, len(adata)) * first.to_numpy()
    cells.X[:, 150:] = rng.poisson(np.exp(1 + np.outer(own, np.tile([0.6, -0.6], 25))))
    model = mx.fit(cells, label_key="truth", config=quick, devices=1)
    finest = model.predict(cells, n_types=model.summary["n_subtypes"])
    cuts = finest.uns["mmidax"]["subtypes"].query("cut")
    assert {"0", "1"} <= set(cuts["type"])
    edited = model.split(cells, "0")
    side = types(edited, cells)[first] == "0_1"
    assert abs(np.corrcoef(side, own[first])[0, 1]) > 0.7
    assert (side.groupby(finest.obs["mmidax_type"], observed=True).nunique() == 1).all()
    assert edited.summary["n_subtypes"] == model.summary["n_subtypes"]
    # The second type's stages lie along the gradient that all types share.
    assert model.split(cells, "1").summary["n_subtypes"] > model.summary["n_subtypes"]


def test_a_cell_without_the_first_modality_goes_to_the_larger_part(adata, quick):
    rng, kinds = np.random.default_rng(0), adata.obs["truth"].clip(0, 2)
    ephys = anndata.AnnData(
        8 * np.eye(3, 6)[kinds] + rng.normal(size=(len(adata), 6)), adata.obs[[]]
    )
    both = mudata.MuData({"rna": adata[:-5].copy(), "ephys": ephys})
    model = mx.fit(both, max_types=3, config=quick, devices=1)
    edited = model.split(both, "2").rename({"0": "a", "1": "a"})
    cells = edited.predict(both)
    assert list(cells.obs["mmidax_type"][-7:]) == ["2_2"] * 2 + ["2_1"] * 5
    assert (cells.obs["mmidax_confidence"][-5:] < 0.7).all()
    assert_consistent(edited, both)
    states = cells.obsm["X_mmidax_state_ephys"]
    decoded = edited.decode(["a", "a"], [states[kinds == k].mean(0) for k in (0, 1)], "ephys")
    assert list(decoded.argmax(1)) == [0, 1]
    with pytest.raises(mx.InputError, match="split by its 'rna' data"):
        model.split(ephys, "2")


def test_a_model_of_format_1_can_be_edited(tmp_path):
    folder = Path(__file__).parent / "saved" / "format-1"
    cells = anndata.read_h5ad(folder / "expected.h5ad")
    rng = np.random.default_rng(0)  # The file has only a few cells, so draw more like them.
    means = cells.to_df().groupby(cells.obs["mmidax_type"], observed=True).mean()
    more = anndata.AnnData(rng.poisson(np.repeat(means, 60, 0)).astype("f4"), var=cells.var)
    more.obs["batch"] = "a"
    mx.load(folder).rename({"0": "x", "1": "x"}).split(more, "x", 3).save(tmp_path)
    edited, before = mx.load(tmp_path), types(mx.load(folder), more)
    assert pd.crosstab(types(edited, more), before).gt(0).sum(axis=1).tolist() == [1, 1, 1]
    assert not edited.types["supported"][1:].any()
    assert edited.types["n_cells"].sum() == 180
    assert np.isfinite(
        edited.decode(edited.type_names, edited.predict(more).obsm["X_mmidax_state"][:3])
    ).all()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"7": "B"}, "no type '7'. Its types are '0', '1', '2'"),
        ({"0": " "}, "no name for type '0'"),
        ({"0": np.nan}, "no name for type '0'"),
        ({"0": "a\0"}, "no name for type '0'"),
        ({"0": "B", 0: "T"}, "both 'B' and 'T'"),
        (["B", "T", "NK"], "as a dict"),
    ],
)
def test_bad_names_are_refused(model, names, message):
    with pytest.raises(mx.InputError, match=message):
        model.rename(names)


def test_splits_that_cannot_be_made_are_refused(model, adata):
    for arguments, message in [
        ((adata, "T"), "no type 'T'"),
        ((adata, "0", 1), "2 or more"),
        ((adata[295:], "0"), "has 5 cells of type '0'"),
        ((adata[300:], "0"), "has 0 cells of type '0'"),
    ]:
        with pytest.raises(mx.InputError, match=message):
            model.split(*arguments)


def test_a_branchs_name_shows_at_its_level_and_outlasts_edits(model, adata, tmp_path):
    level = pd.Series(model.level(len(model.types) - 1))
    a, b = level.index[level.duplicated(keep=False)]
    model.name_branches({"Old": [a, b]}).name_branches({"Pair": [a, b]}).save(tmp_path)
    named = mx.load(tmp_path).rename({a: "Alpha"})
    assert {k for k, v in named.level(len(level) - 1).items() if v == "Pair"} == {"Alpha", b}
    assert ")'Pair'" in named.newick() and "Old" not in named.newick()
    fine, coarse = (named.predict(adata, n_types=n).obs for n in (None, len(level) - 1))
    assert ((coarse["mmidax_type"] == "Pair") == fine["mmidax_type"].isin(["Alpha", b])).all()
    assert (coarse["mmidax_confidence"] >= fine["mmidax_confidence"] - 1e-6).all()
    assert (fine["mmidax_class_confidence"] >= fine["mmidax_confidence"] - 1e-6).all()

    kin = model.types["type"][model.types["class"] == "0"].tolist()
    classes = model.name_branches({"First": kin}).predict(adata).obs["mmidax_class"]
    assert ((classes == "First") == (model.predict(adata).obs["mmidax_class"] == "0")).all()
    assert "First" not in set(model.types["class"])
    for wrong in (
        {"3": [a]},
        {"None of them": []},
        {"Unknown": None},
        {"X": [a, b], "Y": [b, a]},
        [a],
    ):
        with pytest.raises(mx.InputError):
            model.name_branches(wrong)


def test_branches_are_named_within_a_split_type_and_follow_a_later_split(model, adata):
    whole = model.type_names[0]
    parted = model.name_branches({"Whole": whole}).split(adata, whole, 3)
    assert f"'{whole}_" in parted.newick().split("'Whole'")[0]
    levels = (pd.Series(parted.level(n)) for n in range(1, len(parted.types)))
    named = {frozenset(level.index[level == "Whole"]) for level in levels} - {frozenset()}
    assert named == {frozenset(f"{whole}_{i}" for i in (1, 2, 3))}
    level = pd.Series(parted.level(len(parted.types) - 1))
    pair = list(level.index[level.duplicated(keep=False)])
    inner = parted.name_branches({"Inner": pair})
    assert "'Inner'" in inner.newick() and "'Whole'" in inner.newick()
