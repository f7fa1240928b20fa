"""inClust's tasks, each beside its simple baseline. docs/inclust.md has the figures.

python benchmarks/inclust.py --data DIR [--tasks transfer guided] [--recipes default paper]
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from harness import Results, arguments, scores, unlabelled
from matplotlib import pyplot as plt
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import mmidax as mx
from mmidax.pl.style import type_colours

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "no-start": {"config": {"start": {"enabled": False}}},
    "paper-with-start": {"preset": "paper-inclust", "config": {"start": {"enabled": True}}},
    "paper": {"preset": "paper-inclust"},
}
HELD_OUT = ["B", "CD14 Mono", "CD16 Mono", "CD4 Memory T", "CD4 Naive T", "CD8 T", "DC", "NK"]
LEFT_OUT = [
    ("pbmc_three_chemistries", "batch", "3pv2", ["B"]),
    ("pbmc_three_chemistries", "batch", "3pv2", ["NK"]),
    ("kang2018_ifnb", "condition", "control", ["B", "B Activated"]),
    ("baron2016_mouse_pancreas", None, None, ["ductal"]),
    ("baron2016_mouse_pancreas", None, None, ["delta"]),
]

Fit = Callable[..., mx.inclust.Model]
Rows = Iterator[dict[str, Any]]
"""A task's results for one seed. With no `fit`, those of its baseline."""


def read(folder: Path, name: str) -> AnnData:
    return anndata.read_h5ad(folder / f"{name}.h5ad")


def logged(counts: Any, total: float | None = 1e4) -> np.ndarray:
    adata = AnnData(sparse.csr_matrix(counts, dtype=np.float32, copy=True))
    sc.pp.normalize_total(adata, target_sum=total)
    return np.log1p(adata.X.toarray())


def with_labels(adata: AnnData, truth: pd.Series, reference: Any, batch: Any) -> AnnData:
    """The cells with their batch, and a label only where they are of the reference."""
    cells = unlabelled(adata)[0]
    cells.obs["label"], cells.obs["batch"] = truth.astype(object).where(reference), batch
    return cells


def regression(values: np.ndarray, truth: pd.Series, reference: np.ndarray) -> np.ndarray:
    known = LogisticRegression(max_iter=1000).fit(values[reference], truth[reference].astype(str))
    return known.predict(values)


def types_of(model: mx.inclust.Model, cells: AnnData) -> np.ndarray:
    return model.predict(cells).obs["inclust_type"].astype(str).to_numpy()


def transfer(folder: Path, fit: Fit | None, seed: int) -> Rows:
    adata = read(folder, "pbmc_three_chemistries")
    truth, reference = adata.obs["cell_type"], (adata.obs["batch"] == "3pv2").to_numpy()
    if fit is None:
        found = regression(logged(adata.X), truth, reference)
    else:
        cells = with_labels(adata, truth, reference, adata.obs["batch"])
        found = types_of(fit(cells, covariates=["batch"], label_key="label"), cells)
    yield {"accuracy": (found == truth)[~reference].mean()}


def guided(folder: Path, fit: Fit | None, seed: int) -> Rows:
    adata = read(folder, "pancreas_xin_wang")
    truth, reference = adata.obs["cell_type"], (adata.obs["batch"] == "xin").to_numpy()
    if fit is None:
        found = regression(sparse.csr_array(adata.X).toarray(), truth, reference)
        known = truth.isin(truth[reference]) & ~reference
        yield {"known right": (found == truth)[known].mean(), "new flagged": 0.0}
    else:
        yield new_types(with_labels(adata, truth, reference, adata.obs["batch"]), truth, fit)


def left_out(folder: Path, fit: Fit | None, seed: int) -> Rows:
    """Guided clustering with some types taken out of the reference."""
    for name, key, batch, types in LEFT_OUT if fit else []:
        adata = read(folder, name)
        halves = np.random.default_rng(seed).random(adata.n_obs) < 0.5
        reference = halves if key is None else (adata.obs[key] == batch).to_numpy()
        truth = adata.obs["cell_type"]
        cells = with_labels(adata, truth, reference, halves if key is None else adata.obs[key])
        kept = ~(reference & truth.isin(types))
        yield {"case": f"{name[:8]} {types[0]}", **new_types(cells[kept], truth[kept], fit)}


def new_types(cells: AnnData, truth: pd.Series, fit: Any) -> dict[str, float]:
    model = fit(cells, covariates=["batch"], label_key="label", n_new=5)
    query = cells.obs["label"].isna()
    obs, truth = model.predict(cells).obs[query], truth[query].astype(str)
    found, new = obs["inclust_type"].astype(str), ~truth.isin(cells.obs["label"])
    flagged = found.isin(model.types.query("new")["type"])
    return {
        "known right": (found == truth)[~new].mean(),
        "new flagged": flagged[new].mean(),
        "known flagged": flagged[~new].mean(),
        "novelty AUC": roc_auc_score(new, obs["inclust_novelty"]),
    }


def generation(folder: Path, fit: Fit | None, seed: int) -> Rows:
    adata = read(folder, "kang2018_ifnb")
    values = logged(adata.X)
    variable = sc.pp.highly_variable_genes(AnnData(values), n_top_genes=2000, inplace=False)
    stimulated = (adata.obs["condition"] == "stimulated").to_numpy()
    for name in HELD_OUT:
        own = (adata.obs["cell_type"] == name).to_numpy()
        before, after = values[own & ~stimulated].mean(0), values[own & stimulated].mean(0)
        top = np.argsort(-np.abs(after - before) * variable["highly_variable"].to_numpy())[:100]
        if fit is None:
            shift = values[~own & stimulated].mean(0) - values[~own & ~stimulated].mean(0)
            means = {"r2": before + shift, "no change": before}
        else:
            model = fit(adata[~(own & stimulated)], covariates=["condition"], label_key="cell_type")
            means = {
                score: each.generate(adata[own & ~stimulated], {"condition": "stimulated"}).X.mean(
                    0
                )
                for score, each in [("r2", model), ("E alone", without_responses(model))]
            }
        yield {"case": name} | {
            score: np.corrcoef(mean[top], after[top])[0, 1] ** 2 for score, mean in means.items()
        }


def without_responses(model: mx.inclust.Model) -> mx.inclust.Model:
    generator = model.predictor.generator._replace(
        responses=0 * model.predictor.generator.responses
    )
    return replace(model, predictor=replace(model.predictor, generator=generator))


def domains(folder: Path, fit: Fit | None, seed: int) -> Rows:
    adata = read(folder, "dlpfc_151510")
    cells, obs = unlabelled(adata)
    cells.obsm["spatial"] = adata.obsm["spatial"]
    if fit is None:
        components = PCA(30, random_state=seed).fit_transform(logged(adata.X, None))
        smooth = mx.inclust.neighbour_mean(components, adata.obsm["spatial"])
        found = KMeans(7, n_init=10, random_state=seed).fit_predict(smooth)
    else:
        found = types_of(fit(cells, spatial_key="spatial", n_new=7), cells)
    yield scores(obs["domain"], found)


def panel(folder: Path, fit: Fit | None, seed: int) -> Rows:
    """Half of the cells keep 150 random genes and a third of their counts."""
    adata, rng = read(folder, "yao2021_mop"), np.random.default_rng(seed)
    truth, reference = adata.obs["cell_class"], rng.random(adata.n_obs) < 0.5
    genes = adata.var_names[np.sort(rng.permutation(adata.n_vars)[:150])]
    cells = with_labels(adata, truth, reference, np.where(reference, "whole", "panel"))
    whole, query = cells[reference], cells[~reference, genes].copy()
    query.X = sparse.csr_matrix(rng.binomial(query.X.toarray().astype(int), 1 / 3))
    query = query[np.asarray(query.X.sum(axis=1)).ravel() > 0]
    joined = anndata.concat([whole, query], join="outer")
    truth, reference = truth[joined.obs_names], joined.obs["label"].notna().to_numpy()
    if fit is None:
        found = {
            case: regression(logged(joined[:, genes].X, total), truth, reference)[~reference]
            for case, total in [("scaled to 10,000", 1e4), ("scaled to the median", None)]
        }
    else:
        together = fit(joined, covariates=["batch"], label_key="label")
        found = {
            "fitted together": types_of(together, joined)[~reference],
            "only predicted": types_of(fit(whole, label_key="label"), query),
        }
    for case, types in found.items():
        yield {"case": case, "accuracy": (types == truth[~reference]).mean()}


def brain(folder: Path, fit: Fit | None, seed: int, picture: Path | None = None) -> Rows:
    """The authors' own input, with their 20 clusters as the baseline."""
    adata = read(folder, "inclust_fig7_mouse_brain")
    cells, obs = unlabelled(adata)
    cells.obsm = dict(adata.obsm)
    theirs, places = obs["published_inclust"].astype(str).to_numpy(), adata.obsm["spatial"]
    maps = {"the authors' inClust": theirs, "the authors' k-means": obs["published_kmeans"]}
    if fit is not None:
        maps = {
            f"{key}={name}": types_of(fit(cells, n_new=20, **{key: name}), cells)
            for key, name in [("auxiliary_key", "neighbor_mean"), ("spatial_key", "spatial")]
        }
        if picture and not picture.exists():
            draw({"The authors' inClust": theirs} | maps, places, picture)
    near = NearestNeighbors(n_neighbors=6).fit(places).kneighbors(return_distance=False)
    for case, found in maps.items():
        found = np.asarray(found)
        yield {"case": case, **scores(theirs, found), "contiguity": (found == found[near].T).mean()}


def draw(maps: dict[str, np.ndarray], places: np.ndarray, path: Path) -> None:
    figure, axes = plt.subplots(1, len(maps), figsize=(3.4 * len(maps), 3.5), layout="constrained")
    for ax, (title, found) in zip(axes, maps.items(), strict=True):
        codes, names = pd.factorize(found)
        ax.scatter(*places.T, c=type_colours(len(names))[codes], s=11, linewidths=0)
        ax.set_title(title, fontsize=10)
        ax.set_axis_off()
    figure.savefig(path, dpi=80)


TASKS = {f.__name__: f for f in (transfer, guided, left_out, generation, domains, panel, brain)}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=["default"])
    parser.add_argument("--picture", type=Path, help="a new PNG file for the brain's maps")
    options = parser.parse_args()
    for name in options.tasks:
        task, results = TASKS[name], Results()
        task = partial(brain, picture=options.picture) if task is brain else task
        for method in ["baseline", *options.recipes]:
            for seed in range(options.seeds):
                recipe = RECIPES.get(method)
                fit = None if recipe is None else partial(mx.inclust.fit, seed=seed, **recipe)
                for row in task(options.data, fit, seed):
                    results.add(task=name, method=method, seed=seed, **{"case": ""} | row)
        results.show("task", "method", "case")
        if name == "generation":
            results.show("task", "method")


if __name__ == "__main__":
    main()
