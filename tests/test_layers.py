"""Imports go only downward, never in a circle, and the lower layers need no AnnData."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"errors", "batch", "signals", "threads"},
    {"nn"},
    {"data"},
    {"engine"},
    {"preprocess"},
    {"cluster", "confidence"},
    {"run"},
    {"mmidas", "inclust"},
    {"analysis"},
    {"pl"},
    {"report"},
    {"api"},
    {"cli"},
    {"__main__"},
]
"""From the bottom up. Those on one level may not import each other."""

FACADES = {"mmidax", "mmidax.inclust"}
"""They only gather the public names, each imported on first use."""

BARE_PACKAGES = {"nn", "engine", "preprocess", "cluster", "confidence"}
BARE_MODULES = {"objective", "algorithm", "recipe"}
NOT_ON_A_BARE_IMAGE = ["anndata", "cyclopts", "h5py", "matplotlib", "mudata", "numba", "pandas"]
NOT_ON_A_BARE_IMAGE += ["pydantic", "scanpy", "zarr"]

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mmidax").rglob("*.py")
}


def imported_by(module):
    """The package's modules that are imported anywhere in this one, even inside a function."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {member if member in FILES else node.module for member in members}
    return found & FILES.keys()


IMPORTS = {module: imported_by(module) for module in FILES.keys() - FACADES}


def package(module):
    """A facade hands out names from as high as `api`."""
    return "api" if module in FACADES else module.split(".")[1]


def test_imports_go_only_downward():
    level = {name: height for height, names in enumerate(LAYERS) for name in names}
    assert {package(module) for module in FILES} == level.keys()
    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if package(other) != package(module) and level[package(other)] >= level[package(module)]
    ]
    assert not upward


def test_no_imports_form_a_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) >= IMPORTS.keys()  # Or a CycleError.


def test_the_lower_layers_and_the_fits_on_arrays_import_on_a_bare_image():
    bare = [m for m in IMPORTS if package(m) in BARE_PACKAGES or m.split(".")[-1] in BARE_MODULES]
    assert {"mmidax.mmidas.recipe", "mmidax.inclust.recipe", "mmidax.cluster.kmeans"} < set(bare)
    hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_ON_A_BARE_IMAGE}))"
    subprocess.run([sys.executable, "-c", f"{hide}; import {', '.join(bare)}"], check=True)
