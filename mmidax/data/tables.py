"""An expression matrix from a CSV or TSV table, whichever way round it is."""

import logging
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, get_args

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.delimited import Delimited, open_delimited
from mmidax.data.metadata import typed
from mmidax.data.names import examples
from mmidax.data.strays import stray_columns
from mmidax.data.vocabulary import CELL, GENE, NOTE, are_cells, are_genes, are_numbers
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

Orientation = Literal["cells-by-genes", "genes-by-cells"]
"""What is in the rows, by what is in the columns."""

_NUMBER = re.compile(r"[-+]?[\d.,' ]*\d[.,]?(e[-+]?\d+)?|-?inf|nan?|", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_SUMMARIES = frozenset(["total", "totals", "sum", "grand total", "subtotal"])
_ID = re.compile(r".*id", re.IGNORECASE)
_SAMPLE_ROWS = 200
_SPREADSHEET_WIDTH = 2**14


def read_table(
    path: Path, orientation: Orientation | None = None, known_genes: frozenset[str] = frozenset()
) -> anndata.AnnData:
    """Read a table row by row into a sparse matrix. Notes about cells go to `obs`."""
    if orientation not in (None, *get_args(Orientation)):
        raise InputError(
            f"Unknown orientation {orientation!r}. Use {examples(get_args(Orientation))}."
        )
    table = open_delimited(path)
    text, numeric = _split_columns(table)
    matrix, about_rows, about_columns = _read_rows(table, text, numeric)
    if len(table.header) == _SPREADSHEET_WIDTH:
        logger.warning("%s is exactly as wide as a spreadsheet, so columns may be lost.", path)
    named = _name_rows(table, about_rows, known_genes)
    about_rows = about_rows if named is None else named
    rows, columns = list(about_rows.index), list(about_columns.index)
    if len(columns) == 1 and len(text) > 1 and not _name_each(rows):
        raise InputError(f"{path} has a row for each count. Pivot it to genes by cells.")
    orientation = orientation or _orientation(table, rows, columns, known_genes)
    logger.info("Reading %s as %s.", path, orientation)
    if notes := [*about_rows, *about_columns]:
        logger.info("Not expression values: %s", examples(notes, 12))
    if orientation == "cells-by-genes":
        return _without_strays(matrix, typed(about_rows, table.delimiter), about_columns[[]])
    if named is None:
        raise InputError(f"{path} does not name its genes. Add a first column of gene names.")
    return _without_strays(matrix.T.tocsr(), typed(about_columns, table.delimiter), about_rows[[]])


def _without_strays(
    matrix: sparse.csr_matrix, obs: pd.DataFrame, var: pd.DataFrame
) -> anndata.AnnData:
    strays = stray_columns(matrix)
    strays[strays] = [not GENE.fullmatch(name) for name in var.index[strays]]
    if strays.any():
        names = var.index[strays]
        logger.warning("Not counts of a gene, so kept as metadata: %s", examples(names, 12))
        obs = obs.assign(**dict(zip(names, matrix[:, strays].toarray().T, strict=True)))
        matrix, var = matrix[:, ~strays], var[~strays]
    return anndata.AnnData(matrix, obs, var)


def _split_columns(table: Delimited) -> tuple[list[int], list[int]]:
    """The columns of names and notes, and those of values, judged by the first rows."""
    header = table.header
    columns = list(zip(*(fields for _, fields in islice(table.rows(), _SAMPLE_ROWS)), strict=True))
    if not columns:
        raise InputError(f"{table.path} has a header but no rows. Export it again.")
    if header[0] and all(map(_NUMBER.fullmatch, header[1:])) and not _are_ids(header[1:]):
        raise InputError(f"{table.path} has no header. Add a first row of cell or gene names.")
    is_text = [
        bool(NOTE.fullmatch(name)) or _is_text(column[:20])
        for name, column in zip(header, columns, strict=True)
    ]
    names_values = GENE.fullmatch(header[0]) or CELL.search(header[0])
    is_text[0] |= not header[0] or (_are_ids(columns[0]) and not names_values)
    used = [i for i, name in enumerate(header) if name or any(columns[i])]
    numeric = [i for i in used if not is_text[i] and header[i].lower() not in _SUMMARIES]
    if not numeric:
        raise InputError(f"{table.path} has no column of numbers. Give the table of counts.")
    return [i for i in used if is_text[i]], numeric


def _is_text(fields: Sequence[str]) -> bool:
    return sum(not _NUMBER.fullmatch(field) for field in fields) > len(fields) / 2


def _name_rows(table: Delimited, notes: pd.DataFrame, known: frozenset[str]) -> pd.DataFrame | None:
    """The notes, with the column that best names the rows as their index, if any does."""
    columns = [list(column) for _, column in notes.items()]
    merits = {}
    for i, (heading, names) in enumerate(zip(notes, columns, strict=True)):
        is_first, distinct = i == 0 and heading == table.header[0], _name_each(names)
        is_note = NOTE.fullmatch(heading) and not _ID.fullmatch(heading)
        if (is_first and distinct) if is_note else (is_first or distinct):
            merits[i] = len(known.intersection(names)), distinct, not are_numbers(names), -i
    if not merits:
        return None
    best = max(merits, key=merits.__getitem__)
    kept = [i for i, name in enumerate(notes) if i != best and name]
    return notes.iloc[:, kept].set_axis(columns[best])


def _name_each(names: Sequence[str]) -> bool:
    """Names may repeat, but not as labels do."""
    return len(set(names)) > 0.8 * len(names)


def _are_ids(fields: Sequence[str]) -> bool:
    """Whether numbers name things, as row numbers and Entrez ids do: counts would repeat."""
    return len(set(fields)) == len(fields) and all(map(str.isdecimal, filter(None, fields)))


def _read_rows(
    table: Delimited, text: list[int], numeric: list[int]
) -> tuple[sparse.csr_matrix, pd.DataFrame, pd.DataFrame]:
    """The values, and the text that the table holds about their rows and their columns."""
    about_rows, about_columns = [], {}
    data: list[np.ndarray] = []
    indices: list[np.ndarray] = []
    commas: dict[bool, str] = {}
    # A first column of labels may well hold "patient" or "ambiguous".
    first_names = _name_each([fields[0] for _, fields in islice(table.rows(), _SAMPLE_ROWS)])
    for line, fields in table.rows():
        name, values = fields[0], [fields[i] for i in numeric]
        if name.lower() in _SUMMARIES or not any(fields[1:]):
            logger.warning("Leaving out line %d of %s: %r", line, table.path, name)
            continue
        if (first_names and NOTE.fullmatch(name)) or (not data and _is_heading(values)):
            about_columns[name or f"line {line}"] = values
            continue
        try:
            row = np.array(values, dtype=np.float32)
        except ValueError:
            row = np.array([_number(table, line, fields, i, commas) for i in numeric], np.float32)
        about_rows.append([fields[i] for i in text])
        indices.append(np.flatnonzero(row).astype(np.int32))
        data.append(row[indices[-1]])
    if not data:
        raise InputError(f"{table.path} has no row of numbers. Give the table of counts.")
    arrays = np.concatenate(data), np.concatenate(indices), np.cumsum([0, *map(len, data)])
    _refuse_thousands(table, arrays[0], commas)
    header = np.array(table.header, object)
    return (
        sparse.csr_matrix(arrays, shape=(len(data), len(numeric))),
        pd.DataFrame(about_rows, pd.RangeIndex(len(data)).astype(str), header[text], object),
        pd.DataFrame(about_columns, header[numeric], dtype=object),
    )


def _is_heading(values: list[str]) -> bool:
    """A further line of the header, such as each cell's type or each gene's id."""
    return any(values) and not any(map(_NUMBER.fullmatch, filter(None, values)))


def _number(
    table: Delimited, line: int, fields: list[str], column: int, commas: dict[bool, str]
) -> float:
    """One value. `commas` keeps an example of a comma that could mark thousands, or could not."""
    field = fields[column]
    place = f"Line {line} of {table.path} has {field!r} under {table.header[column]!r}"
    if _DECIMAL_COMMA.fullmatch(field):
        commas.setdefault(bool(_THOUSANDS_COMMA.fullmatch(field)), place)
        field = field.replace(",", ".")
    try:
        return float(field)
    except ValueError:
        raise InputError(
            f"{place}, in the row {fields[0]!r}. Every value must be a plain number, with 0 for "
            "no counts and no thousands separator."
        ) from None


def _refuse_thousands(table: Delimited, values: np.ndarray, commas: dict[bool, str]) -> None:
    """1,234 and 1.234 are each a count in one locale and a fraction in another."""
    remedy = (
        "which could be a fraction or a count over a thousand. Save it with no thousands "
        "separator, commas between fields and a point for decimals."
    )
    if True in commas and False not in commas:
        raise InputError(f"{commas[True]}, {remedy}")
    fractions = values[np.isfinite(values) & (values != np.rint(values))]
    few = 0 < len(fractions) < len(values) / 2
    if few and table.delimiter != "," and not commas and 1 < fractions.min() <= values.max() < 1000:
        raise InputError(f"{table.path} has whole numbers and also {fractions[0]:.3f}, {remedy}")


def _orientation(
    table: Delimited, rows: list[str], columns: list[str], known_genes: frozenset[str]
) -> Orientation:
    in_rows, in_columns = (len(known_genes.intersection(names)) for names in (rows, columns))
    if not (in_rows > 2 * in_columns or in_columns > 2 * in_rows):
        corner = table.header[0].lower()
        in_rows = are_genes(rows) + are_cells(columns)
        in_columns = are_genes(columns) + are_cells(rows)
        if not in_rows and not in_columns:
            in_rows = bool(re.fullmatch(r"(gene|symbol|feature)s?.?(id|name|symbol)?", corner))
            in_columns = bool(re.fullmatch(r"(cell|barcode)s?.?(id|name|barcode)?", corner))
        if bool(in_rows) == bool(in_columns):
            raise InputError(
                f"Cannot tell whether the rows of {table.path} ({examples(rows)}) or its columns "
                f"({examples(columns)}) are the cells. Use --orientation cells-by-genes if the "
                "rows are, or --orientation genes-by-cells."
            )
    return "genes-by-cells" if in_rows > in_columns else "cells-by-genes"
