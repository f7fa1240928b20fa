"""A Matrix Market file and the lists of cells and genes beside it, as any pipeline names them."""

import csv
import logging
import re
from functools import cache
from itertools import islice, zip_longest
from pathlib import Path

import anndata
import pandas as pd
from scipy import io, sparse

from mmidax.data.delimited import TEXT_SUFFIXES, open_text, text_lines, tidy
from mmidax.data.genes import SYMBOL_HEADING
from mmidax.data.metadata import typed
from mmidax.data.names import NAME_HEADING, are_ids, examples, genes_in_rows, named_axes, with_names
from mmidax.data.stored import Choices
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_ROLES = {
    "genes": r"(all)?(gene|feature|var)s?(names|ids|list|info)?",
    "cells": r"(cell|barcode|obs|spot)s?(names|ids|list|info)?",
    "rows": r"rows?(names|data)?",
    "columns": r"col(umn)?s?(names|data)?",
}
"""The words in a list's file name that say what it names."""
_OTHER_WORDS = r"all|names?|ids?|meta(data)?|annotations?|info|list|mtx|tsv|csv|txt|tab|gz"
_CELLS_IN_ROWS = re.compile(r"cells_x_|quants_mat|count_matrix|DGE|spliced")
"""The matrices of kallisto | bustools, alevin and Parse."""
_LARGEST_LIST = 2**30


def is_list(name: str) -> bool:
    """Whether a file of this name could hold the names of cells or genes."""
    return name.lower().removesuffix(".gz").endswith((*TEXT_SUFFIXES, "_rows", "_cols"))


def refuse_list_of_names(path: Path) -> None:
    """A shell's `folder/*` gives all three files of a matrix."""
    is_10x = path.name.removesuffix(".gz") in ("barcodes.tsv", "features.tsv", "genes.tsv")
    if is_10x and any(path.parent.glob("matrix.mtx*")):
        raise InputError(f"{path} is one part of a 10x matrix. Give its folder, {path.parent}.")


def read_mtx(path: Path, choices: Choices) -> anndata.AnnData:
    """The lists are the text files beside it that are as long as its two sides."""
    matrix = sparse.csr_matrix(io.mmread(path), dtype="float32")
    (first, rows), (second, columns) = _lists(path, matrix.shape).items()
    logger.info("The names for %s are in %s and %s.", path.name, first.name, second.name)
    if _role(first) in ("genes", "cells") or _role(second) in ("genes", "cells"):
        first_is_genes = _role(first) == "genes" or _role(second) == "cells"
    else:
        names = with_names(rows).index, with_names(columns).index
        first_is_genes = genes_in_rows(path, *names, choices.orientation, choices.known)
    genes, cells = (rows, columns) if first_is_genes else (columns, rows)
    transposed = first_is_genes
    if len(genes) == len(cells) and _role(first) != "rows":
        transposed = _square_has_genes_in_rows(path, choices)
    obs, var = named_axes(path, with_names(cells), with_names(_headed(genes)))
    obs, var = obs.drop(columns="", errors="ignore"), _under_symbols(var)
    symbols = Path(
        re.sub(r"\.genes\.txt$", ".genes.names.txt", str(first if first_is_genes else second))
    )
    if symbols.name.endswith(".names.txt") and symbols.exists():  # kallisto | bustools
        var["gene_name"] = _read_list(symbols).iloc[:, 0].to_numpy()
    return anndata.AnnData(matrix.T.tocsr() if transposed else matrix, typed(obs, ","), var)


def _words(path: Path) -> list[str]:
    return re.findall(r"[a-z\d]+", path.name.lower())


def _role(path: Path) -> str | None:
    """By the last word that gives one: `cells_x_genes.barcodes.txt` lists cells."""
    roles = [role for word in _words(path) for role in _ROLES if re.fullmatch(_ROLES[role], word)]
    return roles[-1] if roles else None


def _beside(matrix: Path) -> list[Path]:
    """The text files that may belong to a matrix, the likeliest first."""
    own, usual = set(_words(matrix)), re.compile("|".join([*_ROLES.values(), _OTHER_WORDS]))
    files = [path for path in sorted(matrix.parent.glob("[!.]*")) if path.is_file()]
    names = {path: path.name.lower().removesuffix(".gz") for path in files}
    alone = len({name for name in names.values() if name.endswith(".mtx")}) == 1
    merits = {}
    for path, name in names.items():
        if is_list(name) and path.stat().st_size < _LARGEST_LIST:
            sample = {word for word in _words(path) if not usual.fullmatch(word)}
            # Among the files of several samples, a word that the matrix lacks marks another's.
            if alone or sample <= own:
                is_10x = bool({"barcodes", "features"} & set(_words(path)))
                merits[path] = bool(_role(path)), sample <= own, len(sample), is_10x, -len(name)
    return sorted(merits, key=merits.__getitem__, reverse=True)


def _lists(matrix: Path, shape: tuple[int, int]) -> dict[Path, pd.DataFrame]:
    """The list that names the rows, and the one that names the columns."""
    read, files = cache(_read_list), _beside(matrix)
    found: dict[Path, pd.DataFrame] = {}
    for length, other_side in zip(shape, ("columns", "rows"), strict=True):
        taken = {other_side, *filter(None, map(_role, found))}
        free = [path for path in files if path not in found and _role(path) not in taken]
        # A list that says what it is must fit: no other file may stand in for it.
        if len(set(filter(None, map(_role, files)))) > 1:
            free = list(filter(_role, free))
        if not (path := next((path for path in free if len(read(path)) == length), None)):
            held = examples(f"{path.name}: {len(read(path)):,}" for path in files) or "none"
            raise InputError(
                f"{matrix} has {shape[0]:,} rows and {shape[1]:,} columns, but beside it is no "
                f"list of {length:,} names, such as barcodes.tsv or features.tsv. The lists there "
                f"are {held}. Put the three files of one sample together."
            )
        found[path] = read(path)
    return found


def _read_list(path: Path) -> pd.DataFrame:
    """A list as text. Its first line is a header if it has a heading for names."""
    lines = list(islice(filter(str.strip, text_lines(path)), 20))
    # A cell's name may hold a comma, as a spot's place does.
    marks = ["\t", '" "', *(";," if ".csv" in path.suffixes or _role(path) == "genes" else "")]
    fits = (mark for mark in marks if sum(mark in line for line in lines) >= len(lines) / 2)
    delimiter = next(fits, "\t").strip('"')
    with open_text(path) as file:
        fields = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        rows = [row for row in ([*map(tidy, row)] for row in fields) if any(row)]
    table = pd.DataFrame(dict(enumerate(zip_longest(*rows, fillvalue=""))), dtype=object)
    if len(rows) > 1 and len(rows[0]) + 1 == len(rows[1]) == table.shape[1] and '"' in lines[0]:
        return table[1:].set_axis(["", *rows[0]], axis=1)  # R has no heading for row names.
    first, below = [*table[:2].to_numpy().tolist(), ["?"], ["?"]][:2]
    headed = any(NAME_HEADING.fullmatch(name) for name in (first[0], *filter(None, first)))
    # R and pandas head a lone column with these.
    if headed or first[0] in ("x", "V1") or (first[0] == "0" and not below[0][:1].isdigit()):
        return table[1:].set_axis([*first[:-1], re.sub(r"^(x|0)$", "name", first[-1])], axis=1)
    return table.rename(columns=lambda i: f"column_{i + 1}")


def _headed(genes: pd.DataFrame) -> pd.DataFrame:
    """Without a header, the columns are in Cell Ranger's order unless their contents deny it."""
    if "column_2" not in genes:
        return genes
    kinds = [key for key in genes if (genes[key] == "Gene Expression").any()][:1]
    names = sorted(genes.columns.drop(kinds), key=lambda key: not are_ids(genes[key]))
    genes = genes[names[:2] + kinds + names[2:]]
    headings = [*("gene_ids", "gene_name")[: len(names)], "feature_types"]
    genes = genes.rename(columns=dict(zip(genes, headings, strict=False)))
    # With several genomes, Cell Ranger puts each one's name before its ids.
    if (genomes := genes["gene_ids"].str.extract(r"^(.+?)_+ENS")[0]).nunique() > 1:
        genes["genome"] = genomes.fillna("other")
    return genes


def _under_symbols(var: pd.DataFrame) -> pd.DataFrame:
    if symbols := [key for key in var if SYMBOL_HEADING.fullmatch(key)]:
        names = var[symbols[0]].where(var[symbols[0]] != "", var.index.to_numpy())
        var = var.assign(gene_ids=var.index).set_axis(names.to_numpy())
    # alevin-fry lists the genes three times over: spliced, unspliced and ambiguous.
    spliced = var.index[: len(var) // 3]
    if var.index.equals(spliced.append([spliced + "-U", spliced + "-A"])):
        var.index = spliced.append([spliced, spliced])
    return var


def _square_has_genes_in_rows(path: Path, choices: Choices) -> bool:
    if choices.orientation:
        return choices.orientation == "genes-by-cells"
    if "Velocyto" in path.resolve().parts:  # STARsolo's spliced.mtx, unlike kallisto's.
        return True
    if _CELLS_IN_ROWS.search(path.name) or "matrix" in path.name:
        return not _CELLS_IN_ROWS.search(path.name)
    raise InputError(
        f"{path} has as many cells as genes. Use --orientation cells-by-genes if its rows are the "
        "cells, or --orientation genes-by-cells."
    )
