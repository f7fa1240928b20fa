"""Differences that recur in unrelated lineages, which are states however clean their gap."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from mmidax.cluster.components import unit
from mmidax.cluster.contrasts import Cluster
from mmidax.cluster.criterion import FEW_CELLS, N_LINEAGES, N_RIVALS, PARALLEL, RESPONSE_GENES

_LARGEST = 100
"""The clusters that are searched. A shared response shows in the large ones."""


class Response(NamedTuple):
    pairs: np.ndarray
    """[n, 2] clusters that differ by it."""
    genes: np.ndarray
    """The columns that carry four fifths of it."""


def shared_response(centres: np.ndarray, sizes: np.ndarray) -> Response | None:
    """The best supported one among clusters with `centres` [clusters, genes], if there is any."""
    large = np.argsort(-sizes)[: min(_LARGEST, np.count_nonzero(sizes >= FEW_CELLS))]
    if len(large) < 2 * N_LINEAGES:
        return None
    centres = centres[large]
    nearest = np.argsort(cdist(centres, centres), axis=1)[:, 1 : N_RIVALS + 1]
    pairs = np.array(
        sorted({(min(a, b), max(a, b)) for a, near in enumerate(nearest) for b in near})
    )
    directions = unit(centres[pairs[:, 0]] - centres[pairs[:, 1]])
    found, most = None, 0.0
    for cosines in directions @ directions.T:
        strength = np.abs(cosines)
        alike = _disjoint(pairs, np.argsort(-strength)[: np.count_nonzero(strength > PARALLEL)])
        if len(alike) < N_LINEAGES:
            continue
        axis = unit(np.median(np.sign(cosines[alike, None]) * directions[alike], axis=0))
        alike = alike[_states_of_one_type(centres, pairs[alike], axis)]
        genes = np.argsort(-np.abs(axis))
        genes = genes[: np.searchsorted(np.cumsum(axis[genes] ** 2), 0.8) + 1]
        focused = len(genes) <= RESPONSE_GENES * len(axis)
        if focused and len(alike) >= N_LINEAGES and strength[alike].sum() > most:
            found, most = Response(large[pairs[alike]], genes), strength[alike].sum()
    return found


def reunited(clusters: list[Cluster], responding: list[tuple[Cluster, Cluster]]) -> list[Cluster]:
    """Join the `clusters` that are mostly the two sides of a pair that a response parted.

    With its leading genes set aside, its weaker ones can still part the type that responds most.
    """

    def match(side: Cluster) -> Cluster | None:
        def shared(cluster: Cluster) -> float:
            return np.isin(cluster.rows, side.rows).sum() / max(len(cluster), len(side))

        return next((cluster for cluster in clusters if shared(cluster) > 0.5), None)

    for a, b in (map(match, pair) for pair in responding):
        if a is not None and b is not None and a is not b:
            clusters = [*(other for other in clusters if other not in (a, b)), a + b]
    return clusters


def _states_of_one_type(centres: np.ndarray, pairs: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """[pairs] true for those that `axis` parts as a state shared across lineages would."""
    a, b = pairs.T
    lengths, middles = np.linalg.norm(centres[a] - centres[b], axis=1), centres[pairs].mean(1)
    # Apart from the state, one of the two is the other's nearest.
    flattened = centres - np.outer(centres @ axis, axis)
    nearest = (cdist(flattened, flattened) + np.diag(np.full(len(centres), np.inf))).argmin(1)
    kept = (nearest[a] == b) | (nearest[b] == a)
    if not kept.any():
        return kept
    # A state has the same two levels in every type. Doublets are strung out along their axis.
    levels = middles @ axis
    kept &= np.abs(levels - np.median(levels[kept])) < 0.7 * lengths
    # The long sides of a parallelogram are parallel too, and those are the types.
    apart = cdist(middles, middles[kept]).max(1, initial=0) / lengths
    return kept & (apart > 1) & ((kept & (apart > np.sqrt(2))).sum() >= 2)


def _disjoint(pairs: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    chosen: list[int] = []
    for i in ranked:
        if not np.isin(pairs[i], pairs[chosen]).any():
            chosen.append(i)
    return np.array(chosen, int)
