"""The pieces that a page is made of. They hold plain text, which the template escapes."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Picture:
    title: str
    uri: str
    caption: str


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    numeric: list[bool]
    rows: list[tuple[str, ...]]
    caption: str


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Picture | Table] = field(default_factory=list)
    text: str = ""


def picture(title: str, drawn: Axes | Figure, caption: str) -> Picture:
    """A plot as an inlined SVG image, whose labels stay sharp when a reader zooms in."""
    figure: Any = drawn.figure
    # A figure with no layout to solve can be measured without the cost of drawing it twice.
    bounds = "tight" if figure.get_layout_engine() else figure.get_tightbbox().padded(0.15)
    svg = io.BytesIO()
    figure.savefig(
        svg, format="svg", dpi=130, bbox_inches=bounds, metadata={"Date": None, "Creator": None}
    )
    plt.close(figure)
    return Picture(
        title, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", caption
    )


def table(title: str, columns: dict[str, tuple[pd.Series, str]], caption: str) -> Table:
    """`columns` maps each heading to its values and their format, which is "" for text."""
    cells = [[written(value, form) for value in values] for values, form in columns.values()]
    numeric = [bool(form) for _, form in columns.values()]
    return Table(title, list(columns), numeric, list(zip(*cells, strict=True)), caption)


def written(value: Any, form: str) -> str:
    return "–" if pd.isna(value) or value == "" else format(value, form)


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def first_names(frame: pd.DataFrame, types: pd.Series, n: int) -> pd.Series:
    """The first `n` features of each type in `frame`, as one text a type."""
    top = frame.groupby("type", observed=True).head(n).astype({"type": str, "feature": str})
    return types.astype(str).map(top.groupby("type")["feature"].agg(", ".join))
