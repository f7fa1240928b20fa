"""Plots. Those of one panel take `ax=` and return the axes; the others return a figure."""

from mmidax.pl.cells import embedding, pseudotime, spatial, states
from mmidax.pl.comparisons import (
    clusterability,
    connectivity,
    merged_taxonomy,
    mutual_information,
    state_against_metadata,
)
from mmidax.pl.conditions import (
    abundance,
    differential_abundance,
    differential_expression,
    donor_shares,
    state_shift,
)
from mmidax.pl.features import decode, gene_set_variation, markers, programmes, quality, traversal
from mmidax.pl.fit import (
    composition,
    consensus_matrix,
    novelty,
    pruning,
    training,
    tree,
    type_sizes,
)

__all__ = [
    "abundance",
    "clusterability",
    "composition",
    "connectivity",
    "consensus_matrix",
    "decode",
    "differential_abundance",
    "differential_expression",
    "donor_shares",
    "embedding",
    "gene_set_variation",
    "markers",
    "merged_taxonomy",
    "mutual_information",
    "novelty",
    "programmes",
    "pruning",
    "pseudotime",
    "quality",
    "spatial",
    "state_against_metadata",
    "state_shift",
    "states",
    "training",
    "traversal",
    "tree",
    "type_sizes",
]
