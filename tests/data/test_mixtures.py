"""Matrices that were scaled, joined across scales, or joined with themselves."""

import anndata
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mmidax as mx
from mmidax.data.cells import open_cells
from mmidax.data.features import FeatureSpace
from mmidax.errors import InputError
from mmidax.run.migration import migrate

COUNTS = mx.simulate(200, 400, 4, depth=300).X.toarray()
SHARES = COUNTS / COUNTS.sum(axis=1, keepdims=True)
LOGS = np.log1p(1e4 * SHARES)
OVER_DEVIATION = LOGS / LOGS.std(axis=0).clip(1e-6)
NOISE = np.random.default_rng(0).uniform(0.8, 1, COUNTS.shape)


def rna(values, **options):
    return open_cells(anndata.AnnData(values), **options).modalities["rna"]


@pytest.mark.parametrize(
    "scaled",
    [OVER_DEVIATION, OVER_DEVIATION.clip(0, 10), LOGS / np.sqrt((LOGS**2).mean(0)).clip(1e-6)],
    ids=["plain", "capped", "by root mean square"],
)
def test_logs_that_were_scaled_but_not_centred(scaled, as_query):
    reference, atlas = anndata.AnnData(COUNTS), anndata.AnnData(scaled)
    with pytest.raises(InputError, match="scaled"):
        as_query(reference, atlas)
    atlas.raw = reference
    assert_array_equal(as_query(reference, atlas), COUNTS)
    assert_array_equal(as_query(reference, atlas[:30]), COUNTS[:30])


def test_a_model_of_format_1_that_took_scaled_values_for_logs_still_does(as_query):
    atlas = anndata.AnnData(OVER_DEVIATION.clip(0, 10))
    atlas.raw = anndata.AnnData(COUNTS)
    saved = {"names": list(atlas.var_names), "scale": "log", "log_base": np.e}
    migrate({"format": 1, "kind": "inclust", "space": saved}, {})
    assert_allclose(as_query(FeatureSpace(**saved), atlas), atlas.X, rtol=1e-6)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (COUNTS, LOGS, "120 cells are counts.* 80 are logs"),
        (COUNTS, LOGS * NOISE, "120 cells are counts.* 80 are logs"),
        (COUNTS, 1e6 * SHARES, "120 cells are counts.* 80 are normalised"),
        (COUNTS, LOGS - LOGS.mean(0), "120 cells are counts.* 80 are scaled"),
        (LOGS, LOGS / np.log(2), r"60% .*; about 40% .*base 2"),
        (LOGS, np.log1p(1e6 * SHARES), "10,000.*1,000,000"),
        (LOGS, LOGS - LOGS.mean(0), "40% of the cells hold scaled"),
    ],
)
def test_mixed_scales_are_refused(first, second, message):
    with pytest.raises(InputError, match=f"mixes scales.*{message}"):
        rna(np.r_[first[:120], second[120:]])


@pytest.mark.parametrize(
    ("first", "second", "scale"),
    [
        (COUNTS, COUNTS * NOISE, "counts"),
        (np.log1p(300 * SHARES), np.log1p(500 * SHARES), "log"),
        (COUNTS[0].sum() * SHARES, COUNTS[0].sum() * SHARES, "log"),
        (LOGS * NOISE, LOGS * NOISE, "log"),
    ],
    ids=["one sample corrected", "each to its median", "a cell left whole", "unmarked logs"],
)
def test_what_only_looks_mixed_or_scaled_is_read(first, second, scale):
    assert rna(np.r_[first[:120], second[120:]]).counts.scale == scale


@pytest.mark.parametrize("fit", [mx.fit, mx.inclust.fit])
def test_a_fit_refuses_repeated_cells(fit):
    with pytest.raises(InputError, match=r"400 of the 600 cells are exact repeats.*'200'.*'0'"):
        fit(anndata.AnnData(np.tile(COUNTS, (3, 1))))


@pytest.mark.parametrize("rows", [np.r_[:200, :50], np.r_[:200, [7] * 25]])
def test_repeats_are_refused_on_any_scale_but_never_in_a_query(rows, as_query):
    with pytest.raises(InputError, match="exact repeats"):
        rna(LOGS[rows], distinct=True)
    query = anndata.AnnData(COUNTS[rows])
    assert_array_equal(as_query(anndata.AnnData(COUNTS), query), COUNTS[rows])


def test_stray_repeats_and_those_of_chance_can_be_fitted():
    shallow = np.random.default_rng(0).poisson(np.geomspace(0.01, 1, 12), (5000, 12))
    assert len(np.unique(shallow, axis=0)) < 2500
    for counts in (shallow, COUNTS[np.r_[:200, :8]]):
        assert rna(counts, distinct=True).counts.shape == counts.shape
