import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats

from mmidax import analysis


def test_each_axis_shows_what_it_follows():
    rng = np.random.default_rng(0)
    states, batch = rng.normal(size=(600, 3)) * [1, 3, 1], np.arange(600) // 2 % 3
    states[:, 2] += batch
    rates = np.full((600, 40), 3.0) * np.exp(0.4 * states[:, :1])
    rates[:, :2] *= np.exp(0.2 * states[:, 1:2])
    cells = AnnData(rng.poisson(rates).astype(np.float32), obsm={"X_mmidax_state": states})
    cells.var_names = ["mt-Co1", "mt-Nd1", "Rpl3", *(f"g{i}" for i in range(37))]
    cells.obs["mmidax_type"], cells.obs["lane"] = ["a", "b"] * 300, batch
    cells.uns["mmidax"] = {"batch_key": "lane"}
    table = analysis.quality(cells).query("type == 'a'").set_index("axis")
    strongest = table[["depth", "mitochondrial", "ribosomal", "batch"]].abs().idxmax(axis=1)
    assert list(strongest) == ["mitochondrial", "depth", "mitochondrial", "batch"]
    counts, own = cells.X[::2], states[::2]
    expected = stats.spearmanr(own[:, 1], counts[:, :2].sum(1) / counts.sum(1, float)).statistic
    assert table["mitochondrial"]["2"] == pytest.approx(expected)
    ranks = pd.Series(stats.rankdata(own[:, 2]))
    f = stats.f_oneway(*(part for _, part in ranks.groupby(batch[::2]))).statistic
    assert table["batch"]["3"] ** 2 == pytest.approx((f - 1) / (f + 297 / 2))
    assert table["cell_cycle"].isna().all()
