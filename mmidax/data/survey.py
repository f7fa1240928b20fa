"""The one pass over an input, which checks its values, finds what they mean and keeps a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, get_args

import numpy as np
from scipy import sparse

from mmidax.data.checksums import gene_weights, value_checksums
from mmidax.data.counts import Counts, with_values
from mmidax.data.packed import Block, Packed, narrowed
from mmidax.data.scale import (
    LARGEST_LOG,
    Extent,
    Scale,
    StoredScale,
    is_expression,
    normalisations,
    recognise,
)
from mmidax.errors import InputError
from mmidax.nn.normalise import log_normalised

_FEW_REPEATS = 20


@dataclass(frozen=True)
class Survey:
    """What one pass over a matrix finds."""

    extent: Extent
    totals: np.ndarray
    """[cells] the sum of all features."""
    n_stored: np.ndarray
    """[cells] the number of kept features that are not zero."""
    n_missing: np.ndarray
    """[cells] the number of kept features that are NaN."""
    whole: np.ndarray
    """[cells] true where every value is a whole number."""
    checksums: np.ndarray
    """[cells] equal for cells whose values are."""


def survey(
    source: Counts,
    *,
    allow_nan: bool = False,
    kept: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    locate: Callable[[int, int], str] = "row {}, column {}".format,
) -> tuple[Counts, Survey]:
    """Read and check every value. Returns a compact copy, so that nothing reads `source` again.

    `kept` marks the features in use, `weights` are theirs in the checksums, and `locate` names a
    place in errors.
    """
    totals, (n_stored, n_missing) = np.zeros(len(source), "f4"), np.zeros((2, len(source)), "i4")
    whole, checksums = np.ones(len(source), bool), np.zeros(len(source), np.int64)
    weights = gene_weights(range(source.n_features)) if weights is None else weights

    def inspect(cells: slice, block: sparse.csr_array) -> tuple[Block, Extent]:
        extent = Extent.of(block.data)
        totals[cells], checksums[cells] = block.sum(axis=1), value_checksums(block, weights)
        if not extent.whole:
            whole[cells] = with_values(block, block.data != np.rint(block.data)).sum(axis=1) == 0
        finite = np.isfinite(totals[cells]).all()
        if not finite:
            _refuse_non_finite(block, allow_nan, lambda row, gene: locate(cells.start + row, gene))
        used = block if kept is None or kept.all() else block[:, np.flatnonzero(kept)]
        n_stored[cells] = np.diff(used.indptr)
        if not finite:
            n_missing[cells] = with_values(used, np.isnan(used.data)).sum(axis=1)
        return narrowed(block, extent.whole and extent.lowest >= 0), extent

    copy, extents = Packed(source.n_features, source.block_size), []
    for block, extent in source.map(inspect):
        copy.append(block)
        extents.append(extent)
    extent = reduce(Extent.including, extents, Extent())
    small = extent.whole and extent.lowest >= 0 and extent.highest < 2**16
    dtype = np.uint16 if small else np.float32
    found = Survey(extent, totals, n_stored, n_missing, whole, checksums)
    return Counts(copy.fetch, source.n_features, source.present, dtype=dtype), found


def _refuse_non_finite(
    block: sparse.csr_array, allow_nan: bool, locate: Callable[[int, int], str]
) -> None:
    bad = np.flatnonzero(np.isinf(block.data) if allow_nan else ~np.isfinite(block.data))
    if len(bad):
        row = int(np.searchsorted(block.indptr, bad[0], side="right")) - 1
        value = "NaN" if np.isnan(block.data[bad[0]]) else "an infinite value"
        raise InputError(
            f"The matrix holds {value} at {locate(row, int(block.indices[bad[0]]))}. "
            "Remove such cells or genes, or use the counts from before the step that made it."
        )


def read_scale(counts: Counts, extent: Extent, scale: Scale | None) -> StoredScale:
    """The scale of the values, or a check that they can be on the `scale` that is given."""
    if scale not in (None, *get_args(Scale)):
        raise InputError(f"Unknown scale {scale!r}. Choose from {', '.join(get_args(Scale))}.")
    if is_expression(scale) and extent.lowest < 0:
        raise InputError(
            f"The scale is given as {scale}, but values go down to {extent.lowest:.3g}. "
            "Use --scale real, or choose unscaled values with --layer."
        )
    if scale == "log" and extent.highest > LARGEST_LOG:
        raise InputError(
            f"The scale is given as log, but values reach {extent.highest:,.0f}, which no logged "
            "expression does. Leave out --scale, or use --scale counts."
        )
    if scale not in (None, "log"):
        return StoredScale(scale)
    reading = recognise(counts.spaced_sample(), extent)
    if scale is None:
        return reading
    return reading if reading.base else StoredScale("log", np.e, certain=False)


def refuse_mixed_scales(counts: Counts, found: Survey, cells: Sequence[str], remedy: str) -> None:
    """Cells that were normalised in different ways would part into types by that alone."""
    if found.whole.all():
        return
    fractional = np.flatnonzero(~found.whole)
    sample = counts.cells(fractional).spaced_sample()
    reading, kinds = recognise(sample), normalisations(sample)
    # Normalising can leave a cell's values whole, as can log2 those of a nearly empty cell.
    counted = found.whole & (found.n_stored >= 10) & (found.totals > found.n_stored)
    if reading.total and not reading.base:
        counted &= abs(found.totals / reading.total - 1) > 0.01
    by_chance = 0.01 * len(counted) if reading.base == 2 else 0
    if counted.sum() > by_chance and (reading.scale == "log" or sample.min() < 0):
        held = (
            f"{found.whole[found.n_stored > 0].sum():,} cells are counts, such as "
            f"{cells[counted.argmax()]!r}, and {len(fractional):,} are "
            f"{'logs' if reading.base else reading}, such as {cells[fractional[0]]!r}"
        )
    elif _differ(list(kinds)):
        held = "; ".join(
            f"about {n / sample.shape[0]:.0%} of the cells hold {kind}"
            + (f" with a total of {kind.total:,.0f}" if kind.total else "")
            for kind, n in kinds.items()
        )
    else:
        return
    raise InputError(f"The matrix mixes scales: {held}. {remedy}")


def _differ(kinds: list[StoredScale]) -> bool:
    """Samples that were each normalised to their median total differ by little, and may stay."""
    totals = [kind.total or 1 for kind in kinds]
    return len(kinds) > 1 and (len({k.base for k in kinds}) > 1 or max(totals) >= 10 * min(totals))


def refuse_repeats(found: Survey, scale: Scale, cells: Sequence[str]) -> None:
    """Copies of a cell are each other's nearest neighbours, so they make types of their own."""
    # Minus the log of the chance that Poisson noise about a cell's own counts gives them again.
    n_values = found.n_stored.clip(1)
    mean = (found.totals / n_values).clip(1) if scale == "counts" else 1
    surprise = found.n_stored * np.log(2 * np.pi * mean) / 2
    telling = np.flatnonzero((surprise > np.log(len(cells)) + 10) & (found.n_missing == 0))
    _, first, group, sizes = np.unique(found.checksums[telling], True, True, True)
    copies = np.flatnonzero(first[group] != np.arange(len(telling)))
    if len(copies) > max(_FEW_REPEATS, 0.05 * len(cells)) or (sizes > _FEW_REPEATS).any():
        shown = zip(telling[copies[:3]], telling[first[group[copies[:3]]]], strict=True)
        pairs = "; ".join(
            f"{cells[copy]!r} in row {copy + 1:,} repeats {cells[of]!r} in row {of + 1:,}"
            for copy, of in shown
        )
        raise InputError(
            f"{len(copies):,} of the {len(cells):,} cells are exact repeats of others ({pairs}), "
            "and such duplicates would become types of their own. Keep one copy of each: check "
            "whether a sample was given or joined more than once."
        )


def on_scale(counts: Counts, reading: StoredScale) -> Counts:
    """On the scale that was read, with any kind of normalised value turned into a natural log."""
    counts = replace(counts, scale=reading.scale)
    if reading.scale != "log" or reading.base == np.e:
        return counts
    if reading.base is None:
        return counts.transformed(log_normalised)
    factor = float(np.log(reading.base))
    return counts.transformed(lambda block: with_values(block, block.data * factor))


def present_cells(found: Survey, scale: Scale, n_features: int) -> np.ndarray:
    """[cells] true where anything was measured."""
    if is_expression(scale):
        return found.n_stored > found.n_missing
    return found.n_missing < n_features


def measure(matrix: Any, scale: Scale | None = None) -> Counts:
    """Check a plain matrix of cells by features and find its scale. `units` may hold NaN."""
    counts, found = survey(Counts.of(matrix), allow_nan=scale == "units")
    reading = read_scale(counts, found.extent, scale)
    present = present_cells(found, reading.scale, counts.n_features)
    return replace(on_scale(counts, reading), present=present)
