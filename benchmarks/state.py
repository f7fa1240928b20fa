"""The state against a measured continuum, beside as many principal components."""

import anndata
import numpy as np
import pandas as pd
from harness import Results, arguments, unlabelled
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_predict

import mmidax as mx
from mmidax.preprocess.programmes import programme_genes

FOLDS = KFold(5, shuffle=True, random_state=0)


def within(values: np.ndarray, types: np.ndarray) -> np.ndarray:
    table = pd.DataFrame(values)
    return (table - table.groupby(types).transform("mean")).to_numpy()


def explained(axes: np.ndarray, target: np.ndarray, types: np.ndarray) -> float:
    """The cross-validated R² of one linear map, within the types that were found."""
    target = within(target, types)
    guess = cross_val_predict(LinearRegression(), within(axes, types), target, cv=FOLDS)
    return float(1 - np.square(target - guess).sum() / np.square(target).sum())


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


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", choices=CONTINUA, default=list(CONTINUA))
    options, results = parser.parse_args(), Results()
    for name in options.sets:
        adata = anndata.read_h5ad(options.data / f"{name}.h5ad")
        counts, target, logs = unlabelled(adata)[0], CONTINUA[name](adata), log_normalised(adata)
        for seed in range(options.seeds):
            cells = mx.fit(counts, seed=seed).predict(counts)
            types, state = (
                cells.obs["mmidax_type"].cat.codes.to_numpy(),
                cells.obsm["X_mmidax_state"],
            )
            n = state.shape[1]
            axes = {
                "state": state,
                "PCs": PCA(n, random_state=seed).fit_transform(logs),
                "PCs within types": PCA(n, random_state=seed).fit_transform(within(logs, types)),
            }
            for first in (2, n):
                row = {key: explained(x[:, :first], target, types) for key, x in axes.items()}
                results.add(set=name, axes=str(first), seed=seed, types=len(set(types)), **row)
    results.show("set", "axes")


if __name__ == "__main__":
    main()
