"""A fitted MMIDAS model, for AnnData."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from mmidax.cluster.tree import branches
from mmidax.confidence.flags import EMPTY
from mmidax.confidence.screening import Screening
from mmidax.confidence.unmeasured import Coverage
from mmidax.data.cells import Cells, Modality, open_cells
from mmidax.data.counts import Counts
from mmidax.data.features import FeatureSpace
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.mmidas import editing
from mmidax.mmidas.adapting import with_new_batches
from mmidax.mmidas.batches import Batches, read_batches
from mmidax.mmidas.initialise import build_modalities
from mmidax.mmidas.leaves import Inputs, Leaves, finer_level, place, pooled
from mmidax.mmidas.network import Assignment, Network, Variables
from mmidax.mmidas.panels import Part, assign_parts, by_features
from mmidax.mmidas.parts import Parts, require_parts
from mmidax.mmidas.programme_table import programme_table
from mmidax.mmidas.recipe import places
from mmidax.mmidas.screening import note_new_cells
from mmidax.mmidas.settings import Settings, load_settings, to_dict
from mmidax.mmidas.state_axes import StateAxes
from mmidax.mmidas.subtypes import Subtypes
from mmidax.mmidas.type_states import TypeStates
from mmidax.nn.layers import Tree
from mmidax.nn.normalise import Normaliser
from mmidax.run.model import FittedModel, Saved
from mmidax.run.settings import without_none

_SAVED_AS_THEY_ARE = ("categories", "spreads", "generators", "labelled_cells", "type_means")


@dataclass(frozen=True, eq=False, repr=False)
class Model(FittedModel):
    """What `mmidax.fit` and `mmidax.load` return."""

    KIND, KEY = "mmidas", "mmidax"
    COLUMNS = ("type", "class", "confidence", "novelty", "doublet", "agree")

    settings: Settings
    network: Network
    spaces: dict[str, FeatureSpace]
    """By modality, the first being the one that types started from."""
    categories: np.ndarray
    """[fitted types] the network's category for each."""
    spreads: dict[str, np.ndarray]
    generators: dict[str, Tree]
    """Each modality's GAN augmenter, if it had one."""
    label_key: str | None
    batches: Batches
    type_means: dict[str, np.ndarray]
    """By modality, what `adapt` compares a new batch with."""
    subtypes: Subtypes
    edits: Leaves | None = None
    """What `rename` and `split` have made of the fitted types."""

    def __repr__(self) -> str:
        features = ", ".join(f"{len(s.names):,} {name} features" for name, s in self.spaces.items())
        return f"<MMIDAS model: {len(self.type_names)} types, {features}>"

    @property
    def leaves(self) -> Leaves:
        return self.edits or Leaves.as_fitted(self.subtypes, self.results)

    @property
    def _fitted_names(self) -> list[str]:
        return self.leaves.fitted["type"].tolist()

    @property
    def programmes(self) -> pd.DataFrame:
        """The hundred features that lead each axis of each type's state, the strongest first.

        - `axis`: the column of the state, from 1.
        - `loading`: the change in the feature, on the scale of `decode`, for one sd along the axis.
        - `supported`: whether two halves of the genes agree on the axis in unseen cells.
        - `programme`: a supported axis's name, which is the same in all the `n_types` that have it.
        - `technical`: whether it is the ribosomal or the mitochondrial share.
        """
        return self.programme_table(only_supported=False)

    def programme_table(self, only_supported: bool) -> pd.DataFrame:
        """`programmes`, which is far smaller without the axes that are not supported."""
        tables = {
            name: programme_table(self.states(name), self.type_names, space.names, only_supported)
            for name, space in self.spaces.items()
        }
        joined = pd.concat(
            [x.assign(modality=name) for name, x in tables.items()], ignore_index=True
        )
        return joined.astype(dict.fromkeys(["feature", "programme", "modality"], "category"))

    def states(self, name: str) -> TypeStates:
        return TypeStates(self.network, name, self.categories, self.leaves)

    def features(self, modality: str | None = None) -> list[str]:
        """The genes or other features that the model uses."""
        return list(self.spaces[self._modality(modality)].names)

    def feature_spread(self, modality: str | None = None) -> np.ndarray:
        """[features] the standard deviation over the training cells, on the scale of `decode`."""
        return self.spreads[self._modality(modality)]

    def predict(
        self,
        data: Any,
        *,
        key_added: str = "mmidax",
        n_types: int | None = None,
        modality: str | None = None,
        **reading: Any,
    ) -> AnnData:
        """Every cell's `obs` with its type, embedding and state, and no expression matrix.

        Args:
            data: An AnnData, a MuData, a path or a list of paths.
            n_types: Give the level of the tree that has this many: coarser ones join types, and
                finer ones, up to `summary["n_subtypes"]`, divide them.
            modality: Use this modality alone, or say which one a single matrix is.
            reading: `layer`, `scale`, `obs`, `orientation` or `genome`, as for `fit`.
        """
        n_found = len(self.type_names)
        n_types = n_found if n_types is None else n_types
        if not 1 <= n_types <= (most := len(self.leaves.types)):
            raise InputError(
                f"The model has {n_found} types and supports {most} subtypes, so a level has "
                f"1 to {most}. For exactly {n_types}, fit with --n-types."
            )
        cells = self.read(data, **reading)
        assignment, inputs = self._assign(cells, modality)
        if n_types > n_found and inputs.name not in inputs.data:
            raise InputError(f"Subtypes are told apart by {inputs.name!r}, which these cells lack.")
        note_new_cells(assignment.verdict.novelty[assignment.category >= 0], key_added)
        return self.describe(cells.identified_obs, assignment, key_added, n_types, inputs)

    def adapt(
        self,
        data: Any,
        *,
        batch_key: str | None = None,
        modality: str | None = None,
        **reading: Any,
    ) -> "Model":
        """A model that also takes out the batches of `data`. The types and weights stay the same.

        Args:
            batch_key: The column of batches, by default the model's own. In that column, a name
                that the model knows is the same batch. With no column, `data` is one new batch.
            modality, reading: As for `predict`.
        """
        cells = self.read(data, **reading)
        key = batch_key or (self.batches.key if self.batches.key in cells.obs else None)
        codes, names = np.zeros(len(cells.obs), int), ["query"]
        if key is not None:
            codes, names = read_batches(cells.obs, key)
        kept = self.batches.names if key is not None and key == self.batches.key else ()
        new = [name for name in names if name not in kept]
        parts = self._parts(cells, modality, codes)[1]
        codes = pd.Index(new).get_indexer(names)[codes]
        network = with_new_batches(self.network, self.type_means, parts, codes, len(kept))
        return replace(self, network=network, batches=Batches(key, (*kept, *new)))

    def rename(self, names: Mapping[Any, str]) -> "Model":
        """A model whose types have these new names, as in `{"3": "B", "4": "T", "6": "T"}`.

        Types that end up with one name are joined, and what parted them becomes part of the state.
        """
        return replace(self, **editing.renamed(self, editing.new_names(self.type_names, names)))

    def split(
        self,
        data: Any,
        type_name: str,
        n_types: int = 2,
        *,
        genes: Sequence[str] | None = None,
        **reading: Any,
    ) -> "Model":
        """A model in which a type is `n_types`. Those of "T" are "T_1", "T_2" and so on, by size.

        A join is undone first. Then come the type's subtypes, and then its own programmes.
        Programmes that several types share, such as a treatment's, make no border. Whether the
        parts are discrete is in `types["supported"]`. Other types keep their cells.

        Args:
            data: The cells that were fitted, or others like them, with their expression.
            genes: Divide the cells by these genes instead. The border is then drawn through all
                the model's genes, so that a cell with a chance zero still goes with its like.
            reading: As for `predict`.
        """
        whole = editing.type_index(self.type_names, type_name)
        if not isinstance(n_types, Integral) or n_types < 2:
            raise InputError(f"A type is split into 2 or more types, not {n_types!r}.")
        cells = self.read(data, **reading)
        named = None if genes is None else editing.named_genes(cells, genes)
        return replace(
            self, **editing.split(self, whole, n_types, *self._assign(cells, None), named)
        )

    def level(self, n_types: int) -> dict[str, str]:
        """Each type's group, numbered by falling size, where the tree has `n_types` branches."""
        types = self.results["types"]
        if not 1 <= n_types <= len(types):
            raise InputError(
                f"The model has {len(types)} types, so a level has 1 to {len(types)}. "
                f"For exactly {n_types}, fit with --n-types."
            )
        if n_types == len(types):
            return {name: name for name in self.type_names}
        groups = branches(self.results["tree"], n_types, types["n_cells"].to_numpy())
        return dict(zip(self.type_names, groups, strict=True))

    def decode(self, types: Sequence[str], states: Any, modality: str | None = None) -> np.ndarray:
        """[n, features] the expected log-normalised expression at n types and `states` [n, S]."""
        name = self._modality(modality)
        index = pd.Index(self.type_names).get_indexer([str(each) for each in types])
        if (index < 0).any():
            unknown = np.array(types)[index < 0]
            raise InputError(f"No type {examples(unknown)}. There are {examples(self.type_names)}.")
        states = np.asarray(states, np.float32)
        shape = len(index), self.network.modalities[name].architecture.state
        if states.shape != shape:
            raise InputError(f"The states must have the shape {shape}, not {states.shape}.")
        return self.states(name).decode(index, states)

    def describe(
        self,
        obs: pd.DataFrame,
        found: Assignment,
        key: str = "mmidax",
        n_types: int | None = None,
        inputs: Inputs | None = None,
    ) -> AnnData:
        """Put the network's assignment of the cells `obs` into the terms of this model's types.

        `inputs` are needed where a fitted type is divided.
        """
        leaves, n_found = self.leaves, len(self.type_names)
        groups, names = finer_level(self.subtypes, leaves, self.type_names, n_types or n_found)
        leaf, of_leaves = place(self.subtypes, leaves, groups, self.categories, found, inputs)
        uns = {"settings": json.dumps(to_dict(self.settings)), **copy.deepcopy(self.results)}
        if self.batches.key is not None:
            uns["batch_key"] = self.batches.key
        if n_types and n_types < n_found:
            uns["types"]["group"] = level = list(self.level(n_types).values())
            groups, names = np.array(level, int)[groups], list(map(str, range(n_types)))
        codes = np.append(groups, -1)[leaf]
        probabilities = pooled(of_leaves, groups, len(names))
        confidence = probabilities[np.arange(len(codes)), codes] * found.verdict.belonging
        # Empty droplets are of no type, however like each other they are.
        is_empty = (self.types["flag"] == EMPTY).to_numpy()
        confidence[np.append(is_empty[leaves.types], False)[leaf]] = 0
        # An arm knows only categories, so it agrees with any group that has a part of its choice.
        has_part = np.zeros((found.probabilities.shape[1], len(names)), bool)
        has_part[self.categories[leaves.roots], groups] = True
        agree = (has_part[found.choices, codes[:, None]] | (found.choices < 0)).all(1)
        classes = pd.Categorical(self.types["class"], sorted(set(self.types["class"]), key=int))
        columns = {
            f"{key}_type": pd.Categorical.from_codes(codes, pd.Index(names, dtype=object)),
            f"{key}_class": classes.take(np.append(leaves.types, -1)[leaf], allow_fill=True),
            f"{key}_confidence": np.where(codes >= 0, np.minimum(confidence, 1), np.nan),
            f"{key}_novelty": np.where(codes >= 0, found.verdict.novelty, np.nan),
            f"{key}_doublet": np.where(codes >= 0, found.verdict.doublet, np.nan),
            f"{key}_agree": agree & (codes >= 0),
        }
        moved = {
            name: self.states(name).of_leaves.moved(states, leaf)
            for name, states in found.states.items()
            if name in leaves.states
        }
        obsm = {f"{key}_probabilities": sparse.csr_matrix(probabilities)}
        obsm |= self._coordinates(found._replace(states=found.states | moved), key)
        return AnnData(obs=obs.assign(**columns), obsm=obsm, uns={key: uns})

    def _assign(self, cells: Cells, modality: str | None) -> tuple[Assignment, Inputs]:
        batches = self.batches.codes(cells.obs)
        allowed = places(self.categories, len(self.network.variables.active))[:-1] >= 0
        aligned, parts = self._parts(cells, modality, batches)
        kept = self._kept_labels(cells.obs, self.label_key)
        fixed = np.append(self.categories, -1)[kept].astype(np.int32)
        assignment = assign_parts(parts, allowed, fixed, batches)
        return assignment, Inputs(self.network, self._modality(None), aligned, batches, parts)

    def _to_saved(self) -> Saved:
        variables = self.network.variables
        normalisers = {
            name: without_none(**n._asdict()) for name, n in variables.normalisers.items()
        }
        description = {
            "settings": to_dict(self.settings),
            "label_key": self.label_key,
            "batches": self.batches._asdict(),
            "n_trained_batches": next(iter(self.network.modalities.values())).n_covariates,
            "modalities": {name: space.to_dict() for name, space in self.spaces.items()},
        }
        if own := Parts.of_model(next(iter(self.network.modalities.values()))).names():
            description["parts"] = own
        arrays = {name: getattr(self, name) for name in _SAVED_AS_THEY_ARE}
        if self.edits is not None:
            arrays["edits"] = self.edits._asdict()
        plain = {"normalisers": normalisers, "screening": variables.screening.to_arrays()}
        plain["state_axes"] = {name: axes._asdict() for name, axes in variables.state_axes.items()}
        return description, {
            "variables": variables._asdict() | plain,
            "subtypes": self.subtypes._asdict(),
            **arrays,
        }

    @classmethod
    def _from_saved(
        cls,
        description: dict[str, Any],
        arrays: dict[str, Any],
        results: dict[str, Any],
        **parts: Any,
    ) -> Self:
        settings, saved = load_settings(None, description["settings"]), arrays["variables"]
        spaces = {name: FeatureSpace(**s) for name, s in description["modalities"].items()}
        normalisers = {name: Normaliser(**n) for name, n in saved["normalisers"].items()}
        variables = Variables(**saved)._replace(
            normalisers=normalisers,
            screening=Screening.from_arrays(saved["screening"]),
            state_axes={name: StateAxes(**axes) for name, axes in saved["state_axes"].items()},
        )
        shapes = {name: (space.scale, len(space.names)) for name, space in spaces.items()}
        n_batches, batches = description["n_trained_batches"], description["batches"]
        modalities = build_modalities(
            settings, shapes, len(variables.active), n_batches, Parts(**parts)
        )
        require_parts(description.get("parts", {}), modalities, variables.params)
        return cls(
            settings,
            Network(modalities, variables),
            spaces,
            label_key=description["label_key"],
            batches=Batches(batches["key"], tuple(batches["names"])),
            subtypes=Subtypes(**arrays["subtypes"]),
            edits=Leaves(**arrays["edits"]) if "edits" in arrays else None,
            results=results,
            **{name: arrays[name] for name in _SAVED_AS_THEY_ARE},
        )

    def read(self, data: Any, **reading: Any) -> Cells:
        first, *others = self.spaces.values()
        known_others = [name for space in others for name in space.names]
        return open_cells(data, known_others=known_others, **first.expectations(), **reading)

    def _coordinates(self, found: Assignment, key: str) -> dict[str, np.ndarray]:
        present = [name for name in self.spaces if name in found.states]
        suffixes = {"": present[0]} | {f"_{name}": name for name in present if len(self.spaces) > 1}
        coordinates = {}
        for suffix, name in suffixes.items():
            coordinates[f"X_{key}{suffix}"] = found.embeddings[name]
            coordinates[f"X_{key}_state{suffix}"] = found.states[name]
        return coordinates

    def _modality(self, name: str | None) -> str:
        if name is not None and name not in self.spaces:
            raise InputError(f"The model has no modality {name!r}, only {examples(self.spaces)}.")
        return name or next(iter(self.spaces))

    def _parts(
        self, cells: Cells, modality: str | None, batches: np.ndarray | None
    ) -> tuple[dict[str, Counts], list[Part]]:
        """The cells on the model's features, and the same parted by those that they measured."""
        offered = self._offered(cells, modality)
        groups = np.zeros(len(cells.obs), int) if batches is None else batches.astype(int)
        for own in offered.values():
            if own.n_unmeasured is not None:
                groups = groups * (len(own.features) + 1) + own.n_unmeasured
        data = {name: self.spaces[name].align(own) for name, own in offered.items()}
        coverage = {name: _coverage(self.spaces[name], own) for name, own in offered.items()}
        return data, list(by_features(self.network, data, coverage, groups))

    def _offered(self, cells: Cells, modality: str | None) -> dict[str, Modality]:
        """A single matrix is taken for the modality whose features it has most of."""
        wanted = list(self.spaces) if modality is None else [self._modality(modality)]
        pairs = {name: cells.modalities[name] for name in wanted if name in cells.modalities}
        if len(cells.modalities) == 1 or not pairs:
            name, offered = max(
                ((name, offered) for name in wanted for offered in cells.modalities.values()),
                key=lambda pair: pd.Index(self.spaces[pair[0]].names).isin(pair[1].features).mean(),
            )
            pairs = {name: offered}
        return pairs


def _coverage(space: FeatureSpace, query: Modality) -> Coverage:
    stretched = query.counts.scale == "counts" or bool(space.log_total and query.log_total)
    found = query.features.get_indexer(list(space.names)) >= 0
    return Coverage(found, space.scale == "log" and stretched)
