"""Plots. Those of one panel take `ax=` and return the axes; the others return a figure."""

from mmidax.pl.cells import embedding, spatial, states
from mmidax.pl.comparisons import (
    abundance,
    clusterability,
    donor_shares,
    merged_taxonomy,
    mutual_information,
    state_against_metadata,
)
from mmidax.pl.features import decode, gene_set_variation, markers, traversal
from mmidax.pl.fit import consensus_matrix, pruning, training, tree, type_sizes
from mmidax.pl.groups import composition, novelty

__all__ = [
    "abundance",
    "clusterability",
    "composition",
    "consensus_matrix",
    "decode",
    "donor_shares",
    "embedding",
    "gene_set_variation",
    "markers",
    "merged_taxonomy",
    "mutual_information",
    "novelty",
    "pruning",
    "spatial",
    "state_against_metadata",
    "states",
    "training",
    "traversal",
    "tree",
    "type_sizes",
]
