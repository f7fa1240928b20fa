"""The kNN graph of a group of cells, in that group's own principal components."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.cluster.contrasts import Cluster
from mmidax.cluster.criterion import N_COMPONENTS, N_GENES, N_NEIGHBOURS
from mmidax.data.groups import to_groups
from mmidax.data.rows import padded
from mmidax.engine.blocks import BLOCK, dealt_blocks, on_blocks, padded_width, split_blocks, widened
from mmidax.preprocess.batch_shifts import batch_shifts
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.pca import weighted_axes
from mmidax.preprocess.variable_genes import highly_variable_genes

_WIDTH = 64
"""Points are padded to a multiple of this, and their number to a power of 4, to compile less."""


def components(cells: Expression, rng: np.random.Generator) -> np.ndarray:
    """[cells, n] less the batches' shifts. Counts get unit length, which evens out depth."""
    # With far more genes than cells, noise would hide the weaker components.
    n_genes = next((n for n in (N_GENES // 4, N_GENES // 2) if len(cells) < n), N_GENES)
    everyone = np.arange(len(cells))
    mean, variance, _ = Cluster(everyone, cells.sums([everyone])[0]).moments
    genes = highly_variable_genes(cells, mean, variance, n_genes)
    # Halfway to equal variances: markers are often faint, but so is noise.
    scale = (variance[genes] + 0.05) ** (-0.25 * cells.counts)
    blocks = cells.residuals(genes, mean, padded(scale, padded_width(len(genes))), everyone)
    if cells.batches is not None and cells.kinds is not None:
        x, batches = (
            np.concatenate(blocks)[: len(cells)],
            np.unique(cells.batches, return_inverse=True)[1],
        )
        x -= batch_shifts(x, cells.kinds, batches, batches.max() + 1)[batches]
        blocks = dealt_blocks(x - x.mean(0))
    # Outlying cells would each claim a component, so they count for less in finding them.
    norms = on_blocks(_norms, blocks)[: len(cells)] + 1e-12
    weights = np.minimum(1, np.median(norms) / norms).clip(1e-6) ** 2
    points = on_blocks(_projected, blocks, weighted_axes(blocks, weights, len(genes), rng))
    points = points[: len(cells), : min(N_COMPONENTS, max(2, len(cells) // 5))]
    return unit(points) if cells.counts else points


_norms = jax.jit(partial(jnp.linalg.norm, axis=1))
_projected = jax.jit(partial(jnp.dot, precision="highest"))


def unit(points: np.ndarray) -> np.ndarray:
    return points / (np.linalg.norm(points, axis=-1, keepdims=True) + 1e-12)


def nearest_neighbours(
    points: np.ndarray, allowed: np.ndarray | None = None, k: int = 10
) -> np.ndarray:
    """[cells, at most k] the nearest other cells among those that are `allowed` [cells]."""
    allowed = np.ones(len(points), bool) if allowed is None else allowed
    rows = np.flatnonzero(allowed)
    points = (points - points.mean(0)).astype(np.float32)
    points = widened(points, points.shape[1] + -points.shape[1] % _WIDTH)
    room = _room(len(rows))
    known = padded(points[rows], room)
    half_norms = np.where(np.arange(room) < len(rows), (known**2).sum(1) / 2, np.inf)
    search = partial(_search, k=max(k, N_NEIGHBOURS) + 1)
    found = on_blocks(search, split_blocks(points), known.T, half_norms.astype(np.float32))
    found = rows[found[: len(points), : min(k + 1, len(rows))]]
    itself = found == np.arange(len(points))[:, None]
    itself[~itself.any(1), -1] = True
    return found[~itself].reshape(len(points), -1)


def _room(n_points: int) -> int:
    room = BLOCK * 4 ** int(np.ceil(np.log2(max(n_points / BLOCK, 1)) / 2))
    return min(room, n_points + -n_points % (8 * BLOCK))


@partial(jax.jit, static_argnames="k")
def _search(block: jax.Array, known: jax.Array, half_norms: jax.Array, k: int) -> jax.Array:
    return jax.lax.top_k(jnp.dot(block, known, precision="highest") - half_norms, k)[1]


def shared_neighbour_graph(points: np.ndarray) -> sparse.csr_array:
    """Symmetric links to near cells, weighed by the Jaccard index of their neighbourhoods."""
    neighbours = nearest_neighbours(points, k=min(N_NEIGHBOURS, max(4, len(points) // 8)))
    n, k = neighbours.shape
    closed = np.full((_room(n), N_NEIGHBOURS + 1), -1, np.int32)
    closed[:n, : k + 1] = np.column_stack([np.arange(n), neighbours])
    shared = on_blocks(_shared, split_blocks(closed[:n]), closed)[:n, 1 : k + 1].ravel()
    links = shared / (2 * (k + 1) - shared), neighbours.ravel(), np.arange(n + 1) * k
    near = sparse.csr_array(links, (n, n))
    return (near + near.T).tocsr()


@jax.jit
def _shared(block: jax.Array, closed: jax.Array) -> jax.Array:
    """How many of its own a cell's neighbourhood has in common with each of theirs. -1 pads."""
    theirs = closed[block]
    found = reduce(jnp.logical_or, (theirs == own[:, None, None] for own in block.T))
    return (found & (theirs >= 0)).sum(2, dtype=float)


def neighbours_within(
    points: np.ndarray, allowed: np.ndarray, strata: list[np.ndarray], k: int = 10
) -> np.ndarray:
    """[cells, k] allowed neighbours from the last of `strata` in which a cell has enough.

    Each stratum is a partition [cells]. A cell that has none in any is its own neighbour.
    """
    found = np.repeat(np.arange(len(points))[:, None], k, axis=1)
    for level, stratum in enumerate(strata):
        for rows in to_groups(stratum):
            if allowed[rows].sum() > (k if level else 1):
                near = rows[nearest_neighbours(points[rows], allowed[rows], k)]
                found[rows] = near[:, np.arange(k) % near.shape[1]]
    return found
