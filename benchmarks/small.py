"""The time from a small file to its types, against scanpy's Leiden, each in a new process."""

import json
import subprocess
import sys
import time
from pathlib import Path

from harness import Results, arguments

CLOCKED = """
import json, time, anndata
{imports}
began = time.monotonic()
counts = anndata.read_h5ad({path!r})
{work}
print(json.dumps({{"seconds": time.monotonic() - began, "programs": len(programs) or None}}))
"""
COUNTING = """
import jax, mmidax.api
programs = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and programs.append(event)
)
"""
FIT = "mmidax.fit(counts).predict(counts)"
CONTENDERS = {
    "mmidax, uncached": (COUNTING, FIT),
    "mmidax": (COUNTING + "mmidax.engine.enable_compilation_cache()", FIT),
    "leiden": ("import baselines; programs = []", "baselines.leiden(counts, 0)"),
}


def seconds(name: str, path: Path) -> dict[str, float]:
    """Without and with the imports, and the programs that were compiled or read from the cache."""
    imports, work = CONTENDERS[name]
    program, began = CLOCKED.format(imports=imports, path=str(path), work=work), time.monotonic()
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent)
    return json.loads(printed.splitlines()[-1]) | {"whole process": time.monotonic() - began}


def main() -> None:
    options, results = arguments(__doc__).parse_args(), Results()
    path = options.data.resolve() / "pbmc3k.h5ad"
    for name in ("mmidax", "leiden"):  # Fills the caches of JAX and Numba.
        seconds(name, path)
    for _ in range(options.seeds):
        for name in CONTENDERS:
            results.add(method=name, **seconds(name, path))
    results.show("method")
    times = results.means("method")[["seconds", "whole process"]]
    print("Times as long as Leiden", (times / times.loc["leiden"]).round(1), sep="\n")


if __name__ == "__main__":
    main()
