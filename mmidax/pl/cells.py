"""Plots with a point for each cell."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from mmidax.analysis.annotations import (
    Annotated,
    embedding_of,
    is_other_level,
    largest,
    members,
    programmes_of,
    states_by_type,
    types_of,
)
from mmidax.analysis.sampling import at_most, few_of_each
from mmidax.analysis.umap import embedding_map
from mmidax.pl import style
from mmidax.pl.style import INK, MOST_TYPES, legend, panel, plain, type_colours

CELLS_PER_TILE = 500
SPOTS_PER_MAP = 100_000


def embedding(
    adata: Annotated, *, key: str = "mmidax", seed: int = 0, ax: Axes | None = None
) -> Axes:
    """A UMAP of `X_mmidax`, coloured by type, with the larger types' names on their cells."""
    cells = embedding_map(adata, key=key, seed=seed).sample(frac=1, random_state=seed)
    n_types = len(cells["type"].cat.categories)
    ax = panel(ax, *((8, 6) if n_types <= 30 else (12, 10)), margin=0)
    ax.scatter(
        cells["x"],
        cells["y"],
        c=type_colours(n_types)[cells["type"].cat.codes],
        s=np.clip(40_000 / len(cells), 4, 30),
        linewidths=0,
        alpha=0.75,
        rasterized=True,
    )
    named = cells[cells["type"].isin(largest(types_of(adata, key), MOST_TYPES))]
    _name_types(ax, named, size=10 if n_types <= 30 else 7.5)
    ax.set_axis_off()
    return ax


def _name_types(ax: Axes, cells: pd.DataFrame, size: float) -> None:
    """Write each name on its cells, or near them if it would hide them or another name."""
    ax.autoscale_view()
    names = cells["type"].cat.categories
    colours = dict(zip(names, type_colours(len(names)), strict=True))
    taken = np.empty((0, 3))
    for name, points in cells.groupby("type", observed=True)[["x", "y"]]:
        on_page = ax.transData.transform(points) * 72 / ax.figure.dpi
        (x, y), label = np.median(on_page, axis=0), plain(name, 24)
        half_width = 0.31 * size * len(label) + 2
        in_column = taken[np.abs(taken[:, 0] - x) < taken[:, 2] + half_width, 1]
        shifts = 0.7 * size * np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6])
        if np.median(np.abs(on_page[:, 1] - y)) < size / 2:
            shifts = shifts[3:]
        shift = next((s for s in shifts if (np.abs(in_column - y - s) > 1.35 * size).all()), 0)
        taken = np.vstack([taken, [x, y + shift, half_width]])
        ax.annotate(
            label,
            tuple(points.median()),
            xytext=(0, shift),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=size,
            color=INK,
            bbox={"boxstyle": "round,pad=0.15", "fc": (1, 1, 1, 0.7), "ec": colours[name]},
        )


def spatial(
    adata: Annotated,
    *,
    key: str = "inclust",
    spatial_key: str = "spatial",
    cells: np.ndarray | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each cell in its place, coloured by type. `cells` is a mask, such as that of one section."""
    types, places = types_of(adata, key), embedding_of(adata, spatial_key)
    rows = np.flatnonzero((types.codes >= 0) & (True if cells is None else np.asarray(cells)))
    rows = at_most(rows, SPOTS_PER_MAP, np.random.default_rng(0))
    colours, ax = type_colours(len(types.categories)), panel(ax, 6, 6, margin=1.2)
    size = np.clip(110_000 / max(len(rows), 1), 1, 40)
    x, y = places[rows, :2].T
    ax.scatter(x, y, c=colours[types.codes[rows]], s=size, linewidths=0, rasterized=True)
    shown = types.categories.isin(largest(types, MOST_TYPES))
    legend(ax, [Patch(color=colour) for colour in colours[shown]], types.categories[shown])
    ax.set_aspect("equal")
    ax.yaxis.set_inverted(True)  # As in an image.
    ax.set_axis_off()
    return ax


def states(
    adata: Annotated,
    model: Any = None,
    *,
    key: str = "mmidax",
    modality: str | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """A tile for each larger type with its first two axes, named by their genes, on one scale.

    The genes come from `model`, which the cells of a run do not need.
    """
    values, groups = states_by_type(adata, key, modality)
    types = types_of(adata, key)
    names, shown = types.categories, largest(types, MOST_TYPES)
    colours = dict(zip(names, type_colours(len(names)), strict=True))
    rng = np.random.default_rng(seed)
    clouds = {
        name: _two_axes(values[at_most(rows, CELLS_PER_TILE, rng)], rng)
        for name, rows in groups.items()
        if name in shown
    }
    record = adata.uns.get(key, {})
    if model is not None:
        record = {"programmes": model.programme_table(only_supported=True)}
        modality = modality or next(iter(model.spaces))
    genes = None if is_other_level(adata, key) else programmes_of(record, modality)
    leading = {} if genes is None else _leading_genes(genes)
    reach = np.quantile(np.abs(np.concatenate(list(clouds.values()))), 0.998) or 1.0
    across = min(len(clouds), 5 if len(clouds) <= 20 else 10)
    down = -(-len(clouds) // across)
    side = min(12 / across, 2.0)
    ax = panel(ax, side * across, 1.2 * side * down, margin=0)
    # One axes for all tiles: a hundred separate axes take seconds to lay out.
    points = []
    for index, (name, cloud) in enumerate(clouds.items()):
        x, y = 1.1 * (index % across), -1.32 * (index // across)
        points.append((cloud / reach).clip(-1, 1) * 0.45 + [x, y])
        ax.add_artist(Rectangle((x - 0.47, y - 0.47), 0.94, 0.94, fc="#f4f6f8", zorder=0))
        ax.text(x - 0.47, y + 0.5, plain(name, int(side * 13)), fontsize=9 if side > 1.5 else 8)
        for axis, place in enumerate([(x, y - 0.54), (x - 0.54, y)][: values.shape[1]], 1):
            label = leading.get(
                (name, str(axis)), f"axis {axis}" + " (may be noise)" * (genes is not None)
            )
            where: dict[str, Any] = {"ha": "center", "va": "center", "rotation": 90 * (axis - 1)}
            ax.text(*place, plain(label, int(side * 15)), fontsize=7 if side > 1.5 else 6, **where)
    point_colours = np.repeat([colours[name] for name in clouds], list(map(len, points)), axis=0)
    xy = np.concatenate(points)
    ax.scatter(xy[:, 0], xy[:, 1], c=point_colours, s=3 * side, lw=0, alpha=0.7, rasterized=True)
    ax.set(xlim=(-0.6, 1.1 * across - 0.6), ylim=(0.65 - 1.32 * down, 0.65))
    ax.set_axis_off()
    return ax


def _two_axes(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A single axis is spread out to be seen."""
    jitter = values[:, 0].std() * rng.uniform(-0.3, 0.3, len(values))
    return np.column_stack([values - values.mean(axis=0), jitter])[:, :2]


def _leading_genes(genes: pd.DataFrame) -> dict[Any, str]:
    """By type and axis, the two genes that lead it, and the direction in which they rise."""
    labels = {}
    for axis, own in genes.groupby(["type", "axis"]):
        rises = own["loading"].to_numpy() > 0
        first, *second = own["feature"][rises == rises[0]].astype(str)[:2]
        names = ", ".join([first, *second]) if len(first) < 13 else first
        labels[axis] = f"{names} →" if rises[0] else f"← {names}"
    return labels


def pseudotime(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The cells of each type along `analysis.pseudotime`, the earliest type first."""
    cells, rng = table.dropna(), np.random.default_rng(0)
    order = cells.groupby("type", observed=True)["pseudotime"].median().sort_values().index
    groups = few_of_each(members(cells["type"].array), CELLS_PER_TILE)
    cells = cells.iloc[np.concatenate(list(groups.values()))]
    ax = style.rows(ax, order, 6, least=3)
    places = order.get_indexer(cells["type"]) + rng.uniform(-0.3, 0.3, len(cells))
    colours = type_colours(len(cells["type"].cat.categories))[cells["type"].cat.codes]
    ax.scatter(cells["pseudotime"], places, c=colours, s=5, lw=0, alpha=0.6, rasterized=True)
    ax.set(xlabel="Pseudotime", ylabel="Type")
    return ax
