"""Counts from log-normalised values. `nn.normalise.log_normalised` goes the other way."""

import numpy as np
from scipy import sparse

from mmidax.data.counts import with_values
from mmidax.data.scale import Scale

DEEPEST = 20_000
"""Deeper cells are scaled down, or the jump from no count to one would drown all else."""


def as_counts(values: sparse.csr_array, scale: Scale, most: float = 1e7) -> sparse.csr_array:
    """Logs become counts again, taking a cell's smallest value for one count.

    No cell is given a total of more than `most`. Values on other scales are left as they are.
    """
    if scale != "log":
        return values
    linear = values.expm1()
    inverse = with_values(linear, 1 / linear.data).max(axis=1).toarray().ravel()
    factors = np.minimum(inverse, most / np.maximum(linear.sum(axis=1), 1e-6))
    return with_values(linear, linear.data * np.repeat(factors, np.diff(linear.indptr)))
