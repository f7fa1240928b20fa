"""All that a network holds to judge its own calls, as one tree of arrays."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.confidence.calibration import Calibration
from mmidax.confidence.departures import Discriminants
from mmidax.confidence.doublets import Doublets
from mmidax.confidence.novelty import Baseline
from mmidax.confidence.scoring import Scorer, Scores, depth_of, score_cells
from mmidax.confidence.type_model import Imputer, TypeModel


class Confidence(NamedTuple):
    """The mappings are by modality. An empty one leaves a network's results as they are."""

    types: Mapping[str, TypeModel] = {}
    scorers: Mapping[str, Scorer] = {}
    calibrations: Mapping[str, Calibration] = {}
    imputers: Mapping[str, Imputer] = {}
    """For the cells at hand, if they lack features. They are not saved."""

    def __call__(
        self,
        logits: jax.Array,
        values: Mapping[str, jax.Array],
        inputs: Mapping[str, jax.Array],
        present: Mapping[str, jax.Array],
    ) -> tuple[jax.Array, Scores]:
        """The calibrated `logits` [cells, categories], and each cell's scores.

        The first of the modalities in `inputs` that a cell has speaks for it.
        """
        one, calibrated = jnp.ones(len(logits)), logits
        scores = Scores(one * jnp.nan, one * jnp.nan, one)
        for name in reversed([name for name in inputs if name in self.scorers]):
            own, shortfall = self._scores(name, values[name], inputs[name])
            scores = jax.tree.map(partial(jnp.where, present[name]), own, scores)
            if name in self.calibrations:
                tempered = self.calibrations[name](logits, shortfall)
                calibrated = jnp.where(present[name][:, None], tempered, calibrated)
        return calibrated, scores

    def _scores(self, name: str, values: jax.Array, x: jax.Array) -> tuple[Scores, jax.Array]:
        imputer = self.imputers.get(name)
        measured, share = (None, 1.0) if imputer is None else (imputer.measured, imputer.share)
        detected = jnp.sum(values != 0, axis=1, where=measured)
        depth = depth_of(detected / share, x.shape[1])
        scores, shortfall = score_cells(self.types[name], self.scorers[name], x, depth, measured)
        of_nothing = Scores(1, scores.doublet, 0)
        return jax.tree.map(partial(jnp.where, detected > 0), scores, of_nothing), shortfall

    def to_arrays(self) -> dict[str, Any]:
        return _as_dicts(self._replace(imputers={}))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Confidence":
        scorers = {
            name: Scorer(
                Discriminants(**own["discriminants"]),
                Baseline(**own["baseline"]),
                Doublets(**own["doublets"]),
                own["mitochondrial"],
            )
            for name, own in arrays["scorers"].items()
        }
        types = {name: TypeModel(**own) for name, own in arrays["types"].items()}
        calibrations = {name: Calibration(**own) for name, own in arrays["calibrations"].items()}
        return cls(types, scorers, calibrations)


def _as_dicts(tree: Any) -> Any:
    tree = tree._asdict() if hasattr(tree, "_asdict") else tree
    if isinstance(tree, Mapping):
        return {name: _as_dicts(branch) for name, branch in tree.items()}
    return np.asarray(tree)
