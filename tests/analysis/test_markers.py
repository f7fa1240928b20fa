import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from mudata import MuData
from scipy import stats

from mmidax.analysis import marker_profiles, markers
from mmidax.data.counts import Counts
from mmidax.errors import InputError


@pytest.fixture
def cells():
    """Two small sister types share g0 strongly; g1 is a's own and g2 is b's."""
    types = np.repeat(["a", "b", "c"], [30, 10, 260])
    rates = np.full((300, 60), 1.0)
    rates[:, 0] = np.where(types == "c", 0.01, 60)
    rates[:, 1] = np.where(types == "a", 5, 0.1)
    rates[:, 2] = np.where(types == "b", 5, 0.1)
    rates[:, 3] = 0
    adata = AnnData(np.random.default_rng(0).poisson(rates).astype(np.float32))
    adata.var_names = [f"g{i}" for i in range(60)]
    adata.obs["type"] = pd.Categorical(types)
    return adata


def test_statistics_match_scanpy_and_scipy_across_blocks(cells, monkeypatch):
    monkeypatch.setattr(Counts, "block_size", 64)
    table = markers(cells, cells.obs["type"])
    profiles = marker_profiles(cells, cells.obs["type"], table)
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    for row in table.itertuples():
        values, inside = cells.to_df()[row.feature], cells.obs["type"] == row.type
        a, b = values[inside], values[~inside]
        # With equally many cells on each side, t is d times the root of half that number.
        t, _ = stats.ttest_ind_from_stats(a.mean(), a.std(), 2, b.mean(), b.std(), 2)
        found = row.effect_size, row.mean_in, row.mean_out, row.share_in, row.share_out
        expected = t, a.mean(), b.mean(), (a > 0).mean(), (b > 0).mean()
        assert found == pytest.approx(expected, abs=1e-4)
    for row in profiles[profiles["type"] == "b"].itertuples():
        values = cells.to_df()[row.feature][cells.obs["type"] == "b"]
        assert (row.mean, row.share) == pytest.approx(
            (values.mean(), (values > 0).mean()), abs=1e-4
        )
    assert table["effect_size"].min() > 0


def test_a_gene_shared_with_a_sister_type_comes_after_its_own(cells):
    table = markers(cells, cells.obs["type"], nearest={"a": "b", "c": ""}, n_markers=2)
    rest = table.query("type == 'a' and comparison == 'rest'")
    assert rest["feature"].tolist() == ["g1", "g0"]
    assert rest["effect_size"].is_monotonic_increasing
    against = table.query("comparison == 'nearest' and rank == 1")
    assert against[["type", "nearest", "feature"]].to_numpy().tolist() == [["a", "b", "g1"]]


def test_identical_cells_have_no_markers():
    cells = AnnData(np.tile(np.float32([3, 5, 7]), (3000, 1)))
    types = pd.Series(np.repeat(["a", "b"], [2500, 500]), cells.obs_names)
    assert markers(cells, types, nearest={"a": "b"}).empty


def test_cells_are_matched_by_name_in_a_file(cells, tmp_path):
    cells.write_h5ad(tmp_path / "cells.h5ad")
    types = cells.obs["type"][::-2]
    expected = markers(cells[::-2].copy(), types)
    pd.testing.assert_frame_equal(markers(tmp_path / "cells.h5ad", types), expected)
    with pytest.raises(InputError, match="lacks 150 of the annotated cells"):
        markers(cells, types.add_prefix("other"))


@pytest.mark.filterwarnings("ignore::FutureWarning:mudata")
def test_real_values_with_gaps_in_a_second_modality(cells):
    values = np.random.default_rng(0).normal(-60, 1, (200, 3))
    values[:30, 1] += 10
    values[:5, 1] = np.nan
    both = MuData({"rna": cells, "ephys": AnnData(values)})
    table = markers(both, cells.obs["type"])
    best = table.query("modality == 'ephys' and type == 'a'").iloc[0]
    assert best["feature"] == "1"
    assert best["mean_in"] == pytest.approx(values[5:30, 1].mean())
    assert best["mean_out"] == pytest.approx(values[30:, 1].mean())
    assert np.isnan(best["share_in"])
    assert set(marker_profiles(both, cells.obs["type"], table)["modality"]) == {"rna", "ephys"}


def test_one_type_has_no_markers(cells):
    types = pd.Series("only", index=cells.obs_names)
    table = markers(cells, types, nearest={"only": ""})
    assert table.empty
    assert marker_profiles(cells, types, table).empty


def test_among_many_types_a_marker_still_tells_a_type_from_its_sister():
    """80 types in pairs. A pair shares a strong gene, and each type has a weaker one of its own."""
    codes = np.repeat(np.arange(80), 12)
    rates = np.hstack([60 * np.eye(40)[codes // 2], 8 * np.eye(80)[codes], np.ones((960, 30))])
    adata = AnnData(np.random.default_rng(0).poisson(rates).astype(np.float32))
    types = pd.Series(codes, adata.obs_names)
    table = markers(adata, types, n_markers=1)
    assert table["feature"].astype(int).tolist() == list(range(40, 120))
    profiles = marker_profiles(adata, types, table, among=["3", "70"])
    assert profiles[["type", "marks"]].sum(axis=1).tolist() == ["33", "370", "703", "7070"]
