"""The tables that describe a fit, as they appear in `uns`."""

from typing import Any

import numpy as np
import pandas as pd

from mmidax.mmidas.recipe import Fit

TABLES = ("types", "pruning", "history")
ARRAYS = ("tree", "consensus_matrix")


def name_types(categories: np.ndarray, label_names: list[str]) -> list[str]:
    """A given label keeps its name. Other types are numbered in order, which is by size."""
    prefix = "new_" if label_names else ""
    numbers = (f"{prefix}{i}" for i in range(len(categories) + len(label_names)))
    free = (name for name in numbers if name not in label_names)
    return [label_names[k] if k < len(label_names) else next(free) for k in categories]


def findings(fit: Fit, names: list[str], n_devices: int, seconds: float) -> dict[str, Any]:
    """Everything for `uns` but the settings."""
    categories, record, layout = fit.categories, fit.record, fit.layout
    chosen = fit.assignment.category
    types = {
        "type": names,
        "n_cells": np.bincount(chosen[chosen >= 0])[categories],
        "consensus": np.array(record.consensus)[categories],
        "n_held_out": np.array(record.n_checked)[categories],
        "nearest": np.array([*names, ""])[layout.nearest],
        "separation": layout.separation,
        "valley": layout.valley,
    }
    summary = {
        "n_types": len(names),
        "n_cells": len(chosen),
        "n_empty_cells": int((chosen < 0).sum()),
        "n_held_out": int(fit.plan.held_out.sum()),
        "consensus": fit.held_out.overall,
        "view_consensus": fit.across_views.overall,
        "n_devices": n_devices,
        "seconds": round(seconds, 1),
    }
    return {
        "summary": summary,
        "types": pd.DataFrame(types),
        "tree": layout.tree,
        "consensus_matrix": fit.held_out.matrix[np.ix_(categories, categories)],
        "pruning": pd.DataFrame(record.path),
        "history": pd.DataFrame(record.history),
    }
