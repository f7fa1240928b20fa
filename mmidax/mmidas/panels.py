"""Cells that lack some genes, in a query or in one batch of a fit."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from mmidax.confidence.type_model import Imputer
from mmidax.confidence.unmeasured import measured_by_group, same_genes
from mmidax.data.counts import Counts
from mmidax.engine.blocks import joined
from mmidax.errors import InputError
from mmidax.mmidas.network import Assignment, Network
from mmidax.preprocess.normalise import FEWEST_GENES

logger = logging.getLogger(__name__)


class Coverage(NamedTuple):
    """What a query's file says of its features."""

    found: np.ndarray
    """[features] true for those that it names."""
    stretched: bool
    """Whether its logs were normalised over the genes that it has, and so are too high."""
    say: Callable[[int, str], None]


class Part(NamedTuple):
    """Cells that measured the same features."""

    rows: np.ndarray
    data: dict[str, Counts]
    network: Network
    """One that fills in the other features."""


def by_features(
    network: Network,
    data: Mapping[str, Counts],
    coverage: Mapping[str, Coverage],
    groups: np.ndarray,
) -> Iterator[Part]:
    """The cells of one of the `groups` [cells] are taken to have measured the same."""
    confidence, measured = network.variables.confidence, {}
    for name, own in data.items():
        found = coverage[name].found
        rates = confidence.types[name].detection * found
        measured[name] = found & measured_by_group(own, groups, rates)
    for rows, group in same_genes(groups, np.hstack([*measured.values()])):
        imputers = {}
        for name, own in data.items():
            if not (mask := measured[name][group]).all():
                rescale = own.scale == "counts" or coverage[name].stretched
                imputers[name] = Imputer.of(confidence.types[name], mask, rescale)
            if n_zero := (coverage[name].found & ~mask).sum():
                coverage[name].say(
                    logging.WARNING,
                    f"{n_zero:,} of the model's {len(mask):,} genes are zero in all of "
                    f"{len(rows):,} cells, and are taken as not measured there.",
                )
        some = {name: own.cells(rows) for name, own in data.items()}
        yield Part(rows, some, network.with_confidence(confidence._replace(imputers=imputers)))


def assign_parts(
    parts: list[Part], allowed: np.ndarray, fixed: np.ndarray, batches: np.ndarray | None
) -> Assignment:
    """`Network.assign` for the cells of all the parts, in their first order."""
    found = [
        network.assign(data, allowed, fixed[rows], None if batches is None else batches[rows])
        for rows, data, network in parts
    ]
    if len(found) == 1:
        return found[0]
    order = np.argsort(np.concatenate([part.rows for part in parts]))
    return jax.tree.map(lambda x: x[order], joined(found))


def on_shared_genes(
    data: Mapping[str, Counts], batches: np.ndarray | None
) -> tuple[dict[str, Counts], dict[str, np.ndarray]]:
    """Each modality with only the columns that every batch measured, and those columns."""
    columns = {name: np.arange(own.shape[1]) for name, own in data.items()}
    if batches is None:
        return dict(data), columns
    for name, own in data.items():
        shared = np.flatnonzero(measured_by_group(own, batches).all(0))
        if len(shared) < min(FEWEST_GENES, len(columns[name])):
            raise InputError(
                f"Only {len(shared)} genes were measured in every batch, and the others are all "
                "zero in some. Use the same species and kind of gene name before joining them."
            )
        if len(shared) < len(columns[name]):
            logger.warning(
                "Some batch has only zeros for %s genes, as after an outer join. Fitting on the "
                "%s that every batch measured.",
                *(f"{n:,}" for n in (len(columns[name]) - len(shared), len(shared))),
            )
        columns[name] = shared
    narrowed = {name: own.columns(columns[name]) for name, own in data.items()}
    return narrowed, columns
