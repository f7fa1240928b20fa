"""One pass over a matrix, to check its values and find what they mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from scipy import sparse

from mmidax.data.rows import (
    Rows,
    as_rows,
    blocks,
    log_normalised,
    select_rows,
    spaced_sample,
    transformed,
    with_values,
)
from mmidax.data.scale import LARGEST_LOG, Extent, Reading, Scale, normalisations, recognise
from mmidax.errors import InputError

_FEW_REPEATS = 20


@dataclass(frozen=True)
class Measured:
    """A checked matrix and what its values mean."""

    rows: Rows
    scale: Scale
    present: np.ndarray
    """[cells] false for a cell with no counts, or one that lacks the modality."""
    n_nonzero: int
    """How many values are stored, at most."""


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
    rows: Rows,
    *,
    allow_nan: bool = False,
    kept: np.ndarray | None = None,
    locate: Callable[[int, int], str] = "row {}, column {}".format,
) -> Survey:
    """Check every value. `kept` marks the features in use; `locate` names a place in errors."""
    extent, totals = Extent(), np.zeros(rows.shape[0], np.float32)
    n_stored, n_missing = np.zeros((2, rows.shape[0]), np.int32)
    whole, checksums = np.ones(rows.shape[0], bool), np.zeros(rows.shape[0])
    weights = np.random.default_rng(0).random(rows.shape[1])
    for start, block in blocks(rows):
        block.check_format()
        cells = slice(start, start + block.shape[0])
        extent = extent.including(block.data)
        totals[cells] = block.sum(axis=1)
        checksums[cells] = block @ weights
        if not extent.whole:
            whole[cells] = with_values(block, block.data != np.rint(block.data)).sum(axis=1) == 0
        finite = np.isfinite(block.data).all()
        if not finite:
            _refuse_non_finite(block, allow_nan, lambda r, c, s=start: locate(s + r, c))  # type: ignore[misc]
        if kept is not None and not kept.all():
            block = block[:, np.flatnonzero(kept)]
        n_stored[cells] = np.diff(block.indptr)
        if not finite:
            n_missing[cells] = with_values(block, np.isnan(block.data)).sum(axis=1)
    return Survey(extent, totals, n_stored, n_missing, whole, checksums)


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


def read_scale(rows: Rows, extent: Extent, scale: Scale | None) -> Reading:
    """The scale of the values, or a check that they can be on the `scale` that is given."""
    if scale not in (None, *get_args(Scale)):
        raise InputError(f"Unknown scale {scale!r}. Choose from {', '.join(get_args(Scale))}.")
    if scale in ("counts", "log") and extent.lowest < 0:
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
        return Reading(scale)
    reading = recognise(spaced_sample(rows), extent)
    if scale is None:
        return reading
    return reading if reading.base else Reading("log", np.e, certain=False)


def refuse_mixed_scales(rows: Rows, found: Survey, cells: Sequence[str], remedy: str) -> None:
    """Cells that were normalised in different ways would part into types by that alone."""
    if found.whole.all():
        return
    fractional = np.flatnonzero(~found.whole)
    sample = spaced_sample(select_rows(rows, fractional))
    reading, kinds = recognise(sample), normalisations(sample)
    # Normalising can leave a cell's values whole, as can log2 those of a nearly empty cell.
    counts = found.whole & (found.n_stored >= 10) & (found.totals > found.n_stored)
    if reading.total and not reading.base:
        counts &= abs(found.totals / reading.total - 1) > 0.01
    by_chance = 0.01 * len(counts) if reading.base == 2 else 0
    if counts.sum() > by_chance and (reading.scale == "log" or sample.min() < 0):
        held = (
            f"{found.whole[found.n_stored > 0].sum():,} cells are counts, such as "
            f"{cells[counts.argmax()]!r}, and {len(fractional):,} are "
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


def _differ(kinds: list[Reading]) -> bool:
    """Samples that were each normalised to their median total differ by little, and may stay."""
    totals = [kind.total or 1 for kind in kinds]
    return len(kinds) > 1 and (len({k.base for k in kinds}) > 1 or max(totals) >= 10 * min(totals))


def refuse_repeats(found: Survey, scale: Scale, cells: Sequence[str]) -> None:
    """Copies of a cell are each other's nearest neighbours, so they make types of their own."""
    # Minus the log of the chance that Poisson noise about a cell's own counts gives them again.
    n_values = found.n_stored.clip(1)
    mean = (found.totals / n_values).clip(1) if scale == "counts" else 1
    surprise = found.n_stored * np.log(2 * np.pi * mean) / 2
    telling = np.flatnonzero(surprise > np.log(len(cells)) + 10)
    _, first, group, sizes = np.unique(found.checksums[telling], True, True, True, equal_nan=False)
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


def on_scale(rows: Rows, reading: Reading) -> Rows:
    """The rows with any kind of normalised value turned into a natural log."""
    if reading.scale != "log" or reading.base == np.e:
        return rows
    if reading.base is None:
        return transformed(rows, lambda block: log_normalised(block, "counts"))
    factor = float(np.log(reading.base))
    return transformed(rows, lambda block: with_values(block, block.data * factor))


def present_cells(found: Survey, scale: Scale, n_features: int) -> np.ndarray:
    """[cells] true where anything was measured."""
    if scale in ("counts", "log"):
        return found.n_stored > found.n_missing
    return found.n_missing < n_features


def measure(matrix: Any, scale: Scale | None = None) -> Measured:
    """Check a plain matrix of cells by features and find its scale. `units` may hold NaN."""
    rows = as_rows(matrix)
    found = survey(rows, allow_nan=scale == "units")
    reading = read_scale(rows, found.extent, scale)
    present = present_cells(found, reading.scale, rows.shape[1])
    return Measured(on_scale(rows, reading), reading.scale, present, int(found.n_stored.sum()))
