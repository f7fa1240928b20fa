"""Writing a model's results into cells in memory."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from anndata import AnnData

from mmidax.errors import InputError


def annotate(
    adata: Any, predict: Callable[..., AnnData], fields: Iterable[str], key: str, **options: Any
) -> None:
    """Copy from a prediction its `obsm`, its record, and the `fields` of `obs` under `key`."""
    if isinstance(adata, str | Path | list):
        raise InputError("annotate changes cells in memory. For a file, use model.predict.")
    result = predict(adata, key_added=key, **options)
    for name in (f"{key}_{field}" for field in fields):
        adata.obs[name] = result.obs[name].array
    for name, values in result.obsm.items():
        adata.obsm[name] = values
    adata.uns[key] = result.uns[key]
    adata.uns.pop(f"{key}_type_colors", None)  # They belong to the types replaced.
