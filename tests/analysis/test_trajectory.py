import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from scipy import sparse, stats
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph

from mmidax import analysis
from mmidax.analysis.trajectory import diffusion_map, links_between
from mmidax.analysis.umap import fuzzy_graph
from mmidax.errors import InputError


@pytest.fixture
def cells():
    """A bent path through the types a, b and c, and an island."""
    rng = np.random.default_rng(0)
    time = rng.random(700)
    types = np.where(np.arange(700) < 100, "island", np.array(list("abc"))[(3 * time).astype(int)])
    z = 10 * np.column_stack([np.cos(4 * time), np.sin(4 * time), 9.0 * (types == "island")])
    z += rng.normal(0, 0.4, z.shape)
    obs = pd.DataFrame({"mmidax_type": types, "time": time}, index=[f"c{i}" for i in range(700)])
    values = z @ rng.normal(size=(3, 40)) + rng.normal(size=(700, 40))
    return AnnData(values, obs, obsm={"X_mmidax": z})


def test_only_neighbours_on_the_path_run_into_each_other(cells):
    table = analysis.connectivity(cells)
    assert set(table["type"] + table["other"]) == {"ab", "bc"}
    small_island = analysis.connectivity(cells[94:].copy())
    assert set(small_island["type"] + small_island["other"]) == {"ab", "bc"}


def test_connectivity_is_pagas_ratio_of_links_to_chance(cells):
    z, types = cells.obsm["X_mmidax"], pd.Categorical(cells.obs["mmidax_type"])
    graph, a, b = kneighbors_graph(z, 14).toarray(), types == "a", types == "b"
    links = graph[a][:, b].sum() + graph[b][:, a].sum()
    chance = (graph[a].sum() * b.sum() + graph[b].sum() * a.sum()) / 699
    row = links_between(z, types).query("type == 'a'").iloc[0]
    assert (row["n_links"], row["connectivity"]) == pytest.approx((links, links / chance))


@pytest.mark.parametrize(("root", "sign", "max_cells"), [("a", 1, 1000), ("c", -1, 400)])
def test_cells_are_ordered_from_the_root(cells, root, sign, max_cells, caplog):
    time = analysis.pseudotime(cells, root, max_cells=max_cells)["pseudotime"]
    assert time[:100].isna().all() and "'island'" in caplog.text
    assert sign * stats.spearmanr(time[100:], cells.obs["time"][100:]).statistic > 0.99


@pytest.mark.parametrize(("n_strays", "label"), [(8, "a"), (8, "c"), (12, "stray"), (100, "far")])
def test_far_cells_that_a_few_links_join_do_not_take_the_scale(cells, n_strays, label, caplog):
    rng, path = np.random.default_rng(1), cells[100:]
    noisy = path.X + rng.normal(0, 8, path.shape)
    start, away = noisy[path.obs["time"].argsort().iloc[300]], 20 * rng.normal(size=40)
    strays = start + away + rng.normal(size=(n_strays, 40))
    strays[:2] = start + np.outer([0.3, 0.6], away)
    types = [*path.obs["mmidax_type"], *[label] * n_strays]
    joined = AnnData(np.vstack([noisy, strays]), {"mmidax_type": types})
    time = analysis.pseudotime(joined, "a")["pseudotime"].to_numpy()
    assert np.isnan(time[602:]).all() and f"{label!r}" in caplog.text
    assert stats.pearsonr(time[:600], path.obs["time"]).statistic > 0.95
    assert time[:600].max() > 0.9


def test_distance_on_the_diffusion_map_is_scanpys_pseudotime():
    cloud = AnnData(np.random.default_rng(0).normal(size=(200, 3)) * [3, 2, 1])
    graph = fuzzy_graph(cloud.X)
    cloud.obsp["connectivities"] = cloud.obsp["distances"] = sparse.csr_matrix(graph)
    cloud.uns = {"neighbors": {"params": {"n_neighbors": 15}}, "iroot": 0}
    sc.tl.diffmap(cloud)
    sc.tl.dpt(cloud)
    points = diffusion_map(graph)
    distance = np.linalg.norm(points - points[0], axis=1)
    np.testing.assert_allclose(distance / distance.max(), cloud.obs["dpt_pseudotime"], atol=1e-3)


def test_the_batch_that_a_fit_took_out_does_not_break_the_path(cells):
    cells.obs["lane"] = np.arange(700) % 2
    cells.X[1::2] += 30
    cells.uns["mmidax"] = {"batch_key": "lane"}
    root = cells.obs["time"][100:].idxmin()
    time = analysis.pseudotime(cells, root, types=list("abc"))["pseudotime"]
    assert time[root] == 0
    assert stats.spearmanr(time[100:], cells.obs["time"][100:]).statistic > 0.99
    with pytest.raises(InputError, match="root 'island' is none of"):
        analysis.pseudotime(cells, "island", types=list("abc"))


def test_the_map_is_bounded_and_keeps_neighbours_and_rare_types_together():
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(8), [8, *[150] * 7])
    z = 12 * np.eye(8)[codes] + rng.normal(size=(len(codes), 8))
    cells = AnnData(obs={"mmidax_type": codes}, obsm={"X_mmidax": z})
    points = analysis.embedding_map(cells, max_cells=400)
    assert len(points) == 400 and (points["type"] == "0").sum() == 8
    xy, rows = points[["x", "y"]], points.index.astype(int)
    assert KNeighborsClassifier().fit(xy, codes[rows]).score(xy, codes[rows]) > 0.99
    assert trustworthiness(z[rows], xy) > 0.97
