"""A quick two-dimensional map of the embedding, for looking at."""

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from mmidax.analysis.annotations import (
    Annotated,
    embedding_of,
    members,
    types_of,
)
from mmidax.analysis.sampling import at_most, balanced_sample

N_LANDMARKS = 1_200
N_ANCHORS = 5
MIN_FOR_TSNE = 20


def embedding_map(
    adata: Annotated, *, max_cells: int = 20_000, key: str = "mmidax", seed: int = 0
) -> pd.DataFrame:
    """The `type`, `x` and `y` of a sample of cells that keeps rare types, indexed by cell.

    t-SNE lays out 1,200 cells, and the others are placed among their nearest neighbours in z.
    """
    z, types = embedding_of(adata, f"X_{key}"), types_of(adata, key)
    rng = np.random.default_rng(seed)
    rows = _sample(types, np.isfinite(z).all(axis=1), max_cells, rng)
    z, types = z[rows], types[rows]
    if len(z) < MIN_FOR_TSNE or z.shape[1] <= 2 or not np.ptp(z, axis=0).any():
        points = np.pad(z, [(0, 0), (0, 1)])[:, :2]
    else:
        landmarks = _sample(types, np.ones(len(z), dtype=bool), N_LANDMARKS, rng)
        perplexity = min(15, len(landmarks) / 4)
        tsne = TSNE(perplexity=perplexity, max_iter=350, angle=1.0, random_state=seed)
        with threadpool_limits(1):  # On a busy machine, its threads spin for minutes.
            placed = tsne.fit_transform(z[landmarks])
        points = _place(z, z[landmarks], placed, rng)
        points[landmarks] = placed
    columns = {"type": types, "x": points[:, 0], "y": points[:, 1]}
    return pd.DataFrame(columns, index=adata.obs.index[rows])


def _sample(
    types: pd.Categorical, usable: np.ndarray, n: int, rng: np.random.Generator
) -> np.ndarray:
    """Half the rows are shared equally among the types, and half follow their sizes."""
    groups = members(types, usable).values()
    even = balanced_sample(groups, n // 2, rng)
    others = np.setdiff1d(np.flatnonzero(usable & (types.codes >= 0)), even, assume_unique=True)
    return np.union1d(even, at_most(others, max(n - len(even), 0), rng))


def _place(
    z: np.ndarray, landmarks: np.ndarray, placed: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    search = NearestNeighbors(n_neighbors=N_ANCHORS).fit(landmarks)
    anchors = placed[search.kneighbors(z, return_distance=False)]
    spacing = np.median(NearestNeighbors(n_neighbors=N_ANCHORS).fit(placed).kneighbors()[0])
    # Anchors on another island would strand the cell in the empty space between the two.
    near = np.linalg.norm(anchors - anchors[:, :1], axis=2, keepdims=True) <= 5 * spacing
    centre = (anchors * near).sum(axis=1) / near.sum(axis=1)
    return centre + rng.normal(scale=spacing / 2, size=centre.shape)
