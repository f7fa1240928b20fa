"""Time inClust's step against eager PyTorch and its matrix products, or measure a streamed fit.

python benchmarks/inclust_step.py [--recipe paper]
python benchmarks/inclust_step.py --stream cells.h5ad --out RUN
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import anndata
import h5py
import jax
import numpy as np
import optax
import pandas as pd
from matmul_floor import Product, Run, fastest_of
from throughput import seconds_of, take_turns, turn_length, turns_keeping_memory

from mmidax.batch import AXIS
from mmidax.engine import Devices, Trainer, step
from mmidax.engine.batches import SampleSource
from mmidax.inclust.algorithm import Algorithm
from mmidax.inclust.network import Sizes, build_objective
from mmidax.inclust.objective import Context, Objective, Weights
from mmidax.inclust.settings import Settings, load_settings
from mmidax.inclust.training_set import step_inputs
from mmidax.nn.normalise import Normaliser

N_CELLS, N_CLUSTERS, N_BATCHES = 4096, 15, 3


class Sample(NamedTuple):
    values: np.ndarray
    covariates: np.ndarray
    auxiliary: np.ndarray
    labels: np.ndarray


def simulate_sample(n_genes: int) -> Sample:
    """Logs with a fifth of them non-zero, and a label on half of the cells."""
    rng, rows = np.random.default_rng(0), np.arange(N_CELLS)
    shape = N_CELLS, n_genes
    values = np.log1p(rng.geometric(0.3, shape) * (rng.random(shape) < 0.2)).astype("f4")
    covariates = np.eye(N_BATCHES, dtype="f4")[rows % N_BATCHES]
    labels = np.where(rows % 2, rng.integers(N_CLUSTERS, size=N_CELLS), -1)
    return Sample(values, covariates, values[:, :0], labels)


def workload(settings: Settings, sample: Sample) -> tuple[Objective, Context]:
    sizes = Sizes(sample.values.shape[1], N_CLUSTERS, N_CLUSTERS, N_BATCHES, 0, False)
    context = Context(
        Weights(settings.loss.reconstruction, settings.loss.kl, 0.0, settings.loss.labels)
    )
    if not settings.as_published:
        scaler = Normaliser(sample.values.mean(0), np.full(sizes.features, 0.6, "f4"))
        context = context._replace(normaliser=scaler, encoder=scaler, depth=0.3)
    return build_objective(settings, "log", sizes), context


class EngineStep:
    """Trains through `Trainer`, on batches drawn from the sample on the device."""

    def __init__(self, settings: Settings, sample: Sample) -> None:
        (model, context), devices = workload(settings, sample), Devices.use(1)
        adam = optax.adam(settings.training.learning_rate)
        algorithm = Algorithm(model, adam, context, axis_name=AXIS)
        self.state = step.Run(algorithm.init(jax.random.key(0)), 0, jax.random.key(1))
        self.inputs = devices.replicate(step_inputs(*sample, balance=0))
        self.trainer = Trainer(
            algorithm.step,
            SampleSource(settings.training.batch_size, with_neighbours=False),
            devices,
        )

    def __call__(self, n_steps: int) -> None:
        self.state, _ = self.trainer.run(self.state, self.inputs, n_steps)
        jax.block_until_ready(self.state)


def large_products(settings: Settings) -> list[Product]:
    """The first layer and the output, forward and backward. The input needs no gradient."""
    cells, genes, hidden = (
        settings.training.batch_size,
        settings.n_genes,
        settings.architecture.hidden,
    )
    forward = [Product(2, cells, genes, hidden), Product(1, cells, hidden, genes)]
    return [*forward, Product(2, genes, cells, hidden, True)]


def time_steps(options: argparse.Namespace) -> None:
    preset = "paper-inclust" if options.recipe == "paper" else None
    settings = load_settings(preset)
    sample = simulate_sample(settings.n_genes)
    timer = partial(seconds_of, time.process_time if options.cpu_time else time.perf_counter)
    contenders: dict[str, Run] = {"mmidax": (ours := EngineStep(settings, sample))}
    if find_spec("torch"):
        from inclust_torch import TorchStep

        contenders["torch_eager"] = TorchStep(settings, *workload(settings, sample), sample)
    else:
        print("PyTorch is left out: it is not installed (pip install torch==2.13.0).")
    contenders["matmul_floor"] = fastest_of(large_products(settings), "float32", timer)
    lengths = {name: turn_length(run, timer, options.seconds) for name, run in contenders.items()}
    lengths["mmidax"] += -lengths["mmidax"] % ours.trainer.steps_per_dispatch
    times = take_turns(contenders, lengths, timer, options.rounds)
    times |= turns_keeping_memory(contenders, lengths, timer, options.rounds)
    medians = {name: statistics.median(turns) for name, turns in times.items()}
    print(f"{options.recipe}: {settings.training.batch_size} cells by {settings.n_genes} genes")
    for name, seconds in medians.items():
        ratio = seconds / medians["mmidax"]
        print(f"{name:20}{1e3 * seconds:8.2f} ms a step; mmidax's speed over it {ratio:.2f}")


def measure_stream(path: Path, out: Path) -> None:
    """Label a hundredth of a file from `mmidax simulate`, and transfer that to the rest."""
    with h5py.File(path) as file:
        truth = anndata.io.read_elem(file["obs"])["cell_type"].astype(str)
    given = np.random.default_rng(0).random(len(truth)) < 0.01
    out.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"given": truth.where(given, "unknown")}).to_csv(
        out / "given.csv", index_label="cell"
    )
    command = [sys.executable, "-m", "mmidax", "inclust", path, "--out", out, "--overwrite"]
    began = time.monotonic()
    fit = subprocess.Popen([*command, "--obs", out / "given.csv", "--label-key", "given"])
    _, status, usage = os.wait4(fit.pid, 0)
    if status:
        sys.exit("The fit failed.")
    minutes, peak = (time.monotonic() - began) / 60, usage.ru_maxrss * 1024 / 1e9
    found = anndata.read_h5ad(out / "cells.h5ad").obs["inclust_type"].astype(str)
    print(
        f"{len(truth):,} cells in {path.stat().st_size / 1e9:.1f} GB: {minutes:.1f} minutes, ",
        end="",
    )
    print(f"peak {peak:.2f} GB, accuracy {(found == truth)[~given].mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--recipe", choices=("default", "paper"), default="default")
    add("--rounds", type=int, default=3, help="turns that each contender gets")
    add("--seconds", type=float, default=4.0, help="the length of a turn")
    add("--cpu-time", action="store_true", help="count this process's CPU time, not the wall's")
    add("--stream", type=Path, metavar="FILE", help="fit this file from mmidax simulate instead")
    add("--out", type=Path, metavar="RUN", help="the run folder for --stream")
    options = parser.parse_args()
    if (options.stream is None) != (options.out is None):
        parser.error("--stream and --out go together")
    if options.stream:
        measure_stream(options.stream, options.out)
    else:
        time_steps(options)


if __name__ == "__main__":
    main()
