"""Plots of genes and other features: markers, and what the state does to them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mmidax.analysis.markers import dot_table
from mmidax.errors import InputError
from mmidax.pl import style
from mmidax.pl.style import BLUE, GREY, INK, RED

_MEASURES = {"depth": "sequencing depth", "cell_cycle": "cell cycle"}


def markers(
    profiles: pd.DataFrame,
    *,
    order: Sequence[str] | None = None,
    modality: str | None = None,
    max_features: int = 120,
    ax: Axes | None = None,
) -> Axes:
    """A dot plot of `analysis.marker_profiles`: colour is the mean, area the share expressing."""
    if profiles.empty:
        raise InputError("There are no markers to plot. Markers need two types or more.")
    modality = modality or profiles["modality"].iloc[0]
    table, types, features = dot_table(profiles, order, modality, max_features)
    width, height = style.extent(len(features)), style.extent(len(types), least=2.4)
    ax = style.panel(ax, width, height)
    area = min(0.9 * 72 * min(width / len(features), height / len(types)), 15) ** 2
    dots = ax.scatter(
        features.get_indexer(table["feature"]),
        types.get_indexer(table["type"]),
        s=area * table["share"].fillna(1),
        c=table["level"],
        cmap="Reds",
        vmin=0,
        vmax=1,
        linewidths=0,
        rasterized=len(table) > 1_000,
    )
    style.name_ticks(ax.xaxis, features)
    style.name_ticks(ax.yaxis, types)
    ax.set(xlim=(-0.7, len(features) - 0.3), ylim=(len(types) - 0.3, -0.7), ylabel="Type")
    style.colour_bar(ax, dots, "Relative mean")
    if table["share"].notna().any():
        keys = [Line2D([], [], ls="", marker="o", ms=(area * s) ** 0.5, c=GREY) for s in (0.25, 1)]
        style.legend(ax, keys, ["25%", "100%"], "Seen in")
    return ax


def programmes(
    table: pd.DataFrame,
    *,
    type_name: str | None = None,
    modality: str | None = None,
    n_features: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """Which types run each programme of `model.programmes`, or the genes of one type's."""
    table = table[table["modality"] == (modality or table["modality"].iloc[0])]
    table = style.first_types(table) if type_name is None else style.rows_of(table, type_name)
    if (table := table[table["supported"]].astype({"programme": str, "feature": str})).empty:
        raise InputError("No axis of this state is supported, so it has no programme to plot.")
    if type_name is None:
        strength = table.assign(size=table["loading"] ** 2).pivot_table(
            "size", "programme", "type", aggfunc="sum", fill_value=0, observed=True
        )
        shown = (strength > 0).sum(axis=1).sort_values(ascending=False, kind="stable").index[:40]
        matrix = strength.loc[shown] ** 0.5
        return _by_type(ax, matrix, "Strength")
    features = table.groupby("axis").head(n_features)["feature"].unique()
    matrix = table.pivot_table("loading", ["axis", "programme"], "feature", fill_value=0)[features]
    matrix.index = pd.Index([f"{axis}: {name}" for axis, name in matrix.index])
    ax = style.panel(ax, style.extent(len(features)), 0.3 * len(matrix))
    style.heat_map(ax, matrix, "Loading", matrix.abs().max(axis=None), signed=True)
    ax.set_title(style.plain(type_name))
    return ax


def traversal(
    table: pd.DataFrame,
    *,
    type_name: str | None = None,
    n_features: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """The features of `analysis.traversal` that vary most, in every type or in one."""
    if type_name is not None:
        top = style.rows_of(table, type_name).nlargest(n_features, "variation")
        ax = style.panel(ax, style.extent(len(top)), 2.8)
        ax.bar(range(len(top)), top["change"], color=np.where(top["change"] > 0, RED, BLUE))
        style.name_ticks(ax.xaxis, top["feature"])
        ax.set(ylabel="Change along the state (sd)", title=style.plain(type_name))
        return ax
    # Every type's first feature comes before any type's second.
    table = style.first_types(table)
    ranked = table.sort_values("variation", ascending=False)
    rank = ranked.groupby("type", observed=True).cumcount()
    features = ranked["feature"].iloc[np.argsort(rank, kind="stable")].unique()[:n_features]
    matrix = table[table["feature"].isin(features)].pivot_table(
        "variation", "feature", "type", aggfunc="max", observed=True
    )
    return _by_type(ax, matrix.loc[features], "Size of the change (sd)")


def _by_type(ax: Axes | None, matrix: pd.DataFrame, label: str) -> Axes:
    ax = style.panel(ax, style.extent(matrix.shape[1], least=2), max(0.2 * len(matrix), 1))
    ax.set_xlabel("Type")
    return style.heat_map(ax, matrix, label, matrix.max(axis=None) or 1.0)


def gene_set_variation(table: pd.DataFrame, *, n_sets: int = 25, ax: Axes | None = None) -> Axes:
    """The most variable sets of `analysis.gene_set_variation`, with a dot for each type."""
    middle = table.groupby("gene_set")["median"].median().nlargest(n_sets)
    shown = table[table["gene_set"].isin(middle.index)]
    ax = style.rows(ax, middle.index, 6)
    rows = middle.index.get_indexer(shown["gene_set"])
    keys = [
        ax.scatter(shown["median"], rows, s=18, c=BLUE, alpha=0.45, lw=0),
        ax.scatter(middle, range(len(middle)), marker="|", s=200, c=INK),
        ax.axvline(table["background"].median(), c=GREY, ls="--"),
    ]
    style.legend(ax, keys, ["One type", "Median over types", "All genes"])
    ax.set(xlim=(0, None), xlabel="Median change (sd)")
    return ax


def decode(table: pd.DataFrame, *, n_features: int = 8, ax: Axes | None = None) -> Axes:
    """The features of `analysis.decode` that change most, against the position."""
    curves = table.pivot_table("expression", "position", "feature")
    features = (curves.max() - curves.min()).nlargest(n_features).index
    ax = style.panel(ax, 5, 3.2)
    lines = [ax.plot(curves.index, curves[name], ".-")[0] for name in features]
    style.legend(ax, lines, features)
    ax.set(xlabel="State", ylabel="Predicted expression", title=style.plain(table["type"].iloc[0]))
    return ax


def quality(table: pd.DataFrame, *, axis: int | str = "main", ax: Axes | None = None) -> Axes:
    """How far one axis of each type's state follows each measure of `analysis.quality`."""
    rows = style.first_types(table[table["axis"] == str(axis)]).set_index("type")
    matrix = rows.drop(columns=["axis", "n_cells"]).dropna(axis=1, how="all").T
    if matrix.empty:
        raise InputError(f"The table has no figures for the axis {axis!r}.")
    ax = style.panel(ax, style.extent(matrix.shape[1]), 2)
    ax.set_xlabel("Type")
    return style.heat_map(ax, matrix.rename(_MEASURES), "Correlation", signed=True)
