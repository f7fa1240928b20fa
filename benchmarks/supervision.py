"""Types from two modalities, and from a few labels; and the paper's Table 1."""

from pathlib import Path
from typing import Any

import anndata
import baselines
import mudata
import numpy as np
from harness import Results, arguments, scores, unlabelled

import mmidax as mx


def patchseq(data: Path, seed: int) -> dict[str, Any]:
    """RNA and electrophysiology of the same neurons."""
    paired = mudata.read_h5mu(data / "scala2021_patchseq.h5mu")
    bare = mudata.MuData({name: unlabelled(part)[0] for name, part in paired.mod.items()})
    model = mx.fit(bare, seed=seed)
    found = model.predict(bare).obs["mmidax_type"][paired.obs_names]
    return scores(paired.obs["family"], found) | {"consensus": model.summary["consensus"]}


def few_labels(data: Path, seed: int) -> dict[str, Any]:
    """A random tenth of the labels is given, and the rest are scored."""
    counts, obs = unlabelled(anndata.read_h5ad(data / "yao2021_mop.h5ad"))
    given = np.random.default_rng(seed).permutation(len(obs)) < len(obs) // 10
    counts.obs["given"] = obs["cell_type"].where(given)
    model = mx.fit(counts, label_key="given", seed=seed)
    found = model.predict(counts).obs["mmidax_type"].astype(str)
    right = found == obs["cell_type"].astype(str)
    return {"accuracy": right[~given].mean(), "types": len(model.type_names)}


def table_1(data: Path) -> None:
    counts, obs = unlabelled(anndata.read_h5ad(data / "yao2021_mop.h5ad"))
    mx.fit(counts, seed=0).annotate(counts)
    counts.obs["leiden"], counts.obs["authors"] = baselines.leiden(counts, 0), obs["cell_type"]
    table = mx.analysis.clusterability(counts, ["mmidax_type", "leiden", "authors"])
    print(mx.analysis.clusterability_summary(table).round(3).to_string(index=False))


def main() -> None:
    cases = {"patchseq": patchseq, "few_labels": few_labels}
    parser = arguments(__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=[*cases, "table_1"], default=[*cases, "table_1"]
    )
    options = parser.parse_args()
    for name in options.cases:
        if name == "table_1":
            table_1(options.data)
            continue
        results = Results()
        for seed in range(options.seeds):
            results.add(case=name, seed=seed, **cases[name](options.data, seed))
        results.show("case")


if __name__ == "__main__":
    main()
