"""Tell counts, log-normalised and scaled values apart by the values alone."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy import sparse

Scale = Literal["counts", "log", "real", "units"]
"""`log` is the natural log1p of normalised counts. `real` values share one unit, as scaled
expression, principal components and pixels do. With `units` each feature has its own."""

LARGEST_LOG = 30.0
"""No logged expression comes near this: log2 of a million is 20."""

_LINEAR = 0.0
_BASES = (np.e, 2.0, 10.0)


def is_expression(scale: str | None) -> bool:
    return scale in ("counts", "log")


@dataclass(frozen=True)
class StoredScale:
    """What a matrix's stored values are."""

    scale: Scale
    base: float | None = None
    """For the log scale: the base of the stored logs, or None if they are yet to be taken."""
    total: float | None = None
    """For the log scale: the sum that every cell was normalised to, if they share one."""
    certain: bool = True

    def __str__(self) -> str:
        if self.scale != "log":
            return {"counts": "counts", "real": "scaled or other real values"}.get(
                self.scale, "mixed units"
            )
        if self.base is None:
            return "normalised values that are not logged"
        return "log-normalised values" + ("" if self.base == np.e else f" (base {self.base:g})")


@dataclass(frozen=True)
class Extent:
    """The range of a matrix's values, and whether all are whole numbers."""

    lowest: float = 0.0
    highest: float = 0.0
    whole: bool = True

    @classmethod
    def of(cls, values: np.ndarray) -> "Extent":
        """NaN has no part in the range."""
        lowest, highest = (float(f.reduce(values, initial=0)) for f in (np.fmin, np.fmax))
        return cls(lowest, highest, bool((values == np.rint(values)).all()))

    def including(self, other: "Extent") -> "Extent":
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        return Extent(lowest, highest, self.whole and other.whole)


def recognise(sample: sparse.csr_array, extent: Extent | None = None) -> StoredScale:
    """The scale of a matrix, from a sample of its cells and the extent of all its values."""
    extent = extent or Extent.of(sample.data)
    if extent.lowest < 0:
        return StoredScale("real")
    if extent.whole:
        # Counts thin out long before their largest value; 8-bit pixels pile up near it.
        pixels = 250 <= extent.highest <= 255 and np.sum(sample.data > 127) > sample.nnz / 2
        return StoredScale("real" if pixels else "counts")
    cells = [sample.data[a:b].astype(float) for a, b in pairwise(sample.indptr) if b > a]
    bases = (_LINEAR, *_BASES) if extent.highest < LARGEST_LOG else (_LINEAR,)
    base = min(bases, key=lambda base: _spread_of_totals(cells, base))
    if _spread_of_totals(cells, base) < 2e-3:
        total = np.median([_unlogged(cell, base).sum() for cell in cells])
        return StoredScale("log", base or None, float(f"{total:.4g}"))
    base = min(bases, key=lambda base: _distance_from_multiples(cells, base))
    multiples = _distance_from_multiples(cells, base) < 0.03
    if multiples and base != _LINEAR:
        return StoredScale("log", base)
    return _likeliest(sample.data, extent.highest, multiples)


def is_scaled(sample: sparse.csr_array) -> bool:
    """Whether each gene was divided by its spread and not centred, which leaves no negative value.

    The genes then have a deviation of 1, so the rarer a gene, the larger its values. In counts and
    logs the rare genes have the smallest values. That still shows in some of the scaled cells.
    """
    n_cells = np.count_nonzero(np.diff(sample.indptr))
    reading = recognise(sample)
    if n_cells < 10 or reading.certain or reading.scale == "real":
        return False
    top = sample.data.max()
    if top == round(top) and len(np.unique(sample.indices[sample.data == top])) >= 10:
        return bool(np.mean(sample.data == 1) < 0.01)  # A cap, unless these are shallow counts.
    detected = np.bincount(sample.indices, minlength=sample.shape[1]) / n_cells
    means, squares = (
        np.bincount(sample.indices, sample.data**k, len(detected)) / n_cells for k in (1, 2)
    )
    deviations = np.sqrt((squares - means**2).clip(0))[detected > 0.1]
    if len(deviations) >= 10 and np.mean(abs(deviations - 1) < 0.15) > 0.8:
        return True
    rare = (detected > 0) & (detected < 0.5)
    if len(np.unique(detected[rare])) < 4 or rare.sum() < 30:
        return False
    slope = np.polyfit(np.log(detected[rare]), np.log(squares[rare] / detected[rare]), 1)[0]
    return bool(slope < -0.6 and np.mean(sample.data[rare[sample.indices]] <= 1) < 0.1)


def normalisations(sample: sparse.csr_array) -> dict[StoredScale, int]:
    """How many of the cells are scaled, and how many share each total under each kind of log."""
    cells = [sample.data[a:b].astype(float) for a, b in pairwise(sample.indptr) if b - a >= 10]
    found = {StoredScale("real"): sum(cell.min() < 0 for cell in cells)}
    for base in (_LINEAR, *_BASES):
        largest = LARGEST_LOG if base else np.inf
        possible = [cell for cell in cells if cell.min() > 0 and cell.max() < largest]
        totals = np.array([_unlogged(cell, base).sum() for cell in possible])
        sizes = np.array([len(cell) for cell in possible])
        for total in totals:
            # Neither copies of a cell nor chance give one total to many cells of different sizes.
            sharing = sizes[abs(totals / total - 1) < 2e-5]
            if len(np.unique(sharing)) >= 6:
                found[StoredScale("log", base or None, float(f"{total:.3g}"))] = len(sharing)
    return {reading: n for reading, n in found.items() if n}


def _likeliest(values: np.ndarray, highest: float, multiples: bool) -> StoredScale:
    """A judgement on positive fractions that bear no exact mark of normalisation."""
    if highest <= 1:
        return StoredScale("real", certain=False)
    # Ambient-RNA correction takes a little off whole numbers.
    just_under_whole = np.count_nonzero(np.ceil(values) - values < 0.25) > len(values) / 2
    if highest > 20 or multiples or just_under_whole:
        return StoredScale("counts", certain=False)
    return StoredScale("log", np.e if highest < np.log(1.1e6) else 2.0, certain=False)


def _unlogged(values: np.ndarray, base: float) -> np.ndarray:
    return values if base == _LINEAR else np.expm1(values * np.log(base))


def _spread_of_totals(cells: list[np.ndarray], base: float) -> float:
    """Near zero if undoing this log gives most cells the same total."""
    totals = np.array([_unlogged(cell, base).sum() for cell in cells])
    if len(np.unique([len(cell) for cell in cells])) < 2 and len(cells) < 10:
        return np.inf  # A few copies of one cell agree on any scale.
    return float(np.quantile(abs(totals / np.median(totals) - 1), 0.8)) if len(cells) > 3 else 1


def _distance_from_multiples(cells: list[np.ndarray], base: float) -> float:
    """Near zero if undoing this log makes a cell's values whole multiples of its smallest.

    Counts of 1, 2, 3 keep those ratios through normalisation, even in a subset of the genes.
    """
    levels = [_unlogged(np.unique(cell)[:4], base) for cell in cells]
    ratios = np.concatenate([[], *(level[1:] / level[0] for level in levels)])
    if len(ratios) < 2:
        return np.inf
    return float(np.quantile(abs(ratios - np.maximum(np.rint(ratios), 2)), 0.6))
