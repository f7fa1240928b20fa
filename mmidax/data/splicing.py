"""Counts that a pipeline has parted into one matrix for each state of splicing."""

import logging
import re
from collections.abc import Container, Mapping
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.names import examples, positions
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_OTHER_PARTS = {
    r"(?<=\.)mature(?=\.mtx)": ("nascent", "ambiguous"),
    r"(?<![a-z])spliced(?=.*\.mtx)": ("unspliced", "ambiguous"),
}
_PART = re.compile(r"(\.(mature|nascent|nucleus|cell)|spliced|ambiguous)\.mtx")


def other_parts(name: str, offered: Container[str]) -> list[str]:
    """The files that hold the rest of the counts, if this one has those of spliced RNA."""
    names = (re.sub(own, word, name) for own, words in _OTHER_PARTS.items() for word in words)
    return [other for other in names if other != name and other in offered]


def warn_of_part(path: Path) -> None:
    if _PART.search(path.name):
        logger.warning(
            "%s holds only a part of each cell's counts. To add up the parts, give the folder "
            "that has them all.",
            path,
        )


def added(parts: Mapping[Path, anndata.AnnData]) -> anndata.AnnData:
    """Their sum. A part may leave out the cells of which it has no counts."""
    logger.info("Adding up %s.", examples(path.name for path in parts))
    (first_path, first), *others = parts.items()
    obs, total = first.obs, first.X
    for path, part in others:
        if not part.var_names.equals(first.var_names):
            raise InputError(f"{first_path} and {path} have different genes. Name one to read.")
        obs = pd.concat([obs, part.obs[positions(part.obs_names, obs.index) < 0]])
        rows = positions(part.obs_names, obs.index), np.arange(part.n_obs)
        placed = sparse.csr_matrix((np.ones(part.n_obs, "f4"), rows), (len(obs), part.n_obs))
        total.resize(len(obs), first.n_vars)
        total = total + placed @ part.X
    return anndata.AnnData(total, obs, first.var)
