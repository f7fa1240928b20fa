"""How well arms agree on each category, and dropping the categories where they do not."""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from mmidax.mmidas.settings import Pruning

_FEW_PAIRED = 20
_DOUBT = 3


class Agreement(NamedTuple):
    """Counts of what pairs of arms chose for cells."""

    matrix: np.ndarray
    """[K, K] summed over pairs, with the pair's first arm in rows."""
    n_cells: np.ndarray
    """[K] the cells that at least one arm put in each category."""

    @property
    def overall(self) -> float:
        """Eq. 21. NaN if there was nothing to compare."""
        return float(np.trace(self.matrix) / self.matrix.sum()) if self.matrix.any() else np.nan

    @property
    def by_category(self) -> np.ndarray:
        """[K] the cells that both arms chose, over the larger of their counts; NaN for none."""
        larger = np.maximum(self.matrix.sum(0), self.matrix.sum(1))
        return np.diag(self.matrix) / np.where(larger > 0, larger, np.nan)

    def with_more_agreeing(self, n_cells: float) -> np.ndarray:
        """[K] the same with more cells that agree, so that no category fails for being rare."""
        larger = np.maximum(self.matrix.sum(0), self.matrix.sum(1))
        return (np.diag(self.matrix) + n_cells) / (larger + n_cells)


def agreement(
    choices: np.ndarray, present: np.ndarray, unseen: np.ndarray, n_categories: int
) -> Agreement:
    """Compare `choices` [modalities, arms, cells] where they cannot have been learned by heart.

    `present` is [modalities, cells], and `unseen` [arms, cells] is true where an arm was not
    trained on a cell. Within one modality it is enough that one arm of a pair was not: it can
    agree with the other only if the category generalises. Modalities are compared with each
    other, on cells that neither arm saw.
    """
    n_modalities, n_arms, _ = choices.shape
    arms = product(range(n_modalities), range(n_arms))
    matrix = np.zeros((n_categories, n_categories), int)
    chosen = [np.zeros(0, int)]
    for (m, a), (n, b) in combinations(arms, 2):
        if m == n and n_modalities > 1:
            continue
        fair = unseen[a] | unseen[b] if m == n else unseen[a] & unseen[b]
        cells = np.flatnonzero(fair & present[m] & present[n])
        first, second = choices[m, a, cells], choices[n, b, cells]
        np.add.at(matrix, (first, second), 1)
        chosen += [cells * n_categories + first, cells * n_categories + second]
    chosen_by_any = np.unique(np.concatenate(chosen)) % n_categories
    return Agreement(matrix, np.bincount(chosen_by_any, minlength=n_categories))


def prune(
    ranked: np.ndarray,
    present: np.ndarray,
    unseen: np.ndarray,
    active: np.ndarray,
    protected: np.ndarray,
    pruning: Pruning,
) -> tuple[np.ndarray, Agreement]:
    """The categories that stay, and the agreement before any were dropped.

    `ranked` is [modalities, arms, cells, choices]. The worst category goes first and its cells
    move to their next choice, so of two that are confused with each other, one survives.
    """
    active, first = active.copy(), None
    least = pruning.bar(len(ranked))
    for _ in range(pruning.per_round):
        choices = np.take_along_axis(ranked, active[ranked].argmax(-1)[..., None], -1)[..., 0]
        found = agreement(choices, present, unseen, len(active))
        first = first or found
        used = np.isin(np.arange(len(active)), choices.transpose(1, 0, 2)[:, present])
        # The paper's check gives a rare category no benefit of the doubt.
        scores = np.where(used, found.with_more_agreeing(_DOUBT if pruning.cross_fit else 1e-9), -1)
        scores[_unpaired(choices, present, len(active))] = np.inf
        scores[~active | protected] = np.inf
        if active.sum() == 1 or scores.min() >= least:
            break
        active[scores.argmin()] = False
    assert first is not None
    return active, first


def _unpaired(choices: np.ndarray, present: np.ndarray, n_categories: int) -> np.ndarray:
    """[K] true for types that the other modalities all but missed, and so cannot judge."""
    if len(present) == 1:
        return np.zeros(n_categories, bool)
    first, paired = choices[0, 0, present[0]], present[1:, present[0]].any(0)
    sizes, n_paired = (np.bincount(c, minlength=n_categories) for c in (first, first[paired]))
    return (n_paired < _FEW_PAIRED) & (2 * n_paired < sizes)
