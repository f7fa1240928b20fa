"""The time from a small file to its types, against scanpy's Leiden, each in a new process."""

import subprocess
import sys
import time
from pathlib import Path

from harness import Results, arguments

CLOCKED = """
import time, anndata
{imports}
began = time.monotonic()
counts = anndata.read_h5ad({path!r})
{work}
print(time.monotonic() - began)
"""
FIT = "mmidax.fit(counts).predict(counts)"
CONTENDERS = {
    "mmidax, uncached": ("import mmidax.api", FIT),
    "mmidax": ("import mmidax.api; mmidax.engine.enable_compilation_cache()", FIT),
    "leiden": ("import baselines", "baselines.leiden(counts, 0)"),
}


def seconds(name: str, path: Path) -> dict[str, float]:
    imports, work = CONTENDERS[name]
    program, began = CLOCKED.format(imports=imports, path=str(path), work=work), time.monotonic()
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent)
    return {"seconds": float(printed.split()[-1]), "with imports": time.monotonic() - began}


def main() -> None:
    options, results = arguments(__doc__).parse_args(), Results()
    path = options.data.resolve() / "pbmc3k.h5ad"
    seconds("mmidax", path)  # Fills the cache.
    for _ in range(options.seeds):
        for name in CONTENDERS:
            results.add(method=name, **seconds(name, path))
    results.show("method")


if __name__ == "__main__":
    main()
