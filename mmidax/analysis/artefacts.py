"""Differences between samples that are not in their cells: unmeasured genes and ambient RNA."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from mmidax.analysis.study import Comparison

_CLEARLY_EXPECTED = 10
_SWITCHED_OFF = 5
"""A few genes can really be absent from one side, such as a transgene or a deleted gene."""
_MOST_AMBIENT = 0.3
_MOST_SOURCES = 20


@dataclass(frozen=True)
class Totals:
    """The counts of a study, summed in the ways that show its artefacts."""

    sums: sparse.csr_array
    """[types × samples, genes]"""
    depths: np.ndarray
    """[types, samples]"""
    observed: np.ndarray
    """[samples, genes]"""
    expected: np.ndarray
    """[samples, genes] if each type were the same in all samples."""

    @classmethod
    def of(cls, sums: sparse.csr_array, n_samples: int) -> Self:
        depths = sums.sum(axis=1).reshape(-1, n_samples)
        shares = sparse.diags_array(1 / depths.sum(axis=1).clip(1e-30))
        profiles = sparse.kron(shares, np.ones((1, n_samples)), "csr") @ sums
        by_sample = sparse.kron(np.ones((1, len(depths))), sparse.eye_array(n_samples), "csr")
        return cls(sums, depths, (by_sample @ sums).toarray(), depths.T @ profiles)

    def counts(self, code: int, samples: np.ndarray) -> np.ndarray:
        """[samples, genes] of one type."""
        return self.sums[code * self.depths.shape[1] + samples].toarray()

    def unmeasured(self, comparison: Comparison) -> np.ndarray:
        """[genes] true for those that seem to have been filled with zeros on one side.

        A gene that is only switched off still leaves a few counts in some cell of some type, about
        as often as it leaves none. Joining tables with different genes leaves exactly none.
        """
        observed, expected = (
            comparison.sides @ counts[comparison.samples]
            for counts in (self.observed, self.expected)
        )
        # A gene of a third condition alone says nothing about these two.
        absent, clear = observed == 0, (expected >= _CLEARLY_EXPECTED) & observed.any(axis=0)
        nearly = clear & ~absent & (observed <= 3)
        filled = (absent & clear).sum(axis=1) > _SWITCHED_OFF + nearly.sum(axis=1)
        return absent[filled].any(axis=0)

    def ambient(self, comparison: Comparison, genes: np.ndarray, z: np.ndarray) -> np.ndarray:
        """[genes] true where RNA from other types could make half of what is sure of a change.

        `z` is the change in standard errors, of which all but two are sure.
        The source is each large type in turn, and all other types together. How much of it each
        side holds is unknown, but it is bounded by the source's genes that are scarcest there.
        """
        code, samples, sides = comparison.code, comparison.samples, comparison.sides
        own = sides @ self.counts(code, samples)
        largest = np.argsort(-self.depths[:, samples].sum(axis=1))[:_MOST_SOURCES]
        sources = [sides @ self.counts(other, samples) for other in largest if other != code]
        sources.append((sides @ self.observed[samples] - own).clip(0))
        depth, explained = own.sum(axis=1, keepdims=True).clip(1e-30), np.zeros(len(genes), bool)
        shares = own[:, genes] / depth
        change = np.abs(shares[1] - shares[0]) * (1 - 2 / np.abs(z).clip(2))
        for source in sources:
            soup = source / source.sum(axis=1, keepdims=True).clip(1e-30)
            bounds = (own + 3 * np.sqrt(own) + 3) / (depth * soup).clip(1e-30)
            # Not the very lowest, as some RNA reaches other droplets less well than the rest.
            most = (
                np.partition(bounds, 4, axis=1)[:, [4]].clip(max=_MOST_AMBIENT)
                * soup.any(1)[:, None]
            )
            added = most / (1 - most) * (soup[:, genes] - shares)
            explained |= (added * np.sign(z) * [[-1], [1]]).clip(0).sum(axis=0) > change / 2
        return explained
