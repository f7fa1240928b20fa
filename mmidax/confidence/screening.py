"""All that a network holds to judge its own calls, as one tree of arrays."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.confidence.calibration import Calibration
from mmidax.confidence.doublets import Doublets
from mmidax.confidence.novelty import Usual
from mmidax.confidence.reference import Reference
from mmidax.confidence.screen import Scores, Screen, depth_of, screen_cells
from mmidax.confidence.unmeasured import Factors, Panel


class Verdict(NamedTuple):
    """Each is [cells]. The first two are NaN where they are not known."""

    novelty: Any
    doublet: Any
    belonging: Any
    """The probability that it is one cell of a known type."""


class Screening(NamedTuple):
    """The mappings are by modality. An empty one leaves a network's results as they are."""

    screens: Mapping[str, Screen] = {}
    calibrations: Mapping[str, Calibration] = {}
    factors: Mapping[str, Factors] = {}
    panels: Mapping[str, Panel] = {}
    """Of the cells at hand, if they lack features. It is not saved."""

    def judge(
        self,
        logits: jax.Array,
        values: Mapping[str, jax.Array],
        inputs: Mapping[str, jax.Array],
        present: Mapping[str, jax.Array],
    ) -> tuple[jax.Array, Verdict]:
        """The calibrated `logits` [cells, categories], and each cell's verdict.

        The first of the modalities in `inputs` that a cell has speaks for it.
        """
        one, calibrated = jnp.ones(len(logits)), logits
        verdict = Verdict(one * jnp.nan, one * jnp.nan, one)
        for name in reversed([name for name in inputs if name in self.screens]):
            scores, has = self._scores(name, values[name], inputs[name]), present[name]
            own = Verdict(jax.nn.sigmoid(scores.novelty), scores.doublet, scores.belonging())
            verdict = jax.tree.map(partial(jnp.where, has), own, verdict)
            if name in self.calibrations:
                tempered = self.calibrations[name](logits, scores.shortfall)
                calibrated = jnp.where(has[:, None], tempered, calibrated)
        return calibrated, verdict

    def _scores(self, name: str, values: jax.Array, x: jax.Array) -> Scores:
        panel = self.panels.get(name)
        measured, share = (None, 1.0) if panel is None else (panel.measured, panel.share)
        detected = jnp.sum(values != 0, axis=1, where=measured)
        depth = depth_of(detected / share, x.shape[1])
        scores = screen_cells(self.screens[name], x, depth, measured)
        return scores._replace(novelty=jnp.where(detected > 0, scores.novelty, jnp.inf))

    def to_arrays(self) -> dict[str, Any]:
        return _as_dicts(self._replace(panels={}))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Screening":
        screens = {
            name: Screen(
                Reference(**s["reference"]),
                Usual(**s["usual"]),
                Doublets(**s["doublets"]),
                s["mitochondrial"],
            )
            for name, s in arrays["screens"].items()
        }
        calibrations = {name: Calibration(**c) for name, c in arrays["calibrations"].items()}
        factors = {name: Factors(**f) for name, f in arrays["factors"].items()}
        return cls(screens, calibrations, factors)


def _as_dicts(tree: Any) -> Any:
    tree = tree._asdict() if hasattr(tree, "_asdict") else tree
    if isinstance(tree, Mapping):
        return {name: _as_dicts(branch) for name, branch in tree.items()}
    return np.asarray(tree)
