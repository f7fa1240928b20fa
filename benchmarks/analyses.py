"""Score the traversal and the order of cells on real data.

python benchmarks/analyses.py --data DIR --runs RUNS [--only traversal order]

Each set is fitted once with default settings, without its labels. The run is kept in RUNS and
used again, so empty that folder after a change to the fit.
"""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from harness import Results, arguments, unlabelled
from scipy import sparse, stats
from sklearn.decomposition import PCA

import mmidax as mx
from mmidax.analysis.trajectory import diffusion_map, far_end

TRAVERSED = ["pbmc3k", "kang2018_ifnb", "zeisel2015_cortex", "bastidasponce2019_pancreas"]


def annotated(data: Path, runs: Path, name: str) -> tuple[anndata.AnnData, pd.DataFrame, mx.Model]:
    """The set with a fit's results, its own metadata, and the model."""
    cells, obs = unlabelled(anndata.read_h5ad(data / f"{name}.h5ad"))
    model = mx.load(runs / name) if (runs / name).exists() else mx.fit(cells, out=runs / name)
    model.annotate(cells)
    return cells, obs, model


def log_normalised(cells: anndata.AnnData) -> anndata.AnnData:
    logs = anndata.AnnData(cells.X.astype("f4"), var=cells.var[[]])
    sc.pp.normalize_total(logs)
    sc.pp.log1p(logs)
    return logs


def following(leading: pd.DataFrame, cells: anndata.AnnData, axes: dict) -> pd.Series:
    """Whether each gene has Spearman's p under 0.05 with its type's axis, in its direction."""
    logs, follows = log_normalised(cells), []
    for name, genes in leading.groupby("type", observed=True, sort=False):
        own = (cells.obs["mmidax_type"] == name).to_numpy()
        along = cells.obsm["X_mmidax_state"][own] @ axes[name]
        for gene, change in zip(genes["feature"], genes["change"], strict=True):
            values = logs[own, gene].X.toarray().ravel()
            rho, p = stats.spearmanr(along, values) if np.ptp(values) else (0, 1)
            follows.append(p < 0.05 and rho * change > 0)
    return pd.Series(follows, dtype=float)


def main_axes(cells: anndata.AnnData) -> dict[str, np.ndarray]:
    states = pd.DataFrame(cells.obsm["X_mmidax_state"], dtype=float)
    groups = states.groupby(cells.obs["mmidax_type"].array, observed=True)
    return {name: PCA(1).fit(own).components_[0] for name, own in groups}


def traversal(data: Path, runs: Path) -> None:
    """The ten leading genes of every type; then those of half the cells, in the other half."""
    results = Results()
    for name in TRAVERSED:
        cells, _, model = annotated(data, runs, name)
        table, axes = mx.analysis.traversal(cells, model), main_axes(cells)
        first = table.groupby("type", observed=True).head(10)
        by_model = table.sort_values("decoded", key=np.abs, ascending=False)
        by_model = by_model.groupby("type", observed=True).head(10).eval("change = decoded")
        place = cells.obs.groupby("mmidax_type", observed=True).cumcount()
        half, other = cells[place % 2 == 0].copy(), cells[place % 2 == 1].copy()
        apart = mx.analysis.traversal(half, model).query("confirmed")
        apart = apart.groupby("type", observed=True).head(10)
        results.add(
            set=name,
            types=len(axes),
            follow=following(first, cells, axes).mean(),
            by_the_decoder_alone=following(by_model, cells, axes).mean(),
            confirmed=first["confirmed"].mean(),
            confirmed_in_one_half=len(apart),
            follow_in_the_other=following(apart, other, main_axes(half)).mean(),
        )
    results.show("set")


def order(data: Path, runs: Path) -> None:
    """From the type with most ductal cells, beside scanpy's pipeline from the same type."""
    cells, obs, _ = annotated(data, runs, "bastidasponce2019_pancreas")
    root, results = cells.obs["mmidax_type"][obs["stage"] == 0].mode()[0], Results()
    times = {"mmidax": mx.analysis.pseudotime(cells, root)["pseudotime"].to_numpy()}
    for scaled in (False, True):
        logs = log_normalised(cells)
        if scaled:
            sc.pp.scale(logs, max_value=10)
        sc.pp.pca(logs, 50)
        sc.pp.neighbors(logs)
        sc.tl.diffmap(logs)
        starts = (cells.obs["mmidax_type"] == root).to_numpy()
        graph = sparse.csr_array(logs.obsp["connectivities"], dtype=float)
        roots = {
            "the same rule": far_end(diffusion_map(graph), starts),
            "the same cell": np.nanargmin(times["mmidax"]),
        }
        for choice, logs.uns["iroot"] in roots.items():
            sc.tl.dpt(logs)
            name = f"scanpy{', scaled' * scaled}, root by {choice}"
            times[name] = logs.obs["dpt_pseudotime"].to_numpy()
    for name, time in times.items():
        rho = stats.spearmanr(np.nan_to_num(time, nan=np.inf), obs["stage"]).statistic
        results.add(method=name, spearman=rho, unordered=(~np.isfinite(time)).sum())
    results.show("method")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--runs", type=Path, required=True, help="where the fits are kept")
    parser.add_argument("--only", nargs="+", default=["traversal", "order"])
    options = parser.parse_args()
    if "traversal" in options.only:
        traversal(options.data, options.runs)
    if "order" in options.only:
        order(options.data, options.runs)


if __name__ == "__main__":
    main()
