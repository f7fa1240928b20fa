"""Gene sets, and the traversal summarised over them."""

import csv
import logging
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

import pandas as pd

from mmidax.data.delimited import text_lines
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

GeneSets = Mapping[str, Iterable[str]] | str | PathLike[str]


def read_gmt(path: str | PathLike[str]) -> dict[str, list[str]]:
    """The sets of a GMT file: on each line a name, a description and genes, between tabs."""
    sets: dict[str, list[str]] = {}
    for number, line in enumerate(text_lines(Path(path)), start=1):
        if not line.strip() or line.startswith("#"):
            continue
        # A line at a time, so that a stray quote cannot swallow the sets below it.
        fields = [field.strip() for field in next(csv.reader([line], delimiter="\t"))]
        name, genes = fields[0], list(dict.fromkeys(filter(None, fields[2:])))
        if not name or not genes:
            raise InputError(
                f"Line {number} of {path} is not a gene set: {line.strip()[:60]!r}. "
                "A GMT line has a name, a description and the genes, with tabs between them."
            )
        if sets.setdefault(name, genes) != genes:
            raise InputError(f"Line {number} of {path} repeats the name {name!r}. Rename one set.")
    return sets


def gene_set_variation(traversal: pd.DataFrame, gene_sets: GeneSets) -> pd.DataFrame:
    """A `traversal` table summarised over gene sets, from a GMT file or a dict.

    Returns a row for each type and set: `n_genes` that the model has, `n_confirmed` of them in
    the cells, the quartiles of their decoded variation (`lower`, `median`, `upper`), and
    `background`, the type's median over all features.
    """
    sets = gene_sets if isinstance(gene_sets, Mapping) else read_gmt(gene_sets)
    pairs = pd.DataFrame(
        [(name, gene) for name, genes in sets.items() for gene in dict.fromkeys(genes)],
        columns=["gene_set", "feature"],
    )
    known = pairs[pairs["feature"].isin(traversal["feature"].unique())]
    if known.empty:
        raise InputError(
            f"The gene sets ({examples(pairs['feature'], 5)}) share no gene with the model "
            f"({examples(traversal['feature'], 5)}). Use sets of the same species and naming."
        )
    if missing := len(sets) - known["gene_set"].nunique():
        logger.warning("%d of %d gene sets have no gene that the model uses.", missing, len(sets))
    # A type at a time: a large collection joined to every type at once would fill the memory.
    summaries = {
        name: _summarise(table, known) for name, table in traversal.groupby("type", observed=True)
    }
    return pd.concat(summaries, names=["type"]).reset_index()


def _summarise(one_type: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    one_type = one_type.assign(variation=one_type["decoded"].abs())
    groups = pairs.merge(one_type, on="feature").groupby("gene_set", sort=False)
    by_set = groups["variation"]
    return pd.DataFrame(
        {
            "n_genes": by_set.size(),
            "n_confirmed": groups["confirmed"].sum(),
            "lower": by_set.quantile(0.25),
            "median": by_set.median(),
            "upper": by_set.quantile(0.75),
            "background": one_type["variation"].median(),
        }
    )
