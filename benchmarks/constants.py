"""A constant of the criterion, chosen leaving one set out at a time. Only the start is run."""

from dataclasses import fields

import anndata
import numpy as np
import pandas as pd
from harness import REAL_SETS, Results, arguments, scores

from mmidax.cluster.criterion import Criterion
from mmidax.cluster.discovery import Start, find_types
from mmidax.data.groups import to_labels
from mmidax.data.survey import measure
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.pca import one_thread
from mmidax.preprocess.programmes import state_genes
from mmidax.preprocess.variable_genes import candidate_genes


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--name", choices=[f.name for f in fields(Criterion)], default="distinctness"
    )
    parser.add_argument("--values", type=float, nargs="+", default=[0.6, 0.9, 1.35, 2.0])
    options, results = parser.parse_args(), Results()
    for name in REAL_SETS:
        adata = anndata.read_h5ad(options.data / f"{name}.h5ad")
        measured, rows = measure(adata.X), np.arange(adata.n_obs)
        programmes = state_genes(adata.var_names)
        genes = candidate_genes(measured, rows, 2000)
        cells = Expression.of(measured.columns(genes), state_genes=programmes[genes])
        for value in options.values:
            start = Start(criterion=Criterion(**{options.name: value}))
            for seed in range(options.seeds):
                with one_thread():
                    groups, _ = find_types(cells, start, np.random.default_rng(seed))
                row = scores(adata.obs["cell_type"], to_labels(groups, len(cells)))
                results.add(set=name, value=str(value), seed=seed, **row)
    results.show("value")
    means = results.means("set", "value")
    ari = means["ARI"].unstack()
    chosen = {name: ari.drop(name).mean().idxmax() for name in REAL_SETS}
    left_out = means.loc[list(chosen.items())]
    print(left_out.round(3), pd.DataFrame([left_out.mean()], ["left out"]).round(3), sep="\n")


if __name__ == "__main__":
    main()
