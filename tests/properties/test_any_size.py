"""What holds whatever the size of the data, and before there is any."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np

from mmidax.data.counts import Counts
from mmidax.engine import Devices
from mmidax.mmidas.settings import Settings
from mmidax.mmidas.start import StartingPoint
from mmidax.mmidas.training_set import TrainingSet

IMPORT_EVERYTHING = """
import importlib, pkgutil, mmidax
for module in pkgutil.walk_packages(mmidax.__path__, "mmidax."):
    if module.name != "mmidax.__main__":
        importlib.import_module(module.name)
"""


def test_importing_touches_no_device():
    environment = os.environ | {"JAX_PLATFORMS": "absent"}  # Any computation would now fail.
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], env=environment, check=True)


def planned_steps(n_cells):
    settings, sample = Settings(), np.arange(200)
    data = {"rna": Counts.of(np.broadcast_to(np.float32(1), (n_cells, 3)))}
    genes = {"rna": np.arange(3)}, np.zeros(3, bool)
    start = StartingPoint(sample, sample < 20, sample % 2, sample[:, None], *genes)
    given = np.full(n_cells, -1, np.int8)
    with closing(TrainingSet(data, given, start, settings, Devices.use(1), True)) as training_set:
        return training_set.coupling_steps() + training_set.refining_steps()


def test_neither_200_cells_nor_20_million_train_for_no_time_or_for_ever():
    assert 300 <= planned_steps(200) < planned_steps(20_000_000) <= 10_000
