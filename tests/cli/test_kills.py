"""Real fits, killed and resumed. Pairs of processes talk over 127.0.0.1 only."""

import json
import signal
import socket

import anndata
import pytest
from sklearn.metrics import adjusted_rand_score

DIES_WHILE_REFINING = """
import os, signal, sys
from mmidax.cli import main
from mmidax.engine import checkpoints

save = checkpoints.Checkpoints.save

def save_and_die(self, state, extras, record):
    save(self, state, extras, record)
    if record.get("stage") == "refining" and DIES:
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints.SECONDS_BETWEEN_SAVES = 0
checkpoints.Checkpoints.save = save_and_die
sys.exit(main())
"""


@pytest.fixture
def launch(tiny, spawn):
    def launch(*arguments, dies=False):
        return spawn(f"DIES = {dies}{DIES_WHILE_REFINING}", *tiny.fit, *arguments, n_devices=4)

    return launch


def launch_pair(launch, *arguments, second_dies=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = [*arguments, "--distributed", "--coordinator", address, "--processes", 2]
    common += ["--devices", 2, "--process-index"]
    return launch(*common, 0), launch(*common, 1, dies=second_dies)


def test_a_killed_overwrite_keeps_the_old_run_and_resumes_exactly(
    tiny, run, launch, mmidax, contents
):
    (run / "cells.csv").write_text("from the earlier run")
    earlier = contents(run)
    launch("--out", run, "--overwrite", "--devices", 1, dies=True).ends_with(-signal.SIGKILL)
    assert contents(run).items() >= earlier.items()

    resumed = mmidax(*tiny.fit, "--out", run, "--resume", "--devices", 1)
    assert resumed.status == 0 and "Refining" in resumed.err and "Training" not in resumed.err
    assert not (run / "checkpoints").exists()
    for name in ("cells.csv", "markers.csv"):
        assert (run / name).read_bytes() == (tiny.run / name).read_bytes()


def test_two_processes_are_killed_and_resumed_as_one(tiny, launch, mmidax, tmp_path):
    leader, other = launch_pair(launch, "--out", tmp_path, "--resume", second_dies=True)
    assert "Read 450 cells" not in other.ends_with(-signal.SIGKILL)
    assert "Refining" in leader.kill()  # As a scheduler would.

    resumed = mmidax(*tiny.fit, "--out", tmp_path, "--resume", "--devices", 1)
    assert resumed.status == 0 and "Training" not in resumed.err
    assert json.loads((tmp_path / "summary.json").read_text())["n_cells"] == 450
    types = anndata.read_h5ad(tmp_path / "cells.h5ad").obs["mmidax_type"]
    assert adjusted_rand_score(types, tiny.cells.obs["mmidax_type"]) >= 0.98


def test_a_refusal_ends_every_process_with_one_message(run, launch):
    leader, other = (process.ends_with(1) for process in launch_pair(launch, "--out", run))
    assert "--overwrite" in leader and "Traceback" not in leader
    assert "Error" not in other
