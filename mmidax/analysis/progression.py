"""Each donor's share of each type, and how it changes from early to late."""

import logging
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse, stats

from mmidax.analysis.annotations import Annotated, as_labels, types_of
from mmidax.analysis.samples import controls, doubts
from mmidax.analysis.study import q_values
from mmidax.data.groups import group_sums
from mmidax.data.labels import read_column, read_labels
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)


def donor_shares(
    adata: Annotated,
    *,
    donor_key: str,
    progression_key: str,
    label_key: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """A row for each donor and type, with the donor's `progression`, `n_cells` and `share`.

    The share is the mean probability of the model's type over the donor's cells, or with
    `label_key` the fraction that has the label. Cells with no label or progression are left out.
    """
    types, weights = _memberships(adata, label_key, key)
    names, stage = types.categories, read_column(adata.obs, progression_key)
    donors = pd.Categorical.from_codes(*read_labels(adata.obs, donor_key))
    rows = np.flatnonzero((types.codes >= 0) & (donors.codes >= 0) & stage.notna().to_numpy())
    if not len(rows):
        raise InputError(f"No cell has a type, a {donor_key!r} and a {progression_key!r}.")
    for name, labels in [(donor_key, donors), (progression_key, as_labels(stage))]:
        for doubt in doubts(name, labels):
            logger.warning("%s", doubt)
    donors = donors[rows].remove_unused_categories()
    by_donor = stage.iloc[rows].groupby(donors.codes)
    if len(mixed := donors.categories[by_donor.nunique().to_numpy() > 1]):
        raise InputError(
            f"The donors {examples(mixed, 5)} have several values of {progression_key!r}. Give a "
            "column with one value a donor, or name a column of samples as the donor."
        )
    totals = group_sums(weights[rows], donors.codes, len(donors.categories)).toarray()
    return pd.DataFrame(
        {
            "donor": donors.categories.repeat(len(names)),
            "progression": by_donor.first().array.repeat(len(names)),
            "n_cells": by_donor.size().to_numpy().repeat(len(names)),
            "type": pd.Categorical(list(names) * len(totals), categories=names),
            "share": (totals / totals.sum(axis=1, keepdims=True, dtype=float)).ravel(),
        }
    )


def abundance(
    adata: Annotated,
    *,
    donor_key: str,
    progression_key: str,
    early: Sequence[object] | str | None = None,
    late: Sequence[object] | str | None = None,
    label_key: str | None = None,
    key: str = "mmidax",
) -> pd.DataFrame:
    """Compare each type's share in early and late donors, by Welch's t-test over donors.

    `early` and `late` list values of `obs[progression_key]`. By default they are the first and
    last third of the donors, as nearly as ties allow. Returns a row a type: `share_early`,
    `share_late`, `relative_change` (-1 is a complete loss), `t`, `p_value`, `q_value`
    (Benjamini-Hochberg), and the stages compared and their donors (`early`, `n_early`, ...).
    """
    shares = donor_shares(
        adata, donor_key=donor_key, progression_key=progression_key, label_key=label_key, key=key
    )
    stage = shares.drop_duplicates("donor")["progression"]
    if early is None and late is None:
        early, late = _outer_thirds(stage, progression_key)
    is_early, is_late = (stage.isin(pd.Series(side)).to_numpy() for side in (early, late))
    if min(is_early.sum(), is_late.sum()) < 2 or (is_early & is_late).any():
        raise InputError(
            f"The test needs two separate groups of 2 donors or more, but {is_early.sum()} are "
            f"early and {is_late.sum()} late. Choose `early` and `late` among the values of "
            f"{progression_key!r}: {examples(stage.unique(), 10)}."
        )
    matrix = shares["share"].to_numpy().reshape(len(stage), -1)
    n_cells = shares.drop_duplicates("donor")["n_cells"].to_numpy()
    table = _welch(matrix[is_early], matrix[is_late], n_cells[is_early], n_cells[is_late])
    table.insert(0, "type", shares["type"].cat.categories)
    return table.assign(
        early=_describe(stage[is_early]),
        late=_describe(stage[is_late]),
        n_early=is_early.sum(),
        n_late=is_late.sum(),
    )


def _memberships(
    adata: Annotated, label_key: str | None, key: str
) -> tuple[pd.Categorical, sparse.csr_array]:
    """The cells' types, and each cell's weight on each [cells, types]."""
    types = types_of(adata, key, label_key)
    weights = sparse.eye_array(len(types.categories), format="csr")
    if label_key is None and f"{key}_probabilities" in adata.obsm:
        # The columns have no names, and the types may since have been reordered, joined or dropped.
        probabilities = sparse.csr_array(adata.obsm[f"{key}_probabilities"])
        owners = pd.crosstab(probabilities.argmax(axis=1), types).idxmax(axis=1)
        if owners.nunique() == len(names := types.categories):
            return types, probabilities[:, owners.index] @ weights[names.get_indexer(owners)]
        logger.warning("Some types have no probabilities, so all are unused and cells are counted.")
    return types, weights[types.codes]


def _outer_thirds(stage: pd.Series, name: str) -> tuple[list[object], list[object]]:
    counts = stage.value_counts().loc[lambda n: n > 0].sort_index()
    numeric = pd.api.types.is_numeric_dtype(np.asarray(counts.index.tolist()))
    ordered = numeric or getattr(stage.dtype, "ordered", False)
    if numeric and not getattr(stage.dtype, "ordered", False):
        counts = counts.iloc[np.argsort(counts.index.tolist())]
    if not ordered and len(counts) == 2 and len(early := controls(counts.index)) == 1:
        return early, list(counts.index.drop(early))
    if len(counts) < 2 or not ordered:
        raise InputError(
            f"obs[{name!r}] gives no order of donors: its values are {examples(counts.index, 10)}. "
            "Use numbers or an ordered categorical, or give `early` and `late`."
        )
    third, n = len(stage) / 3, counts.to_numpy()
    n_early = np.abs(n[:-1].cumsum() - third).argmin() + 1
    n_late = np.abs(n[n_early:][::-1].cumsum() - third).argmin() + 1
    return list(counts.index[:n_early]), list(counts.index[-n_late:])


def _describe(stage: pd.Series) -> str:
    names = [f"{v:.4g}" if isinstance(v, float) else str(v) for v in stage.sort_values().unique()]
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"


def _welch(
    early: np.ndarray, late: np.ndarray, n_early: np.ndarray, n_late: np.ndarray
) -> pd.DataFrame:
    """Test each column of two [donors, types] matrices. A constant share has no p-value.

    Small donors that all lack a rare type agree perfectly, which misleads the t-test. So where a
    side expects under five such cells a donor, Fisher's test of the cells must agree.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        t, p = stats.ttest_ind(late, early, equal_var=False)
        change = late.mean(axis=0) / early.mean(axis=0) - 1
    p = np.where(np.isfinite(t), p, np.nan)
    cells, totals = np.array([n_early @ early, n_late @ late]), [n_early.sum(), n_late.sum()]
    pooled = cells.sum(axis=0) / sum(totals)
    expected = np.minimum(pooled, 1 - pooled) * min(n_early.mean(), n_late.mean())
    for rare in np.flatnonzero(expected < 5):
        own = cells[:, rare].round().astype(int)
        p[rare] = np.maximum(p[rare], stats.fisher_exact([own, totals - own]).pvalue)
    return pd.DataFrame(
        {
            "share_early": early.mean(axis=0),
            "share_late": late.mean(axis=0),
            "relative_change": change,
            "t": t,
            "p_value": p,
            "q_value": q_values(p),
        }
    )
