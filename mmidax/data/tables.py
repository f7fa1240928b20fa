"""An expression matrix from a CSV or TSV table, whichever way round it is."""

import logging
from collections.abc import Collection
from itertools import chain, compress
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.delimited import (
    MISSING,
    NUMBER,
    Delimited,
    decimal_mark,
    numbers,
    open_delimited,
)
from mmidax.data.genes import read_gene_list
from mmidax.data.metadata import cosmx_names, typed
from mmidax.data.names import (
    ABOUT_CELLS,
    ABOUT_GENES,
    NAME_HEADING,
    are_numbers,
    examples,
    genes_in_rows,
    is_note,
    match_genes,
    named_axes,
    with_names,
)
from mmidax.data.stored import Choices
from mmidax.errors import InputError

logger = logging.getLogger(__name__)


def read_table(path: Path, choices: Choices) -> anndata.AnnData:
    """Read a table into a sparse matrix. What it says about the cells goes to `obs`."""
    table = open_delimited(path)
    matrix, text, header = _parse(table)
    if len(table.header) == 2**14:
        logger.warning("%s is exactly as wide as a spreadsheet, so columns may be lost.", path)
    corner = table.header[0]
    if (names := cosmx_names(text)) is not None:
        text.insert(0, "", text.pop("cell") if "cell" in text else names)
        corner, loose = "cell", (text["cell_ID"] == "0").to_numpy()
        if loose.sum() > text["fov"].nunique() / 2:  # Each field's transcripts that lie in no cell.
            logger.info("Leaving out the %d rows with cell_ID 0, which are no cells.", loose.sum())
            matrix, text = matrix[~loose], text[~loose]
    rows, columns = with_names(text), with_names(header)
    if matrix.shape[1] == 1 < text.shape[1] and not rows.index.is_unique:
        raise InputError(f"{path} has a row for each count. Pivot it to genes by cells.")
    if genes_in_rows(path, rows.index, columns.index, choices.orientation, choices.known, corner):
        matrix, rows, columns = matrix.T.tocsr(), columns, rows
    return _without_notes(table, matrix, *named_axes(path, rows, columns), choices)


def _is_text(fields: Collection[str]) -> bool:
    """Whether most of what is filled in is neither a number nor a spreadsheet's error."""
    words = [not NUMBER.fullmatch(f) for f in fields if f not in MISSING and not f.startswith("#")]
    return sum(words) > len(words) / 2


def _count_up(fields: Collection[str]) -> bool:
    """As row numbers do, and ten counts do not."""
    numbers = list(map(int, fields)) if are_numbers(fields) else []
    return len(numbers) >= 10 and numbers == sorted(set(numbers))


def _text_columns(table: Delimited) -> np.ndarray:
    """[columns] true for text, for those left empty, and for a first one that numbers the rows."""
    header, path = table.header, table.path
    has_corner = bool(NAME_HEADING.fullmatch(header[0]))
    if not (has_corner or _is_text(header[1:]) or _count_up(header[1:])):
        raise InputError(f"{path} has no header. Add a first row of cell or gene names.")
    columns = zip(header, table.sample, strict=False)
    is_text = np.array([_is_text(fields) or not any((name, *fields)) for name, fields in columns])
    is_text[0] |= has_corner or _count_up(table.sample[0])
    if is_text.all():
        raise InputError(f"{path} has no column of numbers. Give the table of counts.")
    if not all(compress(header, ~is_text)):
        raise InputError(f"A column of {path} has no heading. Name it on line {table.header_line}.")
    return is_text


def _parse(table: Delimited) -> tuple[sparse.csr_matrix, pd.DataFrame, pd.DataFrame]:
    """The numbers, the text about their rows, and the text about their columns.

    What is named like a note is given both ways, as it may yet prove to be a cell or a gene.
    """
    headings, is_text = np.array(table.header, object), _text_columns(table)
    as_text = is_text | list(map(is_note, headings))
    decimal = decimal_mark(chain.from_iterable(compress(table.sample, ~as_text)))
    columns = list(headings[~is_text])
    blocks, about_rows, about_columns = [], [], {"": columns}
    headers: list[int] = []  # The lines of distinct words, or of numbers that only count up.
    for chunk in table.chunks(np.flatnonzero(as_text).tolist(), decimal):
        fields, names = chunk.loc[:, ~is_text], chunk[is_text.argmax()].astype(str)
        values = _values(fields, decimal)
        unread, kept = np.isnan(values) & ~as_text[~is_text], ~np.isnan(values).all(axis=1)
        rises = (np.diff(values[unnamed := (names == "").to_numpy()]) > 0).all(axis=1)
        headers += list(chunk.index[unnamed][rises & (len(columns) >= 10)])
        # A row that is not all numbers must be empty, a note or text.
        for row in np.flatnonzero(unread.any(axis=1) | list(map(is_note, names))):
            line, name = f"Line {chunk.index[row]} of {table.path}", names.iloc[row]
            text = [str(field).strip() for field in fields.iloc[row]]
            if not any(text):
                if name:
                    logger.warning("%s is left out, with no values: %r", line, name)
            elif is_note(name) or (not kept[row] and _is_text(text)):
                about_columns[name or f"line {chunk.index[row]}"] = text
                if not is_note(name) and len(set(text)) == len(text):
                    headers.append(chunk.index[row])
            else:
                at = unread[row].argmax()
                raise InputError(
                    f"{line} has {text[at]!r} under {columns[at]!r}, in the row {name!r}. Every "
                    "value must be a plain number, with 0 for no counts and no comma or point "
                    "between thousands."
                )
        blocks.append(sparse.csr_matrix(values[kept]))
        about_rows.append(chunk.loc[kept, as_text].set_axis(headings[as_text], axis=1))
    rows = pd.concat(about_rows)
    if amid := [line for line in headers if rows.index.min() < line < rows.index.max()]:
        raise table.second_header(min(amid))
    return sparse.vstack(blocks, format="csr"), rows, pd.DataFrame(about_columns)


def _values(fields: pd.DataFrame, decimal: str) -> np.ndarray:
    """The values, with NaN for each field that is not plainly a number."""
    parsed = np.array([dtype.kind in "iuf" for dtype in fields.dtypes], bool)
    values = np.empty(fields.shape, np.float32)
    values[:, parsed] = fields.loc[:, parsed].to_numpy(np.float32)
    codes, spellings = pd.factorize(fields.loc[:, ~parsed].to_numpy().ravel())
    read = numbers(pd.Series(list(map(str, spellings)), dtype=object), decimal).to_numpy(np.float32)
    values[:, ~parsed] = read[codes].reshape(len(fields), -1)
    return values


def _without_notes(
    table: Delimited,
    matrix: sparse.csr_matrix,
    obs: pd.DataFrame,
    var: pd.DataFrame,
    choices: Choices,
) -> anndata.AnnData:
    """Only a gene's place can hold a note about cells, and only a cell's one about genes."""
    cells = np.array([not ABOUT_GENES.fullmatch(name) for name in obs.index], bool)
    unknown = ~var.index.isin(match_genes(var.index, choices.known))
    notes = _about_cells(var.index) & unknown
    if not cells.any() or notes.all():
        raise InputError(f"{table.path} has no counts. Give the table of counts.")
    # Drop the text of what was named like a note and has proved to be a cell or a gene.
    var = var.drop(columns=["", *obs.index], errors="ignore")
    if about_genes := [*obs.index[~cells], *var]:
        logger.info("About the genes, so not read as cells: %s", examples(about_genes, 30))
    obs, matrix = obs.drop(columns=["", *var.index[~notes]], errors="ignore")[cells], matrix[cells]

    counts = matrix[:, ~notes]
    if table.delimiter != ",":
        _refuse_thousands(table.path, counts.data)
    if not choices.scale and min(counts.shape) >= 20:
        notes[~notes] = _not_counts(counts, var.index[~notes], choices) & unknown[~notes]

    obs = typed(obs.loc[:, ~obs.columns.duplicated()], table.delimiter)
    added = notes & ~var.index.isin(obs.columns)
    obs = obs.assign(**dict(zip(var.index[added], matrix[:, added].toarray().T, strict=True)))
    if len(obs.columns):
        logger.info("Not genes, so kept in obs: %s", examples(obs, 30))
    return anndata.AnnData(matrix[:, ~notes], obs, var[~notes])


def _about_cells(headings: pd.Index) -> np.ndarray:
    """The usual headings, and coordinates, which come in pairs: alone, `y` is a fly's gene."""
    lower = headings.str.lower()
    places = lower.isin(["x", "y", "z"]) & ({"x", "y"} <= set(lower))
    places |= lower.isin(["row", "col"]) & ({"row", "col"} <= set(lower[:5]))
    return places | [bool(ABOUT_CELLS.fullmatch(name)) for name in headings]


def _refuse_thousands(path: Path, values: np.ndarray) -> None:
    """Where commas do not part the fields, 1.234 among whole numbers may be a count."""
    fractions = values[np.isfinite(values) & (values != np.rint(values))]
    if 0 < len(fractions) < len(values) / 2 and 1 < abs(fractions).min() <= abs(values).max() < 1e3:
        raise InputError(
            f"{path} has whole numbers and also {fractions[0]:.3f}, which could be a fraction or a "
            "count over a thousand. Save it with no thousands separator, commas between fields and "
            "a point for decimals."
        )


def _not_counts(matrix: sparse.csr_matrix, names: pd.Index, choices: Choices) -> np.ndarray:
    """[features] among whole counts, those with fractions in most cells, and totals."""
    odd = (matrix.data < 0) | (matrix.data % 1 > 0)
    n_odd = np.bincount(matrix.indices[odd], minlength=len(names))
    scores = n_odd > 0
    # Logs have fractions in most genes, and estimated counts have a few in many.
    if scores.mean() > 0.1 or (n_odd[scores] < matrix.shape[0] / 2).any():
        return np.zeros(len(names), bool)
    genes = ~scores & ~names.isin(read_gene_list(choices.exclude_genes or ()))
    totals, doubtful = _totals(matrix, genes)
    doubtful |= names.isin(["AGE", "SEX", "DAY"])
    # Ids under a heading of their own: each cell's differs, where the genes' counts repeat.
    first, *others = (len(np.unique(column)) for column in matrix[:, :20].toarray().T)
    doubtful[0] |= first == matrix.shape[0] > 2 * max(others)
    if (asked := doubtful & genes & ~totals).any() and not choices.known:
        raise InputError(
            f"The table's {examples(names[asked])} could be genes, or numbers about the cells such "
            "as ids or totals. Leave them out with --exclude-genes, or keep them with "
            "--scale counts."
        )
    return scores | totals | doubtful


def _totals(matrix: sparse.csr_matrix, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[features] the exact sum of the smaller genes with any larger, and what only follows it."""
    exact, near = np.zeros((2, len(genes)), bool)
    largest = np.argsort(-(np.ones(matrix.shape[0]) @ matrix) * genes)[:5]
    tops = matrix[:, largest].toarray().T
    rests = matrix @ genes.astype(float) - tops.cumsum(axis=0, dtype=float)
    for n in np.flatnonzero((tops == rests).all(axis=1) & rests.any(axis=1)):
        exact[largest[: n + 1]] = True
    if (tops[0] >= rests[0]).all() and tops[0].std() * rests[0].std():
        near[largest[0]] = np.corrcoef(tops[0], rests[0])[0, 1] > 0.9
    return exact, near
