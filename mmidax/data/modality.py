"""From stored matrices to one checked modality: which values, on what scale, of which genes."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.checksums import gene_weights, with_matrix
from mmidax.data.counts import Counts, concatenate, with_values
from mmidax.data.genes import (
    KnownGenes,
    gene_columns,
    gene_ids,
    gene_names,
    kept_genes,
    namings,
    spike_ins,
    without_controls,
)
from mmidax.data.names import DNA_BARCODE, are_cells, are_genes, are_places, examples, positions
from mmidax.data.scale import Scale, StoredScale, is_expression, is_scaled
from mmidax.data.stored import MAIN, Choices, Stored, place
from mmidax.data.survey import (
    Survey,
    on_scale,
    present_cells,
    read_scale,
    refuse_mixed_scales,
    refuse_repeats,
    survey,
)
from mmidax.errors import InputError
from mmidax.nn.normalise import LOG_TOTAL

logger = logging.getLogger(__name__)

_DATE = re.compile(r"\d\d?[-. ](Mar|Mrz|Mär|Sep|Dec|Dez)\w?|(Mar|Mrz|Sep|Dec|Dez)[-. ]\d\d")
"""What a spreadsheet makes of MARCH1, SEPT2 and DEC1."""


@dataclass(frozen=True)
class Modality:
    """One kind of measurement of the cells."""

    counts: Counts
    features: pd.Index
    """A unique name for each column."""
    checksums: np.ndarray
    """[cells] of the values as they were stored, in all the genes."""
    n_detected: np.ndarray
    """[cells] how many genes are above zero, or 0 if the values are not expression."""
    log_total: float | None = None
    """What each cell summed to before the log, if the values are logs and share a total."""
    counts_layers: tuple[str, ...] = ()
    """If the values are not counts, the layers that are."""
    layer: str | None = None
    """The layer that was read, "raw" for `.raw`, or None for X."""
    log_base: float | None = None
    """The base of the input's logs. `counts` always gives natural logs."""
    certain: bool = True
    """False if the values bear no exact mark of their scale, which was judged by their range."""
    given_scale: Scale | None = None
    n_unmeasured: np.ndarray | None = None
    """[cells] how many genes were NaN, and read as 0, in the outer join of gene panels."""
    ids: KnownGenes = field(default_factory=dict)
    """Each feature's id by its name, where the input gives both."""
    said: set[str] = field(default_factory=set)

    def say_once(self, level: int, message: str) -> None:
        """Adapting, extending and predicting all put the same open cells on a model's features."""
        if message not in self.said:
            self.said.add(message)
            logger.log(level, message)


def read_modality(parts: Sequence[Stored], choices: Choices, *, is_rna: bool = True) -> Modality:
    """Check the cells of `parts`, one after another, in one pass over their values."""
    keys = [part.choose(choices, is_rna) for part in parts]
    if len(parts) > 1 and choices.scale is None:
        _require_one_scale(parts, keys)
    counts, features, var = _joined(parts, keys, choices, is_rna)
    cells = parts[0].obs.index.append([part.obs.index for part in parts[1:]])
    options = namings(var)
    kept = kept_genes([features, *options], choices.genes, choices.exclude_genes)
    weights = gene_weights(options[0])  # The same with a model's names for the genes or without.
    if is_rna:  # They stay while the scale is judged, as they count towards a total such as TPM's.
        kept[kept] = ~spike_ins(features[kept], choices.known)
    check = partial(
        survey,
        kept=kept,
        weights=weights,
        locate=lambda row, column: f"cell {cells[row]!r}, gene {features[column]!r}",
    )
    allow_nan = (choices.scale or choices.default_scale) == "units" or not is_rna
    (counts, found), n_unmeasured = check(counts, allow_nan=allow_nan or choices.panels), None
    if not allow_nan and np.isnan(found.totals).any():
        if _are_panels(found):
            counts, n_unmeasured = counts.transformed(_without_nan), found.n_missing
        counts, found = check(counts)
    reading = _reading(counts, found, choices.scale, is_rna)
    with_counts = () if found.extent.whole else parts[0].holding("counts", keys[0])
    if is_rna and choices.scale is None and choices.prefer != "X":
        remedy = f", as in --layer {with_counts[0]}" if with_counts else ""
        remedy = f"Give counts for all the cells{remedy}. If they are on one scale, set --scale."
        refuse_mixed_scales(counts, found, cells, remedy)
        if not reading.certain and is_scaled(counts.spaced_sample()):
            reading = StoredScale("real", certain=False)
    if choices.scale is None and _yields_to(reading, choices.default_scale):
        choices = replace(choices, scale=choices.default_scale)
        reading = _reading(counts, found, choices.scale, is_rna)
    if is_rna and reading.scale == "counts" and choices.scale is None:
        _refuse_empty_droplets(found.totals, cells)
    if choices.distinct:
        refuse_repeats(found, reading.scale, cells)
    _log_reading(parts, keys[0], counts, reading, given=choices.scale is not None)
    if is_rna and is_expression(reading.scale) and are_places(features):
        logger.warning(
            "The genes of %s have numbers in place of names (%s). They match other data by their "
            "order alone, and no list of markers.",
            parts[0].name,
            examples(features),
        )
    present = present_cells(found, reading.scale, int(kept.sum()))
    counts = on_scale(counts, reading).columns(np.flatnonzero(kept))
    counts, unique = _pooled(counts, features[kept])
    return Modality(
        replace(counts, present=present),
        unique,
        with_matrix(found.checksums, weights, reading.scale),
        found.n_stored * counts.is_expression,
        log_total=LOG_TOTAL if reading.total and not reading.base else reading.total,
        counts_layers=() if reading.scale == "counts" else with_counts,
        layer=None if keys[0] == MAIN else keys[0],
        log_base=reading.base,
        certain=reading.certain,
        given_scale=choices.scale,
        n_unmeasured=n_unmeasured,
        ids=gene_ids(options, features),
    )


def _joined(
    parts: Sequence[Stored], keys: list[str], choices: Choices, is_rna: bool
) -> tuple[Counts, pd.Index, pd.DataFrame]:
    """All the parts' rows on the genes that they share, with those genes' names and table."""
    pieces, names, tables = [], [], []
    known = choices.known
    for part, key in zip(parts, keys, strict=True):
        matrix = part.matrices[key]
        columns = gene_columns(matrix.var, choices.genome)
        if not len(columns):
            raise InputError(f"There are no genes in {part.name}. Give the counts file.")
        counts = matrix.counts()
        if counts.shape != (len(part.obs), len(matrix.var)):
            raise InputError(
                f"The matrix of {part.name} has the shape {counts.shape}, but {len(part.obs):,} "
                f"cells and {len(matrix.var):,} genes are named. Export it again."
            )
        features = gene_names(namings(matrix.var.iloc[columns]), known)
        _check_names(part, features)
        _log_renaming(features, matrix.var.index[columns])
        genes = without_controls(features, choices.known) if is_rna else np.arange(len(columns))
        pieces.append(counts.columns(columns[genes]))
        names.append(features[genes])
        tables.append(matrix.var.iloc[columns[genes]])
        if len(names) == 1 < len(parts):  # The other files follow the first.
            known = {**gene_ids(namings(tables[0]), names[0]), **known}
    shared = reduce(lambda left, right: left[positions(left, right) >= 0], names)
    if len(shared) < min(map(len, names)) / 2:
        held = "; ".join(f"{p.name} has {examples(n)}" for p, n in zip(parts, names, strict=True))
        raise InputError(
            f"The files share only {len(shared):,} genes: {held}. Name the genes in the same way."
        )
    if len(shared) < max(map(len, names)):
        logger.warning("Using the %s genes that are in every file.", f"{len(shared):,}")
    places = [positions(shared, own) for own in names]
    return concatenate(list(map(Counts.columns, pieces, places))), shared, tables[0].iloc[places[0]]


def _log_renaming(features: pd.Index, index: pd.Index) -> None:
    pairs = zip(map(str, index), features, strict=True)
    if changed := [f"{old} as {new}" for old, new in pairs if old != new]:
        logger.info("Reading %s gene(s) by other names: %s", f"{len(changed):,}", examples(changed))


def _check_names(part: Stored, features: pd.Index) -> None:
    if are_cells(features) and are_genes(part.obs.index.astype(str)):
        raise InputError(
            f"The cells of {part.name} are named like genes ({examples(part.obs.index)}) and its "
            f"genes like cells ({examples(features)}). Transpose it with adata.T, or for a table "
            "change --orientation."
        )
    if features.nunique() < len(features) / 4:
        raise InputError(
            f"The {len(features):,} genes of {part.name} have only {features.nunique():,} "
            f"different names ({examples(features.unique())}). Give each gene its own."
        )
    if dates := list(filter(_DATE.fullmatch, features)):
        logger.warning(
            "A spreadsheet has turned gene names into dates: %s. They will match no other data.",
            examples(dates),
        )


def _pooled(counts: Counts, features: pd.Index) -> tuple[Counts, pd.Index]:
    """Pool the columns that share a name: numbering them would depend on their order."""
    if features.is_unique:
        return counts, features
    repeated = features[features.duplicated()].unique()
    logger.info("Pooling the columns of %d repeated name(s): %s", len(repeated), examples(repeated))
    codes, unique = pd.factorize(features)
    weights = np.ones(len(codes)) if counts.is_expression else 1 / np.bincount(codes)[codes]
    first, later = np.flatnonzero(~features.duplicated()), np.flatnonzero(features.duplicated())
    pool = sparse.eye_array(len(unique), format="csr")[codes[later]]

    def merge(block: sparse.csr_array) -> sparse.csr_array:
        # Only the repeats are multiplied, since a product's rows must be sorted again.
        values = np.expm1(block.data, dtype=float) if counts.scale == "log" else block.data
        arrays = values * weights[block.indices], block.indices, block.indptr
        block = sparse.csr_array(arrays, block.shape)
        block = block[:, first] + (block[:, later] @ pool).sorted_indices()
        return with_values(block, np.log1p(block.data) if counts.scale == "log" else block.data)

    return counts.transformed(merge, n_features=len(unique)), unique


def _are_panels(found: Survey) -> bool:
    """Whether whole groups of cells lack the same number of genes, as stray NaN would not give."""
    counts, sizes = np.unique(found.n_missing, return_counts=True)
    in_groups = sizes[counts > 0] >= min(20, sizes.sum())
    return bool(counts[-1] >= 5 and in_groups.all() and found.extent.lowest >= 0)


def _without_nan(block: sparse.csr_array) -> sparse.csr_array:
    return with_values(block, np.nan_to_num(block.data))


def _yields_to(reading: StoredScale, default: Scale | None) -> bool:
    """Expression that bears the exact marks of its scale is taken for what it is."""
    if is_expression(default):
        return not reading.certain and is_expression(reading.scale)
    return default is not None


def _require_one_scale(parts: Sequence[Stored], keys: list[str]) -> None:
    kinds = {str(p.matrices[key].reading): p.name for p, key in zip(parts, keys, strict=True)}
    if len(kinds) > 1:
        held = "; ".join(f"{name} holds {kind}" for kind, name in kinds.items())
        raise InputError(f"The files are on different scales: {held}. Give counts for all of them.")


def _reading(counts: Counts, found: Survey, scale: Scale | None, is_rna: bool) -> StoredScale:
    if is_rna or scale:
        return read_scale(counts, found.extent, scale)
    if found.n_missing.any():
        return StoredScale("units")
    reading = read_scale(counts, found.extent, None)
    return reading if reading.certain and reading.scale != "real" else StoredScale("units")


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
    parts: Sequence[Stored], key: str, counts: Counts, reading: StoredScale, given: bool
) -> None:
    name = parts[0].name if len(parts) == 1 else f"{len(parts)} files"
    size = f"{counts.shape[0]:,} cells and {counts.shape[1]:,} "
    size += "genes" if is_expression(reading.scale) else "features"
    logger.info("Read %s from %s: %s in %s.", size, name, reading, place(key))
    if not reading.certain and not given:
        logger.warning(
            "The values are fractions, taken to be %s. If they are not, set --scale.", reading
        )
