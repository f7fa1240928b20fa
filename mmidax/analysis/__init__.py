"""Analyses of annotated cells. Each returns a tidy table, which `mmidax.pl` can plot."""

from mmidax.analysis.clusterability import clusterability, clusterability_summary
from mmidax.analysis.conditions import differential_abundance, state_shift
from mmidax.analysis.gene_sets import gene_set_variation, read_gmt
from mmidax.analysis.markers import marker_profiles, markers
from mmidax.analysis.metadata import state_against_metadata
from mmidax.analysis.naming import suggest_names
from mmidax.analysis.progression import abundance, donor_shares
from mmidax.analysis.pseudobulk import differential_expression, pseudobulk
from mmidax.analysis.quality import quality
from mmidax.analysis.reference import (
    merge_taxonomy,
    mutual_information,
    read_taxonomy,
    reference_scores,
)
from mmidax.analysis.trajectory import connectivity, pseudotime
from mmidax.analysis.traversal import decode, leading_genes, traversal
from mmidax.analysis.umap import embedding_map

__all__ = [
    "abundance",
    "clusterability",
    "clusterability_summary",
    "connectivity",
    "decode",
    "differential_abundance",
    "differential_expression",
    "donor_shares",
    "embedding_map",
    "gene_set_variation",
    "leading_genes",
    "marker_profiles",
    "markers",
    "merge_taxonomy",
    "mutual_information",
    "pseudobulk",
    "pseudotime",
    "quality",
    "read_gmt",
    "read_taxonomy",
    "reference_scores",
    "state_against_metadata",
    "state_shift",
    "suggest_names",
    "traversal",
]
