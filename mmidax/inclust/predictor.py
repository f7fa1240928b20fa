"""A fitted inClust model on plain arrays: each cell's type, confidence and novelty."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from mmidax.confidence.unmeasured import measured_by_group, same_genes
from mmidax.data.counts import Counts
from mmidax.inclust.generation import Generator, carried_over, decode_all, moved
from mmidax.inclust.metadata import Metadata, added_matrices, joined
from mmidax.inclust.network import BLOCK, Encoded, Network
from mmidax.inclust.prototypes import PanelGenes, Prototypes, efficiencies, match_prototypes
from mmidax.preprocess.normalise import Genes, is_expression, normalised
from mmidax.preprocess.pca import Projection
from mmidax.preprocess.sampling import thinned

_BLOCK = 8192
_NEGLIGIBLE = 1e-5
_STRANGE = 1.25
"""The distance, in `strangeness`, that gives one half."""
_MOST_DOUBT = 0.9
_STEEPNESS = 8
LEAST_FOR_NETWORK = 0.8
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
        return self.prototypes is not None and found[self.genes.columns].mean() < LEAST_FOR_NETWORK

    def by_genes(
        self, data: Counts, groups: np.ndarray, found: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The rows and genes of each set of cells that measured the same genes, zeros aside."""
        rates = self.genes.detection * (found & self.genes.shared)
        measured = found & measured_by_group(data, groups, rates)
        return [(rows, measured[group]) for rows, group in same_genes(groups, measured)]

    def encode(self, data: Counts, metadata: Metadata, found: np.ndarray) -> Encoded:
        rows = normalised(data, self.genes, found).columns(self.genes.columns)
        added = added_matrices(rows, data.present, metadata, self.projection, self.n_neighbours)
        auxiliary = joined(added, len(data.present))
        return self.network.encode(rows, metadata.covariates, auxiliary, found[self.genes.columns])

    def assign(
        self, data: Counts, metadata: Metadata, found: np.ndarray, fixed: np.ndarray
    ) -> Assignment:
        """By the network. `fixed` [cells] is a cluster to keep, or -1."""
        u = self.encode(data, metadata, found).unified
        present = self._present(data, self.genes.shared & found, fixed)
        return assign(self.clusters, u, lambda here: self.network.classify(u[here]), present, fixed)

    def assign_panel(self, data: Counts, found: np.ndarray, fixed: np.ndarray) -> Assignment:
        """By the prototypes, which needs no covariates."""
        assert self.prototypes is not None
        panel = PanelGenes.of(self.prototypes, self.genes.means, found)
        u, y = match_prototypes(data, panel, self.prototypes)
        present = self._present(data, np.isin(np.arange(len(found)), panel.columns), fixed)
        return assign(self.clusters, u, lambda here: y[here].astype(float), present, fixed)

    def generate(
        self,
        data: Counts,
        metadata: Metadata,
        found: np.ndarray,
        covariates: sparse.csr_array,
        decode_only: bool = False,
    ) -> Iterator[np.ndarray]:
        """Blocks [cells, all features] of the cells under these other `covariates`."""
        mean, unified = self.encode(data, metadata, found)
        change, measured = covariates - metadata.covariates, self.genes.shared & found
        decode = partial(decode_all, self.network, self.generator, self.genes.columns)
        for here, block in normalised(data, self.genes, found).blocks(BLOCK):
            values = block.toarray()
            y = self.network.classify(unified[here])
            after = decode(
                mean[here] + moved(self.network, self.generator, y, change[here].toarray())
            )
            if decode_only:
                values = after.clip(0) if is_expression(data.scale) else after
            elif is_expression(data.scale):
                before, after = decode(mean[here]).clip(0), after.clip(0)
                values = np.where(measured, carried_over(values, before, after), after)
            else:
                values = np.where(np.isnan(values), after, values + after - decode(mean[here]))
            yield values * data.present[here, None]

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
        unified, design = wider.encode(data, metadata, found).unified[rows], new[rows].toarray()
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
        panel = PanelGenes.of(self.prototypes, self.genes.means, found)
        rows = thinned(np.flatnonzero(data.present), 4 * _CELLS_TO_JUDGE)
        some = data.cells(rows)
        profiles = self.prototypes.profiles.astype(np.float32)
        profiles[:, panel.columns] *= efficiencies(some, panel, self.prototypes)
        return replace(self, prototypes=self.prototypes._replace(profiles=profiles))

    def _present(self, data: Counts, used: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        """A cell without a label is also empty if it has none of the genes that are `used`."""
        if used.all() or not is_expression(data.scale):
            return data.present
        has_any = _any_stored(data.columns(np.flatnonzero(used)))
        return data.present & (has_any | (fixed >= 0))


def _any_stored(rows: Counts) -> np.ndarray:
    return np.concatenate([np.diff(block.indptr) > 0 for _, block in rows.blocks()])
