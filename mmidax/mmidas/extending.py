"""Adding to a model the types of a query that it lacks. None of the reference's cells is needed."""

import logging
from dataclasses import replace
from functools import reduce
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.cluster.components import unit
from mmidax.cluster.contrasts import summarise
from mmidax.cluster.discovery import Start
from mmidax.cluster.joining import Comparer
from mmidax.confidence.flags import made_of_doublets
from mmidax.confidence.platforms import measure_platform
from mmidax.confidence.profiles import fit_profiles
from mmidax.data.counts import Counts
from mmidax.data.features import MIN_OVERLAP
from mmidax.data.groups import to_groups, to_labels
from mmidax.engine.resident import keeping_cells
from mmidax.errors import InputError
from mmidax.mmidas.all_genes import AllGenes
from mmidax.mmidas.borders import agreement_within
from mmidax.mmidas.editing import Changes, Fitted, consensus_bar
from mmidax.mmidas.evidence import rival_gaps
from mmidax.mmidas.growing import last_state_axes, with_categories
from mmidax.mmidas.leaves import Inputs, with_roots
from mmidax.mmidas.network import Network
from mmidax.mmidas.new_groups import NewGroup, new_groups, without_known
from mmidax.mmidas.pruning import Agreement
from mmidax.mmidas.query import Query
from mmidax.mmidas.start import find_start
from mmidax.mmidas.state_axes import technical_genes
from mmidax.mmidas.type_tables import Tables, with_branches
from mmidax.preprocess.ambient import empty_droplets
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.pca import one_thread
from mmidax.preprocess.programmes import state_genes
from mmidax.preprocess.residuals import TypedCells
from mmidax.preprocess.sampling import thinned
from mmidax.run.checks import require_cells

logger = logging.getLogger(__name__)

_CELLS_PER_GROUP = 1000


class Sample(NamedTuple):
    """Some cells of each of the types that a search finds in the query alone."""

    rows: np.ndarray
    groups: np.ndarray
    types: np.ndarray
    """[cells] the fitted type that the model gives each."""
    counts: sparse.csr_array
    genes: np.ndarray
    """The columns of the model's profiles that `counts` has."""
    variable: np.ndarray
    """The columns of `counts` that vary most."""
    new: list[NewGroup]
    sizes: np.ndarray
    """[new groups] their cells in the whole query."""

    @property
    def of_new(self) -> np.ndarray:
        """[cells] the place in `new`, or -1."""
        return to_labels([group.rows for group in self.new], len(self.rows))


def require_extensible(model: Fitted) -> AllGenes:
    modality, *others = model.network.modalities.values()
    if model.all_genes is None:
        raise InputError(
            "This model does not know its types on all genes, because it was saved by an earlier "
            "mmidax or fitted on values that are not expression. Fit the reference again."
        )
    if others or not modality.arm.has_programmes:
        raise InputError(
            "Only a model of one modality with the default decoder can be extended. Fit the "
            "reference and the query together instead."
        )
    return model.all_genes


def search(model: Fitted, query: Query, types: np.ndarray, batches: np.ndarray | None) -> Sample:
    """`types` [cells] are the fitted ones that the model gives the query."""
    if (whole := query.whole) is None:
        raise InputError("A model is extended with counts or log-normalised expression.")
    if any(part.is_panel for part in query.measured):
        raise InputError(
            f"These cells have under {MIN_OVERLAP:.0%} of the model's genes, which is enough to "
            "map them but not to describe a new type. Extend the model with whole transcriptomes."
        )
    genes = reduce(np.intersect1d, [part.genes for part in query.measured])
    whole, names = whole.columns(genes), list(np.array(list(model.gene_ids), object)[genes])
    require_cells(whole, 0)
    start = Start(criterion=model.settings.start.criterion)
    settings = replace(model.settings, start=start, n_types=None, max_types=None)
    batches = None if batches is None else np.unique(batches, return_inverse=True)[1]
    batches = batches if batches is not None and batches.any() else None
    of_states, unlabelled = state_genes(names), np.full(len(whole), -1, np.int32)
    with one_thread(), keeping_cells():
        found = find_start({"": whole}, unlabelled, settings, batches, of_states)
    members = to_groups(found.labels)
    places = np.sort(np.concatenate([thinned(rows, _CELLS_PER_GROUP) for rows in members]))
    rows, groups = found.rows[places], found.labels[places]
    counts, known = whole.take(rows), require_extensible(model)
    new = new_groups(known.profiles.genes(genes), counts, types[rows], groups, names)
    new = _without_artefacts(without_known(new, known, genes, counts, types[rows]), counts, groups)
    shares = np.bincount(found.labels[found.labels >= 0]) / np.count_nonzero(found.labels >= 0)
    sizes = np.round(whole.present.sum() * shares[[groups[group.rows[0]] for group in new]])
    return Sample(
        rows, groups, types[rows], counts, genes, found.columns[""], new, sizes.astype(int)
    )


def _without_artefacts(
    new: list[NewGroup], counts: sparse.csr_array, groups: np.ndarray
) -> list[NewGroup]:
    """Less the groups of doublets or of empty droplets, which have other types' genes."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    flagged = made_of_doublets(counts, groups, sizes)
    flagged |= np.bincount(groups, empty_droplets(counts, groups)) > sizes / 2
    kept = [group for group in new if not flagged[groups[group.rows[0]]]]
    if n_left := len(new) - len(kept):
        logger.warning(
            "%d group(s) of doublets or empty droplets get no type of their own.", n_left
        )
    return kept


def extended(model: Fitted, sample: Sample, inputs: Inputs) -> Changes:
    """With the sample's new groups as types. `inputs` take the query's batches out."""
    known, n_new, name = require_extensible(model), len(sample.new), inputs.name
    rates, n_categories = _rates(known, sample), len(model.network.variables.active)
    rows = [sample.rows[group.rows] for group in sample.new]
    means = np.array([inputs.read(own).mean(0) for own in rows])
    columns = pd.Index(list(model.gene_ids)).get_indexer(list(model.spaces[name].names))
    shares = rates[:, columns] / rates[:, columns].sum(1, keepdims=True)
    network = _network(model, inputs, rows, means, shares)
    programmes = network.modalities[name].architecture.programmes
    architecture = replace(model.settings.architecture, programmes=programmes)
    profiles = known.profiles._replace(
        rates=np.vstack([known.profiles.rates, rates]),
        sizes=np.append(known.profiles.sizes, sample.sizes),
    )
    known = known._replace(profiles=profiles, n_added=known.n_added + n_new)
    categories = np.append(model.categories, n_categories + np.arange(n_new))

    centres = np.log1p(profiles.rates[:, columns])
    centres = unit(centres - centres.mean(0))
    distances = (1 - centres[-n_new:] @ centres.T).clip(0)
    return _tables(model, sample, distances, network, categories) | {
        "settings": replace(model.settings, architecture=architecture),
        "network": network,
        "categories": categories,
        "all_genes": AllGenes.from_arrays(known.to_arrays()),
    }


def _rates(known: AllGenes, sample: Sample) -> np.ndarray:
    """[new types, all genes] as the reference would have measured them.

    A gene that the query lacks has the rate of the type that most of their cells were given.
    """
    groups, old = np.unique(sample.groups, return_inverse=True)[1], sample.of_new < 0
    seen = fit_profiles(sample.counts, groups, np.bincount(groups)).rates
    if old.any():
        profiles = known.profiles.genes(sample.genes)
        seen /= measure_platform(profiles, sample.counts[old], sample.types[old]).factors
    seen = seen[[groups[group.rows[0]] for group in sample.new]]
    rates = known.profiles.rates[[np.bincount(sample.types[g.rows]).argmax() for g in sample.new]]
    rates *= seen.sum(1, keepdims=True) / rates[:, sample.genes].sum(1, keepdims=True)
    rates[:, sample.genes] = seen
    return rates


def _network(
    model: Fitted, inputs: Inputs, rows: list[np.ndarray], means: np.ndarray, shares: np.ndarray
) -> Network:
    name, adapted, everyone = inputs.name, inputs.network.variables, np.concatenate(rows)
    of_counts = model.network.decodes_counts(name)
    measured = inputs.data[name].cells(everyone)
    cells = TypedCells(
        measured.dense(np.arange(len(everyone))),
        to_groups(np.repeat(np.arange(len(rows)), [*map(len, rows)])),
        None if of_counts else adapted.normalisers[name],
        None if inputs.batches is None else inputs.batches[everyone],
        None if inputs.batches is None else adapted.effects[name],
    )
    with one_thread():
        network = with_categories(model.network, cells, shares if of_counts else means, means)
        of_query = network.variables._replace(shifts=adapted.shifts, effects=adapted.effects)
        reader = replace(network, variables=of_query)
        technical = technical_genes(model.spaces[name].names)
        used = [model.network.variables.state_axes[name].programmes]
        used += [states["programmes"] for states in model.leaves.states.values()]
        n_taken = max(int(numbers.max()) for numbers in used) + 1
        axes = last_state_axes(reader, measured, cells, technical, n_taken)
    return replace(network, variables=network.variables._replace(state_axes={name: axes}))


def _tables(
    model: Fitted,
    sample: Sample,
    distances: np.ndarray,
    network: Network,
    categories: np.ndarray,
) -> Changes:
    """`distances` [new types, fitted types and new ones] place them in the tree."""
    old, n_new, names = model.leaves, len(sample.new), list(model.results["types"]["type"])
    genes = list(np.array(list(model.gene_ids), object)[sample.genes])
    taken, n_roots = {*names, *old.fitted["type"]}, len(model.categories)
    added = list(islice((name for i in count() if (name := f"new_{i}") not in taken), n_new))
    labels = np.where(sample.of_new >= 0, len(names) + sample.of_new, old.types[sample.types])
    gaps, agreement = _evidence(model, sample, labels, genes)
    tree, classes = with_branches(old.fitted_tree, old.fitted["class"], distances)
    rows: dict[str, Any] = {
        "type": added,
        "class": classes[n_roots:],
        "n_cells": sample.sizes,
        "flag": "",
        "confined_to": "",
        "consensus": Agreement(agreement, agreement.sum(1)).by_category[len(names) :],
        "n_held_out": agreement.sum(1)[len(names) :].astype(int),
        "nearest": old.types[distances[:, :n_roots].argmin(1)],
        "markers": [group.markers(genes) for group in sample.new],
    }
    tables = Tables.of(model.results).added(
        pd.DataFrame(rows), agreement, gaps, consensus_bar(model)
    )
    axes = {
        name: {key: x[categories[n_roots:]] for key, x in own._asdict().items()}
        for name, own in network.variables.state_axes.items()
    }
    leaves, subtypes = with_roots(old, model.subtypes, tables.types.tail(n_new), tree, axes)
    results, leaves = tables.results(model.results, names + added, subtypes, leaves)
    results["summary"]["n_cells"] += int(sample.sizes.sum())
    for name, n_cells, markers in zip(added, sample.sizes, rows["markers"], strict=True):
        logger.info("Adding the type %s, of about %s cells: %s.", name, f"{n_cells:,}", markers)
    return {"results": results, "edits": leaves, "subtypes": subtypes}


def _evidence(
    model: Fitted, sample: Sample, labels: np.ndarray, genes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The new types' gaps to the query's other cells, and the agreement [types, types] on them."""
    rng, rule = np.random.default_rng(model.settings.seed), model.settings.start.criterion
    n_types, sizes = labels.max() + 1, np.bincount(labels)
    rows = np.flatnonzero(sizes[labels] >= rule.min_cells)
    counts = Counts.of(sample.counts[rows][:, sample.variable])
    cells = Expression.of(counts, state_genes=state_genes(genes)[sample.variable])
    present, parts = np.unique(labels[rows], return_inverse=True)
    clusters = dict(zip(present.tolist(), summarise(cells, to_groups(parts)), strict=True))
    new = range(n_types - len(sample.new), n_types)
    gaps = rival_gaps(Comparer(cells, rule, rng), clusters, sizes, new)
    agreement, x = np.zeros((n_types, n_types)), cells.logged(np.arange(len(rows)))
    agreement[np.ix_(present, present)] = agreement_within(x - x.mean(0), parts, len(present))
    return gaps, agreement
