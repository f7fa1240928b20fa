"""The batches that a model knows, by name."""

import logging
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.metrics import mutual_info_score

from mmidax.data.labels import categories, read_column
from mmidax.data.names import examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MAX_BATCHES = 5000
_SAMPLE_LIKE = re.compile(
    r"batch|sample|donor|patient|individual|subject|animal|librar|chemistr|protocol|platform"
    r"|assay|stud(y|ies)|dataset|replicate|condition|orig.ident|(\b|_)(file|lane|plate|run|mouse)(\b|_)",
    re.IGNORECASE,
)
_FOLLOWS = 0.3
"""The share of a column's entropy that the types tell. Samples of one tissue give about 0.1."""
_NEARLY_ALL = 0.9
_ADAPT = "use model.adapt or predict --adapt"


class Batches(NamedTuple):
    """Without a column, all cells are of the last batch, if there is any."""

    key: str | None = None
    names: tuple[str, ...] = ()

    def codes(self, obs: pd.DataFrame) -> np.ndarray | None:
        """[cells] each cell's place among `names`."""
        if self.key is None:
            return np.full(len(obs), len(self.names) - 1) if self.names else None
        if self.key not in obs:
            raise InputError(
                f"The model takes out the batches in the column {self.key!r}, which these cells "
                f"lack. Add it if they are of {examples(self.names)}. For new batches, {_ADAPT}."
            )
        codes, names = _named(obs, self.key)
        if unseen := [name for name in names if name not in self.names]:
            raise InputError(
                f"The model has not seen the {self.key} {examples(unseen)}, only "
                f"{examples(self.names)}. To take out a new batch, {_ADAPT}."
            )
        return pd.Index(self.names).get_indexer(names)[codes]


def read_batches(obs: pd.DataFrame, key: str) -> tuple[np.ndarray, list[str]]:
    """[cells] int32 codes, and the sorted name of each. "Unknown" is a name like any other."""
    codes, names = _named(obs, key)
    if len(names) > min(MAX_BATCHES, max(10, len(obs) // 3)):
        raise InputError(
            f"The column {key!r} has {len(names):,} different values in {len(obs):,} cells, too "
            "many for batches. Use a column such as the sample, donor or chemistry."
        )
    return codes, names


def note_confounding(obs: pd.DataFrame, types: np.ndarray, batch_key: str | None) -> None:
    """Say if the types follow a column that looks like a sample, or are the batches themselves."""
    shares = {}
    for column, codes in _sample_columns(obs, batch_key).items():
        if (kept := (codes >= 0) & (types >= 0)).any() and batch_key in (None, column):
            entropy = stats.entropy(np.bincount(codes[kept]))
            shares[column] = mutual_info_score(codes[kept], types[kept]) / max(entropy, 1e-9)
    if not shares:
        return
    column = max(shares, key=shares.__getitem__)
    if batch_key is None and shares[column] > _FOLLOWS:
        logger.warning(
            f"The types largely follow the column {column!r}. If its groups should not make "
            f"types, fit with --batch-key {column}."
        )
    elif batch_key is not None and shares[column] > 1 - _FOLLOWS / 3:
        logger.warning(
            "The batches of %r share almost no type, so batch and type cannot be told apart. "
            "Those that differ by markers of their own are kept as types.",
            column,
        )


def confined_types(obs: pd.DataFrame, types: np.ndarray, batch_key: str | None) -> list[str]:
    """[types] such as "one donor" if nearly all its cells are of one, and few of the others are."""
    verdicts = [""] * (types.max() + 1)
    for column, codes in _sample_columns(obs, batch_key).items():
        kept = (codes >= 0) & (types >= 0)
        table = sparse.coo_array(
            (np.ones(kept.sum()), (types[kept], codes[kept])), (len(verdicts), codes.max() + 1)
        ).toarray()
        sizes, most = table.sum(1), table.max(1)
        elsewhere = (table.sum(0)[table.argmax(1)] - most) / np.maximum(table.sum() - sizes, 1)
        by_chance = stats.binom.sf(most - 1, sizes, elsewhere) * table.shape[1]
        for k in np.flatnonzero(
            (most >= _NEARLY_ALL * sizes) & (elsewhere < 2 / 3) & (by_chance < 0.01)
        ):
            verdicts[k] = verdicts[k] or f"one {column}"
    return verdicts if len(verdicts) > 1 else [""]


def _sample_columns(obs: pd.DataFrame, batch_key: str | None) -> dict[str, np.ndarray]:
    """The codes of the batches, and of each column that is named like a sample."""
    named = [c for c in obs if c == batch_key or _SAMPLE_LIKE.search(str(c))]
    codes = {str(column): pd.factorize(obs[column])[0] for column in named}
    most = min(MAX_BATCHES, len(obs) // 20)
    return {column: own for column, own in codes.items() if 1 <= own.max() < most}


def note_foreign(names: tuple[str, ...], foreign: np.ndarray) -> None:
    """Refuse new batches that are all other biology, and name those that are if some are not."""
    why = (
        "lack the markers of the model's types, which no platform or batch would cause. They are "
        "probably of other types or of another tissue"
    )
    if len(foreign) and foreign.all():
        raise InputError(
            f"Most of these cells {why}, so there is no batch effect to take out. To add their "
            "types to the model, use model.extend or mmidax extend."
        )
    if foreign.any():
        named = examples(np.array(names, object)[foreign])
        logger.warning("Most cells of %s %s, and nothing is taken out of them.", named, why)


def _named(obs: pd.DataFrame, key: str) -> tuple[np.ndarray, list[str]]:
    codes, names = categories(read_column(obs, key))
    if (codes < 0).any():
        raise InputError(
            f"{(codes < 0).sum():,} cell(s) have no {key}: {examples(obs.index[codes < 0])}. "
            "Give them a batch, or leave them out."
        )
    return codes.astype(np.int32), names
