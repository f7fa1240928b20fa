"""Read the expression of annotated cells from their source, without holding it all."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mmidax.analysis.annotations import Annotated
from mmidax.data.cells import Modality
from mmidax.data.counts import Counts, stacked
from mmidax.data.matching import locate
from mmidax.errors import InputError
from mmidax.nn.normalise import LOG_TOTAL, log_normalised
from mmidax.preprocess.pca import principal_axes
from mmidax.threads import in_order

N_VARIABLE = 2_000
_STRETCH = 4096


def source_of(adata: Annotated, source: Any) -> Any:
    """`source` if it is given, else `adata` if it holds expression, else None."""
    return adata if source is None and getattr(adata, "n_vars", 0) > 0 else source


def first_modality(adata: Annotated, source: Any, layer: str | None) -> tuple[Modality, np.ndarray]:
    """The RNA, or whatever comes first, and the row in it of each cell of `adata`."""
    if (source := source_of(adata, source)) is None:
        raise InputError(
            "These cells hold no expression. Give the data that was annotated as `source`, "
            "or with --input."
        )
    cells, rows = locate(source, adata.obs, layer)
    return next(iter(cells.modalities.values())), rows


@dataclass(frozen=True)
class Moments:
    """Sums over the cells of each group, each [groups, features]. Missing values do not count."""

    n: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    positive: np.ndarray

    @classmethod
    def of(cls, block: sparse.csr_array, codes: np.ndarray, n_groups: int) -> "Moments":
        """From some cells and their groups' codes, of which none is negative."""
        lengths, order = np.diff(block.indptr), np.argsort(codes, kind="stable")
        block = block[order] if (np.diff(codes) < 0).any() else block
        offsets = np.append(0, np.cumsum(np.bincount(codes, lengths, n_groups)))
        offsets, shape = offsets.astype(block.indptr.dtype), (n_groups, block.shape[1])

        def summed(values: np.ndarray) -> np.ndarray:
            """With a group's cells as one row, making it dense adds them up."""
            return sparse.csr_array((values, block.indices, offsets), shape).toarray()

        n = np.broadcast_to(np.bincount(codes, minlength=n_groups).astype("i4")[:, None], shape)
        values = block.data.astype(np.float64)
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

    def where(self, chosen: np.ndarray, others: "Moments") -> "Moments":
        pairs = zip(self.sums, others.sums, strict=True)
        return Moments(*(np.where(chosen, own, other) for own, other in pairs))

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


def read_features(counts: Counts, rows: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
    """Some features of some cells, normalised over all features."""

    def read(_: slice, block: sparse.csr_array) -> sparse.csr_array:
        total = LOG_TOTAL if counts.scale == "counts" else None
        some = block if is_all else block[:, columns]
        return log_normalised(some, total, block.sum(axis=1)[:, None])

    is_all = np.array_equal(columns, np.arange(counts.n_features))
    rising, back = np.unique(rows, return_inverse=True)
    values = stacked([*counts.cells(rising).map(read)] or [counts.columns(columns).take([])])
    return values if np.array_equal(rows, rising) else values[back]


def moments_by_group(counts: Counts, codes: np.ndarray, n_groups: int) -> Moments:
    """Of the log-normalised values. `codes` has an entry for each row, and -1 leaves one out."""
    rows = np.flatnonzero(counts.present & (codes >= 0))
    # By group within long stretches of the cells, so that a block has few groups to add to.
    rows = rows[np.lexsort((codes[rows], rows // _STRETCH))]
    total = LOG_TOTAL if counts.scale == "counts" else None
    size = max(counts.block_size, 512)

    def summed(some: np.ndarray) -> tuple[np.ndarray, Moments]:
        groups, own = np.unique(codes[some], return_inverse=True)
        return groups, Moments.of(log_normalised(counts.take(some), total), own, len(groups))

    sums = [np.zeros((n_groups, counts.n_features), kind) for kind in ("i4", "f8", "f8", "i4")]
    for groups, part in in_order(summed, np.split(rows, range(size, len(rows), size))):
        for whole, own in zip(sums, part.sums, strict=True):
            whole[groups] += own
    return Moments(*sums)


def principal_components(
    measured: Counts, basis: np.ndarray, rows: np.ndarray, n_pcs: int
) -> np.ndarray:
    """The cells `rows` on the principal axes of the cells `basis`.

    Expression is log-normalised and cut to the 2,000 genes of highest variance.
    """
    sample = read_features(measured, basis, np.arange(measured.shape[1]))
    moments = Moments.of(sample, np.zeros(len(basis), int), 1)
    mean, variance = np.nan_to_num(moments.mean[0]), np.nan_to_num(moments.variance[0])
    columns = np.sort(np.argsort(-variance)[:N_VARIABLE])
    spread = np.sqrt(np.where((variance > 0) & (measured.scale == "units"), variance, 1))
    centre, scale = mean[columns].astype("f4"), (1 / spread[columns]).astype("f4")

    def centred(block: sparse.csr_array) -> np.ndarray:
        x = (block.toarray() - centre) * scale
        return np.where(np.isnan(x), 0, x)

    axes = principal_axes(centred(sample[:, columns]), n_pcs)
    chunks = np.split(rows, range(_STRETCH, len(rows), _STRETCH))
    return np.concatenate([centred(read_features(measured, x, columns)) @ axes for x in chunks])
