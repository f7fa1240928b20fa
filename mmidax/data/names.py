"""Recognise, match and show the names of cells, of genes and of notes about them."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from mmidax.errors import InputError

logger = logging.getLogger(__name__)

DNA_BARCODE = re.compile(r"[ACGT]{12,}")
GENE_ID = re.compile(r"(ENS[A-Z]*G|FBgn|WBGene)\d+|AT[1-5]G\d{5}")
NAME_HEADING = re.compile(
    r"(?!ids$)(.*[._ ])?(cell|gene|feature|entity|entrez)?(id|name|symbol|barcode|index|wells)s?"
    r"|(cell|gene|feature|spot|entrez)s?|Unnamed: 0|\.\.\.1|",
    re.IGNORECASE,
)
"""What stands above a column of names."""
ABOUT_CELLS = re.compile(
    r"(\w+[._ ])?clusters?([._ ]?id)?|(leiden|louvain)([._]\S+)?|\w+_res\.[\d.]+|labels?|cell.?type"
    r"|class|(batch|donor|patient|sample|plate|replicate|slide|section|fov)([._ ]?id)?|condition"
    r"|(?-i:[Aa]ge|[Ss]ex|[Dd]ay)|time.?point|pseudotime|orig\.ident|n(count|feature)_\w+"
    r"|n_?(genes|counts|umis?)(_\w+)?|(log1p_)?(total|pct)_counts\w*|percent[._][a-z]+"
    r"|(s|g2m|doublet)[._]score|(umap|tsne)[._]?\d|(grand |sub)?totals?|sum"
    # Ids, places and shapes from imaging.
    r"|(cell|entity)[._ ]?(id|index)?|(?-i:id|ID)|index|barcode|unnamed: \d+|\.\.\.\d+"
    r"|(cell_|nucleus_)?(area|volume|perimeter)(\.um2)?|width|height|aspect.?ratio"
    r"|(mean|max)\.[a-z]\w+|(transcript|nucleus|control_probe|genomic_control|\w+_codeword)_counts?"
    r"|(cent(er|re|roid)|min|max|global|spatial|pos(ition)?|coord)[._ ]?[xyz](_\w+)?"
    r"|[xyz][._ ]?(centroid|location|coord\w*|pos\w*|(\w+_)?(px|um|mm))"
    r"|in_tissue|(array|pxl|image)[._]?(row|col)\w*"
    # Reads that HTSeq and STAR gave to no gene.
    r"|__\w+|(n_)?(no_?feature|ambiguous|unmapped|multimapping)|not_aligned|too_low_aqual"
    r"|alignment_not_unique",
    re.IGNORECASE,
)
"""Headings that pipelines give to numbers about cells. None is a gene's symbol."""
ABOUT_GENES = re.compile(
    r"chr(om(osome)?)?|start|end|strand|((gene|effective)[._ ]?)?length|(gene|entrez\w*).?id"
    r"|(grand |sub)?totals?|sum",
    re.IGNORECASE,
)

ASSEMBLY = r"(?:hg(?:19|38)|mm(?:9|10|39)|GRC[a-z]\d\d|HUMAN|MOUSE)"
"""The usual names of genomes, which Cell Ranger puts before a gene's name and Parse after it."""

_ASSEMBLY_AFFIX = re.compile(rf"^{ASSEMBLY}[-_.]+|[-_.]+{ASSEMBLY}$")
_FRACTION = re.compile(r"[-+−]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_ID = re.compile(r"(cell|entity|gene|entrez\w*).?(id|index)?|id|index|barcode", re.IGNORECASE)
_GENE = re.compile(
    rf"({GENE_ID.pattern}).*|(gene|feature)[-_. ]?\d+|MT[-.][A-Z]{{2,4}}\d?|\w+Rik"
    r"|M?RP[LS]\d+[A-Z]?|SLC\d+A\d+|COL\d+A\d|(ZNF|ZFP|TMEM|CCDC|LINC|KRT|CXCL|CCL|SOX|CDH)\d+[A-Z]?"
    r"|ACTB|GAPDH|MALAT1|B2M|PTPRC|CD3[DEG]|CD79A|MS4A1|NKG7|LYZ2?|S100A\d+|EPCAM|PECAM1|VIM"
    r"|GAD[12]|SST|PVALB|VIP|SNAP25|GFAP|AQP4|MBP|INS[12]?|GCG",
    re.IGNORECASE,
)
_CELL = re.compile(rf"{DNA_BARCODE.pattern}|(?i:cell|spot)[-_. ]?\d|^(GSM|[SE]RR)\d+")
_SPECIES = {
    "human": re.compile(r"HLA\..+|ZNF\d+|LINC\d+|C\d+ORF\d+"),
    "mouse": re.compile(r"H2\.[A-Z]{1,3}\d*|ZFP\d{3}|GM\d{3,}|\w+RIK"),
}
"""Families of symbols that only one of the two has."""


def examples(names: Iterable[object], limit: int = 4) -> str:
    """The first few names, for a message."""
    first = [repr(str(name)) for name in islice(names, limit + 1)]
    return ", ".join(first[:limit]) + (", ..." if len(first) > limit else "")


def positions(wanted: pd.Index, within: pd.Index) -> np.ndarray:
    """Where each wanted name is, or -1. The second of a repeated name matches the second."""
    if wanted.equals(within):
        return np.arange(len(wanted))
    if wanted.is_unique and within.is_unique:  # Several times faster.
        return within.get_indexer(wanted)
    return _numbered(within).get_indexer(_numbered(wanted))


def _numbered(names: pd.Index) -> pd.MultiIndex:
    repeats = pd.Series(0, index=names).groupby(level=0, sort=False).cumcount()
    return pd.MultiIndex.from_arrays([names, repeats.to_numpy()])


def are_genes(names: Collection[str]) -> bool:
    # The pattern covers a few large families, which make up some percent of any list of genes.
    return sum(bool(_GENE.fullmatch(name)) for name in names) >= max(2, 0.01 * len(names))


def are_cells(names: Collection[str]) -> bool:
    return sum(bool(_CELL.search(name)) for name in names) > len(names) / 2


def are_ids(names: Collection[str]) -> bool:
    return sum(bool(GENE_ID.search(name)) for name in names) > len(names) / 2


def are_numbers(names: Collection[str]) -> bool:
    return all(map(str.isdecimal, names))


def are_places(names: Collection[str]) -> bool:
    """Whether they only count up from 0 or 1, as a library's stand-ins for names do."""
    return any(all(n == str(i) for i, n in enumerate(names, first)) for first in (0, 1))


def are_distinct(names: pd.Series) -> bool:
    """Names may repeat, but not as labels do."""
    return names.nunique() > 0.8 * len(names)


def numbered_cells(source: object, n_cells: int) -> pd.Index:
    logger.warning("%s does not name its cells, so they are numbered in order from 0.", source)
    return pd.RangeIndex(n_cells).astype(str)


def is_note(heading: str) -> bool:
    return bool(ABOUT_CELLS.fullmatch(heading) or ABOUT_GENES.fullmatch(heading))


def with_names(text: pd.DataFrame) -> pd.DataFrame:
    """Indexed by the first column of distinct names, or else of numbers, or else a RangeIndex."""
    merits = {}
    for i, (heading, names) in enumerate(text.items()):
        distinct = are_distinct(names)
        if is_note(heading):
            is_id = bool(_ID.fullmatch(heading))
            can_name = distinct and (is_id or (i == 0 and names.str.contains("[A-Za-z]").all()))
        elif not NAME_HEADING.fullmatch(heading) and _are_fractions(names):
            can_name = False
        else:
            can_name = distinct or (i == 0 and any(names))
        if can_name:
            merits[i] = distinct, not are_numbers(names)
    if not merits:
        return text.reset_index(drop=True)
    best = max(merits, key=merits.__getitem__)
    rest = text.iloc[:, np.arange(text.shape[1]) != best]
    return rest.set_axis(pd.Index(text.iloc[:, best].to_numpy(), dtype=object))


def _are_fractions(names: pd.Series) -> bool:
    first = names.iloc[:100]
    return sum(bool(_FRACTION.fullmatch(name)) for name in first) > len(first) / 2


def named_axes(
    path: Path, cells: pd.DataFrame, genes: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two results of `with_names`. Cells can do without names, but genes cannot."""
    if isinstance(genes.index, pd.RangeIndex):
        raise InputError(f"{path} does not name its genes. Add a first column of gene names.")
    if isinstance(cells.index, pd.RangeIndex):
        cells = cells.set_axis(numbered_cells(path, len(cells)))
    return cells, genes


def genes_in_rows(
    path: Path,
    rows: Collection[str],
    columns: Collection[str],
    orientation: str | None,
    known: Collection[str],
    corner: str = "",
) -> bool:
    """By --orientation, a model's genes, the look of the names, or the first heading."""
    if orientation:
        return orientation == "genes-by-cells"
    rows, columns = list(map(str, rows)), list(map(str, columns))
    in_rows, in_columns = (len(match_genes(names, known)) for names in (rows, columns))
    corner = corner.lower()
    for genes, cells in (
        (in_rows > 2 * in_columns, in_columns > 2 * in_rows),
        (are_genes(rows) or are_cells(columns), are_genes(columns) or are_cells(rows)),
        (corner.startswith(("gene", "symbol", "feature")), corner.startswith(("cell", "barcode"))),
    ):
        if genes != cells:
            logger.info("Reading %s with its %s in rows.", path, "genes" if genes else "cells")
            return genes
    raise InputError(
        f"Cannot tell whether the rows of {path} ({examples(rows)}) or its columns "
        f"({examples(columns)}) are the cells. Use --orientation cells-by-genes if the rows are, "
        "or --orientation genes-by-cells."
    )


def plain(gene: str) -> str:
    """A gene's name without a genome or an Ensembl version, and with R's dots for punctuation."""
    gene = _ASSEMBLY_AFFIX.sub("", gene.strip())
    gene = re.sub(r"^(ENS[A-Z]*\d+)\.\d+$", r"\1", gene, flags=re.IGNORECASE)
    return re.sub(r"[\W_]", ".", re.sub(r"^[Xx](?=\d)", "", gene))


def caseless(gene: str) -> str:
    return plain(gene).upper()


def match_genes(genes: Collection[str], known: Collection[str]) -> dict[str, str]:
    """The name in `known` of each of `genes` that has one.

    Names match exactly, or else one to one by `plain`, or else by `caseless`. Case is kept where it
    tells genes apart, as in flies, or is all that parts a mouse's gene from a human's.
    """
    own, wanted = set(genes), set(known)
    found = {gene: gene for gene in own & wanted}
    if len(found) == min(len(own), len(wanted)):
        return found
    keys = [plain]
    if (
        len({gene.upper() for gene in own}) == len(own)
        and len(_species(own) | _species(wanted)) < 2
    ):
        keys.append(caseless)
    for key in keys:
        left, right = _by_key(own - set(found), key), _by_key(wanted - set(found.values()), key)
        found |= {left[shared]: right[shared] for shared in left.keys() & right.keys()}
    return found


def _by_key(genes: set[str], key: Callable[[str], str]) -> dict[str, str]:
    keys = {gene: key(gene) for gene in genes}
    counts = Counter(keys.values())
    return {each: gene for gene, each in keys.items() if counts[each] == 1}


def _species(genes: set[str]) -> set[str]:
    """The species whose families are the most among these genes, or none."""
    names = list(map(caseless, genes))
    counts = {
        species: sum(bool(families.fullmatch(name)) for name in names)
        for species, families in _SPECIES.items()
    }
    return {species for species, n in counts.items() if n > sum(counts.values()) / 2}
