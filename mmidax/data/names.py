"""Match and show the names of cells and genes."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import pandas as pd


def examples(names: Iterable[object], limit: int = 4) -> str:
    """The first few names, for a message."""
    first = [repr(str(name)) for name in islice(names, limit + 1)]
    return ", ".join(first[:limit]) + (", ..." if len(first) > limit else "")


def positions(wanted: pd.Index, within: pd.Index) -> np.ndarray:
    """Where each wanted name is, or -1. The second of a repeated name matches the second."""
    if wanted.equals(within):
        return np.arange(len(wanted))
    return _numbered(within).get_indexer(_numbered(wanted))


def _numbered(names: pd.Index) -> pd.MultiIndex:
    repeats = pd.Series(0, index=names).groupby(level=0, sort=False).cumcount()
    return pd.MultiIndex.from_arrays([names, repeats.to_numpy()])
