"""What a fit on plain arrays checks before it starts or resumes."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from mmidax.data.counts import Counts
from mmidax.errors import InputError

MIN_CELLS = 20


def require_cells(data: Counts, n_types: int) -> int:
    """The number of cells that finding `n_types` needs. Refuses data with fewer."""
    n_cells, needed = int(data.present.sum()), max(MIN_CELLS, 3 * n_types)
    if n_cells < needed:
        raise InputError(
            f"Only {n_cells} cells have any data, and this fit needs at least {needed}. "
            "Check that cells are in rows and that the right matrix was read."
        )
    return needed


def hash_arrays(arrays: Iterable[np.ndarray | None]) -> bytes:
    digest = hashlib.sha256()
    for array in (x for x in arrays if x is not None):
        digest.update(repr(array.shape).encode() + np.asarray(array, np.float32).tobytes())
    return digest.digest()


def quick_fingerprint(data: Mapping[str, Counts], *choices: object) -> str:
    """Tells one fit's checkpoints from another's, by a few rows and the `repr` of `choices`."""
    digest = hashlib.sha256(repr(choices).encode())
    for name, measured in data.items():
        some, sizes = measured.spaced_sample(), measured.shape
        digest.update(repr((name, measured.scale, sizes)).encode())
        digest.update(hash_arrays([measured.present, some.data, some.indices]))
    return digest.hexdigest()
