"""From stored matrices to one checked modality: which values, on what scale, of which genes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.gene_lists import GeneList, kept_genes
from mmidax.data.joining import joined, merge_repeats
from mmidax.data.measured import Measured, Survey, on_scale, present_cells, read_scale, survey
from mmidax.data.rows import LOG_TOTAL, Rows, select_columns, transformed, with_values
from mmidax.data.scale import Reading, Scale, recognise
from mmidax.data.stored import MAIN, RAW, Stored
from mmidax.data.vocabulary import DNA_BARCODE
from mmidax.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Modality:
    """One kind of measurement of the cells."""

    measured: Measured
    features: pd.Index
    """A unique name for each column."""
    log_total: float | None = None
    """What each cell summed to before the log, if the values are logs and share a total."""
    counts_layers: tuple[str, ...] = ()
    """If the values are not counts, the layers that are."""
    layer: str | None = None
    """The layer that was read, "raw" for `.raw`, or None for X."""
    log_base: float | None = None
    """The base of the input's logs. `measured` always gives natural logs."""
    certain: bool = True
    """False if the values bear no exact mark of their scale, which was judged by their range."""
    given_scale: Scale | None = None
    n_unmeasured: np.ndarray | None = None
    """[cells] how many genes were NaN, and read as 0, in the outer join of gene panels."""


@dataclass(frozen=True)
class Choices:
    """What the user said about the expression matrix."""

    layer: str | None = None
    default_layer: str | None = None
    scale: Scale | None = None
    genes: GeneList | None = None
    exclude_genes: GeneList | None = None
    genome: str | None = None
    default_scale: Scale | None = None
    panels: bool = False


def read_modality(parts: Sequence[Stored], choices: Choices, *, is_rna: bool = True) -> Modality:
    """Check the cells of `parts`, one after another, in one pass over their values."""
    keys = [_choose_matrix(part, choices, is_rna) for part in parts]
    if len(parts) > 1 and choices.scale is None:
        _require_one_scale(parts, keys)
    rows, features = joined(parts, keys, choices.genome)
    cells = parts[0].obs.index.append([part.obs.index for part in parts[1:]])
    kept = kept_genes(features, choices.genes, choices.exclude_genes)
    check = partial(
        survey,
        kept=kept,
        locate=lambda row, column: f"cell {cells[row]!r}, gene {features[column]!r}",
    )
    allow_nan = (choices.scale or choices.default_scale) == "units" or not is_rna
    found, n_unmeasured = check(rows, allow_nan=allow_nan or choices.panels), None
    if not allow_nan and np.isnan(found.totals).any():
        if _are_panels(found):
            rows, n_unmeasured = transformed(rows, _without_nan), found.n_missing
        found = check(rows)
    reading = _reading(rows, found, choices.scale, is_rna)
    if choices.scale is None and _yields_to(reading, choices.default_scale):
        choices = replace(choices, scale=choices.default_scale)
        reading = _reading(rows, found, choices.scale, is_rna)
    if is_rna and reading.scale == "counts" and choices.scale is None:
        _refuse_empty_droplets(found.totals, cells)
    _log_reading(parts, keys[0], rows, reading, given=choices.scale is not None)
    present = present_cells(found, reading.scale, int(kept.sum()))
    rows = select_columns(on_scale(rows, reading), np.flatnonzero(kept))
    rows, unique = merge_repeats(rows, features[kept], reading.scale)
    return Modality(
        Measured(rows, reading.scale, present, int(found.n_stored.sum())),
        unique,
        log_total=LOG_TOTAL if reading.total and not reading.base else reading.total,
        counts_layers=() if reading.scale == "counts" else _holding(parts[0], "counts", keys[0]),
        layer=None if keys[0] == MAIN else keys[0],
        log_base=reading.base,
        certain=reading.certain,
        given_scale=choices.scale,
        n_unmeasured=n_unmeasured,
    )


def _are_panels(found: Survey) -> bool:
    """Whether whole groups of cells lack the same number of genes, as stray NaN would not give."""
    counts, sizes = np.unique(found.n_missing, return_counts=True)
    in_groups = sizes[counts > 0] >= min(20, sizes.sum())
    return bool(counts[-1] >= 5 and in_groups.all() and found.extent.lowest >= 0)


def _without_nan(block: sparse.csr_array) -> sparse.csr_array:
    return with_values(block, np.nan_to_num(block.data))


def _yields_to(reading: Reading, default: Scale | None) -> bool:
    """Expression that bears the exact marks of its scale is taken for what it is."""
    if default in ("counts", "log"):
        return not reading.certain and reading.scale in ("counts", "log")
    return default is not None


def _choose_matrix(stored: Stored, choices: Choices, is_rna: bool) -> str:
    offered = f"Choose with --layer from: {', '.join(stored.matrices)}."
    if not stored.matrices:
        raise InputError(f"There is no expression matrix in {stored.name}. Give the counts file.")
    if not len(stored.obs):
        raise InputError(f"There are no cells in {stored.name}. Check how it was filtered.")
    if choices.layer is not None:
        if choices.layer not in stored.matrices:
            raise InputError(f"There is no layer {choices.layer!r} in {stored.name}. {offered}")
        return choices.layer
    if choices.default_layer in stored.matrices:
        return str(choices.default_layer)
    main = stored.matrices.get(MAIN)
    if main and (choices.scale or not is_rna or not (main.glimpse().data < 0).any()):
        return MAIN
    others = _holding(stored, "counts", MAIN) or _holding(stored, "log", MAIN)
    if others:
        state = "holds scaled values" if main else "is empty"
        logger.warning(
            "X of %s %s, so %s is used. %s", stored.name, state, _place(others[0]), offered
        )
        return others[0]
    if not main:
        raise InputError(f"There is no X in {stored.name}. {offered}")
    return MAIN


def _holding(stored: Stored, scale: Scale, apart_from: str) -> tuple[str, ...]:
    """The other matrices on this scale, the likeliest to hold whole-cell expression first."""
    keys = [
        key
        for key, matrix in stored.matrices.items()
        if key not in (apart_from, "unspliced", "ambiguous")
        and (sample := matrix.glimpse()).nnz
        and recognise(sample).scale == scale
    ]
    return tuple(sorted(keys, key=lambda key: ("count" not in key.lower(), key != RAW, key)))


def _place(key: str) -> str:
    return {MAIN: "X", RAW: ".raw"}.get(key, f"layer {key!r}")


def _require_one_scale(parts: Sequence[Stored], keys: list[str]) -> None:
    kinds = {
        str(recognise(part.matrices[key].glimpse())): part.name
        for part, key in zip(parts, keys, strict=True)
    }
    if len(kinds) > 1:
        held = "; ".join(f"{name} holds {kind}" for kind, name in kinds.items())
        raise InputError(f"The files are on different scales: {held}. Give counts for all of them.")


def _reading(rows: Rows, found: Survey, scale: Scale | None, is_rna: bool) -> Reading:
    if is_rna or scale:
        return read_scale(rows, found.extent, scale)
    if found.n_missing.any():
        return Reading("units")
    reading = read_scale(rows, found.extent, None)
    return reading if reading.certain and reading.scale != "real" else Reading("units")


def _refuse_empty_droplets(totals: np.ndarray, cells: pd.Index) -> None:
    if len(totals) < 500 or not DNA_BARCODE.search(str(cells[0])):
        return
    typical, large = np.median(totals), np.partition(totals, -20)[-20]
    if typical < 100 and large >= 20 * max(typical, 1):
        raise InputError(
            "This looks like an unfiltered Cell Ranger matrix, mostly empty droplets: half of its "
            f"{len(totals):,} barcodes have {typical:.0f} counts or fewer. Use "
            "filtered_feature_bc_matrix or remove the empty droplets first. If these are all "
            "cells, say so with --scale counts."
        )


def _log_reading(
    parts: Sequence[Stored], key: str, rows: Rows, reading: Reading, given: bool
) -> None:
    name = parts[0].name if len(parts) == 1 else f"{len(parts)} files"
    size = f"{rows.shape[0]:,} cells and {rows.shape[1]:,} "
    size += "genes" if reading.scale in ("counts", "log") else "features"
    logger.info("Read %s from %s: %s in %s.", size, name, reading, _place(key))
    if not reading.certain and not given:
        logger.warning(
            "The values are fractions, taken to be %s. If they are not, set --scale.", reading
        )
