"""From columns of `obs` and entries of `obsm` to covariates, with categories matched by name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mmidax.data.cells import Cells, Modality
from mmidax.data.labels import categories, read_column, spelling
from mmidax.data.names import examples
from mmidax.errors import InputError
from mmidax.inclust.histology import read_matrix, stored_colour
from mmidax.inclust.metadata import Metadata

_UNNAMED = "(no column)"
_MOST_CATEGORIES = 1000
_MOST_NUMBERED_CATEGORIES = 30
_MOST_AUXILIARY = 5000


@dataclass(frozen=True)
class Column:
    """One column of the matrix: a category of a covariate, or a standardised number."""

    key: str
    category: str | None = None
    centre: float = 0.0
    spread: float = 1.0


Design = tuple[Column, ...]


def choose_design(
    obs: pd.DataFrame, keys: Sequence[str], categorical: Iterable[Any] = ()
) -> Design:
    """Text, categories and a few different integers are categories; other numbers are numeric."""
    columns: list[Column] = []
    for key in keys:
        values = _complete(obs, key)
        if key in categorical or _is_categorical(values):
            names = sorted(set(categories(values)[1]))
            if len(names) > min(_MOST_CATEGORIES, max(len(obs) // 2, 2)):
                raise InputError(
                    f"The covariate {key!r} has {len(names):,} different values, such as "
                    f"{examples(names)}. Choose a column of batches, or make this one numeric."
                )
            columns += [Column(key, name) for name in names]
        else:
            numbers = _numbers(values, key)
            columns.append(Column(key, None, float(numbers.mean()), float(numbers.std()) or 1.0))
    return tuple(columns)


def keys_of(design: Design) -> list[str]:
    return list(dict.fromkeys(column.key for column in design))


def describe(design: Design) -> str:
    counts = {key: len(_places(design, key)) for key in keys_of(design)}
    return ", ".join(f"{k} ({f'{n} categories' if n else 'numeric'})" for k, n in counts.items())


def unseen_columns(design: Design, obs: pd.DataFrame) -> Design:
    """A column for each category of these cells that the design lacks."""
    return tuple(
        Column(key, name)
        for key in keys_of(design)
        if (places := _places(design, key))
        for name in sorted(set(categories(_complete(obs, key))[1]) - set(places))
    )


def completed(design: Design, obs: pd.DataFrame) -> pd.DataFrame:
    """`obs`, in which a categorical covariate that has no column is one unnamed category."""
    return obs.assign(
        **{k: _UNNAMED for k in keys_of(design) if k not in obs and _places(design, k)}
    )


def design_matrix(design: Design, obs: pd.DataFrame) -> sparse.csr_array:
    """[cells, columns]"""
    if unseen := unseen_columns(design, obs):
        key, names = unseen[0].key, [str(c.category) for c in unseen if c.key == unseen[0].key]
        cause = f"The model has not seen the {key} {examples(names)}. It knows"
        if names == [_UNNAMED]:
            cause = f"The cells have no column {key!r}, in which the model knows"
        raise InputError(
            f"{cause} {examples(_places(design, key), 8)}. Use --adapt (in Python, "
            "model.adapt(data)) to learn a new one from these cells, or fit with them included."
        )
    matrix = sparse.csr_array((len(obs), len(design)), dtype=np.float32)
    for key in keys_of(design):
        if places := _places(design, key):
            codes, names = categories(obs[key])
            columns, values = np.array([places[name] for name in names])[codes], np.ones(len(obs))
        else:
            place, column = next((i, c) for i, c in enumerate(design) if c.key == key)
            values = (_numbers(_complete(obs, key), key) - column.centre) / column.spread
            columns = np.full(len(obs), place)
        matrix += sparse.csr_array((values, (np.arange(len(obs)), columns)), matrix.shape, "f4")
    return matrix


def with_changes(design: Design, obs: pd.DataFrame, changes: Mapping[str, Any]) -> pd.DataFrame:
    """`obs` with every cell's covariates set to these values."""
    if not isinstance(changes, Mapping):
        raise InputError('Give the new covariates as a dict, such as {"condition": "stimulated"}.')
    obs = obs.copy()
    for key, value in changes.items():
        if key not in keys_of(design):
            raise InputError(
                f"{key!r} is not a covariate of the model, which has "
                f"{examples(keys_of(design), 8) or 'none'}. Fit with --covariate {key}."
            )
        if not np.isscalar(value):
            raise InputError(f"Give one value of {key!r} for all the cells, not {value!r}.")
        if (places := _places(design, key)) and spelling(value) not in places:
            raise InputError(
                f"The model has not seen the {key} {spelling(value)!r}. "
                f"Choose from {examples(places, 12)}."
            )
        obs[key] = value if places else _numbers(pd.Series([value]), key)[0]
    return obs


def batches(design: Design, obs: pd.DataFrame, *others: np.ndarray | None) -> np.ndarray:
    """[cells] a code for each combination of the categorical covariates and `others` [cells]."""
    groups = np.zeros(len(obs), int)
    named = [categories(obs[key])[0] + 1 for key in keys_of(design) if _places(design, key)]
    for codes in [*named, *(x.astype(int) for x in others if x is not None)]:
        groups = np.unique(groups * (codes.max() + 1) + codes, return_inverse=True)[1]
    return groups


def _places(design: Design, key: str) -> dict[str, int]:
    return {c.category: i for i, c in enumerate(design) if c.key == key and c.category is not None}


def _is_categorical(values: pd.Series) -> bool:
    if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_bool_dtype(values):
        return True
    return pd.api.types.is_integer_dtype(values) and values.nunique() <= _MOST_NUMBERED_CATEGORIES


def _complete(obs: pd.DataFrame, key: str) -> pd.Series:
    values = read_column(obs, key)
    if (missing := values.isna().to_numpy()).any():
        raise InputError(
            f"{missing.sum():,} cell(s) have no value of {key!r}: {examples(obs.index[missing])}. "
            "Fill them in, or leave those cells out."
        )
    return values


def _numbers(values: pd.Series, key: str) -> np.ndarray:
    numbers = pd.to_numeric(values.astype(object), errors="coerce").to_numpy(float)
    if not (finite := np.isfinite(numbers)).all():
        raise InputError(
            f"The covariate {key!r} is numeric, so it cannot be {examples(values[~finite], 1)}. "
            "Give finite numbers."
        )
    return numbers


def expression(cells: Cells) -> Modality:
    """inClust reads one matrix: of a MuData, the RNA."""
    return next(iter(cells.modalities.values()))


@dataclass(frozen=True)
class Keys:
    """The arguments of `fit` with the same names."""

    covariates: tuple[str, ...] = ()
    label_key: str | None = None
    spatial_key: str | None = None
    section_key: str | None = None
    auxiliary_key: str | None = None
    histology: bool = False

    def __post_init__(self) -> None:
        keys = [self.covariates] if isinstance(self.covariates, str) else self.covariates
        object.__setattr__(self, "covariates", tuple(dict.fromkeys(keys)))
        if self.label_key in self.covariates:
            raise InputError(
                f"{self.label_key!r} holds the labels, so it cannot be removed as a covariate too."
            )
        if self.section_key is not None and self.spatial_key is None and not self.histology:
            raise InputError("--section-key needs --spatial-key. For batches, use --covariate.")

    @property
    def adds(self) -> bool:
        return self.histology or self.spatial_key is not None or self.auxiliary_key is not None

    def design(self, cells: Cells) -> Design:
        """Sections are batches too: averaging over neighbours magnifies their differences."""
        sections = [] if self.section_key is None else [self.section_key]
        return choose_design(
            cells.obs, list(dict.fromkeys([*self.covariates, *sections])), sections
        )

    def metadata(self, design: Design, cells: Cells, window: int) -> Metadata:
        obs, source, auxiliary, coordinates, sections = cells.obs, cells.source, [], None, None
        if self.auxiliary_key is not None:
            auxiliary.append(self._auxiliary(cells, self.auxiliary_key))
        if self.histology:
            points = self._coordinates(cells, self.spatial_key or "spatial")
            auxiliary.append(stored_colour(source, obs, points, self.section_key, window))
        if self.spatial_key is not None:
            coordinates = self._coordinates(cells, self.spatial_key)
            if self.section_key is not None:
                sections = categories(read_column(obs, self.section_key))[0]
            elif isinstance(source, list | tuple) and len(source) > 1:
                sections = categories(obs["file"])[0]
        groups = batches(design, obs, expression(cells).n_unmeasured)
        return Metadata(design_matrix(design, obs), groups, tuple(auxiliary), coordinates, sections)

    def check_width(self, metadata: Metadata, n_trained: int) -> None:
        if (more := sum(x.shape[1] for x in metadata.auxiliary) - n_trained) != 0:
            width = metadata.auxiliary[0].shape[1]
            raise InputError(
                f"obsm[{self.auxiliary_key!r}] has {width} columns, but had {width - more} in "
                "training. Make it as it was made for the fit."
            )

    @staticmethod
    def _auxiliary(cells: Cells, key: str) -> np.ndarray:
        values = read_matrix(cells.obsm, key, cells.obs.index)
        if values.shape[1] > _MOST_AUXILIARY:
            raise InputError(f"obsm[{key!r}] has {values.shape[1]:,} columns. Reduce it by PCA.")
        return values.astype(np.float32)

    @staticmethod
    def _coordinates(cells: Cells, key: str) -> np.ndarray:
        values = read_matrix(cells.obsm, key, cells.obs.index)
        if values.shape[1] not in (2, 3):
            raise InputError(
                f"obsm[{key!r}] has {values.shape[1]} columns, but coordinates have 2 or 3. "
                "Give any other matrix as --auxiliary-key."
            )
        return values
