"""Find the loss of beta cells in type 1 diabetes, and count findings when stages are shuffled.

python benchmarks/abundance.py --data DIR

DIR holds damond2019_t1d_abundance.h5ad, whose cells were labelled by Damond et al. (2019).
"""

import argparse
from pathlib import Path

import anndata
import numpy as np

from mmidax.analysis import abundance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--shuffles", type=int, default=100)
    options = parser.parse_args()
    cells = anndata.read_h5ad(options.data / "damond2019_t1d_abundance.h5ad")
    columns = {"donor_key": "donor", "progression_key": "progression", "label_key": "cell_type"}
    table = abundance(cells, **columns).sort_values("p_value")
    print(table.to_string(index=False, float_format="{:.3g}".format))

    donors = cells.obs["donor"].cat.codes.to_numpy()
    stages = cells.obs["progression"].groupby(donors).first().to_numpy()
    rng = np.random.default_rng(0)
    n_with_finding = 0
    for _ in range(options.shuffles):
        cells.obs["progression"] = rng.permutation(stages)[donors]
        n_with_finding += (abundance(cells, **columns)["q_value"] < 0.05).any()
    print(
        f"\nShuffles of the donors' stages with any q < 0.05: {n_with_finding}/{options.shuffles}"
    )


if __name__ == "__main__":
    main()
