"""The genes that a user asks for or wants left out."""

import fnmatch
import logging
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from mmidax.data.delimited import text_lines
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

GeneList = Iterable[str] | str | Path
"""Names, or the path of a text file of names."""


def read_gene_list(genes: GeneList) -> list[str]:
    """The names in a list or file, one to a line or parted by commas, semicolons or tabs."""
    names = []
    for entry in [genes] if isinstance(genes, str | Path) else genes:
        if _is_path(entry):
            lines = text_lines(Path(entry).expanduser())
            names += _split("\n".join(line for line in lines if not line.lstrip().startswith("#")))
        else:
            names += _split(genes) if isinstance(genes, str) else [str(entry)]
    return list(dict.fromkeys(names))


def kept_genes(
    features: pd.Index, genes: GeneList | None, exclude_genes: GeneList | None
) -> np.ndarray:
    """[features] true for those in `genes`, if given, and not in `exclude_genes`."""
    kept = np.ones(len(features), bool)
    if genes is not None:
        kept = _matching(features, read_gene_list(genes), "--genes")
    if exclude_genes is not None:
        kept &= ~_matching(features, read_gene_list(exclude_genes), "--exclude-genes")
    if not kept.any():
        raise InputError(
            "No gene is left after --genes and --exclude-genes. Check that they use the data's "
            f"names, which look like {examples(features)}."
        )
    if not kept.all():
        logger.info("Keeping %s of %s genes.", f"{kept.sum():,}", f"{len(kept):,}")
    return kept


def _matching(features: pd.Index, names: list[str], flag: str) -> np.ndarray:
    # Spaces part names too, unless they belong to one.
    words = ([name] if name in features else name.split() for name in names)
    names = [word.strip("\"'") for each in words for word in each]
    matched = np.array(features.isin(names))
    unknown = []
    for name in (name for name in names if name not in features):
        hits = features.isin(fnmatch.filter(features, name) if re.search(r"[*?\[]", name) else [])
        matched |= hits
        if not hits.any():
            unknown.append(name)
    if unknown:
        logger.warning(
            "%d name(s) in %s match no gene: %s", len(unknown), flag, examples(unknown, 10)
        )
    return matched


def _is_path(entry: object) -> bool:
    if not isinstance(entry, str):
        return isinstance(entry, Path)
    looks_like_file = entry.lower().endswith((".txt", ".csv", ".tsv", ".gz"))
    return looks_like_file or (len(entry) < 256 and Path(entry).is_file())


def _split(text: str) -> list[str]:
    fields = (field.strip().strip("\"'") for field in re.split(r"[,;\t\r\n]", text))
    return [field for field in fields if field]
