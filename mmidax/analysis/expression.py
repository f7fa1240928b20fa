"""Read the expression of annotated cells from their source, without holding it all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA

from mmidax.data.cells import Cells, open_cells
from mmidax.data.measured import Measured
from mmidax.data.names import examples, positions
from mmidax.data.rows import block_size, log_normalised, take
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


@dataclass(frozen=True)
class Moments:
    """Sums over the cells of each group, each [groups, features]. Missing values do not count."""

    n: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    positive: np.ndarray

    @classmethod
    def zeros(cls, n_groups: int, n_features: int) -> "Moments":
        return cls(*np.zeros((4, n_groups, n_features)))

    def add(self, block: sparse.csr_array, codes: np.ndarray) -> None:
        """Count these cells in their groups, apart from those with the code -1."""
        cells = np.flatnonzero(codes >= 0)
        groups, places = np.unique(codes[cells], return_inverse=True)
        membership = sparse.csr_array(
            (np.ones(len(cells)), (places, cells)), shape=(len(groups), len(codes))
        )

        def summed(values: np.ndarray) -> np.ndarray:
            arrays = values.astype(np.float64, copy=False), block.indices, block.indptr
            return (membership @ sparse.csr_array(arrays, shape=block.shape)).toarray()

        missing = np.isnan(block.data)
        values = np.where(missing, 0, block.data.astype(np.float64))
        self.n[groups] += np.bincount(places)[:, None] - (summed(missing) if missing.any() else 0)
        self.total[groups] += summed(values)
        self.squares[groups] += summed(values**2)
        self.positive[groups] += summed(values > 0)

    def rest(self) -> "Moments":
        """For each group, the sums over all the others."""
        return Moments(*(sums.sum(axis=0) - sums for sums in vars(self).values()))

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


def read_features(measured: Measured, rows: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
    """Some features of some cells, normalised over all features."""
    chunks = np.array_split(rows, len(rows) // block_size(measured.rows) + 1)
    pieces = [log_normalised(take(measured.rows, c), measured.scale)[:, columns] for c in chunks]
    return sparse.vstack(pieces, format="csr")


def principal_components(
    source: Any, names: pd.Index, basis: np.ndarray, rows: np.ndarray, layer: str | None, n_pcs: int
) -> np.ndarray:
    """The cells `rows` on the principal axes of the cells `basis`, in the first modality.

    Expression is log-normalised and cut to the 2,000 genes of highest variance.
    """
    cells, places = locate(source, names, layer)
    measured = next(iter(cells.modalities.values())).measured
    sample = read_features(measured, places[basis], np.arange(measured.rows.shape[1]))
    moments = Moments.zeros(1, sample.shape[1])
    moments.add(sample, np.zeros(len(basis), dtype=int))
    mean, variance = np.nan_to_num(moments.mean[0]), np.nan_to_num(moments.variance[0])
    columns = np.argsort(-variance)[:N_VARIABLE]
    unit = np.sqrt(np.where(variance > 0, variance, 1))[columns] if measured.scale == "units" else 1

    def centred(block: sparse.csr_array) -> np.ndarray:
        return np.nan_to_num((block.toarray() - mean[columns]) / unit).astype(np.float32)

    pca = PCA(min(n_pcs, len(basis), len(columns)), svd_solver="randomized", random_state=0)
    pca.fit(centred(sample[:, columns]))
    return pca.transform(centred(read_features(measured, places[rows], columns)))
