"""Plotly figures as plain dictionaries. Plotly reads tags in its texts, so names are escaped."""

from collections.abc import Collection, Iterable, Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Figure = dict[str, Any]

BLUE, RED, GREY = "#2f6aa3", "#c2412d", "#9aa3ad"
MOST_NAMES = 100
_SIDES = (-0.18, BLUE), (0.18, RED)
_LOW_TO_HIGH = [[0, BLUE], [0.5, "#e4e4e4"], [1, RED]]
_NONE_TO_MUCH = [[0, "#fbe5dc"], [1, "#9c1c12"]]


def numbers(values: ArrayLike) -> list[Any]:
    """Four significant digits for JSON, with None for what is missing."""
    values = np.asarray(values, dtype=float)
    finite = np.isfinite(values)
    magnitude = np.log10(np.abs(values), where=finite & (values != 0), out=np.zeros_like(values))
    scale = 10.0 ** (3 - np.floor(magnitude)).clip(0, 300)
    return np.where(finite, np.round(values * scale) / scale, np.array(None)).tolist()


def texts(names: Iterable[object]) -> list[str]:
    return [escape(str(name), quote=False) for name in names]


def _shortened(names: Iterable[object]) -> list[str]:
    return [name if len(name) <= 40 else f"{name[:22]}…{name[-17:]}" for name in map(str, names)]


def _axis(title: str, names: Iterable[object] | None = None, **options: Any) -> dict[str, Any]:
    """An axis of numbers, or with `names` at 0, 1, 2, ... if they can be read."""
    heading = {"text": texts([title])[0], "standoff": 12}
    axis = {"title": heading, "automargin": True, "zeroline": False}
    if names is not None:
        shown = _shortened(names)
        ticks = texts(shown) if len(shown) <= MOST_NAMES else []
        axis |= {"tickvals": list(range(len(ticks))), "ticktext": ticks, "showgrid": False}
        axis |= {"range": [-0.7, len(shown) - 0.3], "tickfont": {"size": 11}}
    return axis | options


def _rows(title: str, names: pd.Index) -> dict[str, Any]:
    return _axis(title, names, range=[len(names) - 0.3, -0.7])


def _size(columns: Collection[Any], rows: Collection[Any] = (), step: int = 18) -> dict[str, int]:
    """Room for each name's place, and beyond that for the longest name itself."""
    across, down = (min(len(names), MOST_NAMES) for names in (columns, rows))
    below, beside = (7 * max(map(len, _shortened(names)), default=0) for names in (columns, rows))
    return {
        "width": max(step * across, 360) + beside + 220,
        "height": (20 * down or 240) + below + 110,
    }


def _points(x: ArrayLike, y: ArrayLike, hover: Iterable[object], **options: Any) -> dict[str, Any]:
    trace = {"x": numbers(x), "y": numbers(y), "text": texts(hover), "hoverinfo": "text"}
    return trace | {"mode": "markers", "cliponaxis": False} | options


def lines(
    x: ArrayLike, curves: Mapping[str, ArrayLike], x_title: str, y_title: str, **axis: Any
) -> Figure:
    data = [{"x": numbers(x), "y": numbers(y), "name": name} for name, y in curves.items()]
    return {"data": data, "layout": {"xaxis": _axis(x_title), "yaxis": _axis(y_title, **axis)}}


def dots(
    labels: ArrayLike, series: Mapping[str, ArrayLike], title: str, groups: Any = None, **axis: Any
) -> Figure:
    """A dot for each label in each series, in a column of its own or in that of its group."""
    labels = np.asarray(labels, str)
    places, names = pd.factorize(labels if groups is None else groups)
    data = []
    for name, values in series.items():
        form, values = axis.get("tickformat", ".3g"), np.asarray(values, float)
        hover = [f"{label}: {value:{form}}" for label, value in zip(labels, values, strict=True)]
        data.append(_points(places, values, hover, name=texts([name])[0], marker={"size": 8}))
    layout = {"xaxis": _axis("", names, showgrid=True), "yaxis": _axis(title, **axis)}
    return {"data": data, "layout": layout | _size(names, step=36)}


def sample_dots(sides: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """Each side has shares [types, samples]. Its dots stand beside the other's, with their mean."""
    data = []
    for (name, shares), (offset, colour) in zip(sides.items(), _SIDES, strict=True):
        places, means = np.arange(len(shares)) + offset, shares.mean(axis=1)
        hover = [f"{label} in {sample}: {x:.1%}" for (label, sample), x in shares.stack().items()]
        dot = {"name": texts([name])[0], "marker": {"color": colour, "opacity": 0.6, "size": 7}}
        data.append(_points(places.repeat(shares.shape[1]), np.ravel(shares), hover, **dot))
        bar = {"symbol": "line-ew", "size": 14, "line": {"color": colour, "width": 2}}
        hover = [f"{label}, mean of {name}: {x:.1%}" for label, x in means.items()]
        data.append(_points(places, means, hover, marker=bar, showlegend=False))
    y = _axis(title, tickformat=".1%", rangemode="tozero")
    layout = {"xaxis": _axis("Type", shares.index), "yaxis": y}
    return {"data": data, "layout": layout | _size(shares.index, step=50)}


def stacked_bars(shares: pd.DataFrame) -> Figure:
    """A bar for each row, cut into its columns."""
    data = [
        {"type": "bar", "y": numbers(column), "name": name, "hovertemplate": "%{y:.1%}"}
        for name, (_, column) in zip(texts(shares), shares.items(), strict=True)
    ]
    axes = {"xaxis": _axis("Type", shares.index), "yaxis": _axis("Share", tickformat=".0%")}
    return {"data": data, "layout": axes | {"barmode": "stack"} | _size(shares.index, step=36)}


def heat_map(matrix: pd.DataFrame, n_cells: pd.Series) -> Figure:
    """From `analysis.reference.information_matrix`, with the cells of each label and type."""
    hover = [texts(f"{y} × {x}: {n_cells[y, x]:,} cells" for x in matrix) for y in matrix.index]
    trace = {"type": "heatmap", "z": numbers(matrix), "zmin": 0, "zmax": 1, "text": hover}
    trace["hovertemplate"] = "%{text}<br>Mutual information: %{z:.2f}<extra></extra>"
    bar = {"thickness": 12, "title": {"text": "Mutual information", "side": "right"}}
    trace |= {"colorscale": [[0, "#f7fafd"], [1, "#123f6d"]], "colorbar": bar}
    layout = {"xaxis": _axis("Type", matrix), "yaxis": _rows("Reference label", matrix.index)}
    return {"data": [trace], "layout": layout | _size(matrix.columns, matrix.index)}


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
        "colorscale": _NONE_TO_MUCH if dots["share"].notna().any() else _LOW_TO_HIGH,
        "opacity": 1,
        "line": {"width": 0},
    }
    places = features.get_indexer(dots["feature"]), types.get_indexer(dots["type"])
    layout = {"xaxis": _axis("", features, tickangle=-90), "yaxis": _rows("Type", types)}
    trace = _points(*places, hover, marker=marker)
    return {"data": [trace], "layout": layout | _size(features, types)}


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
