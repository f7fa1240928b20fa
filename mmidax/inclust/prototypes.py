"""Small groups of training cells, by which a gene panel that the fit never saw is read."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.data.counts import Counts
from mmidax.data.groups import group_sums, streamed_sums, to_groups, to_labels
from mmidax.data.unlog import as_counts
from mmidax.engine.blocks import joined, on_cells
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

    def genes(self, means: np.ndarray, found: np.ndarray) -> np.ndarray:
        """The most variable of the features `found`, given each one's mean expression."""
        columns = np.flatnonzero(found & (means > 0))
        spread = np.log1p(self._expected(means, columns)).var(0)
        return np.sort(columns[np.argsort(-spread, kind="stable")[:_MOST_GENES]])

    def match(self, query: Counts, means: np.ndarray, genes: np.ndarray) -> Iterator[tuple]:
        """Blocks of u and y, averaged over the prototypes that fit a cell in these `genes`."""
        expected = self._expected(means, genes)
        for weights in on_cells(_posterior, _counts(query, genes), expected, np.log(self.sizes)):
            yield weights @ self.unified, (weights @ self.y).astype(float)

    def adapted(self, query: Counts, means: np.ndarray, genes: np.ndarray) -> "Prototypes":
        """As the query's technology would show them, which detects each gene more or less well."""
        counts, factors = _counts(query, genes).dense(np.arange(len(query))), np.ones(len(genes))
        for _ in range(_ADAPTING_ROUNDS):
            expected = (self._expected(means, genes) * factors).astype(np.float32)
            weights = joined(on_cells(_posterior, counts, expected, np.log(self.sizes)))
            due = counts.sum(1) @ weights / expected.sum(1) @ expected
            factors *= (counts.sum(0) + 5) / (due + 5)
        profiles = self.profiles.astype(np.float32)
        profiles[:, genes] *= factors
        return self._replace(profiles=profiles)

    def _expected(self, means: np.ndarray, genes: np.ndarray) -> np.ndarray:
        return self.profiles[:, genes].astype(np.float32) * means[genes]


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
    flat = [rows for each in pieces for rows in each]
    codes = to_labels(flat, len(mean))
    sums = streamed_sums(logs.transformed(lambda block: block.expm1()), codes, len(flat))
    sums /= np.maximum(selection.genes.means, 1e-30)
    n = sparse.csr_array((np.ones(len(codes)), (codes, selection.groups))) @ selection.measured
    of_type = (group_sums(sums, parents, len(pieces)) + 1) / (
        group_sums(n, parents, len(pieces)) + 1
    )
    profiles = (sums + _PRIOR_CELLS * of_type[parents]) / (n + _PRIOR_CELLS)
    return Prototypes(
        profiles.clip(1e-4, 6e4).astype(np.float16),
        np.bincount(codes),
        *(np.array([x[rows].mean(0) for rows in flat], np.float32) for x in (unified, y)),
    )


def _counts(query: Counts, genes: np.ndarray) -> Counts:
    return query.columns(genes).transformed(partial(as_counts, scale=query.scale))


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
