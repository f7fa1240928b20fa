"""New cells, put into the terms of a fitted model."""

from dataclasses import dataclass, replace

import numpy as np

from mmidax.data.cells import Cells, Modality
from mmidax.data.counts import Counts
from mmidax.data.features import FeatureSpace
from mmidax.data.labels import read_labels
from mmidax.inclust.covariates import Design, Keys, batches, completed, expression
from mmidax.inclust.predictor import Predictor
from mmidax.nn.normalise import LOG_TOTAL
from mmidax.preprocess.normalise import is_expression


@dataclass(frozen=True)
class Part:
    """Cells that measured the same genes."""

    rows: np.ndarray
    """Their places in the query."""
    cells: Cells
    data: Counts
    """On all the training features."""
    found: np.ndarray
    """[features] the ones that they have."""


@dataclass(frozen=True)
class Query:
    """The input's cells, and the same in parts."""

    cells: Cells
    parts: list[Part]


def open_query(
    cells: Cells,
    space: FeatureSpace,
    predictor: Predictor,
    keys: Keys,
    design: Design,
) -> Query:
    modality, obs = expression(cells), completed(design, cells.obs)
    panel = is_expression(space.scale)
    data = space.align(modality, panel=panel)
    found = modality.features.get_indexer(list(space.names)) >= 0
    if space.scale == "log" and modality.counts.scale == "counts" and predictor.is_panel(found):
        data = replace(space, scale="counts").align(modality, panel=panel)
    labelled = None
    if keys.label_key is not None and keys.label_key in obs:
        labelled = read_labels(obs, keys.label_key)[0] >= 0
    groups = batches(design, obs, modality.n_unmeasured, labelled)
    sets = predictor.by_genes(data, groups, found)
    if len(sets) == 1 or keys.adds:  # Neighbourhoods must stay whole.
        shared = np.all([genes for _, genes in sets], axis=0)
        return Query(cells, [Part(np.arange(len(obs)), replace(cells, obs=obs), data, shared)])
    parts = []
    for rows, genes in sets:
        own = data.cells(rows)
        alone = {"": replace(modality, n_unmeasured=None)}
        parts.append(Part(rows, Cells(obs.iloc[rows], alone), own, genes))
    return Query(cells, parts)


def on_input_scale(values: np.ndarray, space: FeatureSpace, modality: Modality) -> np.ndarray:
    """From the model's natural logs to the total and base of an input that was logged."""
    if modality.counts.scale != "log":
        return values
    total = LOG_TOTAL if space.scale == "counts" else space.log_total
    if total and modality.log_total and abs(modality.log_total / total - 1) >= 0.01:
        values = np.log1p(np.expm1(values) * np.float32(modality.log_total / total))
    base = modality.log_base if modality.certain else space.log_base or modality.log_base
    return values / np.float32(np.log(base or np.e))
