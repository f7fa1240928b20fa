"""Read the expression of annotated cells from their source, without holding it all."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.analysis.annotations import Annotated, members
from mmidax.analysis.sampling import few_of_each
from mmidax.data.cells import Cells, Modality
from mmidax.data.counts import Counts, stacked
from mmidax.data.matching import locate
from mmidax.errors import InputError
from mmidax.nn.normalise import LOG_TOTAL, log_normalised
from mmidax.preprocess.pca import principal_axes
from mmidax.threads import in_order

N_VARIABLE = 2_000
_STRETCH = 4096


def expression_of(adata: Annotated, source: Any, layer: str | None) -> Cells | None:
    """A row for each of these cells, from `source` or else from `adata`, if that holds any."""
    if source is None and not getattr(adata, "n_vars", 0):
        return None
    opened, rows = locate(adata if source is None else source, adata.obs, layer)
    return opened.as_cells_of(adata.obs, rows)


def first_modality(cells: Cells | None) -> Modality:
    """The RNA, or whatever comes first."""
    if cells is None:
        raise InputError(
            "These cells hold no expression. Give the data that was annotated as `source`, "
            "or with --input."
        )
    return next(iter(cells.modalities.values()))


@dataclass(frozen=True)
class Moments:
    """Sums over the cells of each group, each [groups, features]. Missing values do not count."""

    n: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    positive: np.ndarray

    @classmethod
    def of(
        cls, block: sparse.csr_array, codes: np.ndarray, n_groups: int, kind: str = "f8"
    ) -> "Moments":
        """From some cells and their groups' codes, which rise. They are summed as `kind`."""
        offsets = block.indptr[codes.searchsorted(np.arange(n_groups + 1))]
        shape = n_groups, block.shape[1]

        def summed(values: np.ndarray) -> np.ndarray:
            """With a group's cells as one row, making it dense adds them up."""
            return sparse.csr_array((values, block.indices, offsets), shape).toarray()

        n = np.broadcast_to(np.bincount(codes, minlength=n_groups).astype("i4")[:, None], shape)
        values = block.data.astype(kind)
        if (gaps := np.isnan(block.data)).any():
            values[gaps], n = 0, n - summed(gaps.astype(np.int32))
        positive = summed((values > 0).astype(np.int32))
        return cls(n, summed(values), summed(np.square(values, out=values)), positive)

    def pooled(self) -> "Moments":
        """[features] the sums over all groups."""
        return Moments(*(sums.sum(axis=0) for sums in self.sums))

    def __sub__(self, part: "Moments") -> "Moments":
        return Moments(*map(np.subtract, self.sums, part.sums))

    def __getitem__(self, index: Any) -> "Moments":
        return Moments(*(sums[index] for sums in self.sums))

    def block(self, groups: np.ndarray, features: np.ndarray) -> "Moments":
        """`self[np.ix_(groups, features)]`, which takes several times as long."""
        places = groups[:, None] * self.n.shape[1] + features
        return Moments(*(sums.take(places) for sums in self.sums))

    @property
    def sums(self) -> tuple[np.ndarray, ...]:
        return self.n, self.total, self.squares, self.positive

    @cached_property
    def mean(self) -> np.ndarray:
        return self.total / np.where(self.n > 0, self.n, np.nan)

    @property
    def variance(self) -> np.ndarray:
        return (self.squares - self.total * self.mean).clip(0) / np.maximum(self.n - 1, 1)

    @property
    def share(self) -> np.ndarray:
        return self.positive / np.where(self.n > 0, self.n, np.nan)


def _normalised(counts: Counts, rows: np.ndarray, columns: np.ndarray | None) -> sparse.csr_array:
    block = counts.take(rows)
    some = block if columns is None else block[:, columns]
    total = LOG_TOTAL if counts.scale == "counts" else None
    return log_normalised(some, total, block.sum(axis=1)[:, None])


def _blocks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def read_features(
    counts: Counts, rows: np.ndarray, columns: np.ndarray | None = None
) -> sparse.csr_array:
    """Some features of some cells, or by default all of them, normalised over all features."""
    read = partial(_normalised, counts, columns=columns)
    return stacked(list(in_order(read, _blocks(rows, counts.block_size))))


def type_moments(
    counts: Counts,
    types: pd.Categorical,
    most: int | None = None,
    columns: np.ndarray | None = None,
) -> Moments:
    """Of the normalised values in each type's cells, or in at `most` so many of each."""
    groups = few_of_each(members(types, counts.present), most or len(counts))
    rows, codes = np.sort(np.concatenate([np.empty(0, int), *groups.values()])), types.codes
    n_features, size = counts.n_features if columns is None else len(columns), counts.block_size
    # Blocks of many features share out a longer stretch of cells, so each has few types to add to.
    stretch = max(size, 512) * (1 + n_features // _STRETCH)
    rows = rows[np.lexsort((codes[rows], np.arange(len(rows)) // stretch))]
    # Only values that vary little about a large mean need double precision within a block.
    kind = "f4" if counts.scale == "counts" else "f8"

    def summed(some: np.ndarray) -> tuple[np.ndarray, Moments]:
        present, own = np.unique(codes[some], return_inverse=True)
        return present, Moments.of(_normalised(counts, some, columns), own, len(present), kind)

    sums = [np.zeros((len(types.categories), n_features), x) for x in ("i4", "f8", "f8", "i4")]
    for present, part in in_order(summed, _blocks(rows, max(size, 512))):
        for whole, own in zip(sums, part.sums, strict=True):
            whole[present] += own
    return Moments(*sums)


def principal_components(
    measured: Counts, basis: np.ndarray, rows: np.ndarray, n_pcs: int
) -> np.ndarray:
    """The cells `rows` on the principal axes of the cells `basis`.

    Expression is log-normalised and cut to the 2,000 genes of highest variance.
    """
    sample = read_features(measured, basis)
    moments = Moments.of(sample, np.zeros(len(basis), int), 1)
    mean, variance = np.nan_to_num(moments.mean[0]), np.nan_to_num(moments.variance[0])
    columns = np.sort(np.argsort(-variance)[:N_VARIABLE])
    spread = np.sqrt(np.where((variance > 0) & (measured.scale == "units"), variance, 1))
    centre, scale = mean[columns].astype("f4"), (1 / spread[columns]).astype("f4")

    def centred(block: sparse.csr_array) -> np.ndarray:
        x = (block.toarray() - centre) * scale
        return np.where(np.isnan(x), 0, x)

    axes = principal_axes(centred(sample[:, columns]), n_pcs)
    chunks = _blocks(rows, _STRETCH)
    return np.concatenate([centred(read_features(measured, x, columns)) @ axes for x in chunks])
