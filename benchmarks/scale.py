"""Time, peak memory and accuracy of `mmidax fit` on simulated files sorted by type. For Linux."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from harness import Results, least_agreement, linear_r2, recovered, scores

from mmidax.data.simulate import write_simulation

SIMULATIONS = {
    "cells": {"n_types": 100, "depth": 1000, "sort": True},
    "atlas": {"n_types": 1000, "atlas": True},
    "transcriptome": {"n_types": 200, "atlas": True, "background": 26_000, "compress": True},
}
RARE = 100
AFTER_THE_FIT = ("Finding marker genes", "Drawing the report")
XLA_THREADS = ("tf_XLAEigen", "tf_XLAPjRtCpu")


def runs_compiled_code(pid: int) -> bool:
    """Whether one of XLA's threads is running. It runs the smallest programs on the caller's."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # It has just ended.
            name, _, rest = (thread / "stat").read_text().partition("(")[2].rpartition(") ")
            if name.startswith(XLA_THREADS) and rest.startswith("R"):
                return True
    return False


def timed_fit(counts: Path, run: Path, n_devices: int) -> tuple[pd.DataFrame, dict[str, float]]:
    """Each cell's results, and what they cost. The fit is a process of its own."""
    counted, script = run.with_suffix(".json"), Path(__file__).with_name("traffic.py")
    command = [sys.executable, script, counted, "fit", counts, "--out", run, "--overwrite"]
    began, compiled = time.monotonic(), []
    pid = subprocess.Popen(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": str(n_devices)}).pid
    while not (ended := os.wait4(pid, os.WNOHANG))[0]:
        compiled.append(runs_compiled_code(pid))
        time.sleep(0.1)
    seconds, (_, status, usage) = time.monotonic() - began, ended
    if status:
        sys.exit("The fit failed.")
    stages = json.loads((run / "summary.json").read_text())["stage_seconds"]
    print(stages)
    traffic = json.loads(counted.read_text())
    cells = anndata.read_h5ad(run / "cells.h5ad")
    return cells.obs, {
        "state R2": gradient_r2(cells),
        "minutes": seconds / 60,
        "without markers and report": (seconds - sum(map(stages.get, AFTER_THE_FIT))) / 60,
        "seconds outside compiled code": seconds * (1 - np.mean(compiled)),
        "programs": traffic["programs"],
        "seconds compiling": traffic["compile_seconds"],
        "waits": traffic["waits"],
        "arrays fetched": traffic["arrays_fetched"],
        "GB sent": traffic["bytes_sent"] / 1e9,
        "peak GB": usage.ru_maxrss * 1024 / 1e9,
    }


def gradient_r2(cells: anndata.AnnData) -> float:
    """Of a line from the state to the planted gradient, within each type of over 500 cells."""
    states, gradient = cells.obsm["X_mmidax_state"], cells.obs["gradient"].to_numpy()
    types = cells.obs.groupby("cell_type", observed=True).indices.values()
    return np.mean([linear_r2(states[rows], gradient[rows]) for rows in types if len(rows) > 500])


def accuracy(truth: pd.Series, found: pd.Series | np.ndarray) -> dict[str, float]:
    return scores(truth, found) | {
        "recovered": recovered(truth, found),
        "rare": int(truth.value_counts().between(1, RARE).sum()),
        "rare recovered": recovered(truth, found, RARE),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for files of several GB")
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--atlas", action="store_true", help="1,000 nested types in place of 100")
    parser.add_argument(
        "--transcriptome", action="store_true", help="200 nested types and 28,000 genes, under gzip"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the simulation")
    parser.add_argument("--leiden", action="store_true", help="also scanpy's, in memory")
    parser.add_argument("--devices", type=int, nargs="+", default=[1], help="virtual ones")
    options, results = parser.parse_args(), Results()
    for n_cells in options.cells:
        kind = "transcriptome" if options.transcriptome else "atlas" if options.atlas else "cells"
        name = f"{kind}-{n_cells}-{options.seed}"
        counts, partitions = options.folder / f"{name}.h5ad", []
        if not counts.exists():
            write_simulation(counts, n_cells, 2000, seed=options.seed, **SIMULATIONS[kind])
        for n_devices in options.devices:
            obs, cost = timed_fit(counts, options.folder / f"run-{name}-{n_devices}", n_devices)
            partitions.append(obs["mmidax_type"])
            row = accuracy(obs["cell_type"], partitions[-1]) | cost
            row["ARI between devices"] = least_agreement(partitions)
            results.add(method=f"mmidax on {n_devices}", cells=n_cells, **row)
        if options.leiden:
            import baselines

            began = time.monotonic()
            found = baselines.leiden_at_scale(anndata.read_h5ad(counts))
            cost = {"minutes": (time.monotonic() - began) / 60}
            results.add(method="leiden", cells=n_cells, **accuracy(obs["cell_type"], found), **cost)
    results.show("cells", "method")


if __name__ == "__main__":
    main()
