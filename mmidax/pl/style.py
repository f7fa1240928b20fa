"""What every plot shares: safe labels, colours and sizes."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import hsv_to_rgb, to_rgb

from mmidax.analysis.annotations import largest
from mmidax.errors import InputError

BLUE, RED, GREY, INK = "#2f6aa3", "#c2412d", "#9aa3ad", "#1f2933"
MAX_WIDTH = 13.0
MOST_TYPES = 100
MOST_TICKS = 150


def plain(name: object, limit: int = 32) -> str:
    """A user's name as a label that Matplotlib draws as it is, never as mathematics."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    if len(text) > limit:
        # Cut the middle: related names tend to differ at their ends.
        text = f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"
    return text.replace("$", r"\$")


def first_labels(types: pd.Categorical) -> pd.Categorical:
    """Only as many types as a plot with a place for each can show: the largest."""
    return types.set_categories(largest(types, MOST_TYPES))


def first_types(table: pd.DataFrame) -> pd.DataFrame:
    """Likewise for a table, whose first types are the largest if a model numbered them."""
    return table[table["type"].isin(table["type"].unique()[:MOST_TYPES])]


def rows_of(table: pd.DataFrame, type_name: str) -> pd.DataFrame:
    if (own := table[table["type"] == type_name]).empty:
        raise InputError(f"The table has no type {type_name!r}. Choose from its `type` column.")
    return own


def type_colours(n: int) -> np.ndarray:
    """RGB rows [n, 3]. Beyond the report's twenty, hues step by the golden angle."""
    shades = colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3]
    shades[17] = to_rgb("#393b79")  # A light grey would look like a missing value.
    index = np.arange(20, n)
    rest = index * 0.381966 % 1, np.take([0.8, 0.5, 0.9], index % 3), 0.85 - 0.14 * (index % 3)
    return np.vstack([shades, hsv_to_rgb(np.column_stack(rest))])[:n]


def extent(n: int, least: float = 3.0) -> float:
    """Inches for an axis with `n` named places."""
    return float(np.clip(0.28 * n, least, MAX_WIDTH))


def panel(ax: Axes | None, width: float, height: float, margin: float = 2.2) -> Axes:
    """The caller's axes, or new ones of about this size in inches, with a margin for labels."""
    if ax is None:
        _, ax = plt.subplots(figsize=(width + 1.5 * margin, height + margin), layout="constrained")
    return tidy(ax)


def columns(ax: Axes | None, names: Collection, height: float, label: str = "Type") -> Axes:
    """A panel with a place for each name along its foot."""
    ax = panel(ax, extent(2 * len(names)), height)
    name_ticks(ax.xaxis, names)
    ax.set(xlim=(-0.8, len(names) - 0.2), xlabel=label)
    return ax


def rows(ax: Axes | None, names: Collection, width: float, least: float = 1.2) -> Axes:
    """A panel with a place for each name down its side."""
    ax = panel(ax, width, extent(len(names), least))
    name_ticks(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax


def tidy(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=9)
    return ax


def name_ticks(axis: Axis, names: Iterable[object]) -> None:
    """Put one name at each of 0, 1, 2, ..., or at every few if there are too many to read."""
    labels = [plain(name) for name in names]
    step = -(-len(labels) // MOST_TICKS) or 1
    places, labels = range(0, len(labels), step), labels[::step]
    crowded = sum(map(len, labels)) > 30 and max(map(len, labels)) > 2
    upright = axis.axis_name == "x" and (crowded or len(labels) > 50)  # type: ignore[attr-defined]
    size = np.clip(0.8 * 72 * MAX_WIDTH / max(len(labels), 1), 3, 9)
    axis.set_ticks(places, labels)
    axis.set_tick_params(labelsize=size, labelrotation=90 * upright, length=2, pad=2)


def legend(ax: Axes, handles: Sequence, names: Iterable[object], title: str | None = None) -> None:
    """A legend beside the axes. Texts are set afterwards, as Matplotlib hides names with a "_"."""
    box = ax.legend(
        handles,
        [" "] * len(handles),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        ncols=-(-len(handles) // 30),
        fontsize=9,
        title_fontsize=9,
    )
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(plain(name, 44))


def colour_bar(ax: Axes, colours: ScalarMappable, label: str) -> None:
    """A small bar of fixed size at the lower right, which takes no room from the axes."""
    width, height = np.asarray(ax.bbox.size) / ax.figure.dpi
    inset = ax.inset_axes((1 + 0.2 / width, 0, 0.12 / width, min(1.3 / height, 0.45)))
    bar = ax.figure.colorbar(colours, cax=inset)
    bar.set_label(label, fontsize=9)
    inset.tick_params(labelsize=8)


def heat_map(
    ax: Axes, matrix: pd.DataFrame, label: str, top: float = 1, signed: bool = False
) -> Axes:
    """Values from 0 to `top`, or from -`top` if they are `signed`, under the matrix's names."""
    colours, low = ("RdBu_r", -top) if signed else ("Blues", 0)
    ax.set_facecolor(GREY)  # What is not known must not look like zero.
    image = ax.imshow(matrix, colours, vmin=low, vmax=top, aspect="auto", interpolation="none")
    name_ticks(ax.xaxis, matrix.columns)
    name_ticks(ax.yaxis, matrix.index)
    ax.spines[:].set(visible=True, color=GREY)
    colour_bar(ax, image, label)
    return ax
