"""An expression matrix from a CSV or TSV table, whichever way round it is."""

import logging
import re
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.delimited import MISSING, NUMBER, Delimited, open_delimited, ungrouped
from mmidax.data.genes import read_gene_list
from mmidax.data.metadata import cosmx_names, typed
from mmidax.data.names import (
    NAME_HEADING,
    are_cells,
    are_distinct,
    are_genes,
    are_numbers,
    examples,
    match_genes,
)
from mmidax.data.stored import Choices
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_ABOUT_CELLS = re.compile(
    r"(\w+[._ ])?clusters?([._ ]?id)?|(leiden|louvain)([._]\S+)?|\w+_res\.[\d.]+|labels?|cell.?type"
    r"|class|(batch|donor|patient|sample|plate|replicate|slide|section|fov)([._ ]?id)?|condition"
    r"|(?-i:[Aa]ge|[Ss]ex|[Dd]ay)|time.?point|pseudotime|orig\.ident|n(count|feature)_\w+"
    r"|n_?(genes|counts|umis?)(_\w+)?|(log1p_)?(total|pct)_counts\w*|percent[._][a-z]+"
    r"|(s|g2m|doublet)[._]score|(umap|tsne)[._]?\d|(grand |sub)?totals?|sum"
    # Ids, places and shapes from imaging.
    r"|(cell|entity)[._ ]?(id|index)?|(cell_|nucleus_)?(area|volume)|transcript_counts?"
    r"|(cent(er|re|roid)|min|max|global|spatial)[._]?[xyz](_\w+)?|[xyz]_(centroid|location|\w+_[pm][xm])"
    # Reads that HTSeq and STAR gave to no gene.
    r"|__\w+|(n_)?(no_?feature|ambiguous|unmapped|multimapping)|not_aligned|too_low_aqual"
    r"|alignment_not_unique",
    re.IGNORECASE,
)
_ABOUT_GENES = re.compile(
    r"chr(om(osome)?)?|start|end|strand|((gene|effective)[._ ]?)?length|(gene|entrez\w*).?id"
    r"|(grand |sub)?totals?|sum",
    re.IGNORECASE,
)
_COORDINATES = ("x", "y", "z", "X", "Y", "Z")


def read_table(path: Path, choices: Choices) -> anndata.AnnData:
    """Read a table into a sparse matrix. What it says about the cells goes to `obs`."""
    table = open_delimited(path)
    matrix, rows, columns = _parse(table)
    if len(table.header) == 2**14:
        logger.warning("%s is exactly as wide as a spreadsheet, so columns may be lost.", path)
    if (names := cosmx_names(rows)) is not None:
        matrix, rows = _cosmx_cells(matrix, rows, names)
    named, columns = with_names(rows), with_names(columns)
    if matrix.shape[1] == 1 and rows.shape[1] > 1 and not are_distinct(named.index):
        raise InputError(f"{path} has a row for each count. Pivot it to genes by cells.")
    corner = "cell" if names is not None else table.header[0]
    if genes_in_rows(path, named.index, columns.index, choices, corner):
        if named.shape[1] == rows.shape[1]:
            raise InputError(f"{path} does not name its genes. Add a first column of gene names.")
        return _without_notes(table, matrix.T.tocsr(), columns, named, choices)
    return _without_notes(table, matrix, named, columns, choices)


def with_names(notes: pd.DataFrame) -> pd.DataFrame:
    """Indexed by the first column of distinct names, or else of numbers, or else by place."""
    merits = {}
    for i, (heading, names) in enumerate(notes.items()):
        if NAME_HEADING.fullmatch(heading) or not _is_note(heading):
            is_label = _is_note(heading) and not re.match("cell|entity|gene|entrez", heading, re.I)
            if not is_label and (i == 0 or are_distinct(names)):
                merits[i] = are_distinct(names), not are_numbers(names)
    if not merits:
        return notes.set_axis(pd.RangeIndex(len(notes)).astype(str))
    best = max(merits, key=merits.__getitem__)
    rest = notes.iloc[:, [i for i in range(notes.shape[1]) if i != best]]
    return rest.set_axis(pd.Index(notes.iloc[:, best].to_numpy(), dtype=object))


def genes_in_rows(
    path: Path, rows: Collection[str], columns: Collection[str], choices: Choices, corner: str = ""
) -> bool:
    """By --orientation, a model's genes, the look of the names, or the first heading."""
    if choices.orientation:
        return choices.orientation == "genes-by-cells"
    in_rows, in_columns = (len(match_genes(names, choices.known)) for names in (rows, columns))
    for evidence in (
        (in_rows > 2 * in_columns, in_columns > 2 * in_rows),
        (are_genes(rows) or are_cells(columns), are_genes(columns) or are_cells(rows)),
        [
            bool(re.match(start, corner.lower()))
            for start in ("gene|symbol|feature", "cell|barcode")
        ],
    ):
        if evidence[0] != evidence[1]:
            logger.info(
                "Reading %s with its %s in rows.", path, "genes" if evidence[0] else "cells"
            )
            return evidence[0]
    raise InputError(
        f"Cannot tell whether the rows of {path} ({examples(rows)}) or its columns "
        f"({examples(columns)}) are the cells. Use --orientation cells-by-genes if the rows are, "
        "or --orientation genes-by-cells."
    )


def _is_note(heading: str) -> bool:
    return bool(_ABOUT_CELLS.fullmatch(heading) or _ABOUT_GENES.fullmatch(heading))


def _is_text(fields: Collection[str]) -> bool:
    """Whether most of what is filled in is neither a number nor a spreadsheet's error."""
    words = [not NUMBER.fullmatch(f) for f in fields if f not in MISSING and not f.startswith("#")]
    return sum(words) > len(words) / 2


def _count_up(fields: Collection[str]) -> bool:
    """As row numbers do, and ten counts do not."""
    numbers = list(map(int, fields)) if are_numbers(fields) else []
    return len(numbers) >= 10 and numbers == sorted(set(numbers))


def _parse(table: Delimited) -> tuple[sparse.csr_matrix, pd.DataFrame, pd.DataFrame]:
    """The numbers, and for their rows and their columns the text and what may be notes."""
    header = table.header
    sample = list(zip_longest(header, *table.sample, fillvalue=""))[: len(header)]
    sample = [column[1:] for column in sample]
    numbered = NAME_HEADING.fullmatch(header[0]) or _count_up(header[1:])
    if all(map(NUMBER.fullmatch, header[1:])) and not numbered:
        raise InputError(f"{table.path} has no header. Add a first row of cell or gene names.")
    is_text = [not name or _is_text(column) for name, column in zip(header, sample, strict=True)]
    is_text[0] |= bool(NAME_HEADING.fullmatch(header[0])) or _count_up(sample[0])
    values = [i for i in range(len(header)) if not is_text[i]]
    notes = [i for i, name in enumerate(header) if is_text[i] or _is_note(name)]
    if not values:
        raise InputError(f"{table.path} has no column of numbers. Give the table of counts.")
    commas = {field for i in values if i not in notes for field in sample[i] if "," in field}
    is_fraction = re.compile(r"(?![1-9]\d{0,2},\d{3}$)[-\d\s]+,\d+(e[-+]?\d+)?", re.I).fullmatch
    decimal = "," if any(map(is_fraction, commas)) else "."
    blocks, about_rows, about_columns = [], [], {"": [header[i] for i in values]}
    label = is_text.index(True) if any(is_text) else None
    for chunk in table.chunks(notes, decimal):
        numbers, fields = _numbers(chunk[values], decimal), chunk[values]
        labels = pd.Series("", chunk.index) if label is None else chunk[label]
        unread = np.isnan(numbers) & ~np.isin(values, notes)
        kept = np.ones(len(chunk), bool)
        for row in np.flatnonzero(unread.any(axis=1) | labels.map(_is_note).to_numpy(bool)):
            line, name = chunk.index[row], labels.iloc[row]
            text = [str(field).strip() for field in fields.iloc[row]]
            kept[row] = not np.isnan(numbers[row]).all()
            if not any(text) or text == about_columns[""]:
                if name and not any(text):
                    logger.warning("Line %d of %s has no values: %r", line, table.path, name)
            elif _is_note(name) or (not kept[row] and _is_text(text)):
                about_columns[name or f"line {line}"] = text
            else:
                column = unread[row].argmax()
                raise InputError(
                    f"Line {line} of {table.path} has {text[column]!r} under "
                    f"{header[values[column]]!r}, in the row {name!r}. Every value must be a plain "
                    "number, with 0 for no counts and no comma or point between thousands."
                )
        blocks.append(sparse.csr_matrix(numbers[kept]))
        about_rows.append(chunk.loc[kept, notes])
    matrix, rows = sparse.vstack(blocks, format="csr"), pd.concat(about_rows)
    if not matrix.shape[0]:
        raise InputError(f"{table.path} has no row of numbers. Give the table of counts.")
    rows = rows.set_axis([header[i] for i in notes], axis=1)
    rows = rows.loc[:, (rows.columns != "") | (rows != "").any().to_numpy()]
    if (rows.columns == "").sum() > (not header[0]):
        raise InputError(
            f"A column of {table.path} has no heading. Name it on line {table.header_line}."
        )
    return matrix, rows, pd.DataFrame(about_columns)


def _numbers(fields: pd.DataFrame, decimal: str) -> np.ndarray:
    """The values, with NaN for each field that is not plainly a number."""
    parsed = np.array([dtype.kind in "iuf" for dtype in fields.dtypes])
    numbers = np.empty(fields.shape, np.float32)
    numbers[:, parsed] = fields.loc[:, parsed].to_numpy(np.float32)
    codes, spellings = pd.factorize(fields.loc[:, ~parsed].to_numpy().ravel())
    text = ungrouped(pd.Series(list(map(str, spellings)), dtype=object))
    if decimal == ",":
        text = text.str.translate(str.maketrans(",.", ".,"))
    read = pd.to_numeric(text, errors="coerce").to_numpy(np.float32)
    numbers[:, ~parsed] = read[codes].reshape(len(fields), -1)
    return numbers


def _cosmx_cells(
    matrix: sparse.csr_matrix, rows: pd.DataFrame, names: pd.Series
) -> tuple[sparse.csr_matrix, pd.DataFrame]:
    """In each field of view, cell 0 holds the transcripts that lie in no cell."""
    cells = (rows["cell_ID"] != "0").to_numpy()
    if rows["fov"][~cells].nunique() > rows["fov"].nunique() / 2:
        logger.info("Leaving out the %d rows with cell_ID 0, which are no cells.", (~cells).sum())
        matrix, rows, names = matrix[cells], rows[cells], names[cells]
    rows = rows.copy()
    rows.insert(0, "", rows.pop("cell") if "cell" in rows else names)
    return matrix, rows


def _without_notes(
    table: Delimited,
    matrix: sparse.csr_matrix,
    obs: pd.DataFrame,
    var: pd.DataFrame,
    choices: Choices,
) -> anndata.AnnData:
    """Headings count only where they make sense, so no cell is ever taken for a note on cells."""
    cells = np.array([not _ABOUT_GENES.fullmatch(name) for name in obs.index])
    unknown = ~var.index.isin(match_genes(var.index, choices.known))
    notes = np.array([bool(_ABOUT_CELLS.fullmatch(name)) for name in var.index])
    notes |= var.index.isin(_COORDINATES) & ({"x", "y"} <= set(var.index.str.lower()))
    notes &= unknown
    if not cells.any() or notes.all():
        raise InputError(f"{table.path} has notes but no counts. Give the table of counts.")
    if not cells.all():
        logger.info("Not cells, so left out: %s", examples(obs.index[~cells], 12))
    # A line with a note's heading was copied as text, and may have proved to be a cell or a gene.
    obs = obs.drop(columns=["", *var.index[~notes]], errors="ignore")[cells]
    var, matrix = var.drop(columns=["", *obs.index], errors="ignore"), matrix[cells]
    counts = matrix[:, ~notes] if notes.any() else matrix
    _refuse_thousands(table, counts.data)
    if not choices.scale:
        notes[~notes] = (
            _not_counts(table.path, counts, var.index[~notes], choices) & unknown[~notes]
        )
    obs = typed(obs.loc[:, ~obs.columns.duplicated()], table.delimiter)
    added = [i for i in np.flatnonzero(notes) if var.index[i] not in obs]
    obs = obs.assign(**dict(zip(var.index[added], matrix[:, added].toarray().T, strict=True)))
    if len(obs.columns):
        logger.info("Not genes, so kept in obs: %s", examples(obs.columns, 30))
    return anndata.AnnData(matrix[:, ~notes] if notes.any() else matrix, obs, var[~notes])


def _refuse_thousands(table: Delimited, values: np.ndarray) -> None:
    """Where commas do not part the fields, 1.234 among whole numbers may be a count."""
    fractions = values[np.isfinite(values) & (values != np.rint(values))]
    if table.delimiter == "," or not 0 < len(fractions) < len(values) / 2:
        return
    if 1 < fractions.min() <= values.max() < 1000:
        raise InputError(
            f"{table.path} has whole numbers and also {fractions[0]:.3f}, which could be a "
            "fraction or a count over a thousand. Save it with no thousands separator, commas "
            "between fields and a point for decimals."
        )


def _not_counts(
    path: Path, matrix: sparse.csr_matrix, names: pd.Index, choices: Choices
) -> np.ndarray:
    """[features] among counts, those with fractions in most cells and the sum of all the rest."""
    odd = (matrix.data < 0) | (matrix.data % 1 > 0)
    n_odd = np.bincount(matrix.indices[odd], minlength=len(names))
    found = n_odd > 0
    # Logs have fractions in most genes, and estimated counts have a few in many.
    if min(matrix.shape) < 20 or found.mean() > 0.1 or (n_odd[found] < matrix.shape[0] / 2).any():
        return np.zeros(len(names), bool)
    doubtful, sums = names.isin(["AGE", "SEX", "DAY"]), np.ones(matrix.shape[0]) @ matrix
    largest = np.argsort(-sums * ~found)[:5]
    tops = matrix[:, largest].toarray()
    rests = (matrix @ (~found).astype(float))[:, None] - tops.cumsum(axis=1, dtype=float)
    for n, (top, rest) in enumerate(zip(tops.T, rests.T, strict=True)):
        if (top >= rest).all() and top.std() * rest.std() and np.corrcoef(top, rest)[0, 1] > 0.9:
            (found if (top == rest).all() else doubtful)[largest[: n + 1]] = True
    if choices.known:  # A model says which are genes.
        return found | doubtful
    excluded = names.isin(read_gene_list(choices.exclude_genes or ()))
    if (asked := doubtful & ~found & ~excluded).any():
        raise InputError(
            f"In {path}, {examples(names[asked])} could be genes or numbers about the cells, such "
            "as totals. Leave them out with --exclude-genes, or keep them with --scale counts."
        )
    return found
