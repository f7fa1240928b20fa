"""Time the training step and a whole atlas fit on every device found, and print a table.

python benchmarks/accelerator.py

It needs only the JAX stack, NumPy, SciPy and scikit-learn. The cells are simulated, in memory.
"""

import argparse
import logging
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # The checkout need not be installed.

import jax
import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from step_workload import WORKLOADS, EngineStep, choose_workload, simulate_cells
from throughput import positive, seconds_of, turn_length
from traffic import counting

from mmidax.data.simulate import plan_simulation
from mmidax.engine import Devices, timing_stages
from mmidax.mmidas.recipe import fit_arrays

Rows = Iterator[tuple[str, str]]


def time_step(name: str, devices: Devices, seconds: float) -> Rows:
    """Every device gets the recipe's whole batch."""
    workload, timer = choose_workload(*WORKLOADS[name]), partial(seconds_of, time.perf_counter)
    batch = workload.batch * devices.count
    step = EngineStep(workload.resized(batch, None, "float32"), simulate_cells(workload), devices)
    first, length = timer(step, 1), turn_length(step, timer, seconds)
    length += -length % step.trainer.steps_per_dispatch
    taken = statistics.median(timer(step, length) for _ in range(3)) / length
    yield (
        f"Step, {name}, {batch:,} cells",
        f"{1e3 * taken:,.2f} ms; {batch / taken:,.0f} cells/s; {first:.0f} s for the first",
    )


def n_recovered(truth: np.ndarray, found: np.ndarray) -> int:
    """The planted types that some found type matches with an F1 of 0.8 or more."""
    table = contingency_matrix(truth, found, sparse=True).tocoo()
    planted, given = (np.asarray(table.sum(axis)).ravel() for axis in (1, 0))
    return int((2 * table.data >= 0.8 * (planted[table.row] + given[table.col])).sum())


def time_fit(n_cells: int, n_genes: int, n_types: int, devices: Devices) -> Rows:
    atlas = plan_simulation(n_cells, n_genes, n_types, atlas=True)
    counts, began = atlas.counts(), time.perf_counter()
    with timing_stages() as stages, counting() as traffic:
        fit = fit_arrays(counts, devices=devices)
    yield f"Fit of {n_cells:,} cells, {n_genes:,} genes", f"{time.perf_counter() - began:,.1f} s"
    yield from ((f"Of which: {stage}", f"{seconds:,.1f} s") for stage, seconds in stages.items())
    yield "Programs compiled", f"{traffic.programs}, in {traffic.compile_seconds:,.1f} s"
    yield "Waits for the device", f"{traffic.waits:,}, for {traffic.arrays_fetched:,} arrays"
    yield "Sent to the devices", f"{traffic.bytes_sent / 1e9:,.2f} GB"
    yield "On the host alone, apart from compiling", f"{traffic.host_seconds:,.1f} s"
    found = fit.assignment.category
    yield "Types found", f"{len(fit.categories):,}"
    yield "Planted types at an F1 of 0.8", f"{n_recovered(atlas.types, found):,} of {n_types:,}"
    yield "ARI", f"{adjusted_rand_score(atlas.types, found):.3f}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    yield "Peak host memory, with the simulation", f"{peak / 1e9:.1f} GB"
    if memory := jax.local_devices()[0].memory_stats():
        yield "Peak memory of a device", f"{memory['peak_bytes_in_use'] / 1e9:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", type=positive, default=1_000_000)
    add("--genes", type=positive, default=2000)
    add("--types", type=positive, default=1000)
    add("--steps", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="which to time")
    add("--seconds", type=float, default=2.0, help="the length of each of a step's three turns")
    options, devices = parser.parse_args(), Devices.use()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmidax").setLevel(logging.INFO)
    # The fit goes first, so that the peaks of memory are its own.
    rows = list(time_fit(options.cells, options.genes, options.types, devices))
    for name in options.steps:
        rows += time_step(name, devices, options.seconds)
    print(f"| Simulated cells, jax {jax.__version__} | {devices} |\n|---|---|")
    for measure, value in rows:
        print(f"| {measure} | {value} |")


if __name__ == "__main__":
    main()
