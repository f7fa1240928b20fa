import os
from importlib.metadata import version
from pathlib import Path

import pytest

# Set before JAX starts, so that tests can compare one device with four.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "Agg")
# Two workers already fill two cores, and idle threads of BLAS would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
if version("jaxlib").startswith("0.10."):  # Its older code generator compiles in half the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_configure(config):
    """Keep compiled programs between runs. Workers and subprocesses inherit the environment."""
    if hasattr(config, "workerinput"):
        return
    folder = config.rootpath / ".pytest_cache" / "jax"
    cache = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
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


@pytest.fixture
def as_accelerator(monkeypatch):
    """Gives a CPU device that many bytes, so that it takes many items at once, as a GPU does.

    With several such devices or threads, JAX's batched LAPACK calls would wait for each other.
    """

    import jax

    def pretend(n_bytes):
        monkeypatch.setattr(jax.Device, "memory_stats", lambda _: {"bytes_limit": n_bytes})
        monkeypatch.setattr("mmidax.threads.thread_count", lambda: 1)

    return pretend
