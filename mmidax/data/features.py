"""The features that a model was trained on, and how to put other cells on them."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from scipy import sparse

from mmidax.data.counts import Counts, with_values
from mmidax.data.modality import Modality
from mmidax.data.names import examples
from mmidax.data.scale import Scale, StoredScale, is_expression
from mmidax.data.stored import Preference
from mmidax.data.unlog import DEEPEST, as_counts
from mmidax.errors import InputError
from mmidax.nn.normalise import LOG_TOTAL, at_depth, log_normalised

MIN_OVERLAP = 0.3
"""The smallest share of a model's features that a query must have."""
MIN_PANEL = 10
_GOOD_OVERLAP = 0.9


@dataclass(frozen=True)
class FeatureSpace:
    """The names of a model's features and the scale of their values."""

    names: tuple[str, ...]
    scale: Scale
    log_total: float | None = None
    """What each training cell summed to before the log, over all its genes."""
    layer: str | None = None
    typical_total: float | None = None
    """For logs with no `log_total`: the median sum before the log over these features."""
    log_base: float | None = None
    """The base of the training input's logs."""
    given_scale: Scale | None = None
    """The scale that the user named for the training input."""
    ids: tuple[str, ...] = ()
    """Each feature's id, if the training input gave ids beside the names."""
    prefer: Preference = "unscaled"
    """Which matrix of a query is read."""

    def __post_init__(self) -> None:
        for name in ("names", "ids"):  # JSON gives back lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @classmethod
    def of(
        cls, modality: Modality, columns: Sequence[int] | np.ndarray | None = None
    ) -> "FeatureSpace":
        """The space of these columns of the training data, or of them all."""
        measured = modality.counts
        columns = np.arange(len(modality.features)) if columns is None else np.asarray(columns)
        typical = None
        if measured.scale == "log" and modality.log_total is None:
            totals = measured.columns(columns).spaced_sample().expm1().sum(axis=1)
            typical = float(np.median(totals[totals > 0])) if totals.any() else None
        names = tuple(map(str, modality.features[columns]))
        ids = tuple(modality.ids.get(name, "") for name in names)
        prefer: Preference = "counts" if measured.scale == "counts" else "unscaled"
        return cls(
            names,
            measured.scale,
            modality.log_total,
            modality.layer,
            typical,
            modality.log_base,
            modality.given_scale,
            ids if any(ids) else (),
            "X" if modality.given_scale else prefer,
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold."""
        return asdict(self)

    def expectations(self) -> dict[str, Any]:
        """The keywords with which `open_cells` reads a query for these features."""
        return {
            "known": dict(zip_longest(self.names, self.ids, fillvalue="")),
            "default_layer": self.layer,
            "default_scale": self.given_scale,
            "prefer": self.prefer,
        }

    def align(self, modality: Modality, *, panel: bool = False, checked: bool = False) -> Counts:
        """A query's values on these features, matched by name, on the training scale.

        A `panel` may have few of them, as long as they are a good share of its own. If the
        caller has `checked` the overlap, any will do.
        """
        query = modality.counts
        columns = modality.features.get_indexer(list(self.names))
        if not checked:
            self._check_overlap(modality, columns >= 0, panel)
        if is_expression(self.scale):
            return replace(self._expression(modality, columns), scale=self.scale)
        # Features in their own units can look like anything, so only a change of values counts.
        if query.scale == "log" or (query.scale == "counts" and self.scale == "real"):
            raise self._other_scale(modality, f"--scale {self.scale} if they are the same kind")
        return replace(_missing_as_nan(query.columns(columns), columns < 0), scale=self.scale)

    def _expression(self, modality: Modality, columns: np.ndarray) -> Counts:
        query = modality.counts
        selected = query.columns(columns)
        if not query.is_expression:
            raise self._other_scale(modality, "--layer to choose counts or log-normalised values")
        if self.scale == query.scale == "counts":
            return selected
        if self.scale == "counts":  # A state is read at the cell's own depth, which the logs hide.
            most = max(modality.log_total or 0, DEEPEST)
            return query.transformed(partial(as_counts, scale="log", most=most)).columns(columns)
        if query.scale == "counts" and self.log_total:
            return query.transformed(partial(log_normalised, total=self.log_total)).columns(columns)
        if query.scale == "counts":
            total = self.typical_total or LOG_TOTAL
            return selected.transformed(partial(log_normalised, total=total))
        guessed_base = None if modality.certain else modality.log_base
        if self.log_base and guessed_base not in (None, self.log_base):
            # A part of the training data may lack the marks that showed the base of the whole.
            factor = np.log(self.log_base) / np.log(guessed_base)
            return selected.transformed(lambda block: with_values(block, block.data * factor))
        ratio = self.log_total / modality.log_total if self.log_total and modality.log_total else 1
        if abs(ratio - 1) < 0.01:
            return selected
        return selected.transformed(lambda block: with_values(block, at_depth(block.data, ratio)))

    def _check_overlap(self, modality: Modality, found: np.ndarray, panel: bool) -> None:
        overlap = f"The input has {found.sum():,} of the model's {len(found):,} features"
        missing = examples(np.array(self.names, dtype=object)[~found])
        is_panel = panel and found.sum() >= max(MIN_OVERLAP * len(modality.features), MIN_PANEL)
        if found.mean() < MIN_OVERLAP and not is_panel:
            remedy = "Use the same species and the same kind of name (symbols or Ensembl ids)."
            if found.sum() >= MIN_OVERLAP * len(modality.features):
                remedy = "The names match, but this model cannot map so few. Fit on these features."
            raise InputError(
                f"{overlap}, and needs {MIN_OVERLAP:.0%}. The model has {missing}; the input has "
                f"{examples(modality.features)}. {remedy}"
            )
        level = logging.INFO if panel or found.mean() >= _GOOD_OVERLAP else logging.WARNING
        modality.say_once(level, overlap + (f"; it lacks {missing}" if missing else "."))

    def _other_scale(self, modality: Modality, remedy: str) -> InputError:
        return InputError(
            f"The model was trained on the scale {self.scale!r}, but the input is on the scale "
            f"{modality.counts.scale!r} ({StoredScale(modality.counts.scale, np.e)}), and one "
            "cannot be made from the other. Prepare the input as the training data was, or use "
            f"{remedy}."
        )


def _missing_as_nan(rows: Counts, missing: np.ndarray) -> Counts:
    def fill(block: sparse.csr_array) -> sparse.csr_array:
        dense = block.toarray()
        dense[:, missing] = np.nan
        return sparse.csr_array(dense)

    return rows.transformed(fill) if missing.any() else rows
