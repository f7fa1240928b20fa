"""Types found in real data, scored against the authors' labels, beside scanpy's Leiden."""

import time
from pathlib import Path

import ablation
import anndata
import baselines
from harness import REAL_SETS, Results, arguments, least_agreement, scores, unlabelled

import mmidax as mx

METHODS = ["mmidax", "leiden", "leiden-tuned", "scvi"]


def run_method(method: str, path: Path, seeds: int, results: Results) -> None:
    """Times run from the file to the types."""
    partitions = []
    for seed in range(seeds):
        began, extra = time.monotonic(), {}
        counts, obs = unlabelled(anndata.read_h5ad(path))
        truth = obs["cell_type"]
        if method == "mmidax":
            model = mx.fit(counts, seed=seed)
            found = model.predict(counts).obs["mmidax_type"]
            extra = {"consensus": model.summary["consensus"]}
        elif method == "leiden-tuned":
            grid = baselines.leiden_grid(counts, seed)
            found = max(grid, key=lambda partition: scores(truth, partition)["ARI"])
        else:
            found = (baselines.leiden if method == "leiden" else baselines.scvi_leiden)(
                counts, seed
            )
        extra["seconds"] = time.monotonic() - began
        partitions.append(found)
        if seed == seeds - 1:
            extra["worst ARI between seeds"] = least_agreement(partitions)
        results.add(method=method, set=path.stem, seed=seed, **scores(truth, found), **extra)


def main() -> None:
    variants = [*ablation.VARIANTS, ablation.PAPER]
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", default=REAL_SETS, help="h5ad files with cell_type")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:3])
    parser.add_argument("--ablation", nargs="*", choices=variants, help="all, if none is named")
    options, results = parser.parse_args(), Results()
    for name in options.sets:
        path = options.data / f"{name}.h5ad"
        if options.ablation is None:
            for method in options.methods:
                run_method(method, path, options.seeds, results)
            continue
        counts, obs = unlabelled(anndata.read_h5ad(path))
        for seed in range(options.seeds):
            for row in ablation.ablate(
                counts.X, obs["cell_type"].array, seed, options.ablation or variants
            ):
                results.add(method=row.pop("variant"), set=name, seed=seed, **row)
    results.show("set", "method")
    print("Mean over the sets")
    results.show("method")


if __name__ == "__main__":
    main()
