"""Analyses of annotated cells. Each returns a tidy table, which `mmidax.pl` can plot."""

from mmidax.analysis.abundance import abundance, donor_shares
from mmidax.analysis.clusterability import clusterability, clusterability_summary
from mmidax.analysis.gene_sets import gene_set_variation, read_gmt
from mmidax.analysis.layout import embedding_map
from mmidax.analysis.markers import marker_profiles, markers
from mmidax.analysis.metadata import state_against_metadata
from mmidax.analysis.reference import mutual_information, reference_scores
from mmidax.analysis.taxonomy import merge_taxonomy, read_taxonomy
from mmidax.analysis.traversal import decode, traversal

__all__ = [
    "abundance",
    "clusterability",
    "clusterability_summary",
    "decode",
    "donor_shares",
    "embedding_map",
    "gene_set_variation",
    "marker_profiles",
    "markers",
    "merge_taxonomy",
    "mutual_information",
    "read_gmt",
    "read_taxonomy",
    "reference_scores",
    "state_against_metadata",
    "traversal",
]
