import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from matmul_floor import large_products
from step_estimate import Cost, all_reduce_sizes, step_seconds
from step_workload import EngineStep, choose_workload, simulate_cells

from mmidax.engine import Devices

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "throughput.py"
BARE_IMAGE = """
import os, runpy, sys
from importlib.machinery import PathFinder
missing, find = {"anndata", "pandas", "pydantic", "scanpy", "torch"}, PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name in missing else find(name, *args)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_benchmark_runs_on_a_bare_image_and_ends_with_json(tmp_path):
    options = "--batch 15 --genes 20 --devices 2 --recipe default --seconds 0.05 --json --profile ."
    command = [sys.executable, "-c", BARE_IMAGE, SCRIPT, *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert (results["batch"], results["devices"]) == (16, 2)
    assert results["torch_eager"] is results["torch_compile"] is None
    for name in ("mmidax", "matmul_floor"):
        turns = results["seconds_per_step"][name]
        assert results[name] == pytest.approx(16 * len(turns) / sum(turns))
    assert list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("shape", "cells", "genes", "n_products"),
    [("smartseq", 5000, 5032, 5), ("10x", 1000, 10000, 11)],
)
def test_the_floor_holds_every_large_product_of_the_shape(shape, cells, genes, n_products):
    flops = sum(product.flops for product in large_products(choose_workload(shape)))
    assert flops == 2 * n_products * (2 * cells * genes * 100)


@pytest.mark.parametrize(("recipe", "dtype"), [("paper", "bfloat16"), ("default", "float32")])
def test_the_step_lowers_for_gpus_and_tpus(recipe, dtype):
    workload = choose_workload("10x", recipe).resized(2048, 512, dtype)
    traced = EngineStep(workload, simulate_cells(workload), Devices.use(4)).trace()
    for platform in ("cuda", "tpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "all_reduce" in program
        assert not re.search("callback|all_gather", program)


def test_the_estimate_counts_what_is_summed_over_devices():
    program = """
      %a = (f32[2,5]{1,0}, /*index=1*/s32[]) all-reduce(%x, %y), replica_groups={{0}}
      %b = f32[7]{0} get-tuple-element(%all-reduce.1), index=0
      %c = f32[3]{0} all-reduce(%b)"""
    assert all_reduce_sizes(program) == [44, 12]
    cost = Cost(150e9, 0, 0, 0, n_collectives=10, collective_bytes=200_000_000)
    seconds = [step_seconds(cost, n) for n in (1, 2, 16)]
    assert seconds == pytest.approx([1e-3, 1e-3 + 15e-5 + 1e-3, 1e-3 + 5e-4 + 15 / 8 * 5e-3])
