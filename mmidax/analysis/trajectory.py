"""Which types run into each other, and the order of cells along such a path.

Both read the expression. `X_mmidax` is trained to pull types apart, and may then join them by
whatever is left, such as the cell cycle.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh
from sklearn.neighbors import KNeighborsRegressor

from mmidax.analysis.annotations import Annotated, as_labels, batch_keys, members, types_of
from mmidax.analysis.expression import expression_of, first_modality, principal_components
from mmidax.analysis.sampling import at_most, sample_with_rare
from mmidax.analysis.umap import N_NEIGHBOURS, fuzzy_graph, sampled_embedding
from mmidax.cluster.neighbours import nearest_neighbours
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.pca import principal_axes

logger = logging.getLogger(__name__)

N_PCS = 30
N_COMPONENTS = 10
_N_JOINT = 64
"""The two spaces overlap, and a search in more dimensions would take twice as long."""
_CELLS_FOR_PCA = 5_000
_LONGEST_GAP = 0.2
"""The share of the scale that one neighbourhood of cells may span, beyond its own share."""
_MOST_LEAK = 0.25
"""The share of a group's links that may leave it, if it is to count as apart."""


def connectivity(
    adata: Annotated,
    *,
    source: Any = None,
    layer: str | None = None,
    max_cells: int = 30_000,
    key: str = "mmidax",
    seed: int = 0,
) -> pd.DataFrame:
    """The pairs of types whose cells are among each other's nearest neighbours, closest first.

    Neighbours are near both in `X_mmidax` and in the expression's principal components. Returns a
    row for each `type` and `other`, with the `n_links` between them. `connectivity` is PAGA's: the
    links over those that random wiring would give, up to 1. It saturates among many types, and
    `shared` does not: it is the links' share of all that the smaller type's cells have.
    """
    rng = np.random.default_rng(seed)
    rows, z, types = sampled_embedding(adata, key, max_cells, rng)
    spaces = z, _components(adata, source, layer, rows, key, rng)
    points = np.hstack([space / (np.sqrt(space.var(axis=0).sum()) or 1) for space in spaces])
    points -= points.mean(axis=0)
    return links_between(points @ principal_axes(points, _N_JOINT), types)


def links_between(points: np.ndarray, types: pd.Categorical) -> pd.DataFrame:
    sizes = np.bincount(types.codes)
    # A small type has too few cells to fill its own lists of neighbours.
    k, ends = np.minimum(N_NEIGHBOURS - 1, sizes // 2), np.empty((2, 0), int)
    if k.any():
        neighbours = nearest_neighbours(points, k=int(k.max()))
        cells, ranks = np.nonzero(np.arange(k.max()) < k[types.codes, None])
        ends = np.sort([types.codes[cells], types.codes[neighbours[cells, ranks]]], axis=0)
    (one, other), links = np.unique(ends[:, ends[0] != ends[1]], axis=1, return_counts=True)
    by_chance = (k[one] + k[other]) * sizes[one] * sizes[other] / max(len(points) - 1, 1)
    degree = np.bincount(ends.ravel())
    columns = {
        "type": types.categories[one],
        "other": types.categories[other],
        "n_links": links,
        "connectivity": np.minimum(links / by_chance, 1),
        "shared": links / np.minimum(degree[one], degree[other]),
    }
    return pd.DataFrame(columns).sort_values("shared", ascending=False, ignore_index=True)


def pseudotime(
    adata: Annotated,
    root: str,
    *,
    types: Sequence[str] | None = None,
    source: Any = None,
    layer: str | None = None,
    max_cells: int = 30_000,
    key: str = "mmidax",
    seed: int = 0,
) -> pd.DataFrame:
    """The `type` and diffusion `pseudotime` of every cell, from 0 at the root to 1, by cell name.

    `root` names a cell, or a type, whose cell farthest from the other types is then taken. `types`
    keeps the path to those. A cell outside them, or beyond a break in the path from the root, has
    NaN. Cells beyond a sample of `max_cells` take the mean of their nearest neighbours in it.
    """
    labels, root, rng = types_of(adata, key), str(root), np.random.default_rng(seed)
    chosen = list(labels.categories if types is None else map(str, types))
    if unknown := [name for name in chosen if name not in labels.categories]:
        raise InputError(f"No type {examples(unknown)}. There are {examples(labels.categories)}.")
    usable = labels.isin(chosen)
    rows = np.flatnonzero(usable)
    starts = (labels == root if root in labels.categories else adata.obs.index == root)[rows]
    if not starts.any():
        raise InputError(
            f"The root {root!r} is none of the types {examples(chosen, 10)}, nor a cell of one."
        )
    sample = sample_with_rare(members(labels[rows]).values(), max_cells, rng)
    sample = np.union1d(sample, starts.argmax())
    points, time = _components(adata, source, layer, rows, key, rng), np.full(len(labels), np.nan)
    time[rows[sample]] = known = _diffusion_pseudotime(points[sample], starts[sample])
    if len(others := np.setdiff1d(np.arange(len(rows)), sample)):
        time[rows[others]] = _interpolated(points[sample], known, points[others])
    if (apart := usable & np.isnan(time)).any():
        logger.warning(
            "%s cells are not joined to the root, and get no pseudotime. Their types: %s.",
            *(f"{apart.sum():,}", examples(labels[apart].unique(), 8)),
        )
    return pd.DataFrame({"type": labels, "pseudotime": time}, index=adata.obs.index)


def _components(
    adata: Annotated,
    source: Any,
    layer: str | None,
    rows: np.ndarray,
    key: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """The principal components of these cells, less each batch's shift within the types."""
    counts = first_modality(expression_of(adata, source, layer)).counts
    points = principal_components(counts, at_most(rows, _CELLS_FOR_PCA, rng), rows, N_PCS)
    for name in batch_keys(adata, key):
        types, batches = types_of(adata, key).codes[rows], as_labels(adata.obs[name]).codes[rows]
        known, batches = np.unique(batches, return_inverse=True)
        points -= batch_shifts(points, types, batches, len(known))[batches]
    return points


def _diffusion_pseudotime(points: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Haghverdi et al. (2016), over the cells that a path joins to most of the `starts`."""
    if len(points) <= N_NEIGHBOURS:
        raise InputError(f"An order needs over {N_NEIGHBOURS} cells, not {len(points)}.")
    graph = fuzzy_graph(points)
    graph.eliminate_zeros()
    joined, pieces = np.arange(len(points)), connected_components(graph)[1]
    while True:
        joined = joined[pieces == np.bincount(pieces[starts[joined]]).argmax()]
        if (pieces := connected_components(own := graph[joined][:, joined])[1]).any():
            continue
        if len(joined) <= N_NEIGHBOURS:
            raise InputError(
                f"The root is one of only {len(joined)} cells that lie far from all others, so no "
                "path starts there. Choose another root."
            )
        diffused = diffusion_map(own)
        distance = np.linalg.norm(diffused - diffused[far_end(diffused, starts[joined])], axis=1)
        breaks = (_beyond_a_gap(axis / distance.max(), own) for axis in diffused.T)
        if not (pieces := next(filter(np.any, breaks), pieces)).any():
            time = np.full(len(points), np.nan)
            time[joined] = distance / distance.max()
            return time


def _beyond_a_gap(places: np.ndarray, graph: sparse.csr_array) -> np.ndarray:
    """[cells] true past a break along one axis of the diffusion map, if it has one.

    A few chance links join far cells to the graph, and diffusion crosses them so slowly that they
    take most of the scale. A break is a long stretch with hardly a cell, crossed by few links.
    """
    order = np.argsort(places)
    stretches = places[order[N_NEIGHBOURS:]] - places[order[:-N_NEIGHBOURS]]
    if stretches.max() > _LONGEST_GAP + 2 * N_NEIGHBOURS / len(places):
        links, start = graph[order][:, order], stretches.argmax()
        volume = np.cumsum(links.sum(axis=1))
        crossing = volume - 2 * np.cumsum(sparse.tril(links).sum(axis=1))
        leaks = crossing / np.minimum(volume, volume[-1] - volume).clip(1e-30)
        leaks = leaks[start : start + N_NEIGHBOURS]
        if leaks.min() < _MOST_LEAK:
            return places > places[order[start + leaks.argmin()]]
    return np.zeros(len(places), bool)


def diffusion_map(graph: sparse.csr_array) -> np.ndarray:
    """[cells, components] coordinates of a connected graph, in which distance is pseudotime.

    scanpy's `dpt` takes eigenvalues above 0.9994 for separate pieces, and so loses a long path.
    """
    density = sparse.diags_array(1 / graph.sum(axis=1))
    kernel = density @ graph @ density
    degree = sparse.diags_array(kernel.sum(axis=1) ** -0.5)
    start = np.random.default_rng(0).normal(size=graph.shape[0])
    n = min(N_COMPONENTS, len(start) - 1)
    values, vectors = eigsh(degree @ kernel @ degree, n, which="LA", v0=start, tol=1e-8)
    values, vectors = values[-2::-1], vectors[:, -2::-1]  # The highest is the stationary state.
    return vectors * values / np.maximum(1 - values, 1e-12)


def far_end(points: np.ndarray, starts: np.ndarray) -> int:
    """The cell among `starts` that lies farthest out on a diffusion map, away from the others."""
    # Along one direction: the cell at the greatest distance would be any outlier.
    outward = np.eye(points.shape[1])[0]
    if not starts.all():
        outward = points[starts].mean(axis=0) - points[~starts].mean(axis=0)
    return int(np.flatnonzero(starts)[(points[starts] @ outward).argmax()])


def _interpolated(known: np.ndarray, time: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The mean time of the five nearest known points, or NaN if most of them have none."""
    targets = np.column_stack([np.nan_to_num(time), np.isfinite(time)])
    total, share = KNeighborsRegressor(5).fit(known, targets).predict(points).T
    return total / np.where(share > 0.5, share, np.nan)
