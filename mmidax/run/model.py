"""What the fitted models of both methods share: their tables, annotating and saving."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax.data.cells import CHECKSUM, N_GENES, Cells
from mmidax.data.labels import read_labels
from mmidax.errors import InputError, local_path
from mmidax.run.saved import read_model, write_model

Saved = tuple[dict[str, Any], dict[str, Any]]
"""Plain values, and nested dicts of arrays."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedModel(ABC):
    """A fitted model of either method, for AnnData."""

    KIND: ClassVar[str]
    """The method's name in a saved model."""
    KEY: ClassVar[str]
    """The usual prefix of its results in `obs`, `obsm` and `uns`."""
    COLUMNS: ClassVar[tuple[str, ...]]
    """What follows that prefix in `obs`."""

    results: dict[str, Any]
    """The "summary", the "types" and other tables of the fit, as they appear in `uns`."""
    labelled_cells: np.ndarray
    """`label_hashes` of the training cells that had a label."""

    @property
    def types(self) -> pd.DataFrame:
        """A row for each type, by falling size, with what is known of it."""
        return self.results["types"].copy()

    @property
    def type_names(self) -> list[str]:
        return list(self.results["types"]["type"])

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self.results["summary"])

    @abstractmethod
    def predict(self, data: Any, *, key_added: str = ..., **reading: Any) -> AnnData:
        """Every cell's `obs` with its type and embedding, and no expression matrix."""

    @abstractmethod
    def read(self, data: Any, **reading: Any) -> Cells:
        """Read `data` as `predict` would. Other methods take the result, and read nothing again."""

    def annotate(self, adata: Any, *, key_added: str | None = None, **options: Any) -> None:
        """Write the keys of `predict` into an AnnData or MuData, with the same options."""
        if not hasattr(adata, "uns"):
            raise InputError("annotate changes cells in memory. For a file, use model.predict.")
        key = self.KEY if key_added is None else key_added
        result = self.predict(adata, key_added=key, **options)
        for name in (*(f"{key}_{column}" for column in self.COLUMNS), CHECKSUM, N_GENES):
            adata.obs[name] = result.obs[name].array
        if (branch := f"{key}_branch") in result.obs:
            adata.obs[branch] = result.obs[branch].array
        elif branch in adata.obs:
            del adata.obs[branch]
        for name, values in result.obsm.items():
            adata.obsm[name] = values
        adata.uns[key] = result.uns[key]
        adata.uns.pop(f"{key}_type_colors", None)  # They belong to the types replaced.

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model as JSON and arrays, for `mmidax.load`."""
        (description, arrays), results = self._to_saved(), self.results.items()
        description["summary"] = self.summary
        description["tables"] = {
            name: table.to_dict("list")
            for name, table in results
            if isinstance(table, pd.DataFrame)
        }
        arrays["findings"] = {name: x for name, x in results if isinstance(x, np.ndarray)}
        write_model(local_path(folder), self.KIND, description, arrays, overwrite)

    @classmethod
    def load(cls, folder: str | Path, **parts: Any) -> Self:
        """Open a saved model of this method, or the model of a run folder."""
        description, arrays = read_model(folder, cls.KIND)
        tables = {name: pd.DataFrame(table) for name, table in description["tables"].items()}
        results = {"summary": description["summary"], **tables, **arrays.get("findings", {})}
        return cls._from_saved(description, arrays, results, **parts)

    @abstractmethod
    def _to_saved(self) -> Saved:
        """Everything but `results`."""

    @classmethod
    @abstractmethod
    def _from_saved(
        cls, description: dict[str, Any], arrays: dict[str, Any], results: dict[str, Any]
    ) -> Self: ...

    @property
    def _fitted_names(self) -> list[str]:
        return self.type_names

    def _kept_labels(self, obs: pd.DataFrame, key: str | None) -> np.ndarray:
        """[cells] the place in `_fitted_names` of a training cell's label, and -1 for others."""
        none = np.full(len(obs), -1, np.int32)
        if key is None or key not in obs or obs[key].isna().all():
            return none
        codes, names = read_labels(obs, key)
        hashes, known = label_hashes(obs.index, codes, names), np.zeros(len(obs), bool)
        known[codes >= 0] = np.isin(hashes, self.labelled_cells)
        # Some or all of the training cells, and not others that happen to share their names.
        if not (known[codes >= 0].all() or np.isin(self.labelled_cells, hashes).all()):
            return none
        places = np.append(pd.Index(self._fitted_names).get_indexer(names), -1)
        return np.where(known, places[codes], -1).astype(np.int32)


def label_hashes(cell_names: pd.Index, codes: np.ndarray, names: list[str]) -> np.ndarray:
    """[labelled cells] a number for each one's name together with its label."""
    cells, labels = np.array(cell_names, object), np.array([*names, ""], object)[codes]
    pairs = pd.DataFrame({"cell": cells[codes >= 0], "label": labels[codes >= 0]})
    return pd.util.hash_pandas_object(pairs, index=False).to_numpy()


def name_types(categories: Iterable[int], label_names: list[str]) -> list[str]:
    """A given label keeps its name. Other types are numbered in order, which is by size."""
    prefix = "new_" if label_names else ""
    free = (name for i in count() if (name := f"{prefix}{i}") not in label_names)
    return [label_names[k] if k < len(label_names) else next(free) for k in categories]
