"""Compile the step for H100s without one, and estimate its speed. Nothing here is timed.

python benchmarks/step_estimate.py --target h100.txtpb

It needs jax-cuda12-plugin[with-cuda] at jax's version, and XLA's description of the GPU. The work
is counted in the GPU's own program. The rates below are assumptions.
"""

import argparse
import math
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))  # The checkout need not be installed.
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh
from matmul_floor import large_products
from step_workload import WORKLOADS, EngineStep, Workload, choose_workload, simulate_cells

from mmidax.batch import AXIS
from mmidax.engine import Devices, Trainer

PRODUCT_FLOPS = 150e12
"""A second, in TF32. The products are only about 100 wide, so this is 30% of the peak."""
MEMORY_BYTES = 2.3e12
KERNEL_SECONDS = 2e-6
LINK_BYTES, LINK_SECONDS = 200e9, 15e-6
"""Between the GPUs of one host: bytes a second, and the time of one small all-reduce."""

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*)", re.MULTILINE)
_KERNELS = ("fusion", "custom-call", "copy")


class Cost(NamedTuple):
    """One device's work in one step."""

    n_kernels: int
    kernel_bytes: int
    """The results of all kernels, and their operands."""
    n_all_reduces: int
    all_reduce_bytes: int
    n_waiting_loops: int
    """Loops of unknown length and branches, at which the host waits for the GPU."""


def array_bytes(shapes: str) -> int:
    """Of all the arrays in a type such as `(f32[2,5]{1,0}, pred[])`."""
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
    )


def count_work(program: str) -> Cost:
    """Of the body of the longest loop in an HLO program, which is one training step."""
    names = set(re.findall(r"body=%([\w.-]+)", program))
    blocks = [block for block in program.split("\n\n") if block.split()[:1]]
    body = max((block for block in blocks if block.split()[0][1:] in names), key=len)
    instructions = _INSTRUCTION.findall(body)
    # The scratch space of a library's product is a result in name only.
    sizes = {name: array_bytes(re.sub(r"s8\[\d+\]", "", shape)) for name, shape, *_ in instructions}
    kernels = [(name, rest) for name, _, kind, rest in instructions if kind in _KERNELS]
    summed = [
        sizes[name] for name, _, kind, _ in instructions if re.match("all-reduce($|-s)", kind)
    ]

    def touched(name: str, rest: str) -> int:
        operands = set(re.findall(r"%([\w.-]+)", rest.partition(")")[0]))
        return sizes[name] + sum(sizes[operand] for operand in operands)

    control = re.findall(r" (?:while|conditional)\(.*", program)
    return Cost(
        len(kernels),
        sum(touched(*kernel) for kernel in kernels),
        len(summed),
        sum(summed),
        sum("known_trip_count" not in line for line in control),
    )


def step_seconds(cost: Cost, product_flops: float, n_devices: int) -> float:
    """Nothing overlaps, and gradients go round a ring."""
    alone = product_flops / PRODUCT_FLOPS + cost.kernel_bytes / MEMORY_BYTES
    sent = 2 * (n_devices - 1) / n_devices * cost.all_reduce_bytes
    shared = cost.n_all_reduces * LINK_SECONDS + sent / LINK_BYTES
    return alone + cost.n_kernels * KERNEL_SECONDS + shared


def compile_step(workload: Workload, target: str, n_devices: int) -> Any:
    """A dispatch in which each device has the workload's batch."""
    gpus = get_topology_desc("gpus", "cuda", target_config=target, topology=f"1x1x{n_devices}")
    devices = Devices(Mesh(np.array(gpus.devices), (AXIS,)))
    step = EngineStep(workload, simulate_cells(workload), Devices.use(1))
    source = step.source(workload.batch * n_devices)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.everywhere),
        (*step.trainer.devices.replicate((step.state, step.inputs)), None, np.int32(1)),
    )
    return Trainer(step.algorithm.step, source, devices).dispatch.lower(*shapes).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--target", type=Path, required=True, help="XLA's GpuTargetConfigProto, as text")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--devices", nargs="+", type=int, default=[1, 8], help="on one host")
    add("--programs", type=Path, metavar="FOLDER", help="write each compiled program there")
    options = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # Reading it back needs a GPU.
    columns = "Step|Devices|Kernels|MB touched|All-reduces|Host waits|Temporary MB"
    columns += "|Estimated ms|Estimated cells/s"
    print(f"| {columns.replace('|', ' | ')} |\n" + "|---" * 9 + "|")
    for name in options.workloads:
        workload = choose_workload(*WORKLOADS[name])
        flops = sum(product.flops for product in large_products(workload))
        for n in options.devices:
            compiled = compile_step(workload, options.target.read_text(), n)
            if options.programs:
                options.programs.mkdir(parents=True, exist_ok=True)
                (options.programs / f"{name}-{n}.txt").write_text(compiled.as_text())
            cost = count_work(compiled.as_text())
            seconds = step_seconds(cost, flops, n)
            print(
                f"| {name} | {n} | {cost.n_kernels} | {cost.kernel_bytes / 1e6:,.0f} "
                f"| {cost.n_all_reduces} | {cost.n_waiting_loops} "
                f"| {compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f} "
                f"| {1e3 * seconds:.2f} | {round(n * workload.batch / seconds, -4):,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
