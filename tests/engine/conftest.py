import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def toy():
    """The names in toy.py, which the tests also run as a program."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("toy.py"))))
