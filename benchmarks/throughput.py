"""Time the training step against PyTorch and against its large matrix products alone.

python benchmarks/throughput.py --shape smartseq --json

It needs only the JAX stack, and PyTorch for the baselines. docs/speed.md gives the method.
"""

import argparse
import ctypes
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # The checkout need not be installed.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import numpy as np
from matmul_floor import Run, fastest_products, large_products
from step_workload import SHAPES, EngineStep, Workload, choose_workload, simulate_cells

from mmidax.data import survey
from mmidax.data.stream import ShuffledRows
from mmidax.engine import Devices
from mmidax.errors import InputError

CONTENDERS = ("mmidax", "torch_eager", "torch_compile", "matmul_floor")
Timer = Callable[[Run, int], float]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="smartseq")
    add("--recipe", choices=("paper", "default"), default="paper")
    add("--devices", type=positive, default=1, help="for mmidax; the other contenders use one")
    add("--batch", type=positive, help="cells a step over all devices, in place of the recipe's")
    add("--genes", type=positive, help="in place of the recipe's")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the products")
    add("--skip", nargs="+", choices=CONTENDERS[1:], default=[], help="contenders to leave out")
    add("--rounds", type=positive, default=2, help="turns that each contender gets")
    add("--seconds", type=float, default=4.0, help="the length of a turn")
    add("--cpu-time", action="store_true", help="count this process's CPU time, not the wall's")
    add("--profile", type=Path, metavar="FOLDER", help="write a trace of a few steps there")
    add("--json", action="store_true", help="end with the results as one line of JSON")
    return parser


def seconds_of(clock: Callable[[], float], run: Run, n_steps: int) -> float:
    start = clock()
    run(n_steps)
    return clock() - start


def peak_memory(compiled: jax.stages.Compiled) -> int:
    """Bytes on one device: as its allocator saw them or, on a CPU, as XLA planned them."""
    if seen := jax.local_devices()[0].memory_stats():
        return seen["peak_bytes_in_use"]
    plan: Any = compiled.memory_analysis()
    kept = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return kept + plan.temp_size_in_bytes


def torch_contenders(workload: Workload, cells: np.ndarray, skip: list[str]) -> dict[str, Run]:
    wanted = [name for name in ("torch_eager", "torch_compile") if name not in skip]
    if not wanted:
        return {}
    if not workload.is_paper:
        print("PyTorch is left out: the baseline is of the paper's recipe only.")
        return {}
    if not find_spec("torch"):
        print("PyTorch is left out: it is not installed (pip install torch==2.13.0).")
        return {}
    from torch_baseline import DEVICE, TorchStep

    print(f"PyTorch runs on: {DEVICE}")
    return {name: TorchStep(workload, cells, name == "torch_compile") for name in wanted}


def take_turns(
    contenders: dict[str, Run], lengths: dict[str, int], timer: Timer, rounds: int
) -> dict[str, list[float]]:
    """Seconds a step in each round. Turns alternate, so that a busy spell slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(timer(run, lengths[name]) / lengths[name])
    return times


def turns_keeping_memory(
    contenders: dict[str, Run], lengths: dict[str, int], timer: Timer, rounds: int
) -> dict[str, list[float]]:
    """PyTorch again, with glibc keeping freed memory. That cannot be undone, so it comes last."""
    if platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu":
        return {}
    baselines = {name: run for name, run in contenders.items() if name.startswith("torch")}
    for run in baselines.values():
        for option, value in {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
            ctypes.CDLL(None).mallopt(option, value)
        run(2)  # Lets the heap grow.
    times = take_turns(baselines, lengths, timer, rounds)
    return {f"{name}_kept": turns for name, turns in times.items()}


def turn_length(run: Run, timer: Timer, seconds: float) -> int:
    """The steps that take about that long, once `run` is warm."""
    n_steps = 1
    run(n_steps)
    while (taken := timer(run, n_steps)) < seconds / 10:
        n_steps *= 4
    return max(1, round(n_steps * seconds / taken))


def loader_rate(cells: np.ndarray, batch: int, timer: Timer) -> float:
    """Cells a second from the compact copy of the counts to shuffled batches."""
    stream = ShuffledRows({"rna": survey.measure(cells, "real")}, np.ones(len(cells), bool), 0)
    n_steps = 3 * len(cells) // batch

    def read(n_steps: int) -> None:
        for step in range(n_steps):
            stream.read(step * batch, batch)

    return n_steps * batch / timer(read, n_steps)


def measure(workload: Workload, devices: Devices, options: argparse.Namespace) -> dict[str, Any]:
    clock = time.process_time if options.cpu_time else time.perf_counter
    timer, cells = partial(seconds_of, clock), simulate_cells(workload)
    ours = EngineStep(workload, cells, devices)
    start = clock()
    compiled = ours.trace().lower().compile()
    compile_seconds = {"mmidax": clock() - start}
    ours(1)
    memory = peak_memory(compiled)
    contenders: dict[str, Run] = {"mmidax": ours}
    for name, run in torch_contenders(workload, cells, options.skip).items():
        contenders[name] = run
        if name == "torch_compile":
            compile_seconds[name] = timer(run, 1)
    if "matmul_floor" not in options.skip:
        contenders["matmul_floor"] = fastest_products(workload, timer)
    lengths = {name: turn_length(run, timer, options.seconds) for name, run in contenders.items()}
    # As in a fit, the engine runs whole dispatches: it allocates its working memory once for each.
    lengths["mmidax"] += -lengths["mmidax"] % ours.trainer.steps_per_dispatch
    times = take_turns(contenders, lengths, timer, options.rounds)
    if options.profile:
        with jax.profiler.trace(options.profile, create_perfetto_trace=True):
            ours(5)
    loader = loader_rate(cells, workload.batch, timer)
    times |= turns_keeping_memory(contenders, lengths, timer, options.rounds)
    rates = {name: workload.batch / statistics.median(turns) for name, turns in times.items()}
    return (
        dict.fromkeys(CONTENDERS)
        | rates
        | {
            "loader": loader,
            "seconds_per_step": times,
            "compile_seconds": compile_seconds,
            "peak_device_bytes": memory,
            "product_flops": sum(product.flops for product in large_products(workload)),
        }
    )


def show(results: dict[str, Any]) -> None:
    print(f"{'':20}{'cells/s':>12}{'ms a step':>22}{'mmidax over it':>16}")
    for name, turns in results["seconds_per_step"].items():
        span = f"{1e3 * min(turns):.1f} to {1e3 * max(turns):.1f}"
        print(f"{name:20}{results[name]:12,.0f}{span:>22}{results['mmidax'] / results[name]:16.2f}")
    print(f"{'loader':20}{results['loader']:12,.0f}")
    for name, seconds in results["compile_seconds"].items():
        print(f"{name} compiles in {seconds:.1f} s")
    print(f"mmidax peaks at {results['peak_device_bytes'] / 1e6:,.0f} MB on a device")


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    try:
        devices = Devices.use(options.devices)
    except InputError as error:
        parser.error(str(error))
    workload = choose_workload(options.shape, options.recipe)
    batch = devices.round_batch(options.batch or workload.batch)
    workload = workload.resized(batch, options.genes, options.dtype)
    setting = {
        "shape": options.shape,
        "recipe": options.recipe,
        "batch": batch,
        "genes": workload.modality.n_features,
        "dtype": options.dtype,
        "devices": devices.count,
        "device_kind": jax.local_devices()[0].device_kind,
        "clock": "cpu" if options.cpu_time else "wall",
        "jax": jax.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in setting.items()), flush=True)
    results = measure(workload, devices, options)
    show(results)
    if options.json:
        print(json.dumps(results | setting))


if __name__ == "__main__":
    main()
