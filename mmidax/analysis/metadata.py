"""What the types are made of, and how well their state predicts metadata (Eq. 23)."""

import logging
import warnings
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mmidax.analysis.annotations import Annotated, labels_of, largest, states_by_type
from mmidax.analysis.samples import DONOR
from mmidax.analysis.sampling import at_most, deal_folds
from mmidax.data.labels import read_column, read_labels
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MIN_CELLS = 20
MIN_DONORS = 3
MOST_LABELS = 20


def composition(types: pd.Categorical, labels: pd.Categorical) -> pd.DataFrame:
    """[types, labels] the share that each of the 20 commonest labels has of each type's cells."""
    shares = pd.crosstab(types, labels, normalize="index")
    return shares.loc[:, shares.columns.isin(largest(labels, MOST_LABELS))]


def state_against_metadata(
    adata: Annotated,
    metadata_key: str,
    *,
    donor_key: str | None = None,
    hold_out_donors: bool = True,
    method: Literal["forest", "neural"] = "forest",
    n_folds: int = 10,
    max_cells: int = 1_000,
    key: str = "mmidax",
    modality: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Predict `obs[metadata_key]` from the state within each type, by cross-validation.

    Numbers are scored by R² and anything else by balanced accuracy, over the pooled held-out
    predictions for up to `max_cells` cells a type. Folds hold out whole donors, from `donor_key`
    or else a column named like `donor` or `patient`, as a donor's other cells would leak its value.

    Returns a row a type: `metric`, `score`, `chance`, `n_cells` and `n_donors` (0 if donors were
    not held out). The score is NaN with under 20 cells, under 3 donors or a single value.
    """
    if method not in ("forest", "neural") or n_folds < 2:
        raise InputError("`method` must be 'forest' or 'neural', and `n_folds` at least 2.")
    target, numeric = _target(adata, metadata_key)
    donors = _donors(adata, donor_key, metadata_key) if hold_out_donors else None
    units = np.arange(len(target)) if donors is None else donors
    usable = np.isfinite(target) & (units >= 0)
    states, groups = states_by_type(adata, key, modality)
    rng = np.random.default_rng(seed)
    records = []
    for name, rows in groups.items():
        rows = at_most(rows[usable[rows]], max_cells, rng)
        n_values, n_units = len(np.unique(target[rows])), len(np.unique(units[rows]))
        score = np.nan
        if len(rows) >= MIN_CELLS and n_units >= MIN_DONORS and n_values > 1:
            folds = deal_folds(target[rows], units[rows], n_folds, rng)
            estimator = _estimator(method, numeric, seed)
            score = _held_out_score(estimator, states[rows], target[rows], folds, numeric)
        records.append(
            {
                "type": name,
                "metadata": metadata_key,
                "metric": "R²" if numeric else "balanced accuracy",
                "score": score,
                "chance": 0.0 if numeric else 1 / max(n_values, 1),
                "n_cells": len(rows),
                "n_donors": 0 if donors is None else n_units,
            }
        )
    return pd.DataFrame(records)


def _target(adata: Annotated, name: str) -> tuple[np.ndarray, bool]:
    """The values or class codes, NaN where missing, and whether they are numbers."""
    values = read_column(adata.obs, name)
    if pd.api.types.is_any_real_numeric_dtype(values):
        return values.to_numpy(dtype=float, na_value=np.nan), True
    codes = labels_of(adata, name).codes
    return np.where(codes >= 0, codes, np.nan), False


def _donors(adata: Annotated, donor_key: str | None, metadata_key: str) -> np.ndarray | None:
    named = (x for x in ("donor", "donor_id", *adata.obs) if DONOR.fullmatch(str(x)))
    donor_key = donor_key or next((name for name in named if name in adata.obs), None)
    # The identity of a donor that was never seen cannot be predicted.
    if donor_key is None or donor_key == metadata_key:
        return None
    logger.info("Folds hold out whole donors, by obs[%r].", donor_key)
    return read_labels(adata.obs, donor_key)[0]


def _estimator(method: str, numeric: bool, seed: int) -> Any:
    if method == "forest":
        forest = {"n_estimators": 30, "min_samples_leaf": 5, "random_state": seed}
        if numeric:
            return RandomForestRegressor(**forest)
        return RandomForestClassifier(class_weight="balanced", **forest)
    network = {"hidden_layer_sizes": (32, 32), "learning_rate_init": 0.01, "random_state": seed}
    if numeric:
        regressor = make_pipeline(StandardScaler(), MLPRegressor(**network))
        return TransformedTargetRegressor(regressor, transformer=StandardScaler())
    return make_pipeline(StandardScaler(), MLPClassifier(**network))


def _held_out_score(
    estimator: Any, states: np.ndarray, target: np.ndarray, folds: np.ndarray, numeric: bool
) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        predicted = cross_val_predict(estimator, states, target, cv=PredefinedSplit(folds))
    return float((r2_score if numeric else balanced_accuracy_score)(target, predicted))
