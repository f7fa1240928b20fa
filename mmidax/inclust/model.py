"""A fitted inClust model, for AnnData."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from mmidax.data.cells import Cells, open_cells
from mmidax.data.counts import Counts
from mmidax.data.features import FeatureSpace
from mmidax.engine.blocks import joined
from mmidax.errors import InputError
from mmidax.inclust.covariates import (
    Column,
    Design,
    Keys,
    design_matrix,
    expression,
    keys_of,
    unseen_columns,
    with_changes,
)
from mmidax.inclust.generation import Generator, generate
from mmidax.inclust.metadata import Metadata
from mmidax.inclust.network import Network, Sizes, build_objective
from mmidax.inclust.objective import Context
from mmidax.inclust.predictor import Assignment, Clusters, Predictor
from mmidax.inclust.prototypes import Prototypes
from mmidax.inclust.query import Part, in_parts, on_input_scale
from mmidax.inclust.settings import Settings, load_settings
from mmidax.nn.normalise import Normaliser
from mmidax.preprocess.normalise import Genes, normalised
from mmidax.preprocess.pca import Projection
from mmidax.run.model import FittedModel, Saved

logger = logging.getLogger(__name__)

_PARTS: dict[str, Any] = {
    "genes": Genes,
    "projection": Projection,
    "clusters": Clusters,
    "generator": Generator,
    "prototypes": Prototypes,
}
_NORMALISERS = ("normaliser", "encoder", "auxiliary")


@dataclass(frozen=True, eq=False, repr=False)
class Model(FittedModel):
    """What `mmidax.inclust.fit` and `mmidax.load` return.

    Its methods take an AnnData, a path or a list of paths as `data`, and as `reading` the options
    `layer`, `scale`, `obs`, `orientation` and `genome` of `fit`.
    """

    KIND, KEY, COLUMNS = "inclust", "inclust", ("type", "confidence", "novelty")

    settings: Settings
    keys: Keys
    design: Design
    space: FeatureSpace
    """All the features of the training input."""
    predictor: Predictor
    clusters: np.ndarray
    """[types] the network's cluster for each type."""

    def __repr__(self) -> str:
        return f"<inClust model: {len(self.clusters)} types, {len(self.features()):,} features>"

    def features(self) -> list[str]:
        """The genes or other features that the network sees."""
        return [self.space.names[column] for column in self.predictor.genes.columns]

    def predict(self, data: Any, *, key_added: str = "inclust", **reading: Any) -> AnnData:
        """Every cell's `obs` with its type, novelty and embedding, and no expression matrix."""
        parts = self._parts(cells := self.read(data, **reading))
        fixed = np.append(self.clusters, -1)[self._kept_labels(cells.obs, self.keys.label_key)]
        rows, found = joined((part.rows, self._assign(part, fixed[part.rows])) for part in parts)
        found = Assignment(*(each[np.argsort(rows)] for each in found))
        return self.describe(cells.identified_obs, found, key_added)

    def adapt(self, data: Any, **reading: Any) -> "Model":
        """A model that also knows the new categories of `data`, with the same types and encoder.

        For a gene panel it learns instead how well that technology detects each gene.
        """
        model = self
        for part in self._parts(self.read(data, **reading)):
            if self.predictor.is_panel(part.found):
                model = replace(model, predictor=model.predictor.adapt_panel(part.data, part.found))
            else:
                model = model._with_categories(part)
        return model

    def generate(self, data: Any, covariates: Mapping[str, Any], **reading: Any) -> AnnData:
        """The cells as they would be with these values of their covariates, in every gene.

        Values are log1p of counts per 10,000, or on the scale of `data` if that is not counts.
        `obs` has the new values, and the old ones as `source_<covariate>`.
        """
        frame, blocks = self.generate_in_blocks(data, covariates, **reading)
        values, start = np.empty(frame.shape, np.float32), 0
        for block in blocks:
            values[start : start + len(block)], start = block, start + len(block)
        return AnnData(values, frame.obs, frame.var)

    def generate_in_blocks(
        self, data: Any, covariates: Mapping[str, Any], **reading: Any
    ) -> tuple[AnnData, Iterator[np.ndarray]]:
        """`generate` for more cells than memory holds: its result without X, and X's rows."""
        part, *others = self._parts(cells := self.read(data, **reading))
        if others or self.predictor.is_panel(part.found):
            raise InputError(
                "Some of these cells lack genes that the network needs for generating. Give each "
                "gene panel on its own, or fit with these cells included."
            )
        model = self._with_sections(part)
        changed = with_changes(model.design, part.cells.obs, covariates)
        blocks, obs = model._generate(part, changed), cells.obs
        sources = {f"source_{key}": obs[key].array for key in covariates if key in obs}
        obs = obs.assign(**sources, **{key: changed[key].array for key in covariates})
        frame = AnnData(obs=obs, var=pd.DataFrame(index=pd.Index(self.space.names, dtype=object)))
        return frame, (on_input_scale(x, self.space, expression(cells)) for x in blocks)

    def describe(self, obs: pd.DataFrame, found: Assignment, key: str = "inclust") -> AnnData:
        """Put the network's assignment of the cells `obs` into the terms of this model's types."""
        codes = pd.Index(self.clusters).get_indexer(found.cluster)
        probabilities = found.probabilities[:, self.clusters]
        confidence = np.minimum(probabilities[np.arange(len(codes)), codes], 1)
        columns = {
            f"{key}_type": pd.Categorical.from_codes(codes, pd.Index(self.type_names, object)),
            f"{key}_confidence": np.where(codes >= 0, confidence, np.nan),
            f"{key}_novelty": found.novelty,
        }
        obsm = {f"X_{key}": found.unified, f"{key}_probabilities": sparse.csr_matrix(probabilities)}
        uns = copy.deepcopy(self.results)
        uns |= {
            "settings": json.dumps(asdict(self.settings)),
            "keys": json.dumps(asdict(self.keys)),
        }
        if batch_keys := keys_of(tuple(c for c in self.design if c.category is not None)):
            uns["batch_keys"] = batch_keys
        return AnnData(obs=obs.assign(**columns), obsm=obsm, uns={key: uns})

    def _to_saved(self) -> Saved:
        network = self.predictor.network
        arrays = {
            name: part._asdict() for name in _PARTS if (part := getattr(self.predictor, name))
        }
        for name in _NORMALISERS:
            centre, spread, _ = getattr(network.context, name)
            arrays[name] = {"centre": centre, "spread": spread}
        arrays |= {
            "params": network.params,
            "types": self.clusters,
            "labelled": self.labelled_cells,
        }
        description = {
            "settings": asdict(self.settings),
            "keys": asdict(self.keys),
            "design": [asdict(column) for column in self.design],
            "space": self.space.to_dict(),
            "depth": network.context.depth,
            "sizes": network.sizes._asdict(),
        }
        return description, arrays

    @classmethod
    def _from_saved(
        cls, description: dict[str, Any], arrays: dict[str, Any], results: dict[str, Any]
    ) -> Self:
        settings = load_settings(None, description["settings"])
        space = FeatureSpace(**description["space"])
        objective = build_objective(settings, space.scale, Sizes(**description["sizes"]))
        scalers: dict[str, Any] = {name: Normaliser(**arrays[name]) for name in _NORMALISERS}
        network = Network(
            objective, arrays["params"], Context(**scalers, depth=description["depth"])
        )
        parts: dict[str, Any] = {
            name: kind(**arrays[name]) if name in arrays else None for name, kind in _PARTS.items()
        }
        return cls(
            settings,
            Keys(**description["keys"]),
            tuple(Column(**column) for column in description["design"]),
            space,
            Predictor(network, n_neighbours=settings.spatial.neighbours, **parts),
            arrays["types"],
            results=results,
            labelled_cells=arrays["labelled"],
        )

    def read(self, data: Any, **reading: Any) -> Cells:
        return open_cells(data, panels=True, **self.space.expectations(), **reading)

    def _parts(self, cells: Cells) -> list[Part]:
        return in_parts(cells, self.space, self.predictor, self.keys, self.design)

    def _generate(self, part: Part, obs: pd.DataFrame) -> Iterator[np.ndarray]:
        p, metadata = self.predictor, self._metadata(part)
        change = Counts.of(design_matrix(self.design, obs) - metadata.covariates)
        moves = *p.encode(part.data, metadata, part.found), change
        logs, measured = normalised(part.data, p.genes, part.found), p.genes.shared & part.found
        published = self.settings.as_published
        return generate(p.network, p.generator, logs, moves, p.genes.columns, measured, published)

    def _metadata(self, part: Part) -> Metadata:
        metadata = self.keys.metadata(self.design, part.cells, self.settings.spatial.window)
        self.keys.check_width(metadata, self.results["summary"]["n_auxiliary"])
        return metadata

    def _assign(self, part: Part, fixed: np.ndarray) -> Assignment:
        if self.predictor.is_panel(part.found):
            n_cells, n_genes = f"{len(part.rows):,}", f"{part.found.sum():,}"
            logger.info("Reading %s cells as a panel of %s genes.", n_cells, n_genes)
            return self.predictor.assign_panel(part.data, part.found, fixed)
        model = self._with_sections(part)
        return model.predictor.assign(part.data, model._metadata(part), part.found, fixed)

    def _with_sections(self, part: Part) -> "Model":
        """A new section is no mistake, and its spots already depend on each other."""
        unseen = {column.key for column in unseen_columns(self.design, part.cells.obs)}
        return self._with_categories(part) if unseen == {self.keys.section_key} else self

    def _with_categories(self, part: Part) -> "Model":
        if not (new := unseen_columns(self.design, part.cells.obs)):
            return self
        keys, known = np.array([c.key for c in self.design]), self.predictor.network.embedding
        first = np.array([known[keys == column.key].mean(0) for column in new])
        wider = replace(self, design=self.design + new)
        predictor = self.predictor.adapt(part.data, wider._metadata(part), part.found, first)
        return replace(wider, predictor=predictor)


load = Model.load
