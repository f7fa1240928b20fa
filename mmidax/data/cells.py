"""Open cells from an AnnData, a MuData or files of any supported format."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmidax.data.checksums import of_no_values
from mmidax.data.formats import open_path, reading
from mmidax.data.genes import KnownGenes, gene_names, namings
from mmidax.data.metadata import join_metadata
from mmidax.data.modality import Modality, read_modality
from mmidax.data.names import examples, positions
from mmidax.data.stored import Choices, OnDemand, Stored, from_object
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

RNA = "rna"
"""The name of the modality of an input with a single matrix."""

CHECKSUM, N_GENES, BARCODE, FILE = (
    f"mmidax_{name}" for name in ("checksum", "n_genes", "barcode", "file")
)
"""The columns by which results are traced to their cells, whatever the method."""

_RNA_NAMES = re.compile(r"rna|gex|transcriptom|gene.?expr|^expression$|^genes?$", re.IGNORECASE)


@dataclass(frozen=True)
class Cells:
    """Checked cells, in the input's order and under its names."""

    obs: pd.DataFrame
    modalities: dict[str, Modality]
    obsm: Mapping[str, Any] = field(default_factory=dict)
    """The input's `obsm`. An entry is read when it is asked for."""
    source: Any = None
    """What they were opened from, which holds any images."""
    files: pd.Categorical | None = None
    """[cells] the file that each came from, unless they were in memory."""

    @property
    def identified_obs(self) -> pd.DataFrame:
        """`obs` for results, with what it takes to find each cell again."""
        measured = list(self.modalities.values())
        columns = {
            N_GENES: measured[0].n_detected,
            CHECKSUM: np.bitwise_xor.reduce([each.checksums for each in measured]).astype(float),
        }
        if self.files is not None:
            taken = "file" in self.obs and not self.obs["file"].array.equals(self.files)
            columns[FILE if taken else "file"] = self.files
        return self.obs.assign(**columns)

    def as_cells_of(self, obs: pd.DataFrame, rows: np.ndarray) -> "Cells":
        """The expression in these `rows`, as that of the cells `obs`."""
        return Cells(obs, {name: _of_cells(each, rows) for name, each in self.modalities.items()})


def by_barcode(obs: pd.DataFrame) -> pd.DataFrame:
    """Under the names that the input gave the cells, where a run has numbered those."""
    return obs.set_axis(obs[BARCODE].to_numpy(object)) if BARCODE in obs else obs


def file_column(obs: pd.DataFrame) -> pd.Series | None:
    """Each cell's file. It has a longer name where the input had a column "file" of its own."""
    return obs.get(FILE, obs.get("file"))


def open_cells(
    source: Any,
    *,
    obs: str | Path | pd.DataFrame | None = None,
    known_others: Iterable[str] = (),
    **options: Any,
) -> Cells:
    """Check cells and make them ready to be read in blocks. The source is never changed.

    Args:
        source: An AnnData, a MuData, a path, or a list of paths whose cells are joined. Cells
            that are open already are returned as they are.
        obs: A table of metadata to join by barcode.
        known_others: The features of a model's other modalities, which are not read as RNA.
        options: The `Choices`. In a MuData they apply to the RNA modality, or else to the first.
    """
    choices = Choices(**options)
    if isinstance(source, Cells):
        return source
    others = {name: "" for name in known_others if name not in choices.known}
    sources = source if isinstance(source, list | tuple) else [source]
    any_modality = replace(choices, known={**choices.known, **others})
    parts = [part for each in sources for part in _stored(each, any_modality)]
    if not parts or (len(parts) > 1 and any(part.modalities for part in parts)):
        raise InputError("Give one MuData, or one or more inputs of a single modality.")
    with reading(" or ".join(part.name for part in parts)):
        if parts[0].modalities:
            cells = _multimodal(parts[0], choices, others)
        elif _is_other(parts[0], choices.known, others):
            cells = _single(parts, replace(choices, known=others, default_scale=None), is_rna=False)
        else:
            cells = _single(parts, choices, is_rna=True)
    _report_empty(cells)
    files = pd.Categorical([part.name for part in parts]).repeat([len(part.obs) for part in parts])
    table = (
        cells.obs.assign(file=files) if len(parts) > 1 and "file" not in cells.obs else cells.obs
    )
    return replace(
        cells,
        obs=table if obs is None else join_metadata(table, obs),
        source=source,
        files=files if all(isinstance(each, str | Path) for each in sources) else None,
    )


def _stored(source: Any, choices: Choices) -> list[Stored]:
    if isinstance(source, str | Path):
        return open_path(Path(source).expanduser(), choices)
    if not hasattr(source, "obsm"):
        raise InputError(f"Expected an AnnData, a MuData or a path, not {type(source).__name__}.")
    return [from_object(source, f"the {type(source).__name__}")]


def _is_other(stored: Stored, known: KnownGenes, others: KnownGenes) -> bool:
    """Whether its features are those of a model's other modalities, more than of its first."""
    if not others:
        return False
    options = [namings(matrix.var) for matrix in stored.matrices.values()]

    def matches(names: KnownGenes) -> int:
        return sum(gene_names(each, names).isin(names).sum() for each in options)

    return matches(others) > matches(known)


def _single(parts: Sequence[Stored], choices: Choices, is_rna: bool) -> Cells:
    modalities = {RNA: read_modality(parts, choices, is_rna=is_rna)}
    if len(parts) == 1:
        return Cells(parts[0].obs, modalities, parts[0].obsm)
    obs = pd.concat([part.obs for part in parts])

    def stacked(key: str) -> np.ndarray:
        return np.concatenate([np.asarray(part.obsm[key]) for part in parts])

    shared = [key for key in parts[0].obsm if all(key in part.obsm for part in parts)]
    return Cells(obs, modalities, OnDemand({key: partial(stacked, key) for key in shared}))


def _multimodal(stored: Stored, choices: Choices, others: KnownGenes) -> Cells:
    main = next(filter(_RNA_NAMES.search, stored.modalities), next(iter(stored.modalities)))
    obs, modalities = stored.obs, {}
    for name, part in stored.modalities.items():
        places = positions(obs.index, part.obs.index)
        known = others if _is_other(part, choices.known, others) else choices.known
        own = replace(choices if name == main else Choices(prefer=choices.prefer), known=known)
        modality = read_modality([part], own, is_rna=bool(_RNA_NAMES.search(name)))
        modalities[name] = _of_cells(modality, places)
        columns = part.obs.reset_index(drop=True).reindex(places).set_axis(obs.index)
        obs = _with_columns(obs, columns, name, given=stored.obs.columns)
    return Cells(obs, {main: modalities[main]} | modalities, stored.obsm)


def _of_cells(modality: Modality, rows: np.ndarray) -> Modality:
    """These cells in this order. -1 gives one that lacks the modality."""
    unmeasured = modality.n_unmeasured
    return replace(
        modality,
        counts=modality.counts.cells(rows),
        checksums=np.append(modality.checksums, of_no_values(modality.checksums[0]))[rows],
        n_detected=np.append(modality.n_detected, np.int32(0))[rows],
        n_unmeasured=None if unmeasured is None else np.append(unmeasured, 0)[rows],
    )


def _with_columns(
    obs: pd.DataFrame, columns: pd.DataFrame, modality: str, given: pd.Index
) -> pd.DataFrame:
    """Add a modality's columns under their own names, and as `modality:name` as MuData does."""
    added = {}
    for name, column in columns.items():
        added[f"{modality}:{name}"] = column.array
        if name not in obs:
            added[str(name)] = column.array
        elif name not in given and obs[name].isna().any():
            earlier = obs[name].astype(object)
            merged = np.where(earlier.isna(), column.astype(object), earlier)
            added[str(name)] = pd.Series(merged).infer_objects().array
    return obs.assign(**{name: values for name, values in added.items() if name not in given})


def _report_empty(cells: Cells) -> None:
    present = {name: modality.counts.present for name, modality in cells.modalities.items()}
    empty = ~np.any(list(present.values()), axis=0)
    if empty.all():
        raise InputError("Every cell is empty: all its values are zero. Check the file or --layer.")
    if empty.any():
        names = examples(cells.obs.index[empty])
        logger.warning("%s empty cell(s) will get no type: %s", f"{empty.sum():,}", names)
    for name, has in present.items():
        if (lacking := np.count_nonzero(~has & ~empty)) > 0:
            logger.info("%s cell(s) lack the modality %r.", f"{lacking:,}", name)
