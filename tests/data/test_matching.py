"""Results meet their own rows of the expression, or are refused."""

import hashlib
import struct

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from mmidax import analysis
from mmidax.data.cells import open_cells
from mmidax.data.matching import locate
from mmidax.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*not unique", "ignore::FutureWarning")

N = 200
SWAPPED = np.r_[N : 2 * N, :N]
SHUFFLED = np.random.default_rng(1).permutation(2 * N)


@pytest.fixture
def study():
    """Two samples whose cells have the same names, and are sorted alike by their depth's class."""
    rng = np.random.default_rng(0)
    depths = np.tile(np.repeat([0.3, 3], N // 2), 2) * rng.lognormal(0, 0.4, 2 * N)
    counts = rng.poisson(depths[:, None] * rng.lognormal(-1, 1, 300)).astype("f4")
    obs = pd.DataFrame({"sample": np.repeat(["a", "b"], N)}, [f"c{i % N}" for i in range(2 * N)])
    return anndata.AnnData(counts, obs, pd.DataFrame(index=[f"gene_{i}" for i in range(300)]))


def results_of(source):
    """As if read from a file, so that it shares nothing in memory with `source`."""
    obs = open_cells(source).identified_obs
    return obs.set_axis(list(obs.index))


def rows(source, results, **options):
    return locate(source, results, **options)[1]


def logs(cells):
    values = np.log1p(1e4 * cells.X / cells.X.sum(axis=1, keepdims=True))
    return anndata.AnnData(values, cells.obs, cells.var)


def test_a_checksum_is_the_same_on_every_machine(study):
    """Saved runs depend on it. This is the definition, in Python's own integers."""
    total = 0
    for gene, value in zip(study.var_names, study.X[3], strict=True):
        weight = int.from_bytes(hashlib.blake2b(gene.encode(), digest_size=8).digest(), "little")
        (bits,) = struct.unpack("<I", struct.pack("<f", value))
        total += weight * (bits ^ bits >> 16)
    assert int(results_of(study)["mmidax_checksum"].iloc[3]) % 2**41 == total % 2**64 >> 23


def test_cells_are_found_whatever_their_order_names_and_format(study, tmp_path):
    results, other = results_of(study)[["mmidax_checksum"]][::3], study[SHUFFLED, ::-1].copy()
    other.X = sparse.csc_matrix(other.X.astype(int))
    assert_array_equal(SHUFFLED[rows(other, results)], np.arange(0, 2 * N, 3))
    other.obs_names = [f"cell_{i}" for i in range(2 * N)]
    other.to_df().to_csv(tmp_path / "counts.csv")
    assert_array_equal(SHUFFLED[rows(tmp_path / "counts.csv", results)], np.arange(0, 2 * N, 3))


@pytest.mark.parametrize("change", ["one count", "one gene", "two genes' names", "rows"])
def test_a_changed_matrix_is_refused(study, change):
    results, other = open_cells(study).identified_obs, study.copy()
    if change == "two genes' names":
        other.var_names = [*study.var_names[1::-1], *study.var_names[2:]]
    elif change == "rows":
        other.X = study.X[SHUFFLED]
    else:
        other.X[N if change == "one count" else slice(None), 5] += 1
    with pytest.raises(InputError, match="with other values"):
        locate(other, results)


def test_too_few_cells_are_refused(study):
    for results in (results_of(study), study.obs.copy()):
        with pytest.raises(InputError, match="lacks 200"):
            locate(study[N:], results)


def test_cells_keep_their_own_expression_whatever_became_of_it(study):
    study.obs = results_of(study)
    study.X[:, 5] += 1
    assert_array_equal(rows(study, study.obs), np.arange(2 * N))


@pytest.mark.parametrize("prepare", [logs, lambda cells: cells[:, :60].copy()])
def test_another_scale_or_other_genes_are_matched_by_name_and_checked(study, prepare):
    results = results_of(prepare(study))
    assert_array_equal(rows(study[SWAPPED], results), SWAPPED)
    assert_array_equal(rows(study[:N], results[:N]), np.arange(N))
    with pytest.raises(InputError, match="seem to be other cells"):
        locate(study[N:], results[:N])
    with pytest.raises(InputError, match="share a name"):
        locate(study[SWAPPED], results.drop(columns="sample"))
    with pytest.raises(InputError, match="with other values"):
        locate(study, results, exact=True)


def test_neighbours_that_are_alike_do_not_pass_for_each_other(study):
    rng = np.random.default_rng(0)
    study.X = rng.poisson(np.repeat(rng.lognormal(-1, 1, 134), 3)[:400, None], (400, 300))
    results = results_of(study[::2]).set_axis(study.obs_names[:N])[
        ["mmidax_checksum", "mmidax_n_genes"]
    ]
    right, wrong = (anndata.AnnData(study.X[i::2, :200], results[[]].copy()) for i in (0, 1))
    assert_array_equal(rows(right, results), np.arange(N))
    with pytest.raises(InputError, match="seem to be other cells"):
        locate(wrong, results)


def test_one_wrong_file_among_right_ones_is_refused(study, tmp_path):
    study.obs_names = [f"c{i}" for i in range(2 * N)]
    results, paths = results_of(logs(study)), [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    study.X[N:] = study.X[:N]
    for path, part in zip(paths, (study[:N], study[N:]), strict=True):
        part.copy().write_h5ad(path)
    with pytest.raises(InputError, match=r"'c200'.*seem to be other cells"):
        locate(paths, results)


def test_a_layer_beside_the_annotated_matrix_has_its_rows(study):
    results = results_of(study)
    study.layers["corrected"] = (study.X - 1).clip(0)
    assert_array_equal(rows(study[SWAPPED], results, layer="corrected"), SWAPPED)


def test_without_checksums_shared_columns_tell_recurring_names_apart(study):
    study.obs["donor"] = np.repeat([1, 2], N)
    results = study.obs[N + 50 :].astype({"sample": "category", "donor": float})
    assert_array_equal(rows(study, results), np.arange(N + 50, 2 * N))
    for unclear in (results[[]], results.assign(sample="a")):
        with pytest.raises(InputError, match="share a name"):
            locate(study, unclear)
    with pytest.raises(InputError, match="differ in the columns 'donor', 'sample'"):
        locate(study[:N], results)
    assert_array_equal(rows(study[N:], results.assign(sample="renamed")), np.arange(50, N))


def test_without_checksums_files_are_known_from_any_folder(study, tmp_path):
    paths = [tmp_path / name / "counts.h5ad" for name in "ab"]
    for path, part in zip(paths, (study[:N], study[N:]), strict=True):
        path.parent.mkdir()
        anndata.AnnData(part.X.copy(), part.obs[[]]).write_h5ad(path)
    results = study.obs[[]].assign(file=np.repeat(["a/counts.h5ad", "b/counts.h5ad"], N))
    assert_array_equal(rows(paths[::-1], results), SWAPPED)


def test_a_few_recurring_barcodes_in_the_same_order_are_no_obstacle(study):
    study.obs_names = [f"c{i if i % 20 else 0}" for i in range(2 * N)]
    assert_array_equal(rows(study, pd.DataFrame(index=list(study.obs_names))), np.arange(2 * N))


def test_a_change_in_any_modality_is_refused(study):
    study.obs_names = [f"c{i}" for i in range(2 * N)]
    ephys = anndata.AnnData(np.random.default_rng(0).normal(size=(N, 3)), study.obs[:N][[]])
    results = results_of(mudata.MuData({"ephys": ephys, "rna": study}))
    assert_array_equal(SHUFFLED[rows(study[SHUFFLED], results)], np.arange(2 * N))
    ephys.X[7, 1] = 0.5
    with pytest.raises(InputError, match=r"lacks 1 .*'c7'"):
        locate(mudata.MuData({"ephys": ephys, "rna": study}), results)


def test_markers_of_recurring_names_need_more_than_the_names(study):
    study.X[N:, 0] += 30
    cells = anndata.AnnData(obs=results_of(study).rename(columns={"sample": "mmidax_type"}))
    for source, types in ((study, study.obs["sample"]), (study[SWAPPED], cells)):
        found = analysis.markers(source, types, n_markers=1)
        assert found.set_index("type")["feature"]["b"] == "gene_0"
    with pytest.raises(InputError, match="share a name"):
        analysis.markers(study[SWAPPED], cells.obs["mmidax_type"])


def test_a_users_column_of_files_is_kept(study, tmp_path):
    study.obs["file"] = "mine"
    study.write_h5ad(tmp_path / "a.h5ad")
    obs = results_of(tmp_path / "a.h5ad")
    assert set(obs["file"]) == {"mine"} and set(obs["mmidax_file"]) == {str(tmp_path / "a.h5ad")}
