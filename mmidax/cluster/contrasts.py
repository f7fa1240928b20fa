"""What tells two groups of cells apart: genes that are on in one and off in the other."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmidax.cluster.criterion import FADED, FEW_CELLS, N_MARKERS, SIGNIFICANT_GENE, STANDARD_ERRORS
from mmidax.data.groups import Groups
from mmidax.preprocess.expression import Expression


@dataclass(frozen=True, eq=False)
class Cluster:
    """Some cells, with sums over them that add when two clusters are joined."""

    rows: np.ndarray
    sums: np.ndarray
    """[3, features] of the logs, their squares, and the values before the log."""

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, other: "Cluster") -> "Cluster":
        return Cluster(np.concatenate([self.rows, other.rows]), self.sums + other.sums)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean and variance of the logs, and the mean before the log."""
        mean, square, level = self.sums / np.float32(len(self))
        return mean, np.maximum(square - mean**2, 0), level


def summarise(cells: Expression, groups: Groups) -> list[Cluster]:
    return list(map(Cluster, groups, cells.sums(groups)))


def profiles(cells: Expression, clusters: list[Cluster]) -> np.ndarray:
    """[clusters, features] the log of the mean, on which depth has no effect. States are 0."""
    levels = np.array([cluster.moments[2] for cluster in clusters])
    return (np.log1p(levels) if cells.counts else levels) * ~cells.state_genes


class MarkerScores(NamedTuple):
    """How well single genes tell two clusters apart."""

    strength: float
    """From 0 to 1, which is for ten genes that every cell of one has and none of the other."""
    of_states: float
    """The same among the genes of states, which count in nothing else."""
    explained: float
    """The share of a gene's variance that lies between the two, summed over genes."""

    @property
    def sharpness(self) -> float:
        """High for a few decisive genes, as between types; low for a drift, as between donors."""
        return (self.strength + 0.01) / np.sqrt(1 + self.explained)


def markers(a: Cluster, b: Cluster, state_genes: np.ndarray) -> MarkerScores:
    genes, explained = explained_variance(a, b)
    scores = explained * specificity(a.moments[2][genes], b.moments[2][genes])
    of_states, n_states = state_genes[genes], int(np.count_nonzero(state_genes))
    return MarkerScores(
        best(scores[~of_states], len(state_genes) - n_states),
        best(scores[of_states], n_states),
        explained[~of_states].sum(),
    )


def weaker_fold(a: Cluster, b: Cluster, state_genes: np.ndarray) -> float:
    """How many times higher a cluster's best few genes are than in the other, at a low estimate.

    It is that of the cluster where it is less, and so is near 1 if one only adds to the other.
    """
    t = (a.moments[0] - b.moments[0]) / standard_error(a, b) * ~state_genes
    folds, n = [], np.clip(round(len(t) / 1000), 1, 3)  # A panel has fewer genes to choose from.
    for own, other, excess in ((a, b, t), (b, a, -t)):
        genes, least = np.flatnonzero(excess > STANDARD_ERRORS), 1 / len(other)  # One count.
        fold = np.log((own.moments[2][genes] + least) / (other.moments[2][genes] + least))
        folds.append(np.sort(fold * (1 - STANDARD_ERRORS / excess[genes]))[-n:].sum() / n)
    return float(np.exp(min(folds)))


def is_faded(a: Cluster, b: Cluster, others: list[Cluster]) -> bool:
    """Whether the smaller has lost genes, and with them what tells the larger from the `others`.

    Damaged cells of several types look alike, so their group is the state of no one type.
    """
    poorer, whole = (cluster.moments[0] for cluster in sorted((a, b), key=len))
    lines = [c.moments[0] - whole for c in others if c not in (a, b) and len(c) >= FEW_CELLS]
    if not lines or poorer.sum() > (1 - FADED) * whole.sum():
        return False
    return bool(np.median([line @ (poorer - whole) / (line @ line) for line in lines]) > FADED)


def explained_variance(a: Cluster, b: Cluster) -> tuple[np.ndarray, np.ndarray]:
    """The genes that differ, and a low estimate of their share between equal numbers of the two."""
    difference, error = np.abs(a.moments[0] - b.moments[0]), standard_error(a, b)
    genes = np.flatnonzero(difference > SIGNIFICANT_GENE * error)
    sure = np.square(difference[genes] - STANDARD_ERRORS * error[genes])
    return genes, sure / (sure + 2 * (a.moments[1][genes] + b.moments[1][genes]) + 1e-9)


def specificity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[genes] 1 for a gene that one side lacks, 0.45 for a tenfold change, 0.01 for twofold."""
    return np.square(np.square((first - second) / (np.abs(first) + np.abs(second) + 1e-9)))


def best(scores: np.ndarray, n_genes: int) -> float:
    """The mean of the best few of `n_genes`. A small panel has to make do with a tenth of them."""
    n = min(max(n_genes // 10, 3), N_MARKERS)
    return float(np.sort(scores)[-n:].sum() / n)


def standard_error(a: Cluster, b: Cluster) -> np.ndarray:
    """The larger of Student's and Welch's, since a small group may show no variance at all."""
    first, second = a.moments[1], b.moments[1]
    student, welch = first / len(b) + second / len(a), first / len(a) + second / len(b)
    return np.sqrt(np.maximum(student, welch) + 1e-12)
