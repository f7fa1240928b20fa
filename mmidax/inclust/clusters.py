"""From the classifier's probabilities to each cell's type, confidence and novelty."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

_BLOCK = 8192
_NEGLIGIBLE = 1e-5
_STRANGE = 1.25
"""The distance, in `strangeness`, that gives one half."""
_MOST_DOUBT = 0.9
_STEEPNESS = 8


class Clusters(NamedTuple):
    """The network's clusters, as the sampled training cells fill them."""

    shown: np.ndarray
    """[clusters] false for an empty one, and for one that only catches new types to flag them."""
    known: np.ndarray
    """[clusters] true for a given label. With no labels, the same as `shown`."""
    means: np.ndarray
    """[clusters, latent]"""
    whitening: np.ndarray
    """[latent, latent] after which a known type's median cell is at 1 from its mean."""

    def strangeness(self, unified: np.ndarray) -> np.ndarray:
        """[cells] from 0 near the mean of a known cluster to 1 far from all of them.

        A type that training never met lands among the known ones rather than far outside them, so
        the distance to the nearest is weighted by its ratio to the distance to the next.
        """
        distances = np.sort(
            cdist(unified @ self.whitening, self.means[self.known] @ self.whitening)
        )
        ratio = distances[:, 0] / (distances[:, 1] + 1e-12) if self.known.sum() > 1 else 0.5
        power = (distances[:, 0] * ratio / _STRANGE) ** _STEEPNESS
        return power / (1 + power)


class Assignment(NamedTuple):
    """What a fit says of cells. One with no data has cluster -1, and NaN elsewhere."""

    cluster: np.ndarray
    probabilities: sparse.csr_array
    """[cells, clusters]"""
    novelty: np.ndarray
    unified: np.ndarray
    """[cells, latent]"""


def measure_clusters(
    unified: np.ndarray, y: np.ndarray, labels: np.ndarray, n_known: int, spare: bool
) -> tuple[Clusters, np.ndarray]:
    """The clusters, and each cell's. Without `spare`, only the given labels are shown."""
    chosen, numbers = np.where(labels >= 0, labels, y.argmax(1)), np.arange(y.shape[1])
    members = (chosen[:, None] == numbers).astype(np.float32)
    means = members.T @ unified / np.maximum(members.sum(0), 1)[:, None]
    shown = (numbers < n_known) | (members.any(0) & spare)
    known = numbers < n_known if n_known else shown
    deviations = (unified - means[chosen])[known[chosen]].astype(float)
    variances, axes = np.linalg.eigh(deviations.T @ deviations / len(deviations))
    # Directions that the network does not use would otherwise count as much as the others.
    whitening = axes / np.sqrt(variances + 0.1 * variances.mean() + 1e-12)
    usual = np.median(np.linalg.norm(deviations @ whitening, axis=1))
    return Clusters(shown, known, means, (whitening / (usual or 1)).astype(np.float32)), chosen


def assign(
    clusters: Clusters,
    unified: np.ndarray,
    classify: Callable[[slice], np.ndarray],
    present: np.ndarray,
    fixed: np.ndarray,
) -> Assignment:
    """Give each cell its `fixed` cluster [cells] if >= 0, or else the likeliest one shown."""
    chosen, probabilities, novelty = [], [], []
    for start in range(0, len(unified), _BLOCK):
        here = slice(start, start + _BLOCK)
        y, strange = classify(here), clusters.strangeness(unified[here])
        novelty.append(1 - y[:, clusters.known].sum(1) * (1 - strange))
        y = _with_doubt(y, np.minimum(strange, _MOST_DOUBT)[:, None], clusters)
        chosen.append(y.argmax(1))
        probabilities.append(_sparse(y * present[here, None]))
    return Assignment(
        np.where(present, np.where(fixed >= 0, fixed, np.concatenate(chosen)), -1),
        sparse.vstack(probabilities, format="csr"),
        np.where(present, np.concatenate(novelty).clip(0, 1), np.nan).astype(np.float32),
        np.where(present[:, None], unified, np.nan),
    )


def _with_doubt(y: np.ndarray, doubt: np.ndarray, clusters: Clusters) -> np.ndarray:
    """Spread over the known clusters what goes to hidden ones, and a share `doubt` of their own.

    So a new type that has no cluster gets no confident label either.
    """
    kept = y * np.where(clusters.known, 1 - doubt, clusters.shown)
    # The bound keeps the likeliest label ahead of the others, however unlikely they all are.
    spread = np.minimum(1 - kept.sum(1, keepdims=True), 1e3 * kept.sum(1, keepdims=True) + 1e-300)
    kept += spread.clip(0) * clusters.known / clusters.known.sum()
    return kept / kept.sum(1, keepdims=True)


def _sparse(y: np.ndarray) -> sparse.csr_array:
    y[y < _NEGLIGIBLE] = 0
    return sparse.csr_array(y / np.maximum(y.sum(1, keepdims=True), 1e-30), dtype=np.float32)
