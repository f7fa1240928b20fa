"""A fitted MMIDAS model, for AnnData."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from mmidax.cluster.tree import branches, newick
from mmidax.confidence.flags import EMPTY
from mmidax.confidence.model import Confidence
from mmidax.data.cells import Cells, Modality, open_cells
from mmidax.data.features import FeatureSpace
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.mmidas import editing, extending
from mmidax.mmidas.adapting import with_new_batches
from mmidax.mmidas.all_genes import AllGenes
from mmidax.mmidas.batches import Batches, note_foreign, read_batches
from mmidax.mmidas.branches import (
    Branch,
    BranchNames,
    as_categories,
    named_branches,
    named_groups,
    supported_branches,
    with_names,
)
from mmidax.mmidas.calibrating import note_new_cells
from mmidax.mmidas.initialise import build_modalities
from mmidax.mmidas.leaves import Inputs, Leaves, finer_level, place, pooled, subtype_table
from mmidax.mmidas.network import Assignment, Network, Variables
from mmidax.mmidas.new_groups import groups_that_look_new, note_new_groups
from mmidax.mmidas.parts import Parts, require_parts
from mmidax.mmidas.programme_table import programme_table
from mmidax.mmidas.query import Query, assign_query, open_query
from mmidax.mmidas.recipe import places
from mmidax.mmidas.settings import Settings, load_settings, to_dict
from mmidax.mmidas.splitting import Splitter, named_genes
from mmidax.mmidas.state_axes import StateAxes
from mmidax.mmidas.subtypes import Subtypes
from mmidax.mmidas.type_states import TypeStates
from mmidax.mmidas.type_tables import failed_tests, fitted_classes
from mmidax.nn.layers import Tree
from mmidax.nn.normalise import Normaliser
from mmidax.run.model import FittedModel, Saved
from mmidax.run.settings import without_none

_SAVED_AS_THEY_ARE = ("categories", "spreads", "generators", "labelled_cells")


@dataclass(frozen=True, eq=False, repr=False)
class Model(FittedModel):
    """What `mmidax.fit` and `mmidax.load` return."""

    KIND, KEY = "mmidas", "mmidax"
    COLUMNS = ("type", "class", "confidence", "class_confidence", "novelty", "doublet", "agree")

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
    subtypes: Subtypes
    edits: Leaves | None = None
    """What `rename` and `split` have made of the fitted types."""
    all_genes: AllGenes | None = None
    """The types on all of the reference's genes, unless it held no expression."""
    gene_ids: dict[str, str] = field(default_factory=dict)
    """Those genes' names, each with its id or nothing."""
    branch_names: dict[str, Branch] = field(default_factory=dict)
    """What `name_branches` gave."""
    disputed_labels: pd.DataFrame | None = None
    """Each `cell` whose `label` the fit gives under 5%, its `likelier` type and that one's
    `probability`. It names cells, so it is not saved, and a loaded model has None."""

    def __post_init__(self) -> None:
        types, bar = self.results["types"], editing.consensus_bar(self)
        types["failed"] = failed_tests(types, self.results["gaps"], bar)
        types["class"] = named_groups(types["class"], self._branches)

    @property
    def _branches(self) -> BranchNames:
        return named_branches(self.branch_names, self.results["tree"], self.subtypes, self.leaves)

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
                finer ones, up to `summary["n_subtypes"]`, divide them. `uns` then has a table
                `subtypes`, in which `cut` marks the stages of a continuum.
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
        assignment, inputs, query = self._assign(cells, modality)
        if n_types > n_found and inputs.name not in inputs.data:
            raise InputError(f"Subtypes are told apart by {inputs.name!r}, which these cells lack.")
        note_new_cells(
            assignment.scores.novelty[assignment.category >= 0],
            key_added,
            inputs.batches is not None,
        )
        result = self.describe(cells.identified_obs, assignment, key_added, n_types, inputs)
        if n_types == n_found and any(part.is_panel for part in query.measured):
            result.obs[f"{key_added}_branch"] = supported_branches(
                result.obsm[f"{key_added}_probabilities"],
                self.results["tree"],
                self.type_names,
                self._branches,
            )
        if self.all_genes is not None and query.measured:
            called, types = result.obs[f"{key_added}_type"].to_numpy(), self._roots(assignment)
            found = groups_that_look_new(self.all_genes, query, self.gene_ids, types, called)
            if len(found):
                note_new_groups(found, key_added)
                result.uns[key_added]["new_groups"] = found
        return result

    def adapt(
        self,
        data: Any,
        *,
        batch_key: str | None = None,
        modality: str | None = None,
        **reading: Any,
    ) -> "Model":
        """A model that also takes out the batches of `data`. The types and weights stay the same.

        Cells that lack the markers of every type do not count. A query of those is refused.

        Args:
            batch_key: The column of batches, by default the model's own. In that column, a name
                that the model knows is the same batch. With no column, `data` is one new batch.
            modality, reading: As for `predict`.
        """
        cells = self.read(data, **reading)
        model, foreign = self.with_batches_of(cells, batch_key, modality)
        note_foreign(model.batches.names[len(model.batches.names) - len(foreign) :], foreign)
        return model

    def extend(self, data: Any, *, batch_key: str | None = None, **reading: Any) -> "Model":
        """A model that also has the types of `data` that this one lacks, from "new_0" on.

        The old types keep their names and states. `types["markers"]` has the new ones' genes. The
        batches of `data` are allowed for, and the model keeps those of its own column of batches.

        Args:
            batch_key, reading: As for `adapt`.
        """
        extending.require_extensible(self)
        cells = self.read(data, **reading)
        adapted = self.with_batches_of(cells, batch_key)[0]
        found, inputs, query = adapted._assign(cells, None)
        sample = extending.search(self, query, self._roots(found), inputs.batches)
        if sample.new:
            left_out = ~np.isin(np.arange(len(cells.obs)), sample.rows[sample.of_new < 0])
            adapted = self.with_batches_of(cells, batch_key, None, left_out)[0]
            query = adapted._query(cells, None, inputs.batches)
            inputs = inputs._replace(network=adapted.network, parts=query.parts)
        model = adapted if adapted.batches.key == self.batches.key is not None else self
        return replace(model, **extending.extended(model, sample, inputs) if sample.new else {})

    def rename(self, names: Mapping[Any, str]) -> "Model":
        """A model whose types have these new names, as in `{"3": "B", "4": "T", "6": "T"}`.

        Types that end up with one name are joined, and what parted them becomes part of the state.
        """
        return replace(self, **editing.renamed(self, editing.new_names(self.type_names, names)))

    def name_branches(self, names: Mapping[str, Sequence[str]]) -> "Model":
        """A model whose tree has these names, as in `{"Lymphoid": ["T", "B"]}`.

        Each goes to the smallest branch that holds its types. It shows in `level`, in `newick`,
        and as the class where the branch is one.
        """
        leaves, tree = self.leaves, self.results["tree"]
        named = with_names(self.branch_names, names, self.type_names, leaves, tree)
        results = self.results | {"types": self.types.assign(**{"class": fitted_classes(leaves)})}
        return replace(self, branch_names=named, results=results, edits=leaves)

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
        named = None if genes is None else named_genes(cells, genes)
        assignment, inputs, _ = self._assign(cells, None)
        return replace(self, **Splitter(self, whole, assignment, inputs).split(n_types, named))

    def level(self, n_types: int) -> dict[str, str]:
        """Each type's group, numbered by falling size, where the tree has `n_types` branches.

        A branch that has been named goes by its name.
        """
        types = self.results["types"]
        if not 1 <= n_types <= len(types):
            raise InputError(
                f"The model has {len(types)} types, so a level has 1 to {len(types)}. "
                f"For exactly {n_types}, fit with --n-types."
            )
        if n_types == len(types):
            return {name: name for name in self.type_names}
        groups = branches(self.results["tree"], n_types, types["n_cells"].to_numpy())
        return dict(zip(self.type_names, named_groups(groups, self._branches), strict=True))

    def newick(self) -> str:
        """The tree of types as text, for programs such as ape, ETE and iTOL."""
        return newick(self.results["tree"], self.type_names, self._branches)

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
            coarse = as_categories(level)
            groups, names = coarse.codes[groups], list(coarse.categories)
        if len(names) > n_found:
            uns["subtypes"] = subtype_table(self.subtypes, leaves, groups, names, self.type_names)
        codes = np.append(groups, -1)[leaf]
        probabilities = pooled(of_leaves, groups, len(names))
        # Empty droplets are of no type, however like each other they are.
        is_cell = np.append((self.types["flag"] != EMPTY).to_numpy()[leaves.types], np.nan)[leaf]

        def confidence(of_groups: sparse.csr_array, groups: np.ndarray) -> np.ndarray:
            own = of_groups[np.arange(len(leaf)), groups[leaf]] * found.scores.belonging
            return (np.minimum(own, 1) * is_cell).astype(own.dtype)

        # An arm knows only categories, so it agrees with any group that has a part of its choice.
        has_part = np.zeros((found.probabilities.shape[1], len(names)), bool)
        has_part[self.categories[leaves.roots], groups] = True
        agree = (has_part[found.choices, codes[:, None]] | (found.choices < 0)).all(1)
        classes = as_categories(self.types["class"]).take(leaves.types)
        of_classes = pooled(of_leaves, classes.codes, len(classes.categories))
        columns = {
            f"{key}_type": pd.Categorical.from_codes(codes, pd.Index(names, dtype=object)),
            f"{key}_class": classes.take(leaf, allow_fill=True),
            f"{key}_confidence": confidence(probabilities, groups),
            f"{key}_class_confidence": confidence(of_classes, classes.codes),
            f"{key}_novelty": np.where(codes >= 0, found.scores.novelty, np.nan),
            f"{key}_doublet": np.where(codes >= 0, found.scores.doublet, np.nan),
            f"{key}_agree": agree & (codes >= 0),
        }
        moved = {
            name: self.states(name).of_leaves.moved(states, leaf)
            for name, states in found.states.items()
            if name in leaves.states
        }
        obsm = {f"{key}_probabilities": sparse.csr_matrix(probabilities)}
        obsm |= self._coordinates(found._replace(states=found.states | moved), key)
        obs = obs.drop(columns=f"{key}_branch", errors="ignore")  # It was of an earlier mapping.
        return AnnData(obs=obs.assign(**columns), obsm=obsm, uns={key: uns})

    def _assign(self, cells: Cells, modality: str | None) -> tuple[Assignment, Inputs, Query]:
        batches, kept = self.batches.codes(cells.obs), self._kept_labels(cells.obs, self.label_key)
        query, n_batches = self._query(cells, modality, batches), len(self.batches.names)
        found = assign_query(query, self.all_genes, self.categories, kept, batches, n_batches)
        inputs = Inputs(self.network, self._modality(None), query.data, batches, query.parts)
        return found, inputs, query

    def _roots(self, found: Assignment) -> np.ndarray:
        """[cells] each one's fitted type, or -1."""
        return places(self.categories, len(self.network.variables.active))[found.category]

    def with_batches_of(
        self,
        cells: Cells,
        batch_key: str | None,
        modality: str | None = None,
        left_out: np.ndarray | bool = False,
    ) -> tuple["Model", np.ndarray]:
        """`adapt` with no refusal, and [new batches] true for those that are other biology."""
        key = batch_key or (self.batches.key if self.batches.key in cells.obs else None)
        codes, names = np.zeros(len(cells.obs), int), ["query"]
        if key is not None:
            codes, names = read_batches(cells.obs, key)
        kept = self.batches.names if key is not None and key == self.batches.key else ()
        new = [name for name in names if name not in kept]
        known = self.network, self.all_genes
        query, codes = self._query(cells, modality, codes), pd.Index(new).get_indexer(names)[codes]
        network, all_genes, foreign = with_new_batches(*known, query, codes, len(kept), left_out)
        batches = Batches(key, (*kept, *new))
        return replace(self, network=network, all_genes=all_genes, batches=batches), foreign

    def _to_saved(self) -> Saved:
        variables = self.network.variables
        normalisers = {
            name: without_none(**n._asdict()) for name, n in variables.normalisers.items()
        }
        description = {
            "settings": to_dict(self.settings),
            "label_key": self.label_key,
            "branch_names": list(self.branch_names.items()),
            "batches": self.batches._asdict(),
            "n_trained_batches": next(iter(self.network.modalities.values())).n_covariates,
            "modalities": {name: space.to_dict() for name, space in self.spaces.items()},
        }
        if own := Parts.of_model(next(iter(self.network.modalities.values()))).names():
            description["parts"] = own
        arrays = {name: getattr(self, name) for name in _SAVED_AS_THEY_ARE}
        if self.edits is not None:
            arrays["edits"] = self.edits._asdict()
        if self.all_genes is not None:
            description["gene_ids"], arrays["all_genes"] = self.gene_ids, self.all_genes.to_arrays()
        plain = {"normalisers": normalisers, "confidence": variables.confidence.to_arrays()}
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
            confidence=Confidence.from_arrays(saved["confidence"]),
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
            all_genes=AllGenes.from_arrays(arrays["all_genes"]) if "all_genes" in arrays else None,
            gene_ids=description.get("gene_ids", {}),
            branch_names={name: Branch(*own) for name, own in description.get("branch_names", [])},
            results=results,
            **{name: arrays[name] for name in _SAVED_AS_THEY_ARE},
        )

    def read(self, data: Any, **reading: Any) -> Cells:
        first, *others = self.spaces.values()
        known_others = [name for space in others for name in space.names]
        expected = first.expectations()
        expected["known"] |= self.gene_ids
        return open_cells(data, known_others=known_others, **expected, **reading)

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

    def _query(self, cells: Cells, modality: str | None, batches: np.ndarray | None) -> Query:
        offered, genes = self._offered(cells, modality), (self.gene_ids, self.all_genes)
        return open_query(offered, self.network, self.spaces, genes, batches)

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
