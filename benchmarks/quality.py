"""Types found in real data, scored against the authors' labels, beside scanpy's Leiden."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

import ablation
import anndata
import baselines
import numpy as np
import pandas as pd
from harness import REAL_SETS, Results, arguments, least_agreement, scores, unlabelled

import mmidax as mx
from mmidax.mmidas.leaves import finer_level

METHODS = ["mmidax", "leiden-grid", "leiden", "scvi"]
Rows = Iterator[tuple[str, Any, dict[str, Any]]]


def ours(counts: anndata.AnnData, obs: pd.DataFrame, seed: int) -> Rows:
    """The labels choose the best level of the tree afterwards, as they choose tuned Leiden."""
    model = mx.fit(counts, seed=seed)
    n_types, n_leaves = len(model.types), model.summary["n_subtypes"]
    found, finest = (model.predict(counts, n_types=n).obs for n in (n_types, n_leaves))
    types, names = found["mmidax_type"], model.type_names
    levels = [types.map(model.level(n)) for n in range(1, n_types + 1)]
    groups = [finer_level(model.subtypes, model.leaves, names, n + 1)[0] for n in range(n_leaves)]
    leaves = np.argsort(groups[-1])[finest["mmidax_type"].cat.codes]
    levels += [own[leaves] for own in groups[n_types:]]
    best = max(scores(obs["cell_type"], level)["ARI"] for level in levels)
    extra = {"best level": best, "consensus": model.summary["consensus"]}
    extra["supported"] = list(model.types["type"][model.types["supported"]])
    yield "mmidax", types, extra | against_classes(obs, found["mmidax_class"])


def leiden_grid(counts: anndata.AnnData, obs: pd.DataFrame, seed: int) -> Rows:
    grid, truth = baselines.leiden_grid(counts, seed), obs["cell_type"]
    yield "leiden 1.0", grid[False, 1.0], {}
    yield "leiden 0.25", grid[False, 0.25], {}
    yield "leiden 0.1", grid[False, 0.1], against_classes(obs, grid[False, 0.1])
    yield "leiden tuned", max(grid.values(), key=lambda found: scores(truth, found)["ARI"]), {}


def against_classes(obs: pd.DataFrame, found: Any) -> dict[str, float]:
    return {"class ARI": scores(obs["cell_class"], found)["ARI"]} if "cell_class" in obs else {}


def found_again(partitions: list[Any], supported: list[list[str]]) -> list[bool]:
    """For each supported type and each other seed, whether a type there has a Jaccard of 0.7."""
    again = []
    for (own, names), (other, _) in permutations(zip(partitions, supported, strict=True), 2):
        table = pd.crosstab(own, other)
        jaccard = table / (np.add.outer(table.to_numpy().sum(1), table.to_numpy().sum(0)) - table)
        again += list(jaccard.max(axis=1)[names] >= 0.7)
    return again


def run_method(method: str, path: Path, seeds: int, results: Results) -> None:
    """Times run from the file to the types."""
    partitions, supported = defaultdict(list), []
    for seed in range(seeds):
        began = time.monotonic()
        counts, obs = unlabelled(anndata.read_h5ad(path))
        truth = obs["cell_type"].array
        if method in ("leiden", "scvi"):
            run = baselines.leiden if method == "leiden" else baselines.scvi_leiden
            rows = [(method, run(counts, seed), {})]
        else:
            rows = list((ours if method == "mmidax" else leiden_grid)(counts, obs, seed))
        seconds = {"seconds": time.monotonic() - began} if method in ("leiden", "scvi") else {}
        for name, found, extra in rows:
            partitions[name].append(found)
            if "supported" in extra:
                supported.append(extra["supported"])
                extra["supported"] = len(supported[-1])
                if seed == seeds - 1:
                    again = found_again(partitions[name], supported)
                    extra |= {"sought again": len(again), "found again": sum(again)}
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
