"""Put the cells of one or more files on a single list of genes."""

import logging
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data import rows as matrices
from mmidax.data.names import examples, positions
from mmidax.data.rows import Rows
from mmidax.data.scale import Scale
from mmidax.data.stored import Stored
from mmidax.data.tenx import expression_columns
from mmidax.data.vocabulary import DATE, are_cells, are_genes
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

LOAD_BYTES = 2**29
"""Matrices that together take more memory than this stay on disk."""


def joined(parts: Sequence[Stored], keys: list[str], genome: str | None) -> tuple[Rows, pd.Index]:
    """All the parts' rows, on the genes that they share."""
    pieces, names = [], []
    for part, key in zip(parts, keys, strict=True):
        matrix = part.matrices[key]
        columns = expression_columns(matrix.var, genome)
        if not len(columns):
            raise InputError(f"There are no genes in {part.name}. Give the counts file.")
        rows = matrix.rows(LOAD_BYTES // len(parts))
        if rows.shape != (len(part.obs), len(matrix.var)):
            raise InputError(
                f"The matrix of {part.name} has the shape {rows.shape}, but {len(part.obs):,} "
                f"cells and {len(matrix.var):,} genes are named. Export it again."
            )
        pieces.append(matrices.select_columns(rows, columns))
        names.append(matrix.features[columns])
        _check_names(part, names[-1])
    shared = reduce(lambda left, right: left[positions(left, right) >= 0], names)
    if len(shared) < min(map(len, names)) / 2:
        held = "; ".join(f"{p.name} has {examples(n)}" for p, n in zip(parts, names, strict=True))
        raise InputError(
            f"The files share only {len(shared):,} genes: {held}. Name the genes in the same way."
        )
    if len(shared) < max(map(len, names)):
        logger.warning("Using the %s genes that are in every file.", f"{len(shared):,}")
    aligned = [
        matrices.select_columns(piece, positions(shared, own))
        for piece, own in zip(pieces, names, strict=True)
    ]
    return matrices.concatenate(aligned), shared


def _check_names(part: Stored, features: pd.Index) -> None:
    if are_cells(features) and are_genes(part.obs.index.astype(str)):
        raise InputError(
            f"The cells of {part.name} are named like genes ({examples(part.obs.index)}) and its "
            f"genes like cells ({examples(features)}). Transpose it with adata.T, or for a table "
            "change --orientation."
        )
    if features.nunique() < len(features) / 4:
        raise InputError(
            f"The {len(features):,} genes of {part.name} have only {features.nunique():,} "
            f"different names ({examples(features.unique())}). Give each gene its own."
        )
    if dates := list(filter(DATE.fullmatch, features)):
        logger.warning(
            "A spreadsheet has turned gene names into dates: %s. They will match no other data.",
            examples(dates),
        )


def merge_repeats(rows: Rows, features: pd.Index, scale: Scale) -> tuple[Rows, pd.Index]:
    """Pool the columns that share a name: numbering them would depend on their order."""
    if features.is_unique:
        return rows, features
    repeated = features[features.duplicated()].unique()
    logger.info("Pooling the columns of %d repeated name(s): %s", len(repeated), examples(repeated))
    codes, unique = pd.factorize(features)
    weights = np.ones(len(codes)) if scale in ("counts", "log") else 1 / np.bincount(codes)[codes]
    pool = sparse.csr_array((weights, (np.arange(len(codes)), codes)))

    def merge(block: sparse.csr_array) -> sparse.csr_array:
        block = block.astype(np.float64)
        pooled = (block.expm1() @ pool).log1p() if scale == "log" else block @ pool
        return pooled.astype(np.float32)

    return matrices.transformed(rows, merge, len(unique)), unique
