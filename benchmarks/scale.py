"""Time, peak memory and accuracy of `mmidax fit` on simulated files sorted by type."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import anndata
from harness import Results, recovered, scores

from mmidax.data.simulate import write_simulation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for files of several GB")
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--atlas", action="store_true", help="1,000 nested types in place of 100")
    parser.add_argument("--leiden", action="store_true", help="also scanpy's, in memory")
    options, results = parser.parse_args(), Results()
    for n_cells in options.cells:
        name = f"{'atlas' if options.atlas else 'cells'}-{n_cells}"
        counts, run = options.folder / f"{name}.h5ad", options.folder / f"run-{name}"
        if options.atlas and not counts.exists():
            write_simulation(counts, n_cells, 2000, 1000, atlas=True)
        elif not counts.exists():
            write_simulation(counts, n_cells, 2000, 100, depth=1000, sort=True)
        began = time.monotonic()
        command = [sys.executable, "-m", "mmidax", "fit", counts, "--out", run, "--overwrite"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            sys.exit("The fit failed.")
        cost = {"minutes": (time.monotonic() - began) / 60, "peak GB": usage.ru_maxrss * 1024 / 1e9}
        obs = anndata.read_h5ad(run / "cells.h5ad").obs
        cost["CPU minutes"] = (usage.ru_utime + usage.ru_stime) / 60
        rows = {"mmidax": (obs["mmidax_type"], cost)}
        print(json.loads((run / "summary.json").read_text())["stage_seconds"])
        if options.leiden:
            import baselines

            began = time.monotonic()
            found = baselines.leiden(anndata.read_h5ad(counts), 0)
            rows["leiden"] = found, {"minutes": (time.monotonic() - began) / 60}
        for method, (found, cost) in rows.items():
            row = scores(obs["cell_type"], found) | {
                "recovered": recovered(obs["cell_type"], found)
            }
            results.add(method=method, cells=n_cells, **row, **cost)
    results.show("cells", "method")


if __name__ == "__main__":
    main()
