"""Names for the types, suggested by the user's own lists of marker genes."""

from typing import Any

import numpy as np
import pandas as pd

from mmidax.analysis.annotations import Annotated, types_of
from mmidax.analysis.expression import Moments, expression_of, first_modality, type_moments
from mmidax.analysis.gene_sets import GeneSets
from mmidax.analysis.marker_lists import MarkerList, read_marker_lists
from mmidax.analysis.markers import cohens_d

HIGH = 0.5
"""A gene above this score is high in a type, and a list above it names the type."""
CLEAR_EFFECT = 1.5
_CELLS_OF_A_TYPE = 300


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
    Negative markers, known by a column of signs or fold changes or by a final "-", count against.
    Unless a list is alphabetical, only its first 50 genes of each sign are used.

    Returns a row a type: the `closest` list and its `score`; `name`, which is that list if the
    score exceeds 0.5 and is empty otherwise; the list's `genes_high` and `genes_low`, and the
    negative markers that are high (`genes_against`); and the `runner_up` with its score.
    """
    types, modality = types_of(adata, key), first_modality(expression_of(adata, source, layer))
    lists = read_marker_lists(marker_lists, modality.features)
    genes = pd.Index([g for own in lists.values() for g in own.positive + own.negative]).unique()
    columns = modality.features.get_indexer(genes)
    moments = type_moments(modality.counts, types, _CELLS_OF_A_TYPE, columns)
    by_gene = pd.DataFrame(_gene_scores(moments), types.categories, genes)
    by_list = pd.DataFrame({name: _list_scores(by_gene, own) for name, own in lists.items()})
    records = []
    for (name, own_genes), (_, scores) in zip(by_gene.iterrows(), by_list.iterrows(), strict=True):
        (best, score), *others = scores.sort_values(ascending=False, kind="stable").items()
        second, its_score = others[0] if others and others[0][1] > 0 else ("", np.nan)
        found, against = (own_genes[x].sort_values(ascending=False) for x in lists[best][:2])
        records.append(
            {
                "type": name,
                "name": best if score > HIGH else "",
                "closest": best,
                "score": score,
                "genes_high": ", ".join(found.index[found > HIGH]),
                "genes_low": ", ".join(found.index[found <= HIGH]),
                "genes_against": ", ".join(against.index[against > HIGH]),
                "runner_up": second,
                "runner_up_score": its_score,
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


def _list_scores(by_gene: pd.DataFrame, markers: MarkerList) -> np.ndarray:
    """[types]. One gene left of a longer list scores at most a half, which names nothing."""
    positive = _better_half(by_gene[markers.positive].to_numpy(), min(markers.n_listed, 2))
    return positive * (1 - _better_half(by_gene[markers.negative].to_numpy(), 1))


def _better_half(scores: np.ndarray, fewest: int) -> np.ndarray:
    """A short list is taken in full, so that one gene cannot speak for it."""
    best = np.sort(scores, axis=1)[:, -max(-(-scores.shape[1] // 2), 4) :]
    return best.sum(axis=1) / max(best.shape[1], fewest, 1)
