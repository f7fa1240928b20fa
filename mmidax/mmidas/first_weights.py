"""An arm's weights before training, set from cells whose first types are known."""

import jax
import numpy as np
from sklearn.utils.extmath import randomized_svd

from mmidax.cluster.tree import cut, type_tree
from mmidax.data.groups import to_groups
from mmidax.mmidas.objective import Modality
from mmidax.nn.arm import with_start
from mmidax.nn.layers import Tree
from mmidax.nn.likelihoods import Gaussian, NegativeBinomial
from mmidax.nn.normalise import Normaliser
from mmidax.nn.programmes import MIXING_SCALE
from mmidax.preprocess.pca import one_thread
from mmidax.preprocess.residuals import (
    CELLS_PER_BRANCH,
    Axes,
    Residuals,
    TypedCells,
    map_type_axes,
)
from mmidax.preprocess.sampling import thinned

_CELLS_PER_TYPE = 4000
_FAINT = 0.05
"""A gene that tells less than this in a cell has its loading drawn towards zero."""
_AXES_FOR_DICTIONARY = 2000


def from_types(
    params: Tree,
    modality: Modality,
    normaliser: Normaliser,
    values: np.ndarray,
    labels: np.ndarray,
    batches: np.ndarray | None = None,
    effects: np.ndarray | None = None,
) -> Tree:
    """Each category begins by decoding to its cells' mean and varying as they do.

    `labels` [cells] are categories or -1, and `effects` [batches, features] are the decoder's.
    """
    a, gaussian = modality.architecture, isinstance(modality.likelihood, Gaussian)
    known = modality.decoder is None and (
        gaussian or isinstance(modality.likelihood, NegativeBinomial)
    )
    start = {"covariate_profiles": effects} if known and effects is not None else {}
    if a.profiles and modality.encoder is None and "encoder" in params:
        start["encoder_kernel"] = 0.1 * params["encoder"]["dense0"]["kernel"]
    if a.profiles and known:
        groups = [thinned(rows, _CELLS_PER_TYPE) for rows in to_groups(labels)]
        cells = TypedCells(values, groups, normaliser if gaussian else None, batches, effects)
        start |= _decoder(params, modality, cells, np.unique(labels[labels >= 0]))
    started = jax.tree.map(np.array, with_start(params, **start))
    if a.profiles and a.decoder_layers and modality.decoder is None:
        # The state begins by meaning the same in all types, so rare ones borrow from the rest.
        kernel = started["decoder"]["dense0"]["kernel"]
        kernel[:, : a.categories + modality.n_covariates] = 0
        kernel *= np.sqrt(kernel.shape[1] / a.state)
    return started


def branches_of(cells: TypedCells, profiles: np.ndarray) -> np.ndarray:
    """[types] groups of relatives, with enough cells on average to show what they share."""
    n_branches = np.clip(sum(map(len, cells.types)) // CELLS_PER_BRANCH, 1, len(profiles))
    return cut(type_tree(np.sqrt(profiles) if cells.normaliser is None else profiles), n_branches)


def _decoder(params: Tree, modality: Modality, cells: TypedCells, typed: np.ndarray) -> Tree:
    """`typed` are the categories that have cells. The others begin at the mean of all."""
    overall = cells.profile(thinned(np.arange(len(cells.values)), _CELLS_PER_TYPE))
    profiles = np.tile(overall, (modality.architecture.categories, 1))
    start: Tree = {"profiles": profiles}
    if len(typed):
        profiles[typed] = [cells.profile(rows) for rows in cells.types]
    if cells.normaliser is None:
        bias = np.log(overall)
        start = {"profiles": np.log(profiles) - bias, "output_bias": bias, "log_shape": 1.5}
    if len(typed) and modality.arm.has_programmes:
        first = {name: np.array(x[0]) for name, x in params["decoder"].items()}
        with one_thread():
            start |= first_programmes(first, cells, branches_of(cells, profiles[typed]), typed)
    return start


def first_programmes(
    weights: Tree, cells: TypedCells, branches: np.ndarray, typed: np.ndarray
) -> Tree:
    """The random `weights` of one arm, with the dictionary and the `typed` categories' rows set."""
    n_axes, n_programmes = weights["posterior"].shape[-1], len(weights["dictionary"])

    def of_type(_: int, residuals: Residuals, axes: Axes) -> tuple[np.ndarray, np.ndarray]:
        told = np.square(residuals.weights).mean(0)
        loadings = axes.directions * np.sqrt(axes.variances)[:, None]
        return (loadings * np.sqrt(told) / (told + _FAINT)).astype(np.float16), told

    loadings, told = zip(*map_type_axes(of_type, cells, branches, n_axes), strict=True)
    # The dictionary keeps what matters most to the likelihood of the types' cells.
    unit = np.sqrt(np.mean(told, axis=0) + _FAINT)
    sizes = np.array([x.astype("f4") ** 2 @ t for x, t in zip(loadings, told, strict=True)])
    chosen = np.argsort(-(sizes / np.arange(1, n_axes + 1)), axis=None)[:_AXES_FOR_DICTIONARY]
    stacked = np.array([loadings[i // n_axes][i % n_axes] * unit for i in chosen])
    basis = randomized_svd(stacked, n_programmes, n_iter=2, random_state=0)[2]
    scale = np.sqrt(np.mean(np.square(basis / unit)))
    dictionary = weights["dictionary"]
    dictionary[: len(basis)] = basis / unit / scale
    for k, own, information in zip(typed, loadings, told, strict=True):
        mixing = own * unit @ basis.T * scale
        precision = np.square(mixing @ dictionary[: len(basis)]) @ information + 1e-3
        usual = information.sum() + 1e-3
        weights["mixing"][k] = np.pad(mixing, [(0, 0), (0, n_programmes - len(basis))]).ravel()
        weights["mixing"][k] /= MIXING_SCALE
        weights["posterior"][k, ::2] = np.log([usual / (1 + precision), precision])
        weights["information"][k] = usual
    return {name: weights[name] for name in ("dictionary", "mixing", "posterior", "information")}
