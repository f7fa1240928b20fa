"""A number for each cell that stands for its values, whatever the format or the order of genes.

Its high bits stand for the matrix's genes and scale. They tell values that have changed from values
that were only prepared in another way.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

VALUE_BITS, MATRIX_BITS = 41, 12
"""Together 53, which a float holds exactly. R and CELLxGENE have no integers as long."""


def gene_weights(genes: Iterable[Any]) -> np.ndarray:
    """[genes] a random 64-bit number that depends only on the name."""
    digests = (hashlib.blake2b(str(gene).encode(), digest_size=8).digest() for gene in genes)
    return np.frombuffer(b"".join(digests), "<u8")


def value_checksums(block: sparse.csr_array, weights: np.ndarray) -> np.ndarray:
    """[cells] for float32 values. Integer sums, which wrap, are the same on every machine."""
    bits = block.data.view(np.uint32)
    mixed = (bits ^ (bits >> 16)).astype(np.uint64)  # A small count has no low bits of its own.
    sums = sparse.csr_array((mixed, block.indices, block.indptr), block.shape) @ weights
    return (sums >> np.uint64(64 - VALUE_BITS)).astype(np.int64)


def with_matrix(checksums: np.ndarray, weights: np.ndarray, scale: str) -> np.ndarray:
    """The checksums of the values, with the bits of the matrix that holds them."""
    total = int(np.append(weights, gene_weights([scale])).sum())
    return checksums | total % 2**MATRIX_BITS << VALUE_BITS


def split_checksums(checksums: Any) -> tuple[np.ndarray, np.ndarray]:
    """[cells] the part for the matrix, and the part for the values."""
    return np.divmod(np.asarray(checksums, np.int64), 2**VALUE_BITS)


def of_no_values(checksum: int) -> int:
    """The checksum of an empty cell of the same matrix."""
    return checksum >> VALUE_BITS << VALUE_BITS
