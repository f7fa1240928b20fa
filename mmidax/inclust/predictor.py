"""A fitted inClust model on plain arrays: each cell's type, confidence and novelty."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from mmidax.data.counts import Counts
from mmidax.engine.blocks import joined
from mmidax.inclust.generation import Generator
from mmidax.inclust.metadata import Metadata, added_matrices, as_one_matrix
from mmidax.inclust.network import Network
from mmidax.inclust.prototypes import Prototypes
from mmidax.preprocess.normalise import Genes, normalised
from mmidax.preprocess.pca import Projection
from mmidax.preprocess.sampling import thinned

_BLOCK = 8192
_NEGLIGIBLE = 1e-5
_STRANGE = 1.25
"""The distance, in `strangeness`, that gives one half."""
_MOST_DOUBT = 0.9
_STEEPNESS = 8
_LEAST_FOR_NETWORK = 0.8
"""Cells with a smaller share of the network's genes are read by the prototypes."""
_CELLS_TO_JUDGE = 500
_ADAPTING_ROUNDS = 10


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

    def assign(self, unified: np.ndarray, y: np.ndarray) -> "Assignment":
        """Each cell's likeliest cluster of those that are shown.

        What goes to hidden clusters is spread over the known ones, and so is a strange cell's
        share of their own. So a new type that has no cluster gets no confident label either.
        """
        strange = self.strangeness(unified)
        novelty = (1 - y[:, self.known].sum(1) * (1 - strange)).clip(0, 1)
        y = y * np.where(self.known, 1 - np.minimum(strange, _MOST_DOUBT)[:, None], self.shown)
        kept = y.sum(1, keepdims=True)
        # The bound keeps the likeliest label ahead of the others, however unlikely they all are.
        y += np.minimum(1 - kept, 1e3 * kept + 1e-300).clip(0) * self.known / self.known.sum()
        y[y < _NEGLIGIBLE * y.sum(1, keepdims=True)] = 0
        probabilities = sparse.csr_array(y / y.sum(1, keepdims=True), dtype=np.float32)
        return Assignment(y.argmax(1), probabilities, novelty.astype(np.float32), unified)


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


@dataclass(frozen=True)
class Predictor:
    """Its methods take `data` on all the training features, of which it has those `found`."""

    network: Network
    genes: Genes
    projection: Projection
    clusters: Clusters
    generator: Generator
    prototypes: Prototypes | None
    """None for values that are not expression."""
    n_neighbours: int

    def is_panel(self, found: np.ndarray) -> bool:
        return self.prototypes is not None and found[self.genes.columns].mean() < _LEAST_FOR_NETWORK

    def encode(
        self, data: Counts, metadata: Metadata, found: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """μ and u, each [cells, latent]."""
        logs = normalised(data, self.genes, found).columns(self.genes.columns)
        added = added_matrices(logs, metadata, self.projection, self.n_neighbours)
        cells = logs, Counts.of(metadata.covariates), as_one_matrix(added, len(data))
        return self.network.encode(cells, found[self.genes.columns])

    def assign(
        self, data: Counts, metadata: Metadata, found: np.ndarray, fixed: np.ndarray
    ) -> Assignment:
        """By the network. `fixed` [cells] is a cluster to keep, or -1."""
        parts = np.split(self.encode(data, metadata, found)[1], range(_BLOCK, len(data), _BLOCK))
        blocks = ((unified, self.network.classify(unified)) for unified in parts)
        return self._assignment(blocks, data, np.flatnonzero(self.genes.shared & found), fixed)

    def assign_panel(self, data: Counts, found: np.ndarray, fixed: np.ndarray) -> Assignment:
        """By the prototypes, which needs no covariates."""
        assert self.prototypes is not None
        genes = self.prototypes.genes(self.genes.means, found)
        blocks = self.prototypes.match(data, self.genes.means, genes)
        return self._assignment(blocks, data, genes, fixed)

    def adapt(
        self, data: Counts, metadata: Metadata, found: np.ndarray, first: np.ndarray
    ) -> "Predictor":
        """Learn E for the last columns of the covariates, from a `first` guess [new, latent].

        Each round moves the new categories' cells onto the means of their likeliest clusters.
        """
        embedding, n_new = np.vstack([self.network.embedding, first]), len(first)
        wider = replace(self, network=self.network.with_embedding(embedding))
        new = sparse.csc_array(metadata.covariates[:, -n_new:].multiply(data.present[:, None]))
        members = (new[:, [i]].nonzero()[0] for i in range(n_new))
        rows = np.unique(np.concatenate([thinned(each, _CELLS_TO_JUDGE) for each in members]))
        unified, design = wider.encode(data, metadata, found)[1][rows], new[rows].toarray()
        move = np.zeros_like(first)
        for _ in range(_ADAPTING_ROUNDS):
            shifted = unified - design @ move
            residuals = unified - self.network.classify(shifted) @ self.clusters.means
            weighted = design.T * (1.05 - self.clusters.strangeness(shifted))
            move = np.linalg.solve(weighted @ design + np.eye(n_new), weighted @ residuals)
        embedding[-n_new:] += move
        responses = np.pad(self.generator.responses, [(0, 0), (0, n_new), (0, 0)])
        generator = self.generator._replace(responses=responses)
        return replace(self, network=self.network.with_embedding(embedding), generator=generator)

    def adapt_panel(self, data: Counts, found: np.ndarray) -> "Predictor":
        """Learn how well the panel's technology detects each gene."""
        assert self.prototypes is not None
        genes = self.prototypes.genes(self.genes.means, found)
        some = data.cells(thinned(np.flatnonzero(data.present), 4 * _CELLS_TO_JUDGE))
        return replace(self, prototypes=self.prototypes.adapted(some, self.genes.means, genes))

    def _assignment(
        self, blocks: Iterable[tuple], data: Counts, used: np.ndarray, fixed: np.ndarray
    ) -> Assignment:
        """From blocks of u and y. A cell with no label is also empty if it has no gene `used`."""
        found, present = joined(self.clusters.assign(*block) for block in blocks), data.present
        if len(used) < data.n_features and data.is_expression:
            n_detected = joined(data.columns(used).map(lambda _, block: np.diff(block.indptr)))
            present = present & ((n_detected > 0) | (fixed >= 0))
        return Assignment(
            np.where(present, np.where(fixed >= 0, fixed, found.cluster), -1),
            (sparse.diags_array(present.astype("f4")) @ found.probabilities).sorted_indices(),
            np.where(present, found.novelty, np.nan),
            np.where(present[:, None], found.unified, np.nan),
        )
