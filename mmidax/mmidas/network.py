"""Trained arms, applied to cells a block at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.confidence.model import Confidence
from mmidax.confidence.scoring import Scores
from mmidax.data.counts import Counts, padded
from mmidax.data.groups import to_groups
from mmidax.engine.blocks import joined, on_cells, on_host
from mmidax.mmidas.objective import Modality
from mmidax.mmidas.state_axes import StateAxes, turned_states
from mmidax.nn.arm import decode, infer
from mmidax.nn.elementary import row_argmax
from mmidax.nn.layers import Tree
from mmidax.nn.likelihoods import Gaussian, Target
from mmidax.nn.normalise import LOG_TOTAL, Normaliser, fill_missing, log_normalised

_NEGLIGIBLE = 1e-3
_DECODED = 32
"""States at a time, so that one program serves any number."""
_CHOICES = 17
"""One more than pruning drops in a round by default."""
_Modalities = tuple[tuple[str, Modality], ...]


class Variables(NamedTuple):
    """The arrays of a network. The mappings are by modality."""

    params: Tree
    statistics: Tree
    normalisers: Mapping[str, Normaliser]
    active: np.ndarray
    """[K] false for a pruned category."""
    shifts: Mapping[str, np.ndarray]
    """[batches, features] taken off the normalised cells. Empty if there are no batches."""
    axes: Mapping[str, np.ndarray]
    """[features, n] gives the embedding in place of z, where z does not decide the category."""
    state_axes: Mapping[str, StateAxes] = {}
    effects: Mapping[str, np.ndarray] = {}
    """[batches, features] added to the decoder's output, where that has programmes."""
    confidence: Confidence = Confidence()


class Assignment(NamedTuple):
    """What the arms say of cells. A cell with no data has category -1 and NaN coordinates."""

    category: np.ndarray
    probabilities: sparse.csr_array
    """[cells, K] the mean over the arms, or the product if each has genes of its own."""
    choices: np.ndarray
    """[cells, arms of all modalities] each arm's likeliest category, or -1."""
    embeddings: dict[str, np.ndarray]
    """Along each modality's `axes`, or else z of its first arm."""
    states: dict[str, np.ndarray]
    """The first arm's mean state, within `category`."""
    scores: Scores


class Opinion(NamedTuple):
    """What the arms say of cells before they are calibrated. One program serves all its uses."""

    logits: Any
    """[cells, K] of the arms together."""
    ranked: Any
    """[cells, modalities, arms, a few] the likeliest categories first."""
    embeddings: dict[str, Any]


@dataclass(frozen=True)
class Network:
    """The arms of every modality, with their weights."""

    modalities: Mapping[str, Modality]
    variables: Variables

    def assign(
        self,
        data: Mapping[str, Counts],
        allowed: np.ndarray | None = None,
        fixed: np.ndarray | None = None,
        batches: np.ndarray | None = None,
    ) -> Assignment:
        """Give each cell its `fixed` category [cells] if >= 0, or else the likeliest `allowed` [K].

        `data` may hold any of the modalities, on the network's features.
        """
        allowed = self.variables.active if allowed is None else allowed
        n_cells = len(next(iter(data.values())))
        given = np.full(n_cells, -1, np.int32) if fixed is None else fixed.astype(np.int32)
        cells = dict(data), {name: own.present for name, own in data.items()}, given, batches

        def shrunk(part: Assignment) -> Assignment:
            rest = jax.tree.map(np.array, part._replace(probabilities=None))  # type: ignore[arg-type]
            return self.turned(rest._replace(probabilities=without_zeros(part.probabilities)))

        variables = self.variables._replace(state_axes={})
        parts = on_cells(_assign, cells, variables, allowed, static=self._of(data), then=shrunk)
        return joined(parts)

    def opinion(
        self, data: Mapping[str, Any], batches: np.ndarray | None, part: Callable[[Opinion], Any]
    ) -> Any:
        """That `part` for all the cells, which are `Counts` or arrays."""
        present = {name: getattr(x, "present", np.ones(len(x), bool)) for name, x in data.items()}
        cells, variables = (dict(data), present, batches), self.variables._replace(state_axes={})
        return joined(on_cells(_opinion, cells, variables, static=self._of(data), then=part))

    def turned(self, found: Assignment) -> Assignment:
        """With the arm's own states put on the reported axes."""
        turned = {
            name: turned_states(found.states[name], found.category, axes.turns)
            for name, axes in self.variables.state_axes.items()
            if name in found.states
        }
        return found._replace(states=found.states | turned)

    def ranked_choices(
        self, values: Mapping[str, np.ndarray], batches: np.ndarray | None = None
    ) -> np.ndarray:
        """[modalities, arms, cells, a few] the likeliest categories first."""
        return np.moveaxis(self.opinion(values, batches, lambda found: found.ranked), 0, 2)

    def inputs(self, name: str, values: np.ndarray, batches: np.ndarray | None) -> np.ndarray:
        """[cells, features] what the arms of a modality see of these `values`."""
        if name in self.variables.confidence.imputers:
            with jax.default_matmul_precision("highest"):
                return np.asarray(_input(name, self.variables, jnp.asarray(values, float), batches))
        normaliser, shifts = self.variables.normalisers[name], self.variables.shifts.get(name)
        return standardised_cells(values, normaliser, shifts, batches)

    def with_confidence(self, confidence: Confidence) -> "Network":
        return replace(self, variables=self.variables._replace(confidence=confidence))

    def decodes_counts(self, name: str) -> bool:
        is_gaussian = isinstance(self.modalities[name].likelihood, Gaussian)
        return self.variables.normalisers[name].total is not None and not is_gaussian

    def decode(self, name: str, category: np.ndarray, state: np.ndarray) -> np.ndarray:
        """[cells, features] the first arm's expectation. Counts come back log-normalised."""
        modality, normaliser = self.modalities[name], self.variables.normalisers[name]
        known, rows = np.unique(category, return_inverse=True)
        back = np.linalg.inv(self.variables.state_axes[name].turns[known])
        state = turned_states(np.asarray(state, np.float32), rows, back)
        ends = range(_DECODED, len(state), _DECODED)
        blocks = [
            decode(modality.arm, self._first_arms[name], *(padded(x, _DECODED) for x in block))
            for block in zip(*(np.split(x, ends) for x in (category, state)), strict=True)
        ]
        expected = np.concatenate([np.asarray(block)[0] for block in blocks])[: len(state)]
        if isinstance(modality.likelihood, Gaussian):
            expected = np.asarray(normaliser.invert(jnp.asarray(expected), LOG_TOTAL))
        return log_normalised(np.array(expected), None if normaliser.total is None else LOG_TOTAL)

    def _of(self, data: Mapping[str, Any]) -> tuple[_Modalities]:
        return (tuple((name, m) for name, m in self.modalities.items() if name in data),)

    @cached_property
    def _first_arms(self) -> Tree:
        """On a device, since a report decodes each of thousands of types."""
        return jax.device_put(jax.tree.map(lambda x: x[:1], self.variables.params))


def standardised_cells(
    values: np.ndarray, normaliser: Normaliser, shifts: np.ndarray | None, batches: Any
) -> np.ndarray:
    """The arms' input [cells, features], on the host, with no second copy of its size."""

    def standardised(here: slice) -> np.ndarray:
        x = normaliser(values[here])
        return x if shifts is None or batches is None else x - shifts[batches[here]]

    return on_host(standardised, values.shape)


def _input(name: str, v: Variables, values: jax.Array, batches: Any) -> jax.Array:
    x, imputer = _target(name, v, values, None)[0].normalised, v.confidence.imputers.get(name)
    x = fill_missing(x if batches is None else x - v.shifts[name][batches])
    return x if imputer is None else imputer.fill(x)


def _target(name: str, v: Variables, values: jax.Array, batches: Any) -> tuple[Target, Any]:
    """The cells with NaN for what was not measured, and their batches' effects on the decoder."""
    normaliser, imputer = v.normalisers[name], v.confidence.imputers.get(name)
    shift = v.effects[name][batches] if batches is not None and name in v.effects else 0.0
    if imputer is None:
        return Target(values, normaliser.standardise(values)), shift
    whole = values, imputer.standardise(values, normaliser)
    return Target(*(jnp.where(imputer.measured, x, jnp.nan) for x in whole)), shift


def _encode(
    modalities: _Modalities, v: Variables, values: Tree, batches: jax.Array | None
) -> tuple[jax.Array, Tree]:
    """[modalities, arms, cells, K] the log posteriors, and each modality's embedding."""
    log_q, embeddings = [], {}
    for name, modality in modalities:
        x, cells = _input(name, v, values[name], batches), _target(name, v, values[name], batches)
        found = infer(modality.arm, v.params[name], v.statistics[name], x, v.active, None, *cells)
        log_q.append(found.log_q)
        embeddings[name] = x @ v.axes[name] if name in v.axes else found.z[0]
    return jnp.stack(log_q), embeddings


def _opinion(block: tuple, variables: Variables, modalities: _Modalities) -> Opinion:
    values, present, batches = block
    values = {name: x.astype(jnp.float32) for name, x in values.items()}
    log_q, embeddings = _encode(modalities, variables, values, batches)
    *shape, n = (by_cell := jnp.moveaxis(log_q, 2, 0)).shape
    ranked = jax.lax.top_k(by_cell.reshape(-1, n), min(n, _CHOICES))[1].reshape(*shape, -1)
    return Opinion(_together(log_q, present, modalities), ranked, embeddings)


def _together(log_q: jax.Array, present: Tree, modalities: _Modalities) -> jax.Array:
    if modalities[0][1].architecture.own_genes:  # Independent evidence multiplies.
        return reduce(jnp.add, log_q[0])  # A CPU's sum over a first axis is far slower.
    seen = jnp.stack([present[name] for name, _ in modalities])[:, None, :, None]
    return jnp.log(jnp.where(seen, jnp.exp(log_q), 0).sum((0, 1)) + 1e-30)


def _assign(
    block: tuple, variables: Variables, allowed: jax.Array, modalities: _Modalities
) -> Assignment:
    values, present, fixed, batches = block
    values = {name: x.astype(jnp.float32) for name, x in values.items()}
    log_q, embeddings = _encode(modalities, variables, values, batches)
    seen = jnp.stack([present[name] for name, _ in modalities])[:, None, :]
    logits = _together(log_q, present, modalities)
    inputs = {name: _input(name, variables, values[name], batches) for name, _ in modalities}
    logits, scores = variables.confidence(logits, values, inputs, present)
    q = seen.any((0, 1))[:, None] * jax.nn.softmax(logits, where=allowed)
    q = jnp.where(q > _NEGLIGIBLE * q.max(-1, keepdims=True), q, 0)
    q /= jnp.maximum(q.sum(-1, keepdims=True), 1e-30)
    category = jnp.where(seen.any((0, 1)), jnp.where(fixed >= 0, fixed, row_argmax(q)), -1)
    choices = jnp.where(seen, row_argmax(log_q), -1).reshape(-1, len(category)).T
    states = {}
    for name, modality in modalities:
        first = jax.tree.map(lambda x: x[:1], (variables.params[name], variables.statistics[name]))
        cells = _target(name, variables, values[name], batches)
        encoding = infer(modality.arm, *first, inputs[name], variables.active, category, *cells)
        embeddings[name] = jnp.where(present[name][:, None], embeddings[name], jnp.nan)
        states[name] = jnp.where(present[name][:, None], encoding.state_mean[0], jnp.nan)
    return Assignment(category, q, choices, embeddings, states, scores)  # type: ignore[arg-type]


def without_zeros(q: np.ndarray) -> sparse.csr_array:
    """NumPy finds the places several times faster in a flat mask than SciPy does in `q`."""
    places = np.flatnonzero(q != 0)
    coordinates = np.divmod(places.astype("i4"), q.shape[1])
    return sparse.csr_array((q.ravel()[places], coordinates), q.shape)


def some_members(
    groups: np.ndarray, n_groups: int, measured: Counts, most: int
) -> list[np.ndarray]:
    """The rows of each group, thinned evenly to at most `most`."""
    found = {groups[rows[0]]: rows for rows in to_groups(np.where(measured.present, groups, -1))}
    members = (found.get(k, np.zeros(0, int)) for k in range(n_groups))
    return [rows[:: len(rows) // most + 1] for rows in members]
