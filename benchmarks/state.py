"""The state on unseen counts and against a measured continuum, beside principal components."""

from dataclasses import replace
from unittest import mock

import anndata
import jax
import numpy as np
import optax
import pandas as pd
from harness import Results, arguments, unlabelled
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_predict

import mmidax as mx
from mmidax.mmidas.training import Stages
from mmidax.preprocess.programmes import programme_genes

FOLDS = KFold(5, shuffle=True, random_state=0)


def within(values: np.ndarray, types: np.ndarray) -> np.ndarray:
    table = pd.DataFrame(values)
    return (table - table.groupby(types).transform("mean")).to_numpy()


def explained(axes: np.ndarray, target: np.ndarray, types: np.ndarray) -> float:
    """The cross-validated R² of a linear map for each type of 50 cells or more."""
    left = total = 0.0
    for rows in (types == k for k in np.flatnonzero(np.bincount(types) >= 50)):
        guess = cross_val_predict(LinearRegression(), axes[rows], target[rows], cv=FOLDS)
        left += np.square(target[rows] - guess).sum()
        total += np.square(target[rows] - target[rows].mean(0)).sum()
    return float(1 - left / total)


def log_normalised(adata: anndata.AnnData) -> np.ndarray:
    counts = adata.to_df().to_numpy(float)
    depths = counts.sum(1, keepdims=True)
    return np.log1p(counts / depths * np.median(depths))


def phase(adata: anndata.AnnData) -> np.ndarray:
    theta = adata.obs["theta"].to_numpy(float)
    return np.column_stack([np.cos(theta), np.sin(theta)])


def cycle_score(adata: anndata.AnnData) -> np.ndarray:
    """No phase was measured, so this is only what the cells' own cycle genes say."""
    return log_normalised(adata)[:, programme_genes(adata.var_names)["cell_cycle"]].mean(1)


CONTINUA = {
    "hsiao2020_ipsc_fucci": phase,
    "bastidasponce2019_pancreas": lambda adata: adata.obs["stage"].to_numpy(float),
    "macosko2015_3t3": cycle_score,
}


UNSEEN = ["pbmc3k", "zeisel2015_cortex", "baron2016_human_pancreas", "yao2021_mop"]
UNSEEN += ["zilionis2019_mouse_lung", "zheng2017_pbmc_sorted"]


def continuum(adata: anndata.AnnData, name: str, seed: int, results: Results) -> None:
    counts, target, logs = unlabelled(adata)[0], CONTINUA[name](adata), log_normalised(adata)
    cells = mx.fit(counts, seed=seed).predict(counts)
    types, state = cells.obs["mmidax_type"].cat.codes.to_numpy(), cells.obsm["X_mmidax_state"]
    components = PCA(state.shape[1], random_state=seed).fit_transform(within(logs, types))
    for first in (2, state.shape[1]):
        row = {
            key: explained(x[:, :first], target, types)
            for key, x in {"state": state, "components": components}.items()
        }
        results.add(set=name, axes=str(first), seed=seed, types=len(set(types)), **row)


def pearson(counts: np.ndarray) -> np.ndarray:
    """Residuals about these cells' own profile, at a shape of 20."""
    depths = np.maximum(counts.sum(1, keepdims=True), 1)
    expected = depths / depths.sum() * (counts.sum(0) + 0.5)
    return np.clip((counts - expected) / np.sqrt(0.05 + expected * (1 + expected / 20)), -6, 6)


def beyond_chance(axes: np.ndarray, target: np.ndarray, depths: np.ndarray) -> float:
    """The sum of squares that a line from the `axes` explains, beyond depth and chance."""

    def left(x: np.ndarray) -> float:
        return np.square(target - LinearRegression().fit(x, target).predict(x)).sum()

    total = left(np.log(depths))
    return total * (1 - axes.shape[1] / (len(axes) - 2)) - left(np.hstack([np.log(depths), axes]))


def unseen_counts(adata: anndata.AnnData, seed: int) -> dict[str, float]:
    """A fit sees half the counts of every second cell. The others' other half is the target."""
    whole = sparse.csr_array(adata.X).astype(int)
    half = whole.copy()
    half.data = np.random.default_rng(seed).binomial(whole.data, 0.5)
    cells, learnt = (
        anndata.AnnData(half.astype("f4"), var=adata.var[[]]),
        np.arange(len(adata)) % 2 == 0,
    )
    with mock.patch.object(Stages, "run", autospec=True, side_effect=Stages.run) as training:
        model = mx.fit(cells[learnt].copy(), seed=seed)
    result, genes = model.predict(cells), np.argsort(-(half > 0).sum(0), kind="stable")[:2000]
    gains = np.zeros(2)
    for rows in result.obs.groupby("mmidax_type", observed=True).indices.values():
        if min((new := ~learnt[rows]).sum(), learnt[rows].sum()) >= 30:
            x, y = (pearson(m[rows][:, genes].toarray()) for m in (half, whole - half))
            own = PCA(10, random_state=0).fit(x[~new]).transform(x)
            depths = half[rows].sum(1)[new, None]
            for i, axes in enumerate([result.obsm["X_mmidax_state"][rows].astype(float), own]):
                gains[i] += beyond_chance(axes[new], y[new], depths)

    stages = training.call_args.args[0]
    algorithm = replace(stages.algorithm, optimiser=optax.sgd(0.0), axis_name=None)
    new_cells, likelihoods = cells[~learnt, model.features()].to_df().to_numpy()[:2000], []
    for network in (stages.network, model.network):
        state = algorithm.init_from(*network.variables[:2])
        likelihoods.append(jax.jit(algorithm.log_likelihood)(state, new_cells, jax.random.key(0)))
    before, after = (float(each.mean()) for each in likelihoods)
    return {"ratio": gains[0] / gains[1], "untrained": before, "gain by training": after - before}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", default=[*UNSEEN, *CONTINUA])
    options, continua, unseen = parser.parse_args(), Results(), Results()
    for name in options.sets:
        adata = anndata.read_h5ad(options.data / f"{name}.h5ad")
        for seed in range(options.seeds):
            if name in CONTINUA:
                continuum(adata, name, seed, continua)
            else:
                unseen.add(set=name, seed=seed, **unseen_counts(adata, seed))
    if unseen.rows:
        unseen.show("set")
    if continua.rows:
        continua.show("set", "axes")


if __name__ == "__main__":
    main()
