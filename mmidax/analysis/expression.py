"""Read the expression of annotated cells from their source, without holding it all."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA

from mmidax.analysis.annotations import Annotated
from mmidax.data.cells import Cells, Modality, open_cells
from mmidax.data.measured import Measured
from mmidax.data.names import examples, positions
from mmidax.data.rows import block_size, blocks, log_normalised, take, transformed
from mmidax.errors import InputError

N_VARIABLE = 2_000


def locate(source: Any, names: pd.Index, layer: str | None) -> tuple[Cells, np.ndarray]:
    """The opened source, and the row in it of each named cell."""
    cells = source if isinstance(source, Cells) else open_cells(source, layer=layer)
    rows = positions(names, cells.obs.index)
    if (absent := rows < 0).any():
        raise InputError(
            f"The expression data lacks {absent.sum():,} of the annotated cells, such as "
            f"{examples(names[absent])}; its own are {examples(cells.obs.index)}. "
            "Give the data that was annotated."
        )
    return cells, rows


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
    cells, rows = locate(source, adata.obs.index, layer)
    return next(iter(cells.modalities.values())), rows


@dataclass(frozen=True)
class Moments:
    """Sums over the cells of each group, each [groups, features]. Missing values do not count."""

    n: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    positive: np.ndarray

    @classmethod
    def of(
        cls, pieces: Iterable[tuple[sparse.csr_array, np.ndarray]], shape: tuple[int, int]
    ) -> "Moments":
        """From blocks of cells and their groups' codes. Cells with the code -1 are passed over."""
        sizes, (total, squares) = np.zeros((shape[0], 1), np.int32), np.zeros((2, *shape))
        positive, missing = np.zeros((2, *shape), np.int32)  # Zeros take no memory until written.
        for block, codes in pieces:
            if (codes < 0).any():
                block, codes = block[codes >= 0], codes[codes >= 0]
            np.add.at(sizes, codes, 1)
            places = np.repeat(codes.astype(np.int64) * shape[1], np.diff(block.indptr))
            places += block.indices
            values = block.data.astype(np.float64)
            if (gaps := np.isnan(block.data)).any():
                values[gaps] = 0
                np.add.at(missing.ravel(), places[gaps], np.int32(1))
            np.add.at(total.ravel(), places, values)
            np.add.at(squares.ravel(), places, values**2)
            np.add.at(positive.ravel(), places, (values > 0).astype(np.int32))
        n = sizes - missing if missing.any() else np.broadcast_to(sizes, shape)
        return cls(n, total, squares, positive)

    def pooled(self) -> "Moments":
        """[features] the sums over all groups."""
        return Moments(*(sums.sum(axis=0) for sums in vars(self).values()))

    def __sub__(self, part: "Moments") -> "Moments":
        return Moments(*map(np.subtract, vars(self).values(), vars(part).values()))

    def __getitem__(self, index: Any) -> "Moments":
        return Moments(*(sums[index] for sums in vars(self).values()))

    @property
    def mean(self) -> np.ndarray:
        return self.total / np.where(self.n > 0, self.n, np.nan)

    @property
    def variance(self) -> np.ndarray:
        return (self.squares - self.total * self.mean).clip(0) / np.maximum(self.n - 1, 1)

    @property
    def share(self) -> np.ndarray:
        return self.positive / np.where(self.n > 0, self.n, np.nan)


def row_blocks(measured: Measured, rows: np.ndarray) -> Iterator[sparse.csr_array]:
    """These cells in their order, a few at a time."""
    for chunk in np.array_split(rows, -(-len(rows) // block_size(measured.rows)) or 1):
        yield take(measured.rows, chunk)


def read_features(measured: Measured, rows: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
    """Some features of some cells, normalised over all features."""
    in_file_order, back = np.unique(rows, return_inverse=True)
    pieces = [
        log_normalised(block, measured.scale)[:, columns]
        for block in row_blocks(measured, in_file_order)
    ]
    values = sparse.vstack(pieces, format="csr")
    return values if np.array_equal(rows, in_file_order) else values[back]


def moments_by_group(measured: Measured, codes: np.ndarray, n_groups: int) -> Moments:
    """Of the log-normalised values, from one pass. `codes` has an entry for each row."""
    codes = np.where(measured.present, codes, -1)
    logs = transformed(measured.rows, partial(log_normalised, scale=measured.scale))
    pieces = ((block, codes[start : start + block.shape[0]]) for start, block in blocks(logs))
    return Moments.of(pieces, (n_groups, measured.rows.shape[1]))


def is_expression(measured: Measured) -> bool:
    return measured.scale in ("counts", "log")


def principal_components(
    measured: Measured, basis: np.ndarray, rows: np.ndarray, n_pcs: int
) -> np.ndarray:
    """The cells `rows` on the principal axes of the cells `basis`.

    Expression is log-normalised and cut to the 2,000 genes of highest variance.
    """
    sample = read_features(measured, basis, np.arange(measured.rows.shape[1]))
    moments = Moments.of([(sample, np.zeros(len(basis), int))], (1, sample.shape[1]))
    mean, variance = np.nan_to_num(moments.mean[0]), np.nan_to_num(moments.variance[0])
    columns = np.argsort(-variance)[:N_VARIABLE]
    unit = np.sqrt(np.where(variance > 0, variance, 1))[columns] if measured.scale == "units" else 1

    def centred(block: sparse.csr_array) -> np.ndarray:
        return np.nan_to_num((block[:, columns].toarray() - mean[columns]) / unit).astype("f4")

    pca = PCA(min(n_pcs, len(basis), len(columns)), svd_solver="randomized", random_state=0)
    with np.errstate(invalid="ignore"):  # Identical cells have no variance to share out.
        pca.fit(centred(sample))
    logs = (log_normalised(block, measured.scale) for block in row_blocks(measured, rows))
    return np.concatenate([pca.transform(centred(block)) for block in logs])
