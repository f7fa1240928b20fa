"""From measured values to an encoder's input, one cell at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from mmidax.nn import elementary

LOG_TOTAL = 10_000.0
_IN_CACHE = 2**16


def log_normalised(counts: Any, total: Any = LOG_TOTAL, library: Any = None) -> Any:
    """`log1p(counts / library * total)`, on the host or on a device, wherever the counts are.

    `counts` [..., features] may be sparse. `library` [..., 1] is by default each cell's sum. With
    no `total` the values are not counts, and come back as they are.
    """
    if total is None:
        return counts
    xp = _namespace(counts, total, library)
    library = library_size(counts) if library is None else xp.where(library > 1e-12, library, 1)
    if xp is jnp:
        return elementary.log1p(counts * (total / library))
    factors = np.asarray(total / library, np.float32)
    if not sparse.issparse(counts):
        return _log1p(counts * factors)
    factors = np.repeat(np.broadcast_to(factors, (counts.shape[0], 1)), np.diff(counts.indptr))
    logs = _log1p(np.multiply(factors, counts.data, out=factors))
    return sparse.csr_array((logs, counts.indices, counts.indptr), counts.shape)


def at_depth(logs: Any, factor: Any) -> Any:
    """Log-normalised values as they would be, had they been scaled to `factor` times the total."""
    # A CPU's compiled expm1 does not fuse with what follows.
    linear = jnp.exp(logs) - 1 if isinstance(logs, jax.Array) else np.expm1(logs)
    return log_normalised(linear, factor, library=1)


def _log1p(x: np.ndarray) -> np.ndarray:
    """In place. Most CPUs take four times as long over NumPy's own, which is no more exact."""
    x = np.ascontiguousarray(x)
    for start in range(0, x.size, _IN_CACHE):
        some = x.reshape(-1)[start : start + _IN_CACHE]
        rounded = 1 + some
        some[:] = np.log(rounded) + (some - (rounded - 1)) / rounded
    return x


def _namespace(*arrays: Any) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def fill_missing(x: Any) -> Any:
    """Replace NaN by 0."""
    xp = _namespace(x)
    return xp.where(xp.isnan(x), 0, x)


def library_size(counts: Any) -> Any:
    """[..., 1] each cell's total count; 1 for an empty cell, so that it can divide."""
    if sparse.issparse(counts):
        total = counts.sum(axis=1)[:, None]
    elif isinstance(counts, jax.Array) or np.isnan(total := counts.sum(-1, keepdims=True)).any():
        total = fill_missing(counts).sum(-1, keepdims=True)
    return _namespace(total).where(total > 1e-12, total, 1)  # Dividing by less could overflow.


class Normaliser(NamedTuple):
    """`(log1p(values / library size * total) - centre) / spread`, on [..., features].

    It works on the host if neither it nor the values are on a device.
    """

    centre: ArrayLike = 0.0
    """[features] or a scalar."""
    spread: ArrayLike = 1.0
    """[features] or a scalar; positive."""
    total: ArrayLike | None = None
    """What each cell's counts are scaled to. None: they are not counts, and are not logged."""

    def __call__(self, values: Any) -> Any:
        """The encoder's input, in which a missing value sits at the centre."""
        return fill_missing(self.standardise(values))

    def standardise(self, values: Any) -> Any:
        """The same with missing values left as NaN, for a likelihood to skip."""
        xp = _namespace(values, *self)
        x, centre, spread = (
            xp.asarray(array, float if xp is jnp else np.float32) for array in (values, *self[:2])
        )
        return (log_normalised(x, self.total) - centre) * (1 / spread)

    def invert(self, x: jax.Array, library: ArrayLike) -> jax.Array:
        """Back to the measured scale. Counts sum to `library` [..., 1]."""
        x = x * self.spread + self.centre
        if self.total is None:
            return x
        shares = jnp.expm1(jnp.clip(x, 0, jnp.log1p(self.total)))
        return shares * (library / library_size(shares))
