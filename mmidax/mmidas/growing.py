"""A network with more categories, whose weights come from their cells and not from training.

The arms never choose such a category, so all that they say of other cells stays as it was.
"""

from dataclasses import replace

import jax
import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.groups import to_labels
from mmidax.mmidas.first_weights import first_programmes
from mmidax.mmidas.network import Network
from mmidax.mmidas.state_axes import TECHNICAL, StateAxes, fit_state_axes
from mmidax.nn.layers import Tree
from mmidax.preprocess.residuals import TypedCells

_NEVER = -1e4


def with_categories(
    network: Network, cells: TypedCells, profiles: np.ndarray, means: np.ndarray
) -> Network:
    """One for each of the `cells`' types.

    `profiles` [types, features] are as in `TypedCells`, and `means` as in `TypeModel`.
    Their programmes join the dictionary, and the old categories use none of those.
    """
    ((name, modality),) = network.modalities.items()
    old, n_new, a = network.variables, len(profiles), modality.architecture
    params = jax.tree.map(np.asarray, old.params[name])
    params["decoder"] = _decoder(params["decoder"], cells, profiles)
    head = "markers" if a.own_genes else "category"
    kernel, bias = params[head]["kernel"], params[head]["bias"]
    params[head] = {"kernel": _wider(kernel, n_new), "bias": _wider(bias, n_new, _NEVER)}
    n_programmes = params["decoder"]["dictionary"].shape[1]
    a = replace(a, categories=a.categories + n_new, programmes=n_programmes)
    calibrations = {
        key: own._replace(bias=_wider(own.bias, n_new))
        for key, own in old.confidence.calibrations.items()
    }
    types = old.confidence.types[name]
    types = types._replace(means=_stacked(types.means, means))
    unturned = StateAxes.untested(n_new, a.state)
    unturned.turns[:] = np.eye(a.state)
    variables = old._replace(
        params={name: params},
        active=_wider(old.active, n_new),
        state_axes={name: StateAxes(*map(_stacked, old.state_axes[name], unturned))},
        confidence=old.confidence._replace(types={name: types}, calibrations=calibrations),
    )
    return Network({name: replace(modality, architecture=a)}, variables)


def last_state_axes(
    network: Network,
    measured: Counts,
    cells: TypedCells,
    technical: dict[str, np.ndarray],
    n_taken: int,
) -> StateAxes:
    """Every category's, with those of the last ones turned and tested in their `cells`.

    The programmes' numbers below `n_taken` belong to other types.
    """
    ((name, old),) = network.variables.state_axes.items()
    n_old = len(old.turns) - len(cells.types)
    categories = n_old + to_labels(cells.types, len(measured))
    states = network.assign({name: measured}, fixed=categories, batches=cells.batches).states[name]
    new = fit_state_axes(cells, states, np.arange(len(cells.types)), technical)
    new.programmes[new.programmes >= len(TECHNICAL)] += n_taken
    return StateAxes(*(_stacked(a[:n_old], b) for a, b in zip(old, new, strict=True)))


def _decoder(old: Tree, cells: TypedCells, profiles: np.ndarray) -> Tree:
    (n_arms, n_old, _, n_axes), (n_new, n_features) = old["posterior"].shape, profiles.shape
    n_own = min(n_new * n_axes, n_features)
    shapes = {
        "dictionary": (n_own, n_features),
        "mixing": (n_new, n_axes * n_own),
        "posterior": (n_new, 3, n_axes),
        "information": (n_new,),
    }
    empty = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    own = first_programmes(empty, cells, np.arange(n_new), np.arange(n_new))
    own = {name: np.broadcast_to(x, (n_arms, *x.shape)) for name, x in own.items()}
    outputs = np.log(profiles) if cells.normaliser is None else profiles
    own["profiles"] = outputs - old["bias0"][:, None]
    n_shared = old["dictionary"].shape[1]
    mixing = np.zeros((n_arms, n_old + n_new, n_axes, n_shared + n_own), np.float32)
    mixing[:, :n_old, :, :n_shared] = old["mixing"].reshape(n_arms, n_old, n_axes, -1)
    mixing[:, n_old:, :, n_shared:] = own.pop("mixing").reshape(n_arms, n_new, n_axes, -1)
    new = {name: np.concatenate([old[name], x], 1, dtype="f4") for name, x in own.items()}
    if n_shared + n_own > n_features:  # A programme for each feature holds any loadings.
        mixing = mixing @ new["dictionary"][:, None]
        new["dictionary"] = np.tile(np.eye(n_features, dtype="f4"), (n_arms, 1, 1))
    return old | new | {"mixing": mixing.reshape(n_arms, n_old + n_new, -1)}


def _wider(x: np.ndarray, n: int, fill: float = 0) -> np.ndarray:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n)], constant_values=fill)


def _stacked(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.concatenate([old, new.astype(old.dtype)])
