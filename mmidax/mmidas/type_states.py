"""The state and the decoder of a type that was joined or split.

A joined type has its members' programmes, those that they share being one, and new axes for what
else parts the members. So a gradient that ran through them is whole again. Decoding mixes the
members by where a state lies between them. A part of a split type keeps its cells' states, and is
decoded with what its cells have beyond the decoder's values.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mmidax.cluster.components import unit
from mmidax.data.groups import group_means, to_groups
from mmidax.mmidas.leaves import Leaves
from mmidax.mmidas.network import Network
from mmidax.mmidas.state_axes import TECHNICAL, UNSUPPORTED, signs_of, spreads_of, turned_states
from mmidax.nn.normalise import LOG_TOTAL, log_normalised

_NEW_AXIS = 0.1
"""The share of what parts a type's members that gets an axis, if none of their axes holds it."""


class LeafStates(NamedTuple):
    """From the state in a fitted type to that in the user's type. Each has a row for each leaf."""

    turns: np.ndarray
    offsets: np.ndarray
    spreads: np.ndarray
    programmes: np.ndarray
    """These two are as in `StateAxes`."""

    def moved(self, states: np.ndarray, leaf: np.ndarray) -> np.ndarray:
        return turned_states(states, leaf, self.turns) + self.offsets[leaf]


class TypeStates(NamedTuple):
    """A model's types in one modality."""

    network: Network
    name: str
    categories: np.ndarray
    leaves: Leaves

    @property
    def of_leaves(self) -> LeafStates:
        if self.name in self.leaves.states:
            return LeafStates(**self.leaves.states[self.name])
        return self._as_fitted(self.leaves.roots)

    def decode(self, types: np.ndarray, states: np.ndarray) -> np.ndarray:
        """[n, features] the expected values at `types` [n] and `states` [n, S]."""
        first = self.leaves.roots[np.unique(self.leaves.types, return_index=True)[1]]
        decoded = self.network.decode(self.name, self.categories[first[types]], states)
        for rows in to_groups(types) if self.leaves.states else []:
            members = self.members(types[rows[0]])
            if len(members.roots) > 1 or members.corrections.any():
                decoded[rows] = self._mixed(members, *self._within(members, states[rows]))
        return decoded

    def members(self, type_index: int) -> "Members":
        leaves, own = self.leaves, np.flatnonzero(self.leaves.types == type_index)
        roots, first, member = np.unique(leaves.roots[own], return_index=True, return_inverse=True)
        weights, known = leaves.sizes[own] + 1e-6, leaves.corrections.get(self.name, {})
        sizes = np.bincount(member, weights)
        corrections = np.zeros((len(roots), self.network.modalities[self.name].n_features))
        in_part = np.isin(roots, leaves.roots[leaves.types != type_index])
        for leaf, m, weight in zip(own, member, weights, strict=True):
            if in_part[m]:
                corrections[m] += weight / sizes[m] * known.get(str(leaf), 0)
        return Members(own[first], roots, sizes / sizes.sum(), corrections)

    def placed(self, changed: np.ndarray, feature_spread: np.ndarray) -> dict[str, np.ndarray]:
        """`LeafStates` for the leaves, with new axes for the `changed` types."""
        tables = LeafStates(*map(np.array, self.of_leaves))
        for k in changed:
            members, own = self.members(k), self.leaves.types == k
            found = self._as_fitted(members.roots)
            if len(members.roots) > 1:
                fitted = self.network.variables.state_axes[self.name].programmes
                unused = max(tables.programmes.max(), fitted.max(), len(TECHNICAL)) + 1
                scale = np.where(feature_spread > 0, feature_spread, np.inf)
                centres, effects = (x / scale for x in self._effects(members, found.spreads))
                found = _joined(centres, effects, members.shares, found, unused)
            for table, rows in zip(tables, found, strict=True):
                table[own] = rows[members.roots.searchsorted(self.leaves.roots[own])]
        return tables._asdict()

    def carried(self, new: "TypeStates", types: np.ndarray, states: np.ndarray) -> np.ndarray:
        """The `states` of cells of these `types`, once those are joined as in `new`."""
        states, after = states.copy(), new.of_leaves
        for k in np.unique(self.leaves.types[(self.of_leaves.turns != after.turns).any((1, 2))]):
            turn, offset = self._bridge(k, after)
            states[types == k] = states[types == k] @ turn + offset
        return states

    def built_on(self, joined: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """The `joined` tables, made to need only these types' states, which a run has kept."""
        before, after = self.of_leaves, LeafStates(**joined)
        for k in np.unique(self.leaves.types[(before.turns != after.turns).any((1, 2))]):
            (turn, offset), own = self._bridge(k, after), self.leaves.types == k
            after.turns[own] = before.turns[own] @ turn
            after.offsets[own] = before.offsets[own] @ turn + offset
        return joined

    def corrections(
        self,
        values: np.ndarray,
        category: np.ndarray,
        states: np.ndarray,
        batches: np.ndarray,
        leaf: np.ndarray,
    ) -> dict[int, np.ndarray]:
        """By leaf, its cells' mean residual, less that of their category within their batch."""
        if self.network.variables.normalisers[self.name].total is not None:
            values = log_normalised(values, LOG_TOTAL)
        expected = self.network.decode(self.name, category, states)
        rest = np.nan_to_num(self._additive(values) - self._additive(expected))
        for rows in to_groups(category * (batches.max() + 1) + batches):
            rest[rows] -= rest[rows].mean(0)
        known, codes = np.unique(leaf, return_inverse=True)
        return dict(zip(known.tolist(), group_means(rest, codes, len(known)), strict=True))

    def _bridge(self, k: int, after: LeafStates) -> tuple[np.ndarray, np.ndarray]:
        """The turn and offset that best take a type's state to that of its leaves `after`."""
        members = self.members(k)
        spreads = self._as_fitted(members.roots).spreads[..., None].astype(float)

        def points(own: LeafStates) -> np.ndarray:
            middles = own.offsets[members.leaves, None]
            return np.concatenate([*middles, *(middles + spreads * own.turns[members.leaves])])

        known = points(self.of_leaves)
        found = np.linalg.lstsq(np.c_[known, np.ones(len(known))], points(after), rcond=1e-6)[0]
        return found[:-1], found[-1]

    def _as_fitted(self, roots: np.ndarray) -> LeafStates:
        axes = self.network.variables.state_axes[self.name]
        spreads, programmes = (x[self.categories[roots]] for x in axes[1:])
        turns = np.tile(np.eye(spreads.shape[1], dtype="f4"), (len(roots), 1, 1))
        return LeafStates(turns, 0 * spreads, spreads, programmes)

    def _within(self, members: "Members", states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[n, members] the mixture nearest to each state, and [members, n, S] its state in each."""
        if len(members.roots) == 1:
            return np.ones((len(states), 1)), states[None]
        turns, offsets, spreads, _ = (x[members.leaves] for x in self.of_leaves)
        roots, middle = np.sqrt(members.shares), members.shares @ offsets  # Off 0 after two joins.
        apart = roots[:, None] * (offsets - middle)
        steps = (np.nan_to_num(states) - middle) @ np.linalg.pinv(apart, rcond=1e-3)
        weights = (members.shares + steps * roots).clip(0)
        weights /= weights.sum(1, keepdims=True)
        # The likeliest state in each member, which leaves alone the axes that it does not have.
        reach = self._as_fitted(members.roots).spreads[..., None] ** 2 * turns
        scatter = turns.mT @ reach + 0.01 * np.diag(spreads[0] ** 2)
        return weights, (states - weights @ offsets) @ np.linalg.solve(scatter, reach.mT)

    def _effects(self, members: "Members", spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[members, features] each one's middle, and [members, S, features] its axes' effects."""
        n, n_axes = spreads.shape
        steps = np.vstack([np.zeros(n_axes), np.eye(n_axes), -np.eye(n_axes)])
        decoded = np.array(
            [
                self._mixed(members, np.tile(one, (len(steps), 1)), [steps * own] * n)
                for one, own in zip(np.eye(n), spreads, strict=True)
            ]
        )
        return decoded[:, 0], np.subtract(*np.split(decoded[:, 1:], 2, axis=1)) / 2

    def _mixed(self, members: "Members", weights: np.ndarray, states: ArrayLike) -> np.ndarray:
        """The mean of cells drawn from the members by `weights`, at their own `states`."""
        total = np.zeros((len(weights), members.corrections.shape[1]))
        for m in np.flatnonzero(weights.any(0)):
            category = np.full(len(weights), self.categories[members.roots[m]])
            decoded = self.network.decode(self.name, category, np.asarray(states)[m])
            total += weights[:, [m]] * (self._additive(decoded) + members.corrections[m])
        return np.log1p(total.clip(0)) if self.network.decodes_counts(self.name) else total

    def _additive(self, values: np.ndarray) -> np.ndarray:
        """From the scale of `decode` to the one on which the likelihood takes its mean."""
        return np.expm1(values) if self.network.decodes_counts(self.name) else values


class Members(NamedTuple):
    """The fitted types, whole or in part, that make up one type."""

    leaves: np.ndarray
    """The first of each."""
    roots: np.ndarray
    shares: np.ndarray
    corrections: np.ndarray
    """[members, features]"""


def _joined(
    centres: np.ndarray, effects: np.ndarray, shares: np.ndarray, own: LeafStates, unused: int
) -> LeafStates:
    """A row for each member. Axes that part the members are numbered from `unused`."""
    n_axes, weights = effects.shape[1], np.sqrt(shares)[:, None]
    centres, weighted = centres - shares @ centres, shares[:, None, None] * effects
    shared = {p: weighted[own.programmes == p].sum(0) for p in set(own.programmes.flat)}
    shared.pop(UNSUPPORTED, None)
    numbers = sorted(shared, key=lambda p: -np.linalg.norm(shared[p]))[: n_axes // 2 + 1]
    real = np.reshape([shared[p] for p in numbers], (-1, centres.shape[1]))
    rest = weights * (centres - centres @ np.linalg.pinv(real) @ real)
    _, lengths, parting = np.linalg.svd(rest, full_matrices=False)
    parting = parting[lengths**2 > _NEW_AXIS * np.square(weights * centres).sum()][
        : n_axes // 2 + 1
    ]
    numbers = [*range(unused, unused + len(parting)), *numbers][:n_axes]
    real = unit(np.vstack([parting * signs_of(parting)[:, None], real])[:n_axes])

    # What the real axes leave of the members' states fills the others.
    rest = effects - effects @ np.linalg.pinv(real) @ real
    rest = np.linalg.svd(np.vstack(weights[..., None] * rest), full_matrices=False)[2]
    reading = np.hstack([np.linalg.pinv(real), rest[: n_axes - len(real)].T])
    reading = np.pad(reading, [(0, 0), (0, n_axes - reading.shape[1])])
    offsets, moves = centres @ reading, effects @ reading
    variances = shares @ (offsets**2 + np.square(moves).sum(1)) + 1e-12
    programmes = np.array(numbers + [UNSUPPORTED] * (n_axes - len(numbers)))
    order = np.lexsort([-variances, -programmes.clip(None, len(TECHNICAL))])
    spreads = spreads_of(variances[order], programmes[order])
    scale = spreads / np.sqrt(variances[order])
    turns = moves[..., order] * scale / own.spreads[..., None]
    rows = (np.tile(x, (len(shares), 1)) for x in (spreads, programmes[order]))
    return LeafStates(turns, offsets[:, order] * scale, *rows)
