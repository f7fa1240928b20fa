"""Small groups of training cells, by which a gene panel that the fit never saw is read."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.data.counts import Counts, padded
from mmidax.data.groups import streamed_sums, to_groups
from mmidax.data.unlog import as_counts
from mmidax.inclust.network import BLOCK
from mmidax.inclust.training_set import Selection

_MOST_PROTOTYPES = 200
_CELLS_PER_PROTOTYPE = 30
_PRIOR_CELLS = 10.0
"""A prototype is drawn towards its type as if by this many of the type's average cell."""
_MOST_GENES = 1000
_SHAPE = 2.0
_DEEPEST_PER_GENE = 20.0
_ADAPTING_ROUNDS = 4


class Prototypes(NamedTuple):
    """Every array has a row for each prototype."""

    profiles: np.ndarray
    """[prototypes, features] mean expression before the log, as a multiple of the gene's mean."""
    sizes: np.ndarray
    unified: np.ndarray
    y: np.ndarray


def find_prototypes(
    logs: Counts,
    mean: np.ndarray,
    unified: np.ndarray,
    y: np.ndarray,
    selection: Selection,
    seed: int,
) -> Prototypes:
    """Cut each cluster into pieces by μ, which keeps batches and conditions apart."""
    clusters = to_groups(y.argmax(1))
    shares = np.sqrt([len(rows) for rows in clusters])
    counts = np.minimum(_MOST_PROTOTYPES * shares / shares.sum(), shares**2 / _CELLS_PER_PROTOTYPE)
    pieces = [
        k_means_of_rows(mean, rows, int(n), seed) for rows, n in zip(clusters, counts, strict=True)
    ]
    parents = np.repeat(np.arange(len(pieces)), [len(each) for each in pieces])
    flat, codes = [rows for each in pieces for rows in each], np.zeros(len(mean), int)
    for code, rows in enumerate(flat):
        codes[rows] = code
    sums = streamed_sums(logs.transformed(lambda block: block.expm1()), codes, len(flat))
    sums /= np.maximum(selection.genes.means, 1e-30)
    n = sparse.csr_array(
        (np.ones(len(codes)), (codes, selection.groups))
    ) @ selection.measured.astype(float)
    family = (parents == np.arange(len(pieces))[:, None]).astype(float)
    of_type = (family @ sums + 1) / (family @ n + 1)
    profiles = (sums + _PRIOR_CELLS * of_type[parents]) / (n + _PRIOR_CELLS)
    return Prototypes(
        profiles.clip(1e-4, 6e4).astype(np.float16),
        np.bincount(codes),
        *(np.array([x[rows].mean(0) for rows in flat], np.float32) for x in (unified, y)),
    )


class PanelGenes(NamedTuple):
    """The genes of a query, and what each prototype expects of them."""

    columns: np.ndarray
    expected: np.ndarray
    """[prototypes, genes] in proportion."""

    @classmethod
    def of(cls, prototypes: Prototypes, means: np.ndarray, found: np.ndarray) -> "PanelGenes":
        """The most variable of the features `found`, given each one's mean expression."""
        columns = np.flatnonzero(found & (means > 0))
        profiles = prototypes.profiles[:, columns].astype(np.float32)
        spread = np.log1p(profiles * means[columns]).var(0)
        kept = np.sort(np.argsort(-spread, kind="stable")[:_MOST_GENES])
        return cls(columns[kept], profiles[:, kept] * means[columns[kept]])


def match_prototypes(
    query: Counts, panel: PanelGenes, prototypes: Prototypes
) -> tuple[np.ndarray, np.ndarray]:
    """u [cells, latent] and y [cells, clusters], averaged over the prototypes that fit a cell."""
    unified, y = [], []
    for _, counts in _counts(query, panel).blocks(BLOCK):
        weights = _weights(counts.toarray(), panel, prototypes)
        unified.append(weights @ prototypes.unified)
        y.append(weights @ prototypes.y)
    return np.concatenate(unified), np.concatenate(y)


def efficiencies(query: Counts, panel: PanelGenes, prototypes: Prototypes) -> np.ndarray:
    """[panel genes] how much more of each gene the query's technology detects than expected."""
    cells = [counts.toarray() for _, counts in _counts(query, panel).blocks(BLOCK)]
    factors, seen = np.ones(len(panel.columns)), sum(counts.sum(0) for counts in cells)
    for _ in range(_ADAPTING_ROUNDS):
        scaled = panel._replace(expected=(panel.expected * factors).astype(np.float32))
        depths = sum(counts.sum(1) @ _weights(counts, scaled, prototypes) for counts in cells)
        expected = depths / scaled.expected.sum(1) @ scaled.expected
        factors *= (seen + 5) / (expected + 5)
    return factors


def _counts(query: Counts, panel: PanelGenes) -> Counts:
    return query.columns(panel.columns).transformed(partial(as_counts, scale=query.scale))


def _weights(counts: np.ndarray, panel: PanelGenes, prototypes: Prototypes) -> np.ndarray:
    weights = _posterior(padded(counts, BLOCK), panel.expected, np.log(prototypes.sizes))
    return np.asarray(weights)[: len(counts)]


@jax.jit
def _posterior(counts: jax.Array, expected: jax.Array, log_prior: jax.Array) -> jax.Array:
    """[cells, prototypes] under a negative binomial, given each cell's total over the panel."""
    depth = counts.sum(1, keepdims=True)
    # Beyond this depth the noise is not that of counting, and a zero proves no more.
    counts *= jnp.minimum(1, _DEEPEST_PER_GENE * counts.shape[1] / jnp.maximum(depth, 1))
    depth = counts.sum(1, keepdims=True)
    shares = expected / expected.sum(1, keepdims=True)

    def log_normaliser(share: jax.Array) -> jax.Array:
        return ((counts + _SHAPE) * jnp.log1p(depth * share / _SHAPE)).sum(1)

    fit = jnp.dot(counts, jnp.log(shares + 1e-30).T, precision="highest")
    return jax.nn.softmax(fit - jax.lax.map(log_normaliser, shares).T + log_prior)
