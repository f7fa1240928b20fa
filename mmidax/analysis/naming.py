"""Names for the types, suggested by the user's own lists of marker genes."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmidax.analysis.annotations import Annotated, members, types_of
from mmidax.analysis.expression import Moments, first_modality, read_features
from mmidax.analysis.gene_sets import GeneSets, read_gmt
from mmidax.analysis.markers import cohens_d
from mmidax.analysis.sampling import at_most
from mmidax.data.delimited import MISSING, open_delimited
from mmidax.data.names import caseless, examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

HIGH = 0.5
"""A gene above this score is high in a type, and a list above it names the type."""
CLEAR_EFFECT = 1.5
_CELLS_OF_A_TYPE = 300
_NAME_HEADINGS = ["cellname", "celltypename", "celltype", "type", "label", "annotation"]
_NAME_HEADINGS += ["cluster", "population", "group", "geneset", "set", "name"]
_GENE_HEADING = re.compile(r"(official)?((gene|marker|feature|symbol)s?)+(names?|ids?)?\d*|names")


def suggest_names(
    adata: Annotated,
    marker_lists: GeneSets | pd.DataFrame,
    *,
    source: Any = None,
    layer: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """Suggest for each type the name of the list whose genes are highest in it. Nothing is renamed.

    `marker_lists` is a dict, a GMT file, or a table: with columns such as `cell_type` and `gene`,
    or with a column of genes under each name. A gene scores from 0 to 1 in a type, by where the
    type lies between the lowest types and the highest, and by how clear that difference is. A
    list's score is the mean over the better half of its genes, since few lists hold in full.

    Returns a row a type: the `closest` list and its `score`; `name`, which is that list if the
    score exceeds 0.5 and is empty otherwise; the list's `genes_high` and `genes_low`; and the
    `runner_up` with its `runner_up_score`.
    """
    types = types_of(adata, key)
    modality, places = first_modality(adata, source, layer)
    lists = read_marker_lists(marker_lists, modality.features)
    genes = pd.Index([gene for own in lists.values() for gene in own]).unique()
    groups, rng = members(types), np.random.default_rng(0)
    rows = np.concatenate([at_most(own, _CELLS_OF_A_TYPE, rng) for own in groups.values()])
    values = read_features(modality.counts, places[rows], modality.features.get_indexer(genes))
    by_gene = _gene_scores(Moments.of(values, types.codes[rows], len(groups)))
    columns = {name: genes.get_indexer(own) for name, own in lists.items()}
    scores = np.column_stack([_list_scores(by_gene[:, own]) for own in columns.values()])
    names, records = list(lists), []
    for name, own_genes, own_lists in zip(groups, by_gene, scores, strict=True):
        best, *others = np.argsort(-own_lists, kind="stable")[:2]
        found = pd.Series(own_genes, genes)[lists[names[best]]].sort_values(ascending=False)
        second = others[0] if others and own_lists[others[0]] > 0 else None
        records.append(
            {
                "type": name,
                "name": names[best] if own_lists[best] > HIGH else "",
                "closest": names[best],
                "score": own_lists[best],
                "genes_high": ", ".join(found.index[found > HIGH]),
                "genes_low": ", ".join(found.index[found <= HIGH]),
                "runner_up": "" if second is None else names[second],
                "runner_up_score": np.nan if second is None else own_lists[second],
            }
        )
    return pd.DataFrame(records)


def _gene_scores(moments: Moments) -> np.ndarray:
    """[types, genes]. The baseline is the type at the lower quartile, as most may share a gene."""
    mean = np.nan_to_num(moments.mean)
    genes = np.arange(mean.shape[1])
    baseline = moments[np.argsort(mean, axis=0)[(len(mean) - 1) // 4], genes]
    level = (mean - baseline.mean) / np.maximum(mean.max(axis=0) - baseline.mean, 1e-30)
    error = np.sqrt(1 / np.maximum(moments.n, 1) + 1 / np.maximum(baseline.n, 1))
    effect = cohens_d(moments, baseline) - 2 * error
    return np.nan_to_num(level.clip(0, 1) * (effect / CLEAR_EFFECT).clip(0, 1))


def _list_scores(scores: np.ndarray) -> np.ndarray:
    """A short list is taken in full, so that one gene cannot speak for it."""
    n = max(-(-scores.shape[1] // 2), 4)
    return np.sort(scores, axis=1)[:, -n:].mean(axis=1)


def read_marker_lists(given: GeneSets | pd.DataFrame, features: pd.Index) -> dict[str, list[str]]:
    """Each list's genes, under the names that they have among `features`, in any letter case."""
    spellings = {caseless(gene): gene for gene in features}
    if isinstance(given, pd.DataFrame):
        given = _from_table(given.astype("string").fillna(""), spellings)
    elif not isinstance(given, Mapping):
        path = Path(given).expanduser()
        is_gmt = ".gmt" in path.name.lower()
        given = read_gmt(path) if is_gmt else _from_table(open_delimited(path).text(), spellings)
    if not given:
        raise InputError("The marker lists are empty. Give names, each with its genes.")
    lists, absent = {}, []
    for name, genes in given.items():
        genes = _split(genes) if isinstance(genes, str) else list(map(str, genes))
        found = {
            gene: gene if gene in features else spellings.get(caseless(gene)) for gene in genes
        }
        absent += [gene for gene, own in found.items() if own is None]
        lists[str(name)] = list(dict.fromkeys(filter(None, found.values())))
    if not any(lists.values()):
        raise InputError(
            f"The marker lists ({examples(absent, 5)}) share no gene with the data "
            f"({examples(features, 5)}). Use lists of the same species and naming."
        )
    if absent:
        logger.warning("The data lacks %d of the markers: %s", len(absent), examples(absent, 10))
    if empty := [name for name, genes in lists.items() if not genes]:
        logger.warning("No gene is left of the lists %s.", examples(empty, 10))
    return {name: genes for name, genes in lists.items() if genes}


def _from_table(table: pd.DataFrame, known: Mapping[str, str]) -> dict[str, list[str]]:
    headings = [re.sub(r"[\W_]", "", str(heading)).lower() for heading in table]
    columns = [column for _, column in table.items()]
    names = next((headings.index(each) for each in _NAME_HEADINGS if each in headings), None)
    genes = [i for i, heading in enumerate(headings) if _GENE_HEADING.fullmatch(heading)]
    if names is not None and genes:
        lists: dict[str, list[str]] = {}
        for name, *fields in zip(columns[names], *(columns[i] for i in genes), strict=True):
            if (own := _split(" ".join(fields))) and not name:
                raise InputError(f"The marker {own[0]!r} has no name beside it. Name every row.")
            if own:
                lists.setdefault(" ".join(name.split()), []).extend(own)
        return lists
    # A column with no heading holds the row numbers of pandas or R.
    named = {str(column.name): _split(" ".join(column)) for column in columns if column.name != ""}
    named = {name: own for name, own in named.items() if own}
    are_genes = [any(caseless(gene) in known for gene in own) for own in named.values()]
    has_heading = sum(caseless(name) in known for name in named) < len(named) / 2
    is_wide = names is None and not genes and has_heading and sum(are_genes) > len(named) / 2
    if not is_wide or not are_genes[0] or table.columns[table.columns != ""].has_duplicates:
        raise InputError(
            f"The table of markers has the headings {examples(table.columns, 8)}. Head the names "
            "'cell_type' and the genes 'gene', or give each name once, above a column of its genes."
        )
    return named


def _split(text: str) -> list[str]:
    return [gene for gene in re.split(r"[\s,;|\[\]'\"]+", text) if gene not in MISSING]
