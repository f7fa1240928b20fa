"""Shallower and deeper cells, and doublets, made from measured cells on their own scale."""

import numpy as np
from scipy import sparse

from mmidax.data.counts import with_values
from mmidax.data.scale import Scale, is_expression
from mmidax.data.unlog import as_counts
from mmidax.nn.normalise import log_normalised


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
    thinned = with_values(counts, counts.data * kept / whole).copy()
    thinned.eliminate_zeros()
    return thinned


def _on_scale(counts: sparse.csr_array, like: sparse.csr_array, scale: Scale) -> sparse.csr_array:
    if scale != "log":
        return counts
    return log_normalised(counts, like.expm1().sum(axis=1)[:, None])
