"""Tell whether two fits have the same data and settings."""

import hashlib
import json

import numpy as np

from mmidax.data.cells import Cells
from mmidax.data.rows import blocks
from mmidax.run.method import Method


def fingerprint(cells: Cells, method: Method) -> str:
    """A hash of every value, name, label and setting, whatever format the cells came in."""
    digest = hashlib.sha256(json.dumps([method.key, method.choices]).encode())
    digest.update(json.dumps(list(map(str, cells.obs.index))).encode())
    digest.update(method.side_information(cells))
    for name, modality in cells.modalities.items():
        measured = modality.measured
        digest.update(json.dumps([name, measured.scale, *modality.features]).encode())
        for _, block in blocks(measured.rows):
            digest.update(block.data.tobytes())
            digest.update(block.indices.astype(np.int32, copy=False).tobytes())
            digest.update(block.indptr.astype(np.int64).tobytes())
    return digest.hexdigest()
