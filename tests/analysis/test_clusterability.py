import numpy as np
import pytest
import scanpy as sc
from anndata import AnnData
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_samples

from mmidax.analysis import clusterability, clusterability_summary


@pytest.fixture
def cells():
    rng = np.random.default_rng(0)
    types = np.repeat([0, 1, 2], [120, 80, 40])
    adata = AnnData(rng.poisson(rng.gamma(2, size=(3, 50))[types]).astype(np.float32))
    adata.obs["cell_type"] = types.astype(str)
    adata.obs["random"] = rng.integers(2, size=240)
    adata.obsm["X_mmidax"] = rng.normal(size=(240, 2)) + 9 * adata.obs[["random"]].to_numpy()
    return adata


def test_each_embedding_separates_only_its_own_labels(cells):
    table = clusterability(cells, ["cell_type", "random"], n_pcs=4, n_folds=3)
    summary = clusterability_summary(table).set_index(["embedding", "labels"])["accuracy"]
    assert summary["PCA", "cell_type"] > 0.85
    assert summary["z", "random"] == 1
    assert summary["z", "cell_type"] == pytest.approx(1 / 3, abs=0.15)
    assert summary["PCA", "random"] == pytest.approx(1 / 2, abs=0.15)

    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    types = cells.obs["cell_type"]
    silhouettes = silhouette_samples(PCA(4).fit_transform(cells.X), types)
    for row in table.query("embedding == 'PCA' and labels == 'cell_type'").itertuples():
        assert row.silhouette == pytest.approx(silhouettes[types == row.label].mean(), abs=0.01)


def test_the_sample_is_bounded_and_keeps_a_rare_label(cells):
    cells.obs["label"] = ["rare"] * 3 + [None] + ["common"] * 236
    without_expression = AnnData(obs=cells.obs, obsm=dict(cells.obsm))
    table = clusterability(without_expression, "label", max_cells=50, n_folds=4)
    assert table[["embedding", "label", "n_cells"]].to_numpy().tolist() == [
        ["z", "common", 47],
        ["z", "rare", 3],
    ]
