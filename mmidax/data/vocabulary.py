"""What a name is likely to stand for: a gene, a cell, or a note about one of them."""

import re
from collections.abc import Collection

DNA_BARCODE = re.compile(r"[ACGT]{12,}")
GENE = re.compile(
    r"(ENS[A-Z]*G|FBgn|WBGene)\d+.*|AT[1-5]G\d{5}|(gene|feature)[-_. ]?\d+|MT-[A-Z]{2,4}\d?|\w+Rik"
    r"|M?RP[LS]\d+[A-Z]?|SLC\d+A\d+|COL\d+A\d|(ZNF|ZFP|TMEM|CCDC|LINC|KRT|CXCL|CCL|SOX|CDH)\d+[A-Z]?"
    r"|ACTB|GAPDH|MALAT1|B2M|PTPRC|CD3[DEG]|CD79A|MS4A1|NKG7|LYZ2?|S100A\d+|EPCAM|PECAM1|VIM"
    r"|GAD[12]|SST|PVALB|VIP|SNAP25|GFAP|AQP4|MBP|INS[12]?|GCG",
    re.IGNORECASE,
)
CELL = re.compile(rf"{DNA_BARCODE.pattern}|(?i:cell|spot)[-_. ]?\d|^(GSM|[SE]RR)\d+")
NOTE = re.compile(
    # About cells, as Seurat, scanpy and authors name them.
    r"(\w+[._ ])?clusters?([._ ]?id)?|leiden\S*|louvain\S*|\w+_res\.[\d.]+|labels?|cell.?type"
    r"|class|(batch|donor|patient|sample|plate|replicate)([._ ]?id)?|condition|sex|age|day"
    r"|time.?point|pseudotime|orig\.ident|n(count|feature)_\w+|n_?(genes|counts|umis?)(_\w+)?"
    r"|total_counts\w*|(percent|pct)[._]\S+|(s|g2m|doublet)[._]score|(umap|tsne)[._]?\d"
    # Reads that HTSeq and STAR gave to no gene.
    r"|_*(no_feature|ambiguous|too_low_aqual|not_aligned|alignment_not_unique)"
    r"|n_(unmapped|multimapping|nofeature|ambiguous)"
    # About genes.
    r"|chr(om(osome)?)?|start|end|strand|((gene|effective)[._ ]?)?length|(gene|entrez\w*).?id"
    r"|description",
    re.IGNORECASE,
)
"""Headings in a table of expression whose values are not expression, even if they are numbers."""

DATE = re.compile(r"\d\d?[-. ](Mar|Mrz|Mär|Sep|Dec|Dez)\w?|(Mar|Mrz|Sep|Dec|Dez)[-. ]\d\d")
"""What a spreadsheet makes of MARCH1, SEPT2 and DEC1."""


def are_genes(names: Collection[str]) -> bool:
    # The pattern covers a few large families, which make up some percent of any list of genes.
    return sum(bool(GENE.fullmatch(name)) for name in names) >= max(2, 0.01 * len(names))


def are_cells(names: Collection[str]) -> bool:
    return sum(bool(CELL.search(name)) for name in names) > len(names) / 2


def are_numbers(names: Collection[str]) -> bool:
    return all(map(str.isdecimal, names))
