import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest

# Set before JAX starts, so that tests can compare one device with four.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_configure(config):
    """Share compiled programs among workers and subprocesses, which inherit the environment."""
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.mkdtemp(prefix="mmidax-jax-")
    config.add_cleanup(partial(shutil.rmtree, folder, ignore_errors=True))
    cache = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0.1}
    os.environ.update({name.upper(): str(value) for name, value in cache.items()})

    import jax  # Another conftest may have imported it before the environment was set.

    for name, value in cache.items():
        jax.config.update(name, value)


@pytest.fixture(scope="session")
def shared():
    """A folder of real data and reference numbers beside the checkout, where there is one."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no ../shared folder")
    return folder
