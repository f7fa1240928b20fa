"""Types found in real data, scored against the authors' labels, beside scanpy's Leiden."""

import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ablation
import anndata
import baselines
from harness import REAL_SETS, Results, arguments, least_agreement, scores, unlabelled

import mmidax as mx
from mmidax.mmidas.recipe import fit_arrays

METHODS = ["mmidax", "leiden-grid", "leiden", "scvi"]
Rows = Iterator[tuple[str, Any, dict[str, Any]]]


def ours(counts: anndata.AnnData, truth: Any, seed: int) -> Rows:
    """As `mx.fit` does it, but with the start at hand."""
    fit = fit_arrays(counts.X, mx.Settings(seed=seed), genes=list(counts.var_names))
    found, started = fit.assignment.category, fit.start.rows[~fit.start.held_out]
    first = scores(truth[started], fit.start.labels[~fit.start.held_out])["ARI"]
    extra = {"over its start": scores(truth[started], found[started])["ARI"] - first}
    yield "mmidax", found, extra | {"consensus": fit.held_out.overall}


def leiden_grid(counts: anndata.AnnData, truth: Any, seed: int) -> Rows:
    grid = baselines.leiden_grid(counts, seed)
    yield "leiden 1.0", grid[False, 1.0], {}
    yield "leiden 0.25", grid[False, 0.25], {}
    yield "leiden tuned", max(grid.values(), key=lambda found: scores(truth, found)["ARI"]), {}


def run_method(method: str, path: Path, seeds: int, results: Results) -> None:
    """Times run from the file to the types."""
    partitions = defaultdict(list)
    for seed in range(seeds):
        began = time.monotonic()
        counts, obs = unlabelled(anndata.read_h5ad(path))
        truth = obs["cell_type"].array
        if method in ("leiden", "scvi"):
            run = baselines.leiden if method == "leiden" else baselines.scvi_leiden
            rows = [(method, run(counts, seed), {})]
        else:
            rows = list((ours if method == "mmidax" else leiden_grid)(counts, truth, seed))
        seconds = {"seconds": time.monotonic() - began} if len(rows) == 1 else {}
        for name, found, extra in rows:
            partitions[name].append(found)
            if seed == seeds - 1:
                extra["worst ARI between seeds"] = least_agreement(partitions[name])
            row = scores(truth, found) | extra | seconds
            results.add(method=name, set=path.stem, seed=seed, **row)


def main() -> None:
    variants = [*ablation.VARIANTS, ablation.PAPER]
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", default=REAL_SETS, help="h5ad files with cell_type")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:2])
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
