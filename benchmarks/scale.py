"""Time, peak memory and accuracy of `mmidax fit` on simulated files sorted by type."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import anndata
from harness import Results, scores

from mmidax.data.simulate import write_simulation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for files of several GB")
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 1_000_000])
    options, results = parser.parse_args(), Results()
    for n_cells in options.cells:
        counts, run = options.folder / f"cells-{n_cells}.h5ad", options.folder / f"run-{n_cells}"
        if not counts.exists():
            write_simulation(counts, n_cells, 2000, 100, depth=1000, sort=True)
        began = time.monotonic()
        command = [sys.executable, "-m", "mmidax", "fit", counts, "--out", run, "--overwrite"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            sys.exit("The fit failed.")
        cost = {"minutes": (time.monotonic() - began) / 60, "peak GB": usage.ru_maxrss * 1024 / 1e9}
        obs = anndata.read_h5ad(run / "cells.h5ad").obs
        results.add(cells=n_cells, **scores(obs["cell_type"], obs["mmidax_type"]), **cost)
    results.show("cells")


if __name__ == "__main__":
    main()
