"""The groups that lie within the reference's own types, such as the far end of a gradient.

A query's group differs from its type's mean as these do, and is new only if it goes beyond them.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd

from mmidax.data.groups import group_sums, to_groups
from mmidax.nn.normalise import log_normalised

CELLS_TO_GROUP = 3000
FEWEST = 10
"""The cells that a group needs."""
_GENES, _AXES, _CELLS_PER_GROUP, _MOST_GROUPS = 800, 20, 30, 30
_SHARING = 5
"""A gene that fewer of a group's cells have is not kept, since it would give their counts away."""
_ABSENT = 1e-8
_REACHED = 0.5
"""The share of its markers' rise, in logs, that makes a query's group a known one."""


class KnownGroups(NamedTuple):
    types: np.ndarray
    """[groups] the type of most of each one's cells."""
    log_shares: np.ndarray
    """[groups, genes]"""

    @classmethod
    def of(cls, counts: sparse.csr_array, types: np.ndarray) -> Self:
        """From at most `CELLS_TO_GROUP` cells."""
        groups = small_groups(counts)
        usual = [np.bincount(types[rows]).argmax() for rows in to_groups(groups)]
        detected = group_sums(counts.sign(), groups, len(usual)).toarray()
        logs = np.where(detected >= _SHARING, log_shares(counts, groups), np.log(_ABSENT))
        return cls(np.array(usual), logs.astype("f2"))

    def genes(self, columns: np.ndarray) -> Self:
        shares = np.exp(self.log_shares[:, columns], dtype="f4")
        return self._replace(log_shares=np.log(shares / shares.sum(1, keepdims=True)))

    def reach(self, k: int, markers: np.ndarray, usual: np.ndarray, seen: np.ndarray) -> bool:
        """Whether a group of type `k` has `markers` that rise from `usual` nearly to `seen`.

        Both are [genes] log shares.
        """
        known = self.log_shares[np.ix_(self.types == k, markers)]
        reached = (np.minimum(known, seen[markers]) - usual[markers]).sum(1)
        return bool((reached > _REACHED * (seen - usual)[markers].sum()).any())


def log_shares(counts: sparse.csr_array, groups: np.ndarray) -> np.ndarray:
    """[groups, genes] with every cell counting alike."""
    sums = group_sums(
        sparse.diags_array(1 / (counts.sum(axis=1) + 1e-6)) @ counts, groups, groups.max() + 1
    )
    return np.log(sums.toarray() / np.bincount(groups)[:, None] + _ABSENT)


def small_groups(counts: sparse.csr_array) -> np.ndarray:
    """[cells] more groups than there are types, by k-means."""
    if counts.shape[0] < 2 * _CELLS_PER_GROUP or counts.shape[1] < 2:
        return np.zeros(counts.shape[0], int)
    logs = log_normalised(counts, max(np.median(counts.sum(axis=1)), 1))
    variances = logs.power(2).mean(axis=0) - logs.mean(axis=0) ** 2
    x = logs[:, np.argsort(-variances)[:_GENES]].toarray()
    turns, lengths, _ = randomized_svd(x - x.mean(0), _AXES, n_iter=2, random_state=0)
    points = turns * lengths
    n = min(len(x) // _CELLS_PER_GROUP, _MOST_GROUPS, len(np.unique(points.round(3), axis=0)))
    fitted = KMeans(n, n_init=1, random_state=0).fit(points)
    large = np.bincount(fitted.labels_, minlength=n) >= FEWEST
    return np.unique(fitted.transform(points)[:, large].argmin(1), return_inverse=True)[1]
