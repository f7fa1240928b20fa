import gc
import multiprocessing
import os
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

# Set before JAX starts, so that tests can compare one device with four.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "Agg")
# Each worker has one core, on which more threads would only wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
FLAGS = "--xla_backend_optimization_level=1 --xla_cpu_multi_thread_eigen=false"
if version("jaxlib").startswith("0.10."):  # Its older code generator compiles in half the time.
    FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", FLAGS)
# Compiled programs are kept between runs. Subprocesses inherit this.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmidax" / "tests"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

SLOW_FIRST = ["test_docs.py", "cli", "mmidas", "benchmarks", "confidence", "report", "inclust"]
SHARE_THEIR_FITS = {"cli", "inclust", "report"}

SLOW_IMPORTS = ["mmidax.api", "mmidax.report.results", "orbax.checkpoint", "pydantic"]
IN_A_CHILD = """
import atexit, os, sys, jax
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
os.dup2(os.open(stderr, os.O_WRONLY), 2)
jax.config.update("jax_num_cpu_devices", n_devices)
sys.argv = argv
try:
    exec(program, {"__name__": "__main__"})
finally:
    atexit._run_exitfuncs()  # As at the end of any program. JAX takes leave of the others there.
"""


def pytest_collection_finish():
    """Or every full collection goes through all that was imported and traced."""
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 1000)


def pytest_generate_tests(metafunc):
    """`seeds(n)` gives a test n seeds. All but those that run `always` are for `make sweep`."""
    if mark := metafunc.definition.get_closest_marker("seeds"):
        always, xfails = mark.kwargs.get("always", [0]), mark.kwargs.get("xfails", {})

        def marks(seed):
            if seed in xfails:
                return pytest.mark.xfail(reason=xfails[seed], strict=True)
            return () if seed in always else pytest.mark.sweep

        metafunc.parametrize("seed", [pytest.param(i, marks=marks(i)) for i in range(*mark.args)])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes all the tests that share a fit, and the short ones fill the end."""

    def folder(item):
        return item.path.relative_to(Path(__file__).parent).parts[0]

    for item in items:
        group = folder(item) if folder(item) in SHARE_THEIR_FITS else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: [*SLOW_FIRST, folder(item)].index(folder(item)))


@pytest.fixture(scope="session", autouse=True)
def one_device_unless_asked():
    """Four devices on one core take several times as long, and compile programs of their own."""
    import jax

    from mmidax.engine import Devices
    from mmidax.engine.local import using_devices

    use = Devices.use
    with pytest.MonkeyPatch.context() as patch, using_devices(jax.devices()[:1]):
        patch.setattr(Devices, "use", lambda n=None: use(1 if n is None else n))
        yield use


@pytest.fixture(scope="session")
def shared():
    """A folder of real data and reference numbers beside the checkout, where there is one."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no ../shared folder")
    return folder


@pytest.fixture
def spawn(tmp_path_factory):
    """Runs a Python program in a new process, forked from one that has done the slow imports."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(SLOW_IMPORTS)

    def start(program, *arguments, n_devices=1):
        (stderr := tmp_path_factory.mktemp("process") / "stderr").touch()
        names = {"program": program, "argv": ["program", *map(str, arguments)]}
        names |= {"stderr": stderr, "n_devices": n_devices}
        started.append(process := context.Process(target=exec, args=(IN_A_CHILD, names)))
        process.start()

        def ends_with(status):
            """Waits for that exit status, and gives what the process wrote to stderr."""
            process.join(600)
            assert process.exitcode == status, stderr.read_text()
            return stderr.read_text()

        def kill():
            process.kill()
            process.join()
            return stderr.read_text()

        return SimpleNamespace(ends_with=ends_with, kill=kill)

    yield start
    for process in started:
        process.kill()
        process.join()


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
