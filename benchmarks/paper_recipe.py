"""Recover planted types with the published recipe: random weights, Eq. 19 and pruning.

python benchmarks/paper_recipe.py --plot docs/paper-recipe.png

The preset keeps its layers, likelihood, augmenter, loss, learning rate and rule for pruning. Only
the widths, the batch and the lengths are scaled down to the problem.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score

from mmidax.engine import Devices, enable_compilation_cache
from mmidax.mmidas.recipe import fit_arrays
from mmidax.mmidas.settings import load_settings

N_TYPES, N_CATEGORIES = 4, 10


def planted(seed: int, n_genes: int, n_cells: int = 10_000) -> tuple[np.ndarray, np.ndarray]:
    """Counts of well-separated types, each with a gradient and varying depth; and the types."""
    rng = np.random.default_rng(seed)
    types = rng.integers(N_TYPES, size=n_cells)
    log_means = (rng.normal(size=n_genes) + rng.normal(size=(N_TYPES, n_genes)))[types]
    log_means += rng.normal(size=(n_cells, 1)) * rng.normal(0, 0.2, n_genes)
    log_means += rng.normal(0, 0.3, (n_cells, 1))
    return rng.poisson(np.exp(log_means)).astype(np.float32), types


def scaled_down(seed: int, coupling: int, pruning_round: int) -> dict[str, Any]:
    """The changes to a preset."""
    lengths = {"unit": "steps", "coupling": coupling, "pruning_round": pruning_round}
    return {
        "seed": seed,
        "max_types": N_CATEGORIES,
        "architecture": {"hidden": 32, "embedding": 10, "state": 2},
        "gan": {"wide": 64, "narrow": 32},
        "training": lengths | {"batch_size": 128},
    }


def plot(paths: list[list[dict[str, Any]]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 2.8), layout="constrained")
    for ax, name in zip(figure.subplots(1, 2, sharey=True), ("mean", "min"), strict=True):
        for seed, path in enumerate(paths):
            points = [(check["n_types"], check[f"{name}_consensus"]) for check in path]
            ax.plot(*zip(*points, strict=True), "o-", markersize=3, label=f"Seed {seed}")
        ax.axvline(N_TYPES, color="grey", linestyle=":", label="Planted")
        ax.set(xlabel="Categories", ylabel=f"{name.capitalize()} consensus")
        ax.invert_xaxis()
    ax.legend(frameon=False, fontsize="small")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper-sea-ad")
    parser.add_argument("--seeds", type=int, default=3, help="each with its own cells")
    parser.add_argument("--coupling", type=int, default=2000, help="steps before any pruning")
    parser.add_argument("--round", type=int, default=2000, help="steps after each category dropped")
    parser.add_argument("--genes", type=int, default=200, help="fewer bring the types closer")
    parser.add_argument("--plot", type=Path, help="draw consensus against categories there")
    options, paths = parser.parse_args(), []
    enable_compilation_cache()
    print("| Seed | Types | ARI | Steps | Seconds | CPU seconds |\n" + "|---" * 6 + "|")
    for seed in range(options.seeds):
        (counts, types), began = (
            planted(seed, options.genes),
            (time.perf_counter(), time.process_time()),
        )
        settings = load_settings(options.preset, scaled_down(seed, options.coupling, options.round))
        fit = fit_arrays(counts, settings, devices=Devices.use(1))
        wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
        score, steps = (
            adjusted_rand_score(types, fit.assignment.category),
            fit.record.path[-1]["step"],
        )
        print(
            f"| {seed} | {len(fit.categories)} | {score:.3f} | {steps:,} | {wall:.0f} | {cpu:.0f} |"
        )
        sys.stdout.flush()
        paths.append(fit.record.path)
    if options.plot:
        plot(paths, options.plot)


if __name__ == "__main__":
    main()
