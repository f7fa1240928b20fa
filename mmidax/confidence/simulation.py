"""Shallower and deeper cells, and doublets, made from measured cells on their own scale."""

import numpy as np
from scipy import sparse

from mmidax.data.rows import with_values
from mmidax.data.scale import Scale
from mmidax.preprocess.normalise import is_expression


def as_counts(values: sparse.csr_array, scale: Scale) -> sparse.csr_array:
    """Logs become counts again, taking a cell's smallest value for one count."""
    if scale != "log":
        return values
    linear = values.expm1()
    inverse = with_values(linear, 1 / linear.data).max(axis=1).toarray().ravel()
    return _times(linear, np.minimum(inverse, 1e7 / np.maximum(linear.sum(axis=1), 1e-6)))


def shallower(
    values: sparse.csr_array, scale: Scale, rates: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """Keep each count with its cell's rate [cells]. Other values than expression stay the same."""
    if not is_expression(scale):
        return values
    return _on_scale(_thinned(as_counts(values, scale), rates, rng), values, scale)


def deeper(
    values: sparse.csr_array, scale: Scale, types: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """Each cell with the counts of two to five others of its type, as if sequenced more deeply."""
    order = np.argsort(types, kind="stable")
    starts, ends = (np.searchsorted(types[order], types, side) for side in ("left", "right"))
    cells = np.repeat(np.arange(len(types)), rng.integers(2, 6, len(types)))
    others = order[rng.integers(starts[cells], ends[cells])]
    added = sparse.csr_array((np.ones(len(cells), "f4"), (cells, others)), (len(types),) * 2)
    counts = as_counts(values, scale)
    return _on_scale(counts + added @ counts, values, scale)


def doublets(
    first: sparse.csr_array,
    second: sparse.csr_array,
    scale: Scale,
    rates: np.ndarray,
    rng: np.random.Generator,
) -> sparse.csr_array:
    """The counts of two cells, kept at `rates`. Other values than expression are averaged."""
    if not is_expression(scale):
        return (first + second) / 2
    counts = as_counts(first, scale) + as_counts(second, scale)
    return _on_scale(_thinned(counts, rates, rng), first, scale)


def _thinned(
    counts: sparse.csr_array, rates: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    whole = np.ceil(counts.data - 1e-3).clip(1)
    kept = rng.binomial(whole.astype(np.int64), np.repeat(rates, np.diff(counts.indptr)))
    thinned = with_values(counts, counts.data * kept / whole)
    thinned.eliminate_zeros()
    return thinned


def _on_scale(counts: sparse.csr_array, like: sparse.csr_array, scale: Scale) -> sparse.csr_array:
    if scale != "log":
        return counts
    return _times(counts, like.expm1().sum(axis=1) / np.maximum(counts.sum(axis=1), 1e-6)).log1p()


def _times(values: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    return with_values(values, values.data * np.repeat(factors, np.diff(values.indptr)))
