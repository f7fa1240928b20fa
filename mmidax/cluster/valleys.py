"""Whether two groups of cells are two types, or two ends of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from mmidax.data.groups import Groups

_BETWEEN = np.linspace(0.3, 0.7, 5)
_HALF_WIDTHS = np.array([[0.15], [0.25]])
_CONCAVITY = -0.5
"""One population's density f is taken to have a convex f ** -0.5. That holds for normal, uniform
and skewed gradients and for tails as heavy as Cauchy's, but not for a rare type beside a large
one, even where the rare type is only a shoulder."""


class Gap(NamedTuple):
    """What lies between two groups, along the line that best tells them apart."""

    significance: float
    """The shortfall of cells between them, in standard errors."""
    valley: float
    """The density between them, over the least that one population could have there."""
    separation: float
    """The distance between their means, in standard deviations."""
    smaller: int
    """The size of the smaller group."""


@dataclass(frozen=True)
class Criterion:
    """What a gap must show for its two sides to be types."""

    significance: float = 3.6
    valley: float = 0.67
    """With enough cells any ripple is significant, so the valley must be deep as well."""
    separation: float = 5.0
    """Rare types have too few cells for a significant valley, and pass by being this far off."""
    min_cells: int = 6

    def accepts(self, gap: Gap) -> bool:
        if gap.smaller < self.min_cells:
            return False
        clean = gap.separation > self.separation * (1 + gap.smaller**-0.5) and gap.significance > 2
        return clean or (gap.significance > self.significance and gap.valley < self.valley)


def measure_gap(points: np.ndarray, second: np.ndarray) -> Gap:
    """The gap between the `points` [cells, n] where `second` is false and where it is true."""
    line = discriminant(points, second)
    a, b = line[~second], line[second]
    separation = (b.mean() - a.mean()) / np.sqrt((a.var() + b.var()) / 2 + 1e-12)
    low, high = np.median(a), np.median(b)
    valley = _deepest_valley((line - low) / (high - low)) if high > low else (0.0, 1.0)
    return Gap(*valley, float(separation), min(len(a), len(b)))


def discriminant(points: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[cells] Fisher's discriminant, shrunk so that it cannot carve a valley out of noise."""
    a, b = points[~second], points[second]
    centred = np.concatenate([a - a.mean(0), b - b.mean(0)])
    n_cells, n = centred.shape
    within = centred.T @ centred / n_cells
    ridge = (0.5 + 2 * n / (n_cells + n)) * np.trace(within) / n + 1e-9
    return points @ np.linalg.solve(within + ridge * np.eye(n), b.mean(0) - a.mean(0))


def settle_border(points: np.ndarray, second: np.ndarray, rounds: int = 4) -> np.ndarray:
    """Move the border between two groups to where two normals on their discriminant cross."""
    for _ in range(rounds):
        line = discriminant(points, second)
        sides = line[~second], line[second]
        pooled = sum(side.var() * len(side) for side in sides) / len(line) + 1e-12
        between = np.clip(line, sides[0].mean(), sides[1].mean())
        scores = []
        for side in sides:
            variance = (side.var() + pooled) / 2
            scores.append(
                np.log(len(side) ** 2 / variance) - (between - side.mean()) ** 2 / variance
            )
        moved = scores[1] > scores[0]
        if min(moved.sum(), (~moved).sum()) < 3 or (moved == second).all():
            break
        second = moved
    return second


def _deepest_valley(line: np.ndarray) -> tuple[float, float]:
    """Count cells in equal windows at the two groups' medians, 0 and 1, and between them."""
    line, centres = np.sort(line), np.array([0, 1, *_BETWEEN])
    above, below = (np.searchsorted(line, centres + side * _HALF_WIDTHS) for side in (1, -1))
    counts = above - below + 0.5
    left, right, between = counts[:, :1], counts[:, 1:2], counts[:, 2:]
    from_left, from_right = (1 - _BETWEEN) * left**_CONCAVITY, _BETWEEN * right**_CONCAVITY
    least = (from_left + from_right) ** (1 / _CONCAVITY)
    # The root of a count has variance 1/4; that of the bound follows by the delta method.
    bound_variance = (from_left**2 / left + from_right**2 / right) / (from_left + from_right) ** 2
    shortfall = 2 * (np.sqrt(least) - np.sqrt(between)) / np.sqrt(1 + least * bound_variance)
    best = shortfall.argmax()
    return float(shortfall.flat[best]), float((between / least).flat[best])


def side_by_side(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of both groups, and which of them are the second's."""
    rows = np.concatenate([first, second])
    return rows, np.arange(len(rows)) >= len(first)


def near_pairs(centres: np.ndarray, n_nearest: int) -> list[tuple[int, int]]:
    """Each centre with its nearest others."""
    distances = cdist(centres, centres, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances, axis=1)[:, : min(n_nearest, len(centres) - 1)].tolist()
    return sorted({(min(a, b), max(a, b)) for a, others in enumerate(nearest) for b in others})


def join_until_apart(
    groups: Groups,
    centre: Callable[[np.ndarray], np.ndarray],
    gap: Callable[[np.ndarray, np.ndarray], Gap],
    criterion: Criterion,
    n_nearest: int,
) -> Groups:
    """Join neighbouring groups, the least separated first, until all that remain are apart."""
    groups, centres = list(groups), [centre(group) for group in groups]
    alive = list(range(len(groups)))
    gaps: dict[tuple[int, int], Gap] = {}
    while len(alive) > 1:
        near = near_pairs(np.array([centres[i] for i in alive]), n_nearest)
        pairs = [(alive[a], alive[b]) for a, b in near]
        gaps |= {(a, b): gap(groups[a], groups[b]) for a, b in pairs if (a, b) not in gaps}
        failed = [pair for pair in pairs if not criterion.accepts(gaps[pair])]
        if not failed:
            break
        a, b = min(failed, key=lambda pair: gaps[pair].separation)
        alive = [*(i for i in alive if i not in (a, b)), len(groups)]
        groups.append(np.concatenate([groups[a], groups[b]]))
        centres.append(centre(groups[-1]))
    return [groups[i] for i in alive]
