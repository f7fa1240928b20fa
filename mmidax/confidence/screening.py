"""All that a network holds to judge its own calls, as one tree of arrays."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmidax.confidence.calibration import Calibration
from mmidax.confidence.doublets import Doublets
from mmidax.confidence.novelty import Usual
from mmidax.confidence.reference import Reference
from mmidax.confidence.screen import Screen, depth_of, screen_cells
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
        values: Mapping[str, jax.Array],
        inputs: Mapping[str, jax.Array],
        present: Mapping[str, jax.Array],
    ) -> tuple[jax.Array, Verdict]:
        """What to multiply each cell's log-probabilities by, and its verdict.

        The first of the modalities in `inputs` that a cell has speaks for it.
        """
        one = jnp.ones(len(next(iter(present.values()))))
        judged = [
            (present[name], self._judge_by(name, values[name], x))
            for name, x in reversed(list(inputs.items()))
            if name in self.screens
        ]
        return reduce(
            lambda old, new: jax.tree.map(lambda a, b: jnp.where(new[0], b, a), old, new[1]),
            judged,
            (one, Verdict(one * jnp.nan, one * jnp.nan, one)),
        )

    def _judge_by(self, name: str, values: jax.Array, x: jax.Array) -> tuple[jax.Array, Verdict]:
        panel = self.panels.get(name)
        measured, share = (None, 1.0) if panel is None else (panel.measured, panel.share)
        detected = jnp.sum(values != 0, axis=1, where=measured)
        depth = depth_of(detected / share, x.shape[1])
        scores = screen_cells(self.screens[name], x, depth, measured)
        scores = scores._replace(novelty=jnp.where(detected > 0, scores.novelty, jnp.inf))
        sharpness = jnp.ones(len(x))
        if name in self.calibrations:
            sharpness = self.calibrations[name].sharpness(scores.shortfall)
        verdict = Verdict(jax.nn.sigmoid(scores.novelty), scores.doublet, scores.belonging())
        return sharpness, verdict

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
