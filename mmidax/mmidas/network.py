"""Trained arms, applied to cells a block at a time, and adapted to new batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mmidax.confidence.screening import Screening, Verdict
from mmidax.data.groups import to_groups
from mmidax.data.measured import Measured
from mmidax.data.rows import LOG_TOTAL, blocks, padded, take
from mmidax.engine.blocks import BLOCK, streamed
from mmidax.mmidas.objective import Modality
from mmidax.nn.arm import Encoding, decode, infer
from mmidax.nn.layers import Tree
from mmidax.nn.likelihoods import Gaussian
from mmidax.nn.normalise import Normaliser, fill_missing
from mmidax.preprocess.batch_shifts import new_shift
from mmidax.preprocess.normalise import standardised

_NEGLIGIBLE = 1e-3
_CHOICES = 17
"""One more than pruning drops in a round by default."""
_Modalities = tuple[tuple[str, Modality], ...]
_CELLS_PER_TYPE, _CELLS_FOR_MEANS = (60, 300), 60_000
_CELLS_PER_BATCH = 5000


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
    state_axes: Mapping[str, np.ndarray]
    """[S, S] from the first arm's state to axes that explain less and less."""
    screening: Screening = Screening()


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
    verdict: Verdict


@dataclass(frozen=True)
class Network:
    """The arms of every modality, with their weights."""

    modalities: Mapping[str, Modality]
    variables: Variables

    def assign(
        self,
        data: Mapping[str, Measured],
        allowed: np.ndarray | None = None,
        fixed: np.ndarray | None = None,
        batches: np.ndarray | None = None,
    ) -> Assignment:
        """Give each cell its `fixed` category [cells] if >= 0, or else the likeliest `allowed` [K].

        `data` may hold any of the modalities, on the network's features.
        """
        allowed = self.variables.active if allowed is None else allowed
        modalities = tuple((name, m) for name, m in self.modalities.items() if name in data)

        def read() -> Iterator[tuple]:
            for here, values in _blocks_of(data):
                present = {name: measured.present[here] for name, measured in data.items()}
                n = here.stop - here.start
                given = np.full(n, -1, np.int32) if fixed is None else fixed[here]
                theirs = None if batches is None else batches[here]
                yield jax.tree.map(partial(padded, size=BLOCK), (values, present, given, theirs))

        def on_block(block: tuple, variables: Variables, allowed: jax.Array) -> Assignment:
            return _assign(modalities, variables, allowed, *block)

        parts, left = [], len(next(iter(data.values())).present)
        for part in streamed(on_block, read(), self.variables, allowed):
            part, left = jax.tree.map(lambda x, n=left: x[:n], part), left - BLOCK
            parts.append(part._replace(probabilities=_without_zeros(part.probabilities)))
        return jax.tree.map(joined, *parts)

    def ranked_choices(
        self, values: Mapping[str, np.ndarray], batches: np.ndarray | None = None
    ) -> np.ndarray:
        """[modalities, arms, cells, a few] the likeliest categories first."""
        modalities, n_cells = tuple(self.modalities.items()), len(next(iter(values.values())))
        cut = (
            jax.tree.map(lambda x, i=i: padded(x[i : i + BLOCK], BLOCK), (values, batches))
            for i in range(0, max(n_cells, 1), BLOCK)
        )
        ranked = streamed(partial(_ranked_choices, modalities), cut, self.variables)
        return np.concatenate(list(ranked), axis=2)[:, :, :n_cells]

    def inputs(self, name: str, values: np.ndarray, batches: np.ndarray | None) -> np.ndarray:
        """[cells, features] what the arms of a modality see of these `values`."""
        if name in self.variables.screening.panels:
            return np.asarray(_input(name, self.variables, jnp.asarray(values), batches))
        normaliser, shifts = self.variables.normalisers[name], self.variables.shifts.get(name)
        return standardised_cells(values, normaliser, shifts, batches)

    def screened_by(self, screening: Screening) -> "Network":
        return replace(self, variables=self.variables._replace(screening=screening))

    def decode(self, name: str, category: np.ndarray, state: np.ndarray) -> np.ndarray:
        """[cells, features] the first arm's expectation. Counts come back log-normalised."""
        modality, normaliser = self.modalities[name], self.variables.normalisers[name]
        if name in self.variables.state_axes:
            state = state @ np.linalg.inv(self.variables.state_axes[name])
        expected = decode(modality.arm, self._first_arms[name], category, state)[0]
        if isinstance(modality.likelihood, Gaussian):
            expected = normaliser.invert(expected, LOG_TOTAL)
        if normaliser.total is not None:
            expected = Normaliser(total=LOG_TOTAL)(expected)
        return np.asarray(expected)

    @cached_property
    def _first_arms(self) -> Tree:
        """On a device, since a report decodes each of thousands of types."""
        return jax.device_put(jax.tree.map(lambda x: x[:1], self.variables.params))


def standardised_cells(
    values: np.ndarray, normaliser: Normaliser, shifts: np.ndarray | None, batches: Any
) -> np.ndarray:
    """The arms' input [cells, features], on the host, with no second copy of its size."""
    x = np.empty(values.shape, np.float32)
    for start in range(0, len(x), 8 * BLOCK):
        here = slice(start, start + 8 * BLOCK)
        x[here] = standardised(values[here], normaliser)
        if shifts is not None and batches is not None:
            x[here] -= shifts[batches[here]]
    return x


def _input(name: str, v: Variables, values: jax.Array, batches: Any) -> jax.Array:
    normaliser, panel = v.normalisers[name], v.screening.panels.get(name)
    x = normaliser.standardise(values) if panel is None else panel.standardise(values, normaliser)
    x = fill_missing(x if batches is None else x - v.shifts[name][batches])
    return x if panel is None else panel.fill(x)


def _encode(
    name: str,
    modality: Modality,
    v: Variables,
    values: jax.Array,
    batches: jax.Array | None,
    category: jax.Array | None = None,
) -> Encoding:
    x = _input(name, v, values, batches)
    return infer(modality.arm, v.params[name], v.statistics[name], x, v.active, category)


@partial(jax.jit, static_argnums=0)
def _ranked_choices(modalities: _Modalities, block: tuple, variables: Variables) -> jax.Array:
    log_q = _log_posteriors(modalities, variables, *block)
    ranked = jax.lax.top_k(log_q.reshape(-1, log_q.shape[-1]), min(log_q.shape[-1], _CHOICES))[1]
    return ranked.reshape(*log_q.shape[:-1], -1)


def _log_posteriors(
    modalities: _Modalities, variables: Variables, values: Tree, batches: jax.Array | None
) -> jax.Array:
    return jnp.stack(
        [_encode(name, m, variables, values[name], batches).log_q for name, m in modalities]
    )


@partial(jax.jit, static_argnums=0)
def _assign(
    modalities: _Modalities,
    variables: Variables,
    allowed: jax.Array,
    values: Tree,
    present: Tree,
    fixed: jax.Array,
    batches: jax.Array | None,
) -> Assignment:
    log_q = _log_posteriors(modalities, variables, values, batches)
    seen = jnp.stack([present[name] for name, _ in modalities])[:, None, :]
    if modalities[0][1].architecture.own_genes:  # Independent evidence multiplies.
        logits = reduce(jnp.add, log_q[0])  # A CPU's sum over a first axis is far slower.
    else:
        logits = jnp.log(jnp.where(seen[..., None], jnp.exp(log_q), 0).sum((0, 1)) + 1e-30)
    inputs = {name: _input(name, variables, values[name], batches) for name, _ in modalities}
    logits, verdict = variables.screening.judge(logits, values, inputs, present)
    q = seen.any((0, 1))[:, None] * jax.nn.softmax(logits, where=allowed)
    q = jnp.where(q > _NEGLIGIBLE * q.max(-1, keepdims=True), q, 0)
    q /= jnp.maximum(q.sum(-1, keepdims=True), 1e-30)
    category = jnp.where(seen.any((0, 1)), jnp.where(fixed >= 0, fixed, q.argmax(-1)), -1)
    choices = jnp.where(seen, log_q.argmax(-1), -1).reshape(-1, len(category)).T
    embeddings, states = {}, {}
    for name, modality in modalities:
        encoding = _encode(name, modality, variables, values[name], batches, category)
        embedding, state = encoding.z[0], encoding.state_mean[0]
        if name in variables.axes:
            embedding = inputs[name] @ variables.axes[name]
        if name in variables.state_axes:
            state = state @ variables.state_axes[name]
        embeddings[name] = jnp.where(present[name][:, None], embedding, jnp.nan)
        states[name] = jnp.where(present[name][:, None], state, jnp.nan)
    return Assignment(category, q, choices, embeddings, states, verdict)  # type: ignore[arg-type]


def _blocks_of(data: Mapping[str, Measured]) -> Iterator[tuple[slice, dict[str, sparse.csr_array]]]:
    for read in zip(*(blocks(m.rows, BLOCK) for m in data.values()), strict=True):
        (start, *_), values = zip(*read, strict=True)
        yield slice(start, start + values[0].shape[0]), dict(zip(data, values, strict=True))


def _without_zeros(q: np.ndarray) -> sparse.csr_array:
    """NumPy finds the places several times faster in a flat mask than SciPy does in `q`."""
    places = np.flatnonzero(q != 0)
    return sparse.csr_array(
        (q.ravel()[places], np.divmod(places.astype("i4"), q.shape[1])), q.shape
    )


def joined(*parts: np.ndarray) -> np.ndarray:
    return (
        sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
    )


def type_means(
    network: Network,
    data: Mapping[str, Measured],
    types: np.ndarray,
    batches: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """[types with data, features] the mean input to the encoder, by modality."""

    means, n_types = {}, types.max() + 1
    for name, measured in data.items():
        most = int(np.clip(_CELLS_FOR_MEANS // n_types, *_CELLS_PER_TYPE))
        rows = np.sort(np.concatenate(_members(types, n_types, measured, most)))
        values = take(measured.rows, rows)  # In one pass, however the types lie in a file.
        means[name] = np.stack(
            [
                network.inputs(
                    name, values[own].toarray(), None if batches is None else batches[rows[own]]
                ).mean(0)
                for own in to_groups(types[rows])
            ]
        )
    return means


def with_new_batches(
    network: Network,
    means: Mapping[str, np.ndarray],
    parts: Sequence[tuple[np.ndarray, Mapping[str, Measured], Network]],
    batches: np.ndarray,
    n_kept: int,
) -> Network:
    """Keep the first `n_kept` shifts, and add one for each of the `batches` [cells] >= 0.

    Each of the `parts` holds whole batches: their rows, their data and a network that reads it.
    """
    shifts = {}
    for name, modality in network.modalities.items():
        added = np.zeros((batches.max() + 1, modality.n_features), np.float32)
        for cells, data, reader in (part for part in parts if name in part[1]):
            members = _members(batches[cells], len(added), data[name], _CELLS_PER_BATCH)
            for i, rows in (pair for pair in enumerate(members) if len(pair[1])):
                added[i] = new_shift(_encoder_input(reader, name, data[name], rows), means[name])
        shifts[name] = np.concatenate([network.variables.shifts.get(name, added)[:n_kept], added])
    return replace(network, variables=network.variables._replace(shifts=shifts))


def _members(groups: np.ndarray, n_groups: int, measured: Measured, most: int) -> list[np.ndarray]:
    """The rows of each group, thinned evenly to at most `most`."""
    members = (np.flatnonzero((groups == k) & measured.present) for k in range(n_groups))
    return [rows[:: len(rows) // most + 1] for rows in members]


def _encoder_input(network: Network, name: str, measured: Measured, rows: np.ndarray) -> np.ndarray:
    return network.inputs(name, take(measured.rows, rows).toarray(), None)
