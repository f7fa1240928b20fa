"""New cells, put into the terms of a fitted model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmidax.confidence.unmeasured import measured_by_group, same_genes
from mmidax.data.cells import Cells, Modality
from mmidax.data.counts import Counts
from mmidax.data.features import FeatureSpace
from mmidax.data.labels import read_labels
from mmidax.data.scale import is_expression
from mmidax.inclust.covariates import Design, Keys, batches, completed, expression
from mmidax.inclust.predictor import Predictor
from mmidax.nn.normalise import LOG_TOTAL, at_depth


class Part(NamedTuple):
    """Cells that measured the same genes."""

    rows: np.ndarray
    """Their places in the query."""
    cells: Cells
    data: Counts
    """On all the training features."""
    found: np.ndarray
    """[features] the ones that they have."""


def in_parts(
    cells: Cells, space: FeatureSpace, predictor: Predictor, keys: Keys, design: Design
) -> list[Part]:
    modality, obs, genes = expression(cells), completed(design, cells.obs), predictor.genes
    found = modality.features.get_indexer(list(space.names)) >= 0
    if space.scale == "log" and modality.counts.scale == "counts" and predictor.is_panel(found):
        space = replace(space, scale="counts")
    data, labelled = space.align(modality, panel=is_expression(space.scale)), None
    if keys.label_key is not None and keys.label_key in obs:
        labelled = read_labels(obs, keys.label_key)[0] >= 0
    groups = batches(design, obs, modality.n_unmeasured, labelled)
    measured = found & measured_by_group(data, groups, genes.detection * (found & genes.shared))
    sets = same_genes(groups, measured)
    if len(sets) == 1 or keys.adds:  # Neighbourhoods must stay whole.
        return [Part(np.arange(len(obs)), replace(cells, obs=obs), data, measured.all(0))]
    alone = {"": replace(modality, n_unmeasured=None)}
    return [
        Part(rows, Cells(obs.iloc[rows], alone), data.cells(rows), measured[group])
        for rows, group in sets
    ]


def on_input_scale(values: np.ndarray, space: FeatureSpace, modality: Modality) -> np.ndarray:
    """From the model's natural logs to the input's total and base, or to 10,000 for counts."""
    scale = modality.counts.scale
    total = LOG_TOTAL if space.scale == "counts" else space.log_total
    wanted = LOG_TOTAL if scale == "counts" else modality.log_total
    if total and wanted and abs(wanted / total - 1) >= 0.01:
        values = at_depth(values, wanted / total)
    base = modality.log_base if modality.certain else space.log_base or modality.log_base
    return values / np.float32(np.log(base)) if base and scale == "log" else values
