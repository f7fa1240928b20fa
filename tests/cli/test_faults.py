"""What goes wrong around a command: the disk, the files and the signals."""

import gc
import json
import re
import resource
import shutil
import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest

from mmidax.data import simulate
from mmidax.engine import checkpoints


@contextmanager
def room_for(n_bytes):
    """The system fails a write beyond this size of file, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "room"), [("predict {run} {data}", 50_000), ("simulate --cells 300", 500_000)]
)
def test_a_full_disk_keeps_the_earlier_file(tiny, mmidax, contents, tmp_path, command, room):
    (out := tmp_path / "out.h5ad").write_text("earlier")
    words = [word.format(run=tiny.run, data=tiny.data) for word in command.split()]
    with room_for(room):
        failed = mmidax(*words, "--out", out, "--overwrite")
    assert failed.status == 1 and "disk has room" in failed.err
    assert contents(tmp_path) == {"out.h5ad": b"earlier"}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_checkpoint_that_has_no_room_leaves_the_one_before(tmp_path):
    store = checkpoints.Checkpoints(tmp_path, "same")
    store.save(None, {}, {"round": 0})
    large = {"x": np.random.default_rng(0).random(50_000)}
    with room_for(100_000), pytest.raises(RuntimeError, match=r"\(File too large\).*--resume"):
        store.save(None, large, {"round": 1})
    assert checkpoints.Checkpoints(tmp_path, "same").latest()[1] == {"round": 0}
    store.save(None, large, {"round": 2})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_a_fit_that_diverges_names_the_step_and_keeps_its_checkpoint(tiny, mmidax, tmp_path):
    failed = mmidax(*tiny.fit, "--out", tmp_path, "--devices", 1, "--learning-rate", 1e9)
    assert failed.status == 1 and re.search(r"not finite (at|after) step \d+", failed.err)
    assert "Running on 1 CPU device." in failed.err
    assert any((tmp_path / "checkpoints").glob("[0-9]*/")) and not (tmp_path / "model").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def lose_a_gene(path):
    description = json.loads(path.read_text())
    description["modalities"]["rna"]["names"].pop()
    path.write_text(json.dumps(description))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("model/model.json", cut),
        ("model/model.json", lose_a_gene),
        ("model/arrays.npz", cut),
        ("model/arrays.npz", lambda path: np.savez(path, other=np.eye(2))),
        ("input.h5ad", cut),
    ],
)
def test_a_damaged_file_is_named(tiny, run, mmidax, name, spoil):
    data = shutil.copy(tiny.data, run / "input.h5ad")
    spoil(run / name)
    failed = mmidax("predict", run, data, "--out", run / "out.h5ad")
    assert failed.status == 1 and not (run / "out.h5ad").exists()
    assert "damaged" in failed.err and name.rpartition("/")[2] in failed.err


def stopped_while_collecting(*_, **__):
    def callback(*_):
        gc.callbacks.remove(callback)
        signal.raise_signal(signal.SIGTERM)

    gc.callbacks.append(callback)
    gc.collect(0)
    for _ in range(1000):
        time.sleep(0.01)


def stopped_while_loading(*_, **__):
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException as error:
        raise ImportError("initialization failed") from error


@pytest.mark.parametrize("work", [stopped_while_collecting, stopped_while_loading])
def test_a_signal_stops_the_command_wherever_it_lands(mmidax, monkeypatch, tmp_path, work):
    monkeypatch.setattr(simulate, "write_simulation", work)
    stopped = mmidax("simulate", "--out", tmp_path / "a.h5ad")
    assert stopped.status == 143 and "Stopped" in stopped.err
