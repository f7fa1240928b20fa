"""Plotly figures as plain dictionaries. Plotly reads tags in its texts, so names are escaped."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Figure = dict[str, Any]

BLUE, RED, GREY = "#2f6aa3", "#c2412d", "#9aa3ad"
MOST_NAMES = 100
_PIXELS_PER_NAME = 18


def numbers(values: ArrayLike) -> list[Any]:
    """Four significant digits for JSON, with None for what is missing."""
    values = np.asarray(values, dtype=float)
    finite = np.isfinite(values)
    magnitude = np.log10(np.abs(values), where=finite & (values != 0), out=np.zeros_like(values))
    scale = 10.0 ** (3 - np.floor(magnitude)).clip(0, 300)
    return np.where(finite, np.round(values * scale) / scale, np.array(None)).tolist()


def texts(names: Iterable[object]) -> list[str]:
    return [escape(str(name), quote=False) for name in names]


def _axis(title: str, names: Iterable[object] | None = None, **options: Any) -> dict[str, Any]:
    """An axis of numbers, or with `names` at 0, 1, 2, ... if they can be read."""
    axis = {"title": {"text": texts([title])[0]}, "automargin": True, "zeroline": False}
    if names is not None:
        shown = [
            name if len(name) <= 32 else f"{name[:16]}…{name[-15:]}" for name in map(str, names)
        ]
        ticks = texts(shown) if len(shown) <= MOST_NAMES else []
        axis |= {"tickvals": list(range(len(ticks))), "ticktext": ticks, "showgrid": False}
        axis |= {"range": [-0.7, len(shown) - 0.3], "tickfont": {"size": 11}}
    return axis | options


def _rows(title: str, names: pd.Index) -> dict[str, Any]:
    return _axis(title, names, range=[len(names) - 0.3, -0.7])


def _room(n_names: int, least: int = 340) -> int:
    return max(least, 170 + _PIXELS_PER_NAME * min(n_names, MOST_NAMES))


def _points(x: ArrayLike, y: ArrayLike, hover: Iterable[object], **options: Any) -> dict[str, Any]:
    trace = {"x": numbers(x), "y": numbers(y), "text": texts(hover), "hoverinfo": "text"}
    return trace | {"mode": "markers", "cliponaxis": False} | options


def lines(x: ArrayLike, curves: Mapping[str, ArrayLike], x_title: str, y_title: str) -> Figure:
    data = [{"x": numbers(x), "y": numbers(y), "name": name} for name, y in curves.items()]
    return {"data": data, "layout": {"xaxis": _axis(x_title), "yaxis": _axis(y_title)}}


def dots(
    groups: Iterable[object], series: Mapping[str, ArrayLike], title: str, **axis: Any
) -> Figure:
    """A column for each group, with a dot for each of its values in each series."""
    groups = np.array(list(map(str, groups)), dtype=object)
    places, names = pd.factorize(groups)
    data = []
    for name, values in series.items():
        hover = [f"{g}: {v:.3g}" for g, v in zip(groups, np.asarray(values, float), strict=True)]
        data.append(_points(places, values, hover, name=texts([name])[0], marker={"size": 8}))
    layout = {"xaxis": _axis("", names, showgrid=True), "yaxis": _axis(title, **axis)}
    return {"data": data, "layout": layout | {"width": _room(2 * len(names), 560) + 120}}


def stacked_bars(shares: pd.DataFrame) -> Figure:
    """A bar for each row, cut into its columns."""
    data = [
        {"type": "bar", "y": numbers(column), "name": name, "hovertemplate": "%{y:.1%}"}
        for name, (_, column) in zip(texts(shares), shares.items(), strict=True)
    ]
    axes = {"xaxis": _axis("Type", shares.index), "yaxis": _axis("Cells", tickformat=".0%")}
    width = _room(2 * len(shares), 560) + 120
    return {"data": data, "layout": axes | {"barmode": "stack", "width": width}}


def heat_map(matrix: pd.DataFrame, x_title: str, y_title: str) -> Figure:
    """Values from 0 to 1."""
    rows, columns = texts(matrix.index), texts(matrix.columns)
    trace = {"type": "heatmap", "z": numbers(matrix), "zmin": 0, "zmax": 1}
    trace["text"] = [[f"{row} × {column}" for column in columns] for row in rows]
    trace["hovertemplate"] = "%{text}: %{z:.2f}<extra></extra>"
    trace |= {"colorscale": [[0, "#f7fafd"], [1, "#123f6d"]], "colorbar": {"thickness": 12}}
    layout = {"xaxis": _axis(x_title, matrix.columns), "yaxis": _rows(y_title, matrix.index)}
    size = {"height": _room(len(rows)), "width": _room(len(columns)) + 180}
    return {"data": [trace], "layout": layout | size}


def dot_plot(dots: pd.DataFrame, types: pd.Index, features: pd.Index) -> Figure:
    """From `analysis.markers.dot_table`."""
    hover = [
        f"{row.feature} in {row.type}: mean {row.mean:.2f}"
        + (f", seen in {row.share:.0%}" if np.isfinite(row.share) else "")
        for row in dots.itertuples()
    ]
    marker = {
        "size": numbers((12 if len(features) > 60 else 16) * np.sqrt(dots["share"].fillna(1))),
        "color": numbers(dots["level"]),
        "colorscale": [[0, "#fbe5dc"], [1, "#9c1c12"]],
        "opacity": 1,
        "line": {"width": 0},
    }
    places = features.get_indexer(dots["feature"]), types.get_indexer(dots["type"])
    layout = {"xaxis": _axis("", features, tickangle=-90), "yaxis": _rows("Type", types)}
    size = {"height": _room(len(types), 260), "width": _room(len(features)) + 100}
    return {"data": [_points(*places, hover, marker=marker)], "layout": layout | size}


def volcano(genes: pd.DataFrame) -> Figure:
    """From `analysis.pseudobulk.volcano_points`."""
    x, y, found = genes["x"], genes["y"], genes["found"]
    hover = genes["feature"].astype(str) + genes["q_value"].map(", q = {:.2g}".format)
    groups = {"No finding": (~found, GREY), "Higher": (found & (x > 0), RED)}
    groups["Lower"] = found & (x < 0), BLUE
    data = [
        _points(x[rows], y[rows], hover[rows], name=name, marker={"color": colour, "size": 6})
        for name, (rows, colour) in groups.items()
    ]
    first = genes["named"]
    names = {"mode": "text", "textposition": "top center", "showlegend": False, "hoverinfo": "skip"}
    data.append(_points(x[first], y[first], genes["feature"][first], **names))
    layout = {"xaxis": _axis("log2 fold change"), "yaxis": _axis("−log10 p")}
    return {"data": data, "layout": layout | {"height": 480, "width": 820}}
