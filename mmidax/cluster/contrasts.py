"""What tells two groups of cells apart: genes that are on or off, and a valley between them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmidax.cluster.criterion import CELLS_PER_SIDE, N_MARKERS, STANDARD_ERRORS
from mmidax.data.groups import Groups, group_sums
from mmidax.preprocess.expression import Expression, like

_SIGNIFICANT = 3.5
_GENES_ON_LINE = 600
_GRADIENTS = 3
_DEEP = 0.3
_BETWEEN = np.linspace(0.3, 0.7, 5)
_HALF_WIDTHS = np.array([[0.15], [0.25]])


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
    clusters = []
    for rows in groups:
        logs, zeros = cells.logged[rows], np.zeros(len(rows), int)
        linear = np.expm1(logs.data) if cells.counts else logs.data
        sums = [group_sums(like(logs, x), zeros, 1) for x in (logs.data, logs.data**2, linear)]
        clusters.append(Cluster(rows, np.concatenate([each.toarray() for each in sums])))
    return clusters


def profiles(cells: Expression, clusters: list[Cluster]) -> np.ndarray:
    """[clusters, features] the log of the mean, on which depth has no effect. States are 0."""
    levels = np.array([cluster.moments[2] for cluster in clusters])
    return (np.log1p(levels) if cells.counts else levels) * ~cells.state_genes


class Markers(NamedTuple):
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


def markers(a: Cluster, b: Cluster, state_genes: np.ndarray) -> Markers:
    explained = explained_variance(a, b)
    scores = explained * specificity(a.moments[2], b.moments[2])
    identity = ~state_genes
    return Markers(best(scores[identity]), best(scores[state_genes]), explained[identity].sum())


def explained_variance(a: Cluster, b: Cluster) -> np.ndarray:
    """[features] a low estimate of the share that would lie between equal numbers of the two."""
    difference, error = np.abs(a.moments[0] - b.moments[0]), _standard_error(a, b)
    sure = np.where(difference > _SIGNIFICANT * error, difference - STANDARD_ERRORS * error, 0)
    return sure**2 / (sure**2 + 2 * (a.moments[1] + b.moments[1]) + 1e-9)


def specificity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[genes] 1 for a gene that one side lacks, 0.45 for a tenfold change, 0.01 for twofold."""
    return np.square(np.square((first - second) / (np.abs(first) + np.abs(second) + 1e-9)))


def best(scores: np.ndarray) -> float:
    """The mean of the best few. A small panel has to make do with a tenth of its genes."""
    n = int(np.clip(len(scores) // 10, 3, N_MARKERS))
    return float(np.partition(scores, -n)[-n:].sum() if len(scores) > n else scores.sum()) / n


def _standard_error(a: Cluster, b: Cluster) -> np.ndarray:
    """The larger of Student's and Welch's, since a small group may show no variance at all."""
    first, second = a.moments[1], b.moments[1]
    student, welch = first / len(b) + second / len(a), first / len(a) + second / len(b)
    return np.sqrt(np.maximum(student, welch) + 1e-12)


class Gap(NamedTuple):
    """What lies between two clusters, along the line that tells them apart."""

    significance: float = 0.0
    """The shortfall of cells between them, in standard errors."""
    valley: float = 1.0
    """The density between them, over the least that one population could have there."""
    separation: float = 0.0
    """The distance between them, in standard deviations."""
    true_separation: float = 0.0
    """The same with only the spread that two halves of the genes agree on, and so no noise."""


def measure_gap(
    cells: Expression,
    a: Cluster,
    b: Cluster,
    rng: np.random.Generator,
    sizes: tuple[int, int] | None = None,
) -> Gap:
    """Each cell is placed on a line that was learned without it, so noise digs no valley.

    `sizes` are those of the groups that the clusters are samples of.
    """
    if min(len(a), len(b)) < 3:
        return Gap()
    t = np.abs(a.moments[0] - b.moments[0]) / _standard_error(a, b) * ~cells.state_genes
    genes = np.argsort(-t)[: np.clip(np.count_nonzero(t > 1.2), 20, _GENES_ON_LINE)]
    first, second = (rng.permutation(side.rows)[:CELLS_PER_SIDE] for side in (a, b))
    n = len(first)
    x = cells.residuals(genes, np.concatenate([first, second]))
    taken = np.array([n, len(second)])
    weights = np.repeat(np.array(sizes or (len(a), len(b))) / taken, taken)
    # Without its gradients a curved continuum is pressed flat, which makes a shallow false valley.
    sharper = _gap_on(_cross_fitted_lines(_without_gradients(x, n, rng), n), n, weights)
    return sharper if sharper.valley < _DEEP else _gap_on(_cross_fitted_lines(x, n), n, weights)


def _gap_on(halves: np.ndarray, n_first: int, weights: np.ndarray) -> Gap:
    lines = np.column_stack([halves.sum(1), halves])
    low, high = (np.median(side, axis=0) for side in np.split(lines, [n_first]))
    if high[0] <= low[0]:
        return Gap()
    lines = (lines - low) / np.maximum(high - low, 1e-6)

    def variance(line: np.ndarray) -> float:
        """Within the two sides, and robust to strays from a third type."""
        sides = np.split(line, [n_first])
        return float(np.mean([np.median(np.abs(s - np.median(s))) ** 2 for s in sides])) / 0.455

    whole, first, second = lines.T
    shared = spread = variance(whole)
    if (high > low).all():
        noise = variance((first - second) / 2)
        doubt = noise * np.sqrt(1 / n_first + 1 / (len(whole) - n_first))
        shared = min(max(variance((first + second) / 2) - noise, 0) + 2 * doubt, spread)
    separations = (np.array([spread, shared]) + 1e-3) ** -0.5
    return Gap(*deepest_valley(whole, weights), *separations.tolist())


def _without_gradients(x: np.ndarray, n_first: int, rng: np.random.Generator) -> np.ndarray:
    """Shrink the few axes along which both sides vary most, which would blur the line."""
    if min(x.shape) < 10 * _GRADIENTS:
        return x
    within = np.concatenate([side - side.mean(0) for side in np.split(x, [n_first])])
    axes = rng.standard_normal((x.shape[1], _GRADIENTS + 1), dtype=np.float32)
    for _ in range(3):
        axes = np.linalg.qr(within.T @ (within @ axes))[0]
    scores = within @ axes
    variances, rotation = np.linalg.eigh(scores.T @ scores)
    axes = axes @ rotation
    return x - (x @ axes * (1 - np.sqrt(max(variances[0], 0) / variances.clip(1e-9)))) @ axes.T


def _cross_fitted_lines(x: np.ndarray, n_first: int) -> np.ndarray:
    """[cells, 2] a discriminant in each half of the genes, from the means of the other cells."""
    a, b = x[:n_first], x[n_first:]
    (mean_a, var_a), (mean_b, var_b) = ((side.mean(0), side.var(0)) for side in (a, b))
    error = np.sqrt(np.maximum(var_a / len(a) + var_b / len(b), var_a / len(b) + var_b / len(a)))
    own = np.concatenate([(a - mean_a) / (len(a) - 1), (mean_b - b) / (len(b) - 1)])
    weights = own + (mean_b - mean_a)
    weights -= weights.clip(-STANDARD_ERRORS * error, STANDARD_ERRORS * error)
    own[n_first:] *= -1
    variance = (var_a + var_b) / 2
    weights *= x - (mean_a + mean_b - own) / 2
    half = np.isin(np.arange(x.shape[1]) % 4, (0, 3))  # The genes come best first.
    scale = 1 / (variance + 0.2 * variance.mean() + 1e-9)
    return weights @ np.column_stack([half * scale, ~half * scale])


def deepest_valley(line: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The significance and height of the lowest density between two groups, at 0 and 1.

    One population is taken to be log-concave, as normal, even and skewed gradients are, so that
    its density between two points is at least the geometric mean of those at the points.
    """
    order, centres = np.argsort(line), np.array([0, 1, *_BETWEEN])
    above, below = (np.searchsorted(line[order], centres + s * _HALF_WIDTHS) for s in (1, -1))
    running = np.concatenate([[0], np.cumsum(weights[order])])
    counts, density = above - below + 0.5, running[above] - running[below] + 0.5
    least, between = density[:, :1] ** (1 - _BETWEEN) * density[:, 1:2] ** _BETWEEN, density[:, 2:]
    # The root of a count has variance 1/4; that of the bound follows by the delta method.
    of_bound = least * ((1 - _BETWEEN) ** 2 / counts[:, :1] + _BETWEEN**2 / counts[:, 1:2])
    shortfall = 2 * (np.sqrt(least) - np.sqrt(between))
    shortfall /= np.sqrt(between / counts[:, 2:] + of_bound)
    deepest = shortfall.argmax()
    return float(shortfall.flat[deepest]), float((between / least).flat[deepest])
