"""A query on a model's features: for the arms, and for the profiles on all genes."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmidax.confidence.profiles import Profiles
from mmidax.data.cells import Modality
from mmidax.data.counts import Counts
from mmidax.data.features import MIN_OVERLAP, FeatureSpace
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.mmidas.all_genes import AllGenes, Measured, counted, overruled, profile_calls
from mmidax.mmidas.network import Assignment, Network
from mmidax.mmidas.panels import Coverage, Part, assign_parts, by_features
from mmidax.mmidas.recipe import places
from mmidax.preprocess.normalise import count_detections

_BY_CHANCE = 0.05
"""The share of names that another species or kind of name can have in common."""
_LEAST_FOLD, _STANDARD_ERRORS = 1.25, 4
"""By how much some gene must differ in some type, for a panel to say anything."""


class Query(NamedTuple):
    data: dict[str, Counts]
    """By modality, on the arms' features."""
    parts: list[Part]
    measured: list[Measured]
    """For each of the parts, if the model has profiles and the cells have genes."""
    whole: Counts | None
    """Then also every cell's counts on the profiles' genes."""


def open_query(
    offered: Mapping[str, Modality],
    network: Network,
    spaces: Mapping[str, FeatureSpace],
    genes: tuple[Mapping[str, str], AllGenes | None],
    batches: np.ndarray | None,
) -> Query:
    """`genes` are the names of the profiles' genes, and the profiles."""
    first, (names, known) = next(iter(spaces)), genes
    n_cells = len(next(iter(offered.values())).counts)
    groups = np.zeros(n_cells, int) if batches is None else batches.astype(int)
    for own in offered.values():
        if own.n_unmeasured is not None:
            groups = groups * (len(own.features) + 1) + own.n_unmeasured
    coverage = {name: _coverage(spaces[name], own) for name, own in offered.items()}
    if first not in offered or not offered[first].counts.is_expression:
        known = None
    any_genes = known is not None and len(offered) == 1
    few = any_genes and coverage[first].found.mean() < MIN_OVERLAP
    if known is not None and few:
        _check_panel(offered[first], pd.Index(list(names)), known.profiles)
    data = {name: spaces[name].align(own, checked=few) for name, own in offered.items()}
    parts, measured = list(by_features(network, data, coverage, groups)), list[Measured]()
    if known is None:
        return Query(data, parts, measured, None)
    columns = offered[first].features.get_indexer(list(names))
    whole = counted(offered[first].counts).columns(columns)
    for rows, _, reader in parts:
        counts, found = whole.cells(rows), columns >= 0
        imputer = reader.variables.confidence.imputers.get(first)
        if imputer is not None and (coverage[first].found & ~imputer.measured).any():
            found &= count_detections(counts, 0 * rows, 1)[0] > 0
        is_panel = any_genes and imputer is not None and imputer.measured.mean() < MIN_OVERLAP
        shared = np.flatnonzero(found)
        measured.append(Measured(rows, counts.columns(shared), shared, bool(is_panel)))
    return Query(data, parts, measured, whole)


def assign_query(
    query: Query,
    known: AllGenes | None,
    categories: np.ndarray,
    kept: np.ndarray,
    batches: np.ndarray | None,
    n_batches: int,
) -> Assignment:
    """`kept` [cells] is the type of a cell whose label holds, and -1 for the others."""
    n_categories, types = len(query.parts[0].network.variables.active), kept.copy()
    trained = categories[: len(categories) - (known.n_added if known else 0)]
    allowed, calls = places(trained, n_categories)[:-1] >= 0, None
    if known is not None:
        calls = profile_calls(
            known, query.measured, 0 * kept if batches is None else batches - n_batches
        )
        types[calls.rows] = np.where(kept[calls.rows] >= 0, kept[calls.rows], calls.types)
    fixed = np.append(categories, -1)[types].astype(np.int32)
    found = assign_parts(query.parts, allowed, fixed, batches)
    return found if calls is None else overruled(found, calls, categories)


def _check_panel(panel: Modality, known: pd.Index, profiles: Profiles) -> None:
    shared = np.flatnonzero(known.isin(own := panel.features))
    if len(shared) <= _BY_CHANCE * min(len(own), len(known)):
        raise InputError(
            f"Only {len(shared):,} of the input's {len(own):,} genes are among the "
            f"{len(known):,} that the reference measured. The model has {examples(known)}; the "
            f"input has {examples(own)}. Use the same species and the same kind of name (symbols "
            "or Ensembl ids)."
        )
    if len(profiles.sizes) > 1 and not _differ(profiles.genes(shared)):
        raise InputError(
            f"The reference measured {len(shared):,} of the input's genes "
            f"({examples(known[shared])}), but its types do not differ in them. Give genes that "
            "mark some of its types."
        )
    panel.say_once(
        logging.INFO,
        f"Mapping by the {len(shared):,} genes that the input shares with the reference. "
        "Confidence is lower where these cannot tell two types apart, and doublets are not scored.",
    )


def _differ(profiles: Profiles) -> bool:
    folds = np.abs(np.log(profiles.shares / profiles.shares.mean(0)))
    errors = np.sqrt((1 / profiles.rates + profiles.dispersions) / profiles.sizes[:, None])
    return bool((folds > np.maximum(np.log(_LEAST_FOLD), _STANDARD_ERRORS * errors)).any())


def _coverage(space: FeatureSpace, query: Modality) -> Coverage:
    stretched = query.counts.scale == "counts" or bool(space.log_total and query.log_total)
    found = query.features.get_indexer(list(space.names)) >= 0
    return Coverage(found, space.scale == "log" and stretched, query.say_once)
