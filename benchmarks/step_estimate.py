"""Estimate the step's speed on 1 to 64 H100-class devices. Nothing here is timed.

python benchmarks/step_estimate.py --shape 10x

The work is counted in the step as compiled for this CPU. The rates below are assumptions.
"""

import argparse
import math
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))  # The checkout need not be installed.
os.environ["JAX_PLATFORMS"] = "cpu"

from matmul_floor import large_products
from step_workload import SHAPES, EngineStep, Workload, choose_workload, simulate_cells

from mmidax.engine import Devices

PRODUCT_FLOPS = 150e12
"""A second, in TF32. The products are only about 100 wide, so this is 30% of the peak."""
OTHER_FLOPS = 15e12
MEMORY_BYTES = 2.3e12
KERNEL_SECONDS = 2e-6
DEVICES_PER_HOST = 8
N_CELLS = 100e6


class Link(NamedTuple):
    bytes_per_second: float
    latency: float
    """Seconds for one small all-reduce."""


WITHIN_HOST, BETWEEN_HOSTS = Link(200e9, 15e-6), Link(40e9, 50e-6)


class Cost(NamedTuple):
    """One device's work in one step."""

    product_flops: float
    other_flops: float
    memory_bytes: float
    n_kernels: int
    n_collectives: int
    collective_bytes: int


def all_reduce_sizes(program: str) -> list[int]:
    """The bytes that each all-reduce of an HLO program sums. All of ours are of 32-bit numbers."""

    def size(result: str) -> int:
        shapes = re.findall(r"\[([\d,]*)\]", result)
        return sum(4 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)

    return [size(result) for result in re.findall(r" = (.*?) all-reduce\(", program)]


def count_work(workload: Workload) -> Cost:
    lowered = EngineStep(workload, simulate_cells(workload), Devices.use(1)).trace().lower()
    compiled = lowered.compile()
    program = compiled.as_text()
    products = sum(product.flops for product in large_products(workload))
    collectives = all_reduce_sizes(program)
    return Cost(
        products,
        lowered.cost_analysis()["flops"] - products,
        compiled.cost_analysis()["bytes accessed"],
        len(re.findall(r" (?:fusion|dot)\(", program)),
        len(collectives),
        sum(collectives),
    )


def step_seconds(cost: Cost, n_devices: int) -> float:
    """Each device keeps its own batch. Nothing overlaps, and gradients go round a ring."""
    alone = (
        cost.product_flops / PRODUCT_FLOPS
        + cost.other_flops / OTHER_FLOPS
        + cost.memory_bytes / MEMORY_BYTES
        + cost.n_kernels * KERNEL_SECONDS
    )
    if n_devices == 1:
        return alone
    link = WITHIN_HOST if n_devices <= DEVICES_PER_HOST else BETWEEN_HOSTS
    sent = 2 * (n_devices - 1) / n_devices * cost.collective_bytes
    return alone + cost.n_collectives * link.latency + sent / link.bytes_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="10x")
    workload = choose_workload(parser.parse_args().shape)
    cost = count_work(workload)
    print(f"Counted, for a step of {workload.batch:,} cells on one device:")
    for name, value in cost._asdict().items():
        print(f"  {name:18}{value:18,.0f}")
    print("An ESTIMATE for H100-class devices, not a measurement:")
    print(f"{'devices':>9}{'ms a step':>12}{'cells/s':>14}{'s for 100 million cells':>26}")
    for n_devices in (1, 2, 4, 8, 16, 32, 64):
        seconds = step_seconds(cost, n_devices)
        rate = n_devices * workload.batch / seconds
        print(f"{n_devices:9}{1e3 * seconds:12.1f}{round(rate, -4):14,.0f}{N_CELLS / rate:26.0f}")


if __name__ == "__main__":
    main()
