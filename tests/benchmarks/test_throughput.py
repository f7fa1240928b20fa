import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from accelerator import n_recovered
from matmul_floor import large_products
from step_estimate import Cost, count_work, step_seconds
from step_workload import EngineStep, choose_workload, simulate_cells

from mmidax.engine import Devices

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "throughput.py"
BARE_IMAGE = """
import os, runpy, sys
from importlib.machinery import PathFinder
missing, find = {"anndata", "pandas", "pydantic", "scanpy", "torch"}, PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name in missing else find(name, *args)
# Nor is mmidax installed there.
sys.path = [path for path in sys.path if not os.path.exists(f"{path}/mmidax/__init__.py")]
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


def test_the_default_floor_has_the_programmes_the_markers_and_the_output():
    workload = choose_workload("10x", "default")
    a, flops = workload.modality.architecture, sum(p.flops for p in large_products(workload))
    widths = 2 * a.programmes + 2 * 100 + 3 * (a.programmes + 100)
    assert flops == 2 * widths * (2 * workload.batch * workload.modality.n_features)


@pytest.mark.parametrize(("recipe", "dtype"), [("paper", "bfloat16"), ("default", "float32")])
def test_the_step_lowers_for_gpus_and_tpus(recipe, dtype):
    workload = choose_workload("10x", recipe).resized(2048, 512, dtype)
    traced = EngineStep(workload, simulate_cells(workload), Devices.use(4)).trace()
    for platform in ("cuda", "tpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "all_reduce" in program
        assert not re.search("callback|all_gather", program)
        assert program.count("stablehlo.while") == 1  # The steps, and no search for a cell.


def test_the_estimate_counts_one_turn_of_the_longest_loop():
    program = """HloModule m

%short (a: f32[]) -> f32[] {
  ROOT %b = f32[] fusion(%a), calls=%f
}

%step (x: f32[2,5]) -> f32[3] {
  %x = f32[2,5]{1,0} parameter(0)
  %mask = pred[8]{0} fusion(%x, %x), kind=kLoop, calls=%f
  %y = (bf16[3]{0}, s8[4096]{0}) custom-call(%mask), custom_call_target="gemm"
  %sum = (f32[2,5]{1,0}, /*index=1*/s32[]) all-reduce-start(%x, %y), replica_groups={{0,1}}
  ROOT %done = (f32[2,5]{1,0}, s32[]) all-reduce-done(%sum)
}

ENTRY %main () -> f32[] {
  %a = f32[] while(%c), body=%short
  %b = f32[] while(%c), body=%step, backend_config={"known_trip_count":{"n":"25"}}
}"""
    assert count_work(program) == Cost(2, (8 + 40) + (6 + 8), 1, 44, 1)
    cost = Cost(500, 2.3e9, n_all_reduces=10, all_reduce_bytes=200e6, n_waiting_loops=0)
    assert step_seconds(cost, 150e9, 2) == pytest.approx(3e-3 + 15e-5 + 1e-3)


def test_a_type_is_recovered_at_an_f1_of_four_fifths():
    # The F1 scores are 0.8, 6 / 7 and 2 / 3.
    assert n_recovered([0, 0, 0, 1, 1, 1, 2, 2], [5, 5, 7, 7, 7, 7, 8, 9]) == 2


def test_one_command_times_a_fit_and_the_step_on_a_bare_image(tmp_path):
    options = "--cells 600 --genes 200 --types 3 --steps default --seconds 0.01"
    command = [
        sys.executable,
        "-c",
        BARE_IMAGE,
        SCRIPT.with_name("accelerator.py"),
        *options.split(),
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for row in ("1 CPU device", "Fit of 600 cells", "Of which", " of 3 ", "default, 128 cells"):
        assert row in done.stdout
    assert 10 < int(re.search(r"Programs compiled \| (\d+)", done.stdout)[1]) <= 40
    assert 10 < int(re.search(r"Waits for the device \| (\d+)", done.stdout)[1]) < 500
