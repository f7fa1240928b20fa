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


@pytest.mark.parametrize(
    ("genes", "is_scored"),
    [
        ("Stmn1 Tuba1b", [False, False]),
        ("Stmn1 Tuba1b Tubb4b Hmgn2 H2afz Arl6ip1", [False, False]),
        ("Stmn1 Tuba1b Mki67 Top2a Cdk1", [False, True]),
        ("Stmn1 Tuba1b Mki67 Top2a Cdk1 Ube2c Birc5", [False, True]),
    ],
)
def test_only_a_type_with_dividing_cells_follows_the_cell_cycle(genes, is_scored):
    """The first two genes follow the state in both types. The others are silent in neurons."""
    rng, genes = np.random.default_rng(0), genes.split()
    states, types = rng.normal(size=(400, 1)), np.array(["neuron", "progenitor"] * 200)
    rates = np.full((400, 30), 3.0)
    rates[:, : len(genes)] *= np.exp(0.5 * states)
    rates[types == "neuron", 2 : len(genes)] = 0.01
    cells = AnnData(rng.poisson(rates).astype("f4"), obsm={"X_mmidax_state": states})
    cells.var_names = [*genes, "Fos", "Rpl3", *(f"g{i}" for i in range(28 - len(genes)))]
    cells.obs["mmidax_type"] = types
    table = analysis.quality(cells)
    assert list(table["cell_cycle"].notna()) == list(table["cell_cycle"] > 0.5) == is_scored
    assert table[["stress", "ribosomal"]].isna().all(axis=None)
