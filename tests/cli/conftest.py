import shutil
from types import SimpleNamespace

import anndata
import pytest

from mmidax.cli import main

# The sample is smaller than the file, so that refining streams.
TINY = """
[training]
coupling = 50
refining = 120
batch_size = 64
sample_size = 300
"""


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """One finished run. `fit` is its command, less --out and --devices."""
    folder = tmp_path_factory.mktemp("tiny")
    data, config, run = folder / "counts.h5ad", folder / "tiny.toml", folder / "run"
    config.write_text(TINY)
    size = ["--cells", "7000", "--genes", "400", "--types", "3"]
    assert main(["simulate", "--out", str(data), *size]) == 0
    planted = anndata.read_h5ad(data)  # Types of one size, so that none is too rare to find.
    planted = planted[planted.obs.groupby("cell_type", observed=True).cumcount() < 150].copy()
    planted.obs_names = [f"cell_{i}" for i in range(450)]
    planted.write_h5ad(data)
    fit = ["fit", str(data), "--config", str(config)]
    assert main([*fit, "--out", str(run), "--devices", "1"]) == 0
    cells = anndata.read_h5ad(run / "cells.h5ad")
    return SimpleNamespace(data=data, config=config, run=run, fit=fit, cells=cells)


@pytest.fixture
def run(tiny, tmp_path):
    """A copy of the finished run, to be changed."""
    return shutil.copytree(tiny.run, tmp_path / "run")


@pytest.fixture
def mmidax(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert "Traceback" not in err, err
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def contents():
    def read(folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {
            str(path.relative_to(folder)): path.read_bytes()
            for path in files
            if path.suffix != ".lock"
        }

    return read
