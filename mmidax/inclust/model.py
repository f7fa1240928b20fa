"""A fitted inClust model, for AnnData."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from mmidax.annotating import annotate
from mmidax.data.features import FeatureSpace
from mmidax.data.given import kept_labels
from mmidax.errors import InputError
from mmidax.inclust.clusters import Assignment
from mmidax.inclust.covariates import Design, design_matrix, keys_of, unseen_columns, with_changes
from mmidax.inclust.fitted import Fitted
from mmidax.inclust.keys import Keys, expression
from mmidax.inclust.query import Part, Query, on_input_scale, open_query
from mmidax.inclust.settings import Settings
from mmidax.inclust.side import Side

logger = logging.getLogger(__name__)

FIELDS = ("type", "confidence", "novelty")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `mmidax.inclust.fit` and `mmidax.load` return.

    Its methods take an AnnData, a path or a list of paths as `data`, and as `reading` the options
    `layer`, `scale`, `obs`, `orientation` and `genome` of `fit`.
    """

    settings: Settings
    keys: Keys
    design: Design
    space: FeatureSpace
    """All the features of the training input."""
    fitted: Fitted
    clusters: np.ndarray
    """[types] the network's cluster for each type."""
    findings: dict[str, Any]
    labelled_cells: np.ndarray
    """`label_hashes` of the training cells that had a label."""

    def __repr__(self) -> str:
        return f"<inClust model: {len(self.clusters)} types, {len(self.features()):,} features>"

    @property
    def types(self) -> pd.DataFrame:
        """A row for each type, by falling size, with whether it is `new` and its `markers`."""
        return self.findings["types"].copy()

    @property
    def type_names(self) -> list[str]:
        return list(self.findings["types"]["type"])

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self.findings["summary"])

    def features(self) -> list[str]:
        """The genes or other features that the network sees."""
        return [self.space.names[column] for column in self.fitted.genes.columns]

    def predict(self, data: Any, *, key_added: str = "inclust", **reading: Any) -> AnnData:
        """Every cell's `obs` with its type, novelty and embedding, and no expression matrix."""
        query = self._open(data, reading)
        kept = kept_labels(
            query.cells.obs, self.keys.label_key, self.labelled_cells, self.type_names
        )
        fixed = np.append(self.clusters, -1)[kept]
        parts = [self._assign(part, data, fixed[part.rows]) for part in query.parts]
        order = np.argsort(np.concatenate([part.rows for part in query.parts]))
        found = Assignment(*(_stacked(each)[order] for each in zip(*parts, strict=True)))
        return self.describe(query.cells.obs, found, key_added)

    def annotate(self, adata: Any, *, key_added: str = "inclust", **reading: Any) -> None:
        """Write the keys of `predict` into an AnnData or MuData."""
        annotate(adata, self.predict, FIELDS, key_added, **reading)

    def adapt(self, data: Any, **reading: Any) -> "Model":
        """A model that also knows the new categories of `data`, with the same types and encoder.

        For a gene panel it learns instead how well that technology detects each gene.
        """
        model = self
        for part in self._open(data, reading).parts:
            if self.fitted.is_panel(part.found):
                model = replace(model, fitted=model.fitted.adapt_panel(part.data, part.found))
            else:
                model = model._with_categories(part, data)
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
        query = self._open(data, reading)
        part, obs = query.parts[0], query.cells.obs
        if len(query.parts) > 1 or self.fitted.is_panel(part.found):
            raise InputError(
                "Some of these cells lack genes that the network needs for generating. Give each "
                "gene panel on its own, or fit with these cells included."
            )
        model = self._with_sections(part, data)
        changed = with_changes(model.design, part.cells.obs, covariates)
        cells = part.data, model._side(part, data), part.found, design_matrix(model.design, changed)
        blocks = model.fitted.generate(*cells, self.settings.as_published)
        sources = {f"source_{key}": obs[key].array for key in covariates if key in obs}
        obs = obs.assign(**sources, **{key: changed[key].array for key in covariates})
        frame = AnnData(obs=obs, var=pd.DataFrame(index=pd.Index(self.space.names, dtype=object)))
        return frame, (on_input_scale(x, self.space, expression(query.cells)) for x in blocks)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model as JSON and arrays, for `mmidax.load`."""
        from mmidax.inclust.storage import save  # Storage builds models, so it imports this file.

        save(self, Path(folder).expanduser(), overwrite)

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
        uns = copy.deepcopy(self.findings)
        uns |= {
            "settings": json.dumps(asdict(self.settings)),
            "keys": json.dumps(asdict(self.keys)),
        }
        if batch_keys := keys_of(tuple(c for c in self.design if c.category is not None)):
            uns["batch_keys"] = batch_keys
        return AnnData(obs=obs.assign(**columns), obsm=obsm, uns={key: uns})

    def _open(self, data: Any, reading: dict[str, Any]) -> Query:
        return open_query(data, self.space, self.fitted, self.keys, self.design, **reading)

    def _side(self, part: Part, source: Any) -> Side:
        side = self.keys.side(self.design, part.cells, source, self.settings.spatial.window)
        self.keys.check_width(side, self.findings["summary"]["n_auxiliary"])
        return side

    def _assign(self, part: Part, source: Any, fixed: np.ndarray) -> Assignment:
        if self.fitted.is_panel(part.found):
            n_cells, n_genes = f"{len(part.rows):,}", f"{part.found.sum():,}"
            logger.info("Reading %s cells as a panel of %s genes.", n_cells, n_genes)
            return self.fitted.assign_panel(part.data, part.found, fixed)
        model = self._with_sections(part, source)
        return model.fitted.assign(part.data, model._side(part, source), part.found, fixed)

    def _with_sections(self, part: Part, source: Any) -> "Model":
        """A new section is no mistake, and its spots already depend on each other."""
        unseen = {column.key for column in unseen_columns(self.design, part.cells.obs)}
        return self._with_categories(part, source) if unseen == {self.keys.section_key} else self

    def _with_categories(self, part: Part, source: Any) -> "Model":
        if not (new := unseen_columns(self.design, part.cells.obs)):
            return self
        keys, known = np.array([c.key for c in self.design]), self.fitted.network.embedding
        first = np.array([known[keys == column.key].mean(0) for column in new])
        wider = replace(self, design=self.design + new)
        fitted = self.fitted.adapt(part.data, wider._side(part, source), part.found, first)
        return replace(wider, fitted=fitted)


def _stacked(parts: tuple[Any, ...]) -> Any:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
