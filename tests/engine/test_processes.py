"""Real processes, killed and resumed. Pairs of them talk over 127.0.0.1 only."""

import shutil
import signal
import socket
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

from mmidax.engine import Devices, enable_compilation_cache, start_distributed
from mmidax.errors import InputError
from mmidax.run.saved import load_arrays

TOY = Path(__file__).with_name("toy.py")


@pytest.fixture(scope="module")
def unbroken(toy):
    return toy.fit(None, Devices.use(1))["params"]


@pytest.fixture
def launch(tmp_path, spawn):
    program = f"import runpy; runpy.run_path({str(TOY)!r}, run_name='__main__')"
    return partial(spawn, program, tmp_path)


def launch_pair(launch, *second_arguments, n_devices=1):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return (
        launch("--coordinator", address, "--index", "0", n_devices=n_devices),
        launch("--coordinator", address, "--index", "1", *second_arguments, n_devices=n_devices),
    )


@pytest.mark.parametrize(
    ("fault", "ended_by", "resumes_at"),
    [("kill-while-saving", signal.SIGKILL, 14), ("terminate", signal.SIGTERM, 21)],
)
def test_a_stopped_fit_resumes_bit_for_bit(
    toy, tmp_path, launch, unbroken, fault, ended_by, resumes_at
):
    launch("--fault", fault).ends_with(-ended_by)
    result = toy.fit(tmp_path / "checkpoints", Devices.use(1))
    assert result["first_step"] == resumes_at
    chex.assert_trees_all_equal(result["params"], unbroken)
    assert sorted(path.name.isdecimal() for path in tmp_path.glob("checkpoints/*")) == [True] * 2


def test_two_processes_match_one_through_a_kill_and_a_change_of_devices(
    toy, tmp_path, launch, unbroken
):
    leader, other = launch_pair(launch, "--fault", "kill")
    other.ends_with(-signal.SIGKILL)
    leader.kill()  # As a scheduler would.
    shutil.copytree(tmp_path / "checkpoints", tmp_path / "copy")

    for process in launch_pair(launch, n_devices=2):
        process.ends_with(0)
    assert [(tmp_path / f"gpus{index}").read_text() for index in (0, 1)] == ["0", "1"]
    results = [load_arrays(tmp_path / f"result{index}.npz") for index in (0, 1)]
    np.testing.assert_equal(*results)
    np.testing.assert_equal(results[1]["message"], {"data": toy.DATA})
    for result in (results[0], toy.fit(tmp_path / "copy", Devices.use(4))):
        assert result["first_step"] == 14
        chex.assert_trees_all_close(result["params"], unbroken, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:5000", None, 0), "all of"),
        ((None, 2, 0), "all of"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:5000", 2, 2), "from 0"),
    ],
)
def test_a_mistaken_launch_is_refused_before_connecting(monkeypatch, arguments, message):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("connected"))
    with pytest.raises(InputError, match=message):
        start_distributed(*arguments)


def test_a_port_that_is_taken_is_refused(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("connected"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(InputError, match=f"cannot listen at {address}"):
            start_distributed(address, 2, 0)


def test_several_processes_get_no_cache_of_their_own(monkeypatch):
    settings = {"jax_compilation_cache_dir": None}
    config = SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(jax, "config", config)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    enable_compilation_cache()
    assert settings == {"jax_compilation_cache_dir": None}


def test_the_compilation_cache_yields_to_the_users_choice(monkeypatch, tmp_path):
    settings = {"jax_compilation_cache_dir": None}
    monkeypatch.setattr(
        jax, "config", SimpleNamespace(values=settings, update=settings.__setitem__)
    )
    for home in ("first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
        enable_compilation_cache()
        assert Path(settings["jax_compilation_cache_dir"]).is_relative_to(tmp_path / "first")
