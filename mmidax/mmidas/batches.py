"""The batches that a model knows, by name."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mmidax.data.labels import categories, read_column
from mmidax.data.names import examples
from mmidax.errors import InputError

MAX_BATCHES = 5000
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


def _named(obs: pd.DataFrame, key: str) -> tuple[np.ndarray, list[str]]:
    codes, names = categories(read_column(obs, key))
    if (codes < 0).any():
        raise InputError(
            f"{(codes < 0).sum():,} cell(s) have no {key}: {examples(obs.index[codes < 0])}. "
            "Give them a batch, or leave them out."
        )
    return codes.astype(np.int32), names
