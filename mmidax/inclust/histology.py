"""The smoothed colour of a Visium image at each spot."""

from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd

from mmidax.data.formats import reading
from mmidax.data.labels import read_column
from mmidax.data.names import examples
from mmidax.errors import InputError

_SIZES = ("fullres", "hires", "lowres")


def histology_colour(
    adata: Any,
    image: np.ndarray | None = None,
    *,
    spatial_key: str = "spatial",
    section_key: str | None = None,
    window: int = 50,
) -> np.ndarray:
    """[spots, 3] the mean colour of the `window` × `window` pixels around each spot.

    Args:
        adata: Spots whose `obsm[spatial_key]` holds x and y in full-resolution pixels.
        image: [height, width, 3] at full resolution. By default, the largest image in
            `uns["spatial"]` is used, as scanpy and squidpy store it, with the window scaled to it.
        section_key: The column that names each spot's entry of `uns["spatial"]`, if it has several.
    """
    points = read_matrix(adata.obsm, spatial_key, adata.obs.index)
    if image is not None:
        return window_mean(np.asarray(image), points[:, :2], window)
    return stored_colour(adata, adata.obs, points, section_key, window)


def stored_colour(
    source: Any, obs: pd.DataFrame, points: np.ndarray, section_key: str | None, window: int
) -> np.ndarray:
    """The same from the images of an AnnData, or of one or more h5ad files."""
    libraries = _libraries(source)
    if not libraries:
        raise InputError(
            'The input has no image in uns["spatial"]. Leave out --histology, or put '
            "mx.inclust.histology_colour(adata, image) in obsm and give that as --auxiliary-key."
        )
    names = np.full(len(obs), next(iter(libraries)), object)
    if len(libraries) > 1:
        names = np.array(read_column(obs, section_key).astype(str) if section_key else [""])
        if not set(names) <= set(libraries):
            raise InputError(
                f"The input has the images {examples(libraries)}. Give as --section-key the "
                "column that holds one of these names for each spot."
            )
    colour = np.empty((len(obs), 3), np.float32)
    for name in set(names):
        image, factor = _largest_image(libraries[name], name)
        spots = names == name
        colour[spots] = window_mean(image, points[spots, :2] * factor, window * factor)
    return colour


def read_matrix(obsm: Any, key: str, cells: pd.Index) -> np.ndarray:
    """An entry of `obsm` as finite numbers [cells, n]."""
    if key not in obsm:
        raise InputError(f"obsm has no {key!r}. Its entries are: {examples(obsm, 10) or 'none'}.")
    try:
        stored = obsm[key]
        values = np.asarray(stored.toarray() if hasattr(stored, "toarray") else stored, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"obsm[{key!r}] must hold numbers alone ({error}).") from None
    values = values.reshape(len(cells), -1)
    if not values.size:
        raise InputError(f"obsm[{key!r}] has no columns. Choose another entry.")
    if (bad := ~np.isfinite(values).all(1)).any():
        raise InputError(
            f"obsm[{key!r}] is NaN or infinite for {bad.sum():,} cell(s): {examples(cells[bad])}. "
            "Fill them in, or leave those cells out."
        )
    return values


def _libraries(source: Any) -> dict[str, Any]:
    if isinstance(source, list | tuple):
        return {name: entry for each in source for name, entry in _libraries(each).items()}
    if not isinstance(source, str | Path):
        entries = source.uns.get("spatial", {})
    elif (path := Path(source).expanduser()).is_file() and h5py.is_hdf5(path):
        with reading(str(path)), h5py.File(path) as file:
            entries = anndata.io.read_elem(file["uns/spatial"]) if "uns/spatial" in file else {}
    else:
        entries = {}
    return {str(k): v for k, v in entries.items() if hasattr(v, "get") and v.get("images")}


def _largest_image(library: Any, name: str) -> tuple[np.ndarray, float]:
    factors = {"tissue_fullres_scalef": 1.0, **library.get("scalefactors", {})}
    for size in _SIZES:
        if size in library["images"] and f"tissue_{size}_scalef" in factors:
            return np.asarray(library["images"][size]), float(factors[f"tissue_{size}_scalef"])
    raise InputError(
        f'uns["spatial"][{name!r}] has no hires or lowres image with its scale factor. '
        "Use mx.inclust.histology_colour(adata, image) and --auxiliary-key instead."
    )


def window_mean(image: np.ndarray, points: np.ndarray, window: float) -> np.ndarray:
    """[spots, 3] the mean of a square of pixels around each (x, y), cut off at the image's edge."""
    pixels = np.atleast_3d(image)[..., :3]
    height, width = pixels.shape[:2]
    outside = ((points < -0.5) | (points >= [width, height])).any(1)
    if outside.any():
        raise InputError(
            f"{outside.sum():,} spots lie outside the image of {width} × {height} pixels. "
            "Give the image that the coordinates refer to, with x first."
        )
    side = max(1, round(window))
    corners = np.rint(points).clip(0, [width - 1, height - 1]).astype(int) - side // 2
    squares = (pixels[max(y, 0) : y + side, max(x, 0) : x + side] for x, y in corners)
    means = np.array([square.mean((0, 1), dtype=float) for square in squares])
    full = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    return np.broadcast_to(means / full, (len(points), 3)).astype(np.float32)
