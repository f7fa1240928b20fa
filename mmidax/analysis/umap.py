"""A UMAP of the embedding (McInnes et al. 2018), for looking at.

It is laid out in NumPy, since umap-learn compiles for longer than a small fit takes.
"""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mmidax.analysis.annotations import Annotated, embedding_of, members, types_of
from mmidax.analysis.sampling import sample_with_rare
from mmidax.cluster.neighbours import nearest_neighbours
from mmidax.preprocess.pca import principal_axes

N_NEIGHBOURS = 15
N_NEGATIVES = 3
# Points at a distance d have the affinity 1 / (1 + A d^2B). These fit a min_dist of 0.5.
A, B = 0.583, 1.334
_LARGEST_STEP = 4
_ROUNDS = 8
_N_BRIDGES, _BRIDGE_WEIGHT = 10, 0.3


def embedding_map(
    adata: Annotated, *, max_cells: int = 30_000, key: str = "mmidax", seed: int = 0
) -> pd.DataFrame:
    """The `type` and UMAP `x` and `y` of a sample of cells that keeps rare types, by cell name."""
    rng = np.random.default_rng(seed)
    rows, z, types = sampled_embedding(adata, key, max_cells, rng)
    if len(z) <= N_NEIGHBOURS or z.shape[1] <= 2 or not np.ptp(z, axis=0).any():
        points = np.pad(z, [(0, 0), (0, 1)])[:, :2]
    else:
        start = (centred := z - z.mean(axis=0)) @ principal_axes(centred, 2)
        points = _layout(_bridged(fuzzy_graph(z), z, rng), 10 * start / np.abs(start).max(), rng)
    columns = {"type": types, "x": points[:, 0], "y": points[:, 1]}
    return pd.DataFrame(columns, index=adata.obs.index[rows])


def sampled_embedding(
    adata: Annotated, key: str, max_cells: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, pd.Categorical]:
    """The rows, the embedding and the types of a sample that keeps rare types."""
    z, types = embedding_of(adata, f"X_{key}"), types_of(adata, key)
    rows = sample_with_rare(members(types, np.isfinite(z).all(axis=1)).values(), max_cells, rng)
    return rows, z[rows], types[rows]


def fuzzy_graph(points: np.ndarray) -> sparse.csr_array:
    """UMAP's symmetric weights between each point and its nearest neighbours."""
    n, k = len(points), N_NEIGHBOURS - 1  # UMAP counts a point among its own neighbours.
    neighbours = nearest_neighbours(points, k=k)
    distances = np.column_stack([np.linalg.norm(points - points[i], axis=1) for i in neighbours.T])
    beyond = distances - distances.min(1, keepdims=True)
    low, high = np.zeros((n, 1)), 2 * beyond.max(1, keepdims=True) + 1e-12
    for _ in range(20):  # Bisect for the width at which a point's weights sum to log2(k).
        width = (low + high) / 2
        weights = np.exp(-beyond / width)
        too_wide = weights.sum(axis=1, keepdims=True) > np.log2(N_NEIGHBOURS)
        low, high = np.where(too_wide, low, width), np.where(too_wide, width, high)
    graph = sparse.csr_array((weights.ravel(), neighbours.ravel(), np.arange(n + 1) * k), (n, n))
    return (graph + graph.T - graph * graph.T).tocsr()


def _bridged(
    graph: sparse.csr_array, points: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """With a weak link from each point to a nearby piece of the graph, if it has many pieces.

    Otherwise the islands of an atlas repel each other into a disc, whatever their relations.
    """
    n_pieces, pieces = connected_components(graph)
    if n_pieces <= 3 * _N_BRIDGES:
        return graph
    centres = pd.DataFrame(points).groupby(pieces).mean().to_numpy()
    nearby = nearest_neighbours(centres, k=_N_BRIDGES)
    anchors = np.unique(pieces, return_index=True)[1]
    targets = anchors[nearby[pieces, rng.integers(_N_BRIDGES, size=len(pieces))]]
    weights = np.full(len(pieces), _BRIDGE_WEIGHT)
    return graph + sparse.csr_array((weights, (np.arange(len(pieces)), targets)), graph.shape)


def _layout(graph: sparse.csr_array, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Stochastic descent, in which all points move at once. Points are complex numbers.

    In a round each point is drawn to one neighbour, chosen by weight, and pushed from a few others.
    """
    n = len(start)
    points = (start + rng.normal(0, 1e-3, start.shape)).astype("f4").view("c8")[:, 0].copy()
    # Each point's neighbours, repeated by weight, so that a row of this is one fair draw.
    cumulative = np.append(0, np.cumsum(graph.data))
    first, last = cumulative[graph.indptr[:-1]], cumulative[graph.indptr[1:]]
    quantiles = first + (last - first) * (np.arange(64)[:, None] + 0.5) / 64
    partners = graph.indices[cumulative.searchsorted(quantiles.T).T - 1]
    for rate in np.linspace(1, 0, 500 if n <= 10_000 else 200, endpoint=False, dtype="f4"):
        strangers = points[rng.permutation(n)]
        for _ in range(_ROUNDS):
            gap = points - points[partners[rng.integers(len(partners))]]
            squared = gap.real**2 + gap.imag**2 + 1e-6
            power = A * squared**B
            points -= rate * _clipped(gap * (2 * B * power / (squared * (1 + power))))
            for shift in rng.integers(n, size=N_NEGATIVES):
                gap = points - np.roll(strangers, shift)
                squared = gap.real**2 + gap.imag**2 + 1e-3
                points += rate * _clipped(gap * (2 * B / (squared * (1 + A * squared**B))))
    return np.column_stack([points.real, points.imag])


def _clipped(steps: np.ndarray) -> np.ndarray:
    return steps.view("f4").clip(-_LARGEST_STEP, _LARGEST_STEP).view("c8")
