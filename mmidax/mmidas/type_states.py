"""The state and the decoder of a type that was joined or split.

A joined type's cells are all read as of one category, so a gradient that ran through its members
is whole again. The last axes, which explain least, also set the members apart. Decoding mixes the
members by where a state lies between them. A part of a split type keeps its cells' states, and is
decoded with what its cells have beyond the decoder's values.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from mmidax.cluster.discriminant import class_means
from mmidax.data.groups import to_groups
from mmidax.mmidas.leaves import Leaves
from mmidax.mmidas.network import Network
from mmidax.nn.likelihoods import Gaussian
from mmidax.nn.normalise import LOG_TOTAL, log_normalised

_APART = 4.0
"""How far the last axis sets a type's members apart: about the range of the first axis."""


class Members(NamedTuple):
    """The fitted types, whole or in part, that make up one type in one modality."""

    roots: np.ndarray
    shares: np.ndarray
    offsets: np.ndarray
    """[members, S]"""
    corrections: np.ndarray
    """[members, features]"""

    @classmethod
    def of(cls, network: Network, name: str, leaves: Leaves, type_index: int) -> "Members":
        modality, own = network.modalities[name], np.flatnonzero(leaves.types == type_index)
        roots, first, member = np.unique(leaves.roots[own], return_index=True, return_inverse=True)
        weights = leaves.sizes[own] + 1e-6
        sizes, corrections = (
            np.bincount(member, weights),
            np.zeros((len(roots), modality.n_features)),
        )
        in_part = np.isin(roots, leaves.roots[leaves.types != type_index])
        for leaf, m, weight in zip(own, member, weights, strict=True):
            if in_part[m]:
                corrections[m] += (
                    weight / sizes[m] * leaves.corrections.get(name, {}).get(str(leaf), 0)
                )
        return cls(
            roots, sizes / sizes.sum(), _offsets(network, name, leaves)[own[first]], corrections
        )

    def weights(self, states: np.ndarray) -> np.ndarray:
        """[n, members] the mixture that lies nearest to each state on the last axes."""
        if len(self.roots) == 1:
            return np.ones((len(states), 1))
        last = slice(-_n_last(*self.offsets.shape), None)
        # Heavy rows make the weights sum to one, and light ones settle ties by the members' sizes.
        places, light = self.offsets[:, last].T, 1e-3 * (np.abs(self.offsets).max() + 1e-3)
        system = np.vstack(
            [places, np.full(len(self.roots), 1e6 * light), light * np.eye(len(self.roots))]
        )
        rest = np.append(1e6 * light, light * self.shares)
        wanted = np.nan_to_num(states[:, last])
        found = np.array([optimize.nnls(system, np.append(s, rest))[0] for s in wanted])
        found = found.reshape(-1, len(self.roots))
        return found / found.sum(1, keepdims=True)


def decode_types(
    network: Network,
    name: str,
    categories: np.ndarray,
    leaves: Leaves,
    types: np.ndarray,
    states: np.ndarray,
) -> np.ndarray:
    """[n, features] the expected values at `types` [n] and `states` [n, S]."""
    first = leaves.roots[np.unique(leaves.types, return_index=True)[1]]
    decoded = network.decode(name, categories[first[types]], states).copy()
    for rows in to_groups(types) if leaves.offsets else []:
        members = Members.of(network, name, leaves, types[rows[0]])
        if len(members.roots) > 1 or members.corrections.any():
            weights = members.weights(states[rows])
            within = states[rows] - weights @ members.offsets
            decoded[rows] = _mixed(network, name, categories, members, weights, within)
    return decoded


def with_offsets(
    network: Network,
    categories: np.ndarray,
    spreads: dict[str, np.ndarray],
    leaves: Leaves,
    changed: np.ndarray,
) -> Leaves:
    """Place the members of the `changed` types in their type's state."""
    offsets = {name: _offsets(network, name, leaves).copy() for name in network.modalities}
    for name, table in offsets.items():
        for k in changed:
            members, own = Members.of(network, name, leaves, k), leaves.types == k
            places = _places(network, name, categories, members, spreads[name])
            table[own] = places[np.searchsorted(members.roots, leaves.roots[own])]
    return leaves._replace(offsets=offsets)


def carried_states(
    network: Network, name: str, old: Leaves, new: Leaves, types: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """The `states` of cells of the `old` leaves' `types`, once those are joined as in `new`."""
    states, moves = states.copy(), _offsets(network, name, new) - _offsets(network, name, old)
    for k in np.unique(old.types[moves.any(1)]):
        members, rows = Members.of(network, name, old, k), types == k
        leaves = [np.argmax((old.types == k) & (old.roots == root)) for root in members.roots]
        states[rows] += moves[leaves][members.weights(states[rows]).argmax(1)]
    return states


def leaf_corrections(
    network: Network,
    name: str,
    values: np.ndarray,
    category: np.ndarray,
    states: np.ndarray,
    batches: np.ndarray,
    leaf: np.ndarray,
) -> dict[int, np.ndarray]:
    """By leaf, its cells' mean residual, less that of their category within their batch."""
    if network.variables.normalisers[name].total is not None:
        values = log_normalised(values, LOG_TOTAL)
    rest = np.nan_to_num(
        _additive(network, name, values)
        - _additive(network, name, network.decode(name, category, states))
    )
    for rows in to_groups(category * (batches.max() + 1) + batches):
        rest[rows] -= rest[rows].mean(0)
    known, codes = np.unique(leaf, return_inverse=True)
    return dict(zip(known.tolist(), class_means(rest, codes, len(known))[0], strict=True))


def _places(
    network: Network, name: str, categories: np.ndarray, members: Members, spread: np.ndarray
) -> np.ndarray:
    """[members, S] around zero."""
    n, n_axes = members.offsets.shape
    if n == 1:
        return np.zeros((1, n_axes))
    # The state is linear in the one-hot category, whose weights come last.
    kernel = np.asarray(network.variables.params[name]["state_mean"]["kernel"][0])
    own = kernel[-len(network.variables.active) :][categories[members.roots]]
    places = (members.shares @ own - own) @ network.variables.state_axes.get(name, np.eye(n_axes))
    profiles = _mixed(network, name, categories, members, np.eye(n), np.zeros((n, n_axes)))
    profiles = (profiles - members.shares @ profiles) / np.where(spread > 0, spread, np.inf)
    turns, lengths, _ = np.linalg.svd(profiles, full_matrices=False)
    apart = (turns * lengths * np.where(turns[0] > 0, -1, 1))[:, : _n_last(n, n_axes)]
    places[:, -apart.shape[1] :] = apart[:, ::-1] * _APART / (np.ptp(apart[:, 0]) + 1e-9)
    return places


def _mixed(
    network: Network,
    name: str,
    categories: np.ndarray,
    members: Members,
    weights: np.ndarray,
    states: np.ndarray,
) -> np.ndarray:
    """The mean of cells drawn from the members by `weights` [n, members], at their own `states`."""
    total = np.zeros((len(states), members.corrections.shape[1]))
    for root, correction, weight in zip(members.roots, members.corrections, weights.T, strict=True):
        decoded = network.decode(name, np.full(len(states), categories[root]), states)
        total += weight[:, None] * (_additive(network, name, decoded) + correction)
    return np.log1p(total.clip(0)) if _decodes_log_of_mean(network, name) else total


def _additive(network: Network, name: str, values: np.ndarray) -> np.ndarray:
    """From the scale of `decode` to the one on which the likelihood takes its mean."""
    return np.expm1(values) if _decodes_log_of_mean(network, name) else values


def _decodes_log_of_mean(network: Network, name: str) -> bool:
    logged = network.variables.normalisers[name].total is not None
    return logged and not isinstance(network.modalities[name].likelihood, Gaussian)


def _offsets(network: Network, name: str, leaves: Leaves) -> np.ndarray:
    shape = len(leaves.types), network.modalities[name].architecture.state
    return leaves.offsets[name] if name in leaves.offsets else np.zeros(shape, np.float32)


def _n_last(n_members: int, n_axes: int) -> int:
    return min(n_members - 1, max(n_axes // 2, 1))
