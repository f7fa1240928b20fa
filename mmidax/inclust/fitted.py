"""A fitted inClust model on plain arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from mmidax.data.groups import to_groups
from mmidax.data.measured import Measured
from mmidax.data.rows import Rows, blocks, dense_blocks, select_columns, select_rows
from mmidax.inclust.clusters import Assignment, Clusters, assign
from mmidax.inclust.generation import Generator, carried_over, decode_all, moved
from mmidax.inclust.genes import Genes, count_detections, is_expression, measured_genes, normalised
from mmidax.inclust.network import BLOCK, Encoded, Network
from mmidax.inclust.prototypes import Panel, Prototypes, efficiencies, match_prototypes
from mmidax.inclust.side import Projection, Side, added_matrices, joined

LEAST_FOR_NETWORK = 0.8
"""Cells with a smaller share of the network's genes are read by the prototypes."""
_CELLS_TO_JUDGE = 500
_ADAPTING_ROUNDS = 10


@dataclass(frozen=True)
class Fitted:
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
        self, data: Measured, groups: np.ndarray, found: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The rows and genes of each set of cells that measured the same genes, zeros aside."""
        if not is_expression(data.scale):
            return [(np.arange(len(groups)), found)]
        members = to_groups(groups)
        some = [_some(rows[data.present[rows]]) for rows in members]
        rows = np.sort(np.concatenate(some))
        codes = np.unique(groups, return_inverse=True)[1][rows]
        detections = count_detections(select_rows(data.rows, rows), codes, len(members))
        rates = self.genes.detection * (found & self.genes.shared)
        sets: dict[bytes, tuple[list[np.ndarray], np.ndarray]] = {}
        for rows, judged, seen in zip(members, some, detections, strict=True):
            own = found & measured_genes(seen, len(judged), rates)
            sets.setdefault(own.tobytes(), ([], own))[0].append(rows)
        return [(np.sort(np.concatenate(parts)), own) for parts, own in sets.values()]

    def encode(self, data: Measured, side: Side, found: np.ndarray) -> Encoded:
        rows = select_columns(normalised(data, self.genes, found), self.genes.columns)
        added = added_matrices(rows, data.present, side, self.projection, self.n_neighbours)
        auxiliary = joined(added, len(data.present))
        return self.network.encode(rows, side.covariates, auxiliary, found[self.genes.columns])

    def assign(
        self, data: Measured, side: Side, found: np.ndarray, fixed: np.ndarray
    ) -> Assignment:
        """By the network. `fixed` [cells] is a cluster to keep, or -1."""
        u = self.encode(data, side, found).unified
        present = self._present(data, self.genes.shared & found, fixed)
        return assign(self.clusters, u, lambda here: self.network.classify(u[here]), present, fixed)

    def assign_panel(self, data: Measured, found: np.ndarray, fixed: np.ndarray) -> Assignment:
        """By the prototypes, which needs no covariates."""
        assert self.prototypes is not None
        panel = Panel.of(self.prototypes, self.genes.means, found)
        u, y = match_prototypes(data, panel, self.prototypes)
        present = self._present(data, np.isin(np.arange(len(found)), panel.columns), fixed)
        return assign(self.clusters, u, lambda here: y[here].astype(float), present, fixed)

    def generate(
        self,
        data: Measured,
        side: Side,
        found: np.ndarray,
        covariates: sparse.csr_array,
        decode_only: bool = False,
    ) -> Iterator[np.ndarray]:
        """Blocks [cells, all features] of the cells under these other `covariates`."""
        mean, unified = self.encode(data, side, found)
        change, measured = covariates - side.covariates, self.genes.shared & found
        decode = partial(decode_all, self.network, self.generator, self.genes.columns)
        for here, values in dense_blocks(normalised(data, self.genes, found), BLOCK):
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

    def adapt(self, data: Measured, side: Side, found: np.ndarray, first: np.ndarray) -> "Fitted":
        """Learn E for the last columns of the covariates, from a `first` guess [new, latent].

        Each round moves the new categories' cells onto the means of their likeliest clusters.
        """
        embedding, n_new = np.vstack([self.network.embedding, first]), len(first)
        wider = replace(self, network=self.network.with_embedding(embedding))
        new = sparse.csc_array(side.covariates[:, -n_new:].multiply(data.present[:, None]))
        rows = np.unique(np.concatenate([_some(new[:, [i]].nonzero()[0]) for i in range(n_new)]))
        unified, design = wider.encode(data, side, found).unified[rows], new[rows].toarray()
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

    def adapt_panel(self, data: Measured, found: np.ndarray) -> "Fitted":
        """Learn how well the panel's technology detects each gene."""
        assert self.prototypes is not None
        panel = Panel.of(self.prototypes, self.genes.means, found)
        some = replace(data, rows=select_rows(data.rows, _some(np.flatnonzero(data.present), 4)))
        profiles = self.prototypes.profiles.astype(np.float32)
        profiles[:, panel.columns] *= efficiencies(some, panel, self.prototypes)
        return replace(self, prototypes=self.prototypes._replace(profiles=profiles))

    def _present(self, data: Measured, used: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        """A cell without a label is also empty if it has none of the genes that are `used`."""
        if used.all() or not is_expression(data.scale):
            return data.present
        has_any = _any_stored(select_columns(data.rows, np.flatnonzero(used)))
        return data.present & (has_any | (fixed >= 0))


def _any_stored(rows: Rows) -> np.ndarray:
    return np.concatenate([np.diff(block.indptr) > 0 for _, block in blocks(rows)])


def _some(rows: np.ndarray, times: int = 1) -> np.ndarray:
    return rows[:: max(1, -(-len(rows) // (times * _CELLS_TO_JUDGE)))]
