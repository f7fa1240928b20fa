"""Recognise the cells that a model was given labels for, so that they keep them."""

import numpy as np
import pandas as pd

from mmidax.data.labels import read_labels


def label_hashes(cell_names: pd.Index, codes: np.ndarray, names: list[str]) -> np.ndarray:
    """[cells] a number for each cell's name together with its label."""
    pairs = {"cell": np.array(cell_names, object), "label": np.array([*names, ""], object)[codes]}
    return pd.util.hash_pandas_object(pd.DataFrame(pairs), index=False).to_numpy()


def kept_labels(
    obs: pd.DataFrame, key: str | None, trained: np.ndarray, type_names: list[str]
) -> np.ndarray:
    """[cells] the place in `type_names` of a training cell's label, and -1 for any other cell.

    `trained` is the `label_hashes` of the labelled training cells. No other label is looked at.
    """
    none = np.full(len(obs), -1, np.int32)
    if key is None or key not in obs or obs[key].isna().all():
        return none
    codes, names = read_labels(obs, key)
    hashes = label_hashes(obs.index, codes, names)
    known = np.isin(hashes, trained)
    # Some or all of the training cells, and not others that happen to share their names.
    if not (known[codes >= 0].all() or np.isin(trained, hashes).all()):
        return none
    places = np.append(pd.Index(type_names).get_indexer(names), -1)
    return np.where(known, places[codes], -1).astype(np.int32)
