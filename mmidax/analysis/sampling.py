"""Bounded samples and cross-validation folds that do not lose rare groups."""

from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd


def at_most(rows: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= n else np.sort(rng.choice(rows, n, replace=False))


def few_of_each(groups: dict[str, np.ndarray], n: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {name: at_most(rows, n, rng) for name, rows in groups.items()}


def balanced_sample(groups: Iterable[np.ndarray], n: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `n` sorted rows, equally many from each group. Small groups pass on their share."""
    waiting = sorted(groups, key=len)
    chosen = [np.empty(0, dtype=np.int64)]
    for done, rows in enumerate(waiting):
        chosen.append(at_most(rows, max(n // (len(waiting) - done), 1), rng))
        n -= len(chosen[-1])
    return np.sort(np.concatenate(chosen))


def sample_with_rare(
    groups: Collection[np.ndarray], n: int, rng: np.random.Generator
) -> np.ndarray:
    """About `n` sorted rows. Half are shared equally among the groups; half follow their sizes."""
    even = balanced_sample(groups, n // 2, rng)
    others = np.setdiff1d(np.sort(np.concatenate([even[:0], *groups])), even, assume_unique=True)
    return np.union1d(even, at_most(others, max(n - len(even), 0), rng))


def deal_folds(
    target: np.ndarray, units: np.ndarray, n_folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Each cell's fold. A unit (a donor, or one cell) is never split between folds.

    Units are dealt out in the order of their target, so every fold spans its range, whether it is
    a number or a class code. scikit-learn's grouped splitters stratify only classes.
    """
    level = pd.Series(target).groupby(units).mean()
    order = level.iloc[rng.permutation(len(level))].sort_values(kind="stable").index
    return order.get_indexer(units) % n_folds
