"""How far down the tree of types a cell's genes can take it."""

import numpy as np
import pandas as pd
from scipy import sparse

_SURE = 0.9
_NAMED = 4


def supported_branches(
    probabilities: sparse.csr_matrix, tree: np.ndarray, names: list[str]
) -> pd.Categorical:
    """[cells] the smallest branch that holds 90% of the probability, named by its types."""
    members = [[k] for k in range(len(names))]
    for a, b in tree[:, :2].astype(int):
        members.append(sorted(members[a] + members[b]))
    starts = np.cumsum([0, *map(len, members)])
    within = sparse.csc_array((np.ones(starts[-1], "f4"), np.concatenate(members), starts))
    sure = sparse.csr_array(probabilities) @ within >= _SURE
    codes = np.where(sure.sum(axis=1) > 0, sure.argmax(axis=1), -1)
    labels = [
        " or ".join(names[k] for k in own[:_NAMED])
        + (f" or {len(own) - _NAMED} more" if len(own) > _NAMED else "")
        for own in members
    ]
    return pd.Categorical(np.array([*labels, None], object)[codes])
