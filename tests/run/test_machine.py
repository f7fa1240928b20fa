"""Where a fit runs, and where it may write."""

import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from mmidax.cli import main
from mmidax.data.write import replacing
from mmidax.engine import Checkpoints, Devices
from mmidax.errors import InputError
from mmidax.run import console, memory


@pytest.mark.parametrize(
    "command", ["fit a.h5ad --out gs://bucket/run", "simulate --out s3://bucket/a.h5ad"]
)
def test_a_url_is_not_taken_for_a_local_folder(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    url = command.split()[-1]
    assert main(command.split()) == 1
    assert f"Cannot write to the URL {url}." in capsys.readouterr().err
    with pytest.raises(InputError, match="URL"):
        Checkpoints(url, "")
    with pytest.raises(InputError, match="URL"), replacing(url):
        pass
    assert not list(tmp_path.iterdir())


def test_jaxs_reason_for_using_the_cpu_is_shown_and_no_other_librarys_log(capsys):
    with console.logging_to_stderr():
        logging.getLogger("jax._src.xla_bridge").warning("Falling back to cpu.")
        logging.getLogger("absl").warning("Chatter.")
    assert capsys.readouterr().err == "Warning: Falling back to cpu.\n"


def test_a_fit_takes_every_device_by_default(one_device_unless_asked):
    assert one_device_unless_asked().count == jax.device_count()


def test_devices_say_what_they_are():
    gpu = SimpleNamespace(platform="gpu", device_kind="NVIDIA L4")
    assert str(Devices(SimpleNamespace(size=1, devices=np.array([gpu])))) == (
        "1 GPU device (NVIDIA L4)"
    )
    assert str(Devices.use(2)) == "2 CPU devices"


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step", {"job/memory.max": "1000000000", "job/step/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/unseen", {"memory/memory.limit_in_bytes": "1000000000"}),
    ],
)
def test_a_control_groups_memory_limit_counts(listing, files, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory._cgroup_limits, "__defaults__", (tmp_path,))
    memory.refuse_beyond_memory({"the batch": 0.9e9})
    with pytest.raises(InputError, match=r"there are 1\.0 GB"):
        memory.refuse_beyond_memory({"the batch": 1.1e9})
