"""Log-normalising and standardising, so that cells compare even if they measured other genes."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmidax.data.counts import Counts, with_values
from mmidax.data.groups import streamed_sums
from mmidax.data.scale import is_expression
from mmidax.errors import InputError
from mmidax.nn.normalise import LOG_TOTAL, Normaliser, log_normalised
from mmidax.preprocess.sampling import thinned

FEWEST_GENES = 10
_FEWEST_CELLS = 20
_EXPECTED_DETECTIONS = 5
_COMMON = 0.05


class Genes(NamedTuple):
    """What a fit knows of all its input's features."""

    shared: np.ndarray
    """[features] true where every group of cells measured it."""
    columns: np.ndarray
    """The shared features that the network sees."""
    means: np.ndarray
    """[features] the mean normalised expression before the log, where it was measured."""
    detection: np.ndarray
    """[features] the share of those cells in which it is not zero."""


def count_detections(rows: Counts, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """[groups, features] the number of cells in which each is not zero."""
    ones = rows.transformed(lambda block: with_values(block, np.ones(block.nnz)))
    return streamed_sums(ones, groups, n_groups)


def measured_genes(detections: np.ndarray, n_cells: int, rates: np.ndarray) -> np.ndarray:
    """[genes] false where a group's zeros stand for genes that it never measured.

    `rates` is how often other cells show each gene. Cells of other types lack such genes too, but
    then about as many are seen a few times as never. A panel has only the second kind.
    """
    common = (rates >= _COMMON) & (rates * n_cells >= _EXPECTED_DETECTIONS)
    never, rarely = (detections[common] == 0).sum(), np.isin(detections[common], [1, 2, 3]).sum()
    is_panel = n_cells >= _FEWEST_CELLS and never > max(5 * rarely + 5, 0.05 * common.sum())
    return detections > 0 if is_panel else np.ones(len(detections), bool)


def survey_genes(sample: Counts, groups: np.ndarray) -> tuple[Genes, np.ndarray]:
    """All the shared genes as `columns`, and [groups, genes] which ones each group measured."""
    sizes, n_genes = np.bincount(groups), sample.shape[1]
    measured = np.ones((len(sizes), n_genes), bool)
    if not is_expression(sample.scale):
        return Genes(measured[0], np.arange(n_genes), *np.ones((2, n_genes), "f4")), measured
    detections = count_detections(sample, groups, len(sizes))
    for group, (own, size) in enumerate(zip(detections, sizes, strict=True)):
        elsewhere = (detections.sum(0) - own) / max(len(groups) - size, 1)
        measured[group] = measured_genes(own, size, elsewhere)
    shared = np.asarray(measured.all(0))
    if shared.sum() < min(FEWEST_GENES, n_genes):
        raise InputError(
            f"Only {shared.sum()} genes were measured in every batch, and the others are all zero "
            "or missing in some. Use the same species and kind of gene name before joining them."
        )
    n_measured = np.maximum(sizes @ measured, 1)
    linear = sample.transformed(
        lambda x: x.expm1() if sample.scale == "log" else _shares(x, shared)
    )
    means = streamed_sums(linear, groups, len(sizes)).sum(0) / n_measured
    if sample.scale == "counts":
        means *= LOG_TOTAL / means.sum()
    detection = (detections.sum(0) / n_measured).astype("f4")
    return Genes(shared, np.flatnonzero(shared), means.astype("f4"), detection), measured


def normalised(measured: Counts, genes: Genes, found: np.ndarray | None = None) -> Counts:
    """Log-normalised rows of all the features, of which these cells have only those `found`.

    A cell's shared genes are scaled to their usual total, so a panel's values compare with those
    of a whole transcriptome. With all genes shared, counts are scaled to 10,000 and logs are kept.
    """
    if not is_expression(measured.scale) or (measured.scale == "log" and genes.shared.all()):
        return measured
    basis = genes.shared if found is None else genes.shared & found
    total = float(genes.means[basis].sum(dtype=float))

    def normalise(block: sparse.csr_array) -> sparse.csr_array:
        linear = block.expm1() if measured.scale == "log" else block
        library = (linear @ basis.astype(np.float64))[:, None]
        return log_normalised(linear, total * (library > 0), library)

    return measured.transformed(normalise, scale="log")


def usual_depth(logs: np.ndarray) -> float:
    """What to multiply values by, before the log, for a typical cell's smallest to be one count.

    At 10,000 a cell, the jump from no count to one drowns all else in shallow data.
    """
    some = thinned(logs, 2000)
    smallest = np.where(some > 0, some, np.inf).min(1)
    return float(1 / np.expm1(np.median(smallest).clip(np.log(2), np.log(LOG_TOTAL))))


def _shares(block: sparse.csr_array, shared: np.ndarray) -> sparse.csr_array:
    sums = block @ shared.astype(np.float64)
    factors = np.divide(1, sums, out=np.zeros_like(sums), where=sums > 0)
    return with_values(block, block.data * np.repeat(factors, np.diff(block.indptr)))


def standardiser(values: np.ndarray, *, by_column: bool) -> Normaliser:
    """Centres `values` and gives each column, or the average column, a variance of 1."""
    known = np.ma.masked_invalid(values) if np.isnan(values).any() else values
    centre, variance = (np.ma.filled(x, 0) for x in (known.mean(0), known.var(0)))
    variance = variance if by_column else np.full_like(variance, variance.mean())
    spread = np.where(variance > 1e-10 * centre**2, np.sqrt(variance), 1)
    return Normaliser(centre.astype(np.float32), spread.astype(np.float32))
