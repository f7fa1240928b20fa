"""Plots of what differs between conditions, or along a progression."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from mmidax.analysis.annotations import FALSE_DISCOVERY_RATE
from mmidax.analysis.pseudobulk import volcano_points
from mmidax.errors import InputError
from mmidax.pl import style
from mmidax.pl.style import BLUE, GREY, RED


def differential_expression(
    table: pd.DataFrame,
    type_name: str | None = None,
    *,
    condition: str | None = None,
    n_names: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """A volcano plot of `analysis.differential_expression` in one type, by default the first."""
    table = _of_condition(table, condition)
    genes = style.rows_of(table, table["type"].iloc[0] if type_name is None else type_name)
    if genes["p_value"].isna().all():
        raise InputError(
            f"A volcano plot needs p-values, which these genes lack ({genes['note'].iloc[0]})."
        )
    genes, ax = volcano_points(genes, n_names), style.panel(ax, 4.5, 3.6)
    colours = np.where(genes["found"], np.where(genes["x"] > 0, RED, BLUE), GREY).tolist()
    ax.scatter(genes["x"], genes["y"], c=colours, s=10, lw=0, rasterized=True)
    place: dict[str, Any] = {"xytext": (0, 3), "textcoords": "offset points", "ha": "center"}
    for gene in genes[genes["named"]].itertuples():
        ax.annotate(style.plain(gene.feature), (gene.x, gene.y), fontsize=8, **place)
    title = "{type}: {condition} against {reference}".format(**genes.iloc[0])
    ax.set(xlabel="log2 fold change", ylabel="−log10 p", title=style.plain(title, 60))
    return ax


def differential_abundance(
    table: pd.DataFrame, *, condition: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each type's two shares from `analysis.differential_abundance`. Findings are red."""
    table = _of_condition(table, condition)
    names = list(table[["reference", "condition"]].iloc[0])
    return _shares(table, table["share_reference"], table["share"], names, ax)


def state_shift(
    table: pd.DataFrame, *, condition: str | None = None, ax: Axes | None = None
) -> Axes:
    """How far each type's state moves, from `analysis.state_shift`. Findings are red."""
    table = _of_condition(table, condition)
    ax = style.columns(ax, table["type"], 2.8)
    colours = np.where(table["q_value"] < FALSE_DISCOVERY_RATE, RED, GREY).tolist()
    ax.bar(range(len(table)), table["shift"].abs(), color=colours)
    style.legend(ax, [Patch(color=RED)], [f"q < {FALSE_DISCOVERY_RATE}"])
    ax.set(ylabel="Size of the state's shift (sd)")
    return ax


def _of_condition(table: pd.DataFrame, condition: str | None) -> pd.DataFrame:
    names = list(table["condition"].unique())
    if condition not in names and (condition is not None or len(names) > 1):
        raise InputError(f"Give `condition` one of {names}.")
    return table[table["condition"] == (condition or names[0])]


def abundance(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each type's early and late share from `analysis.abundance`. Findings are red."""
    names = [f"Early: {table['early'].iloc[0]}", f"Late: {table['late'].iloc[0]}"]
    return _shares(table, table["share_early"], table["share_late"], names, ax)


def _shares(
    table: pd.DataFrame, before: pd.Series, after: pd.Series, names: list[str], ax: Axes | None
) -> Axes:
    ax = style.columns(ax, table["type"], 3)
    places = np.arange(len(table))
    colours = np.where(table["q_value"] < FALSE_DISCOVERY_RATE, RED, GREY).tolist()
    ax.vlines(places, before, after, colors=colours)
    ax.scatter(places, before, c="white", edgecolors=colours, s=26, zorder=3)
    ax.scatter(places, after, c=colours, s=26, zorder=3)
    # A square-root scale shows rare types and still has a place for zero.
    ax.set_yscale(
        "function", functions=(lambda y: np.sign(y) * np.abs(y) ** 0.5, lambda y: y * abs(y))
    )
    top = 1.15 * max(before.max(), after.max())
    ax.set_yticks([0, 0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1][:: 1 if top < 0.3 else 2])
    ax.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%")
    looks = [("white", GREY), (GREY, GREY), (RED, RED)]
    keys = [ax.scatter([], [], c=face, edgecolors=edge) for face, edge in looks]
    style.legend(ax, keys, [*names, f"q < {FALSE_DISCOVERY_RATE}"])
    ax.set(ylim=(-0.001 * top, top), ylabel="Mean share of a sample's cells")
    return ax


def donor_shares(table: pd.DataFrame, type_name: str, *, ax: Axes | None = None) -> Axes:
    """One type's share in each donor against the progression, from `analysis.donor_shares`."""
    donors = style.rows_of(table, type_name)
    ax = style.panel(ax, 4, 2.8)
    stage = donors["progression"]
    if not pd.api.types.is_any_real_numeric_dtype(stage):
        stage, names = pd.factorize(stage, sort=True)
        style.name_ticks(ax.xaxis, names)
    ax.scatter(stage, donors["share"], c=BLUE, alpha=0.7)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="Progression", ylabel="Share of the donor's cells", title=style.plain(type_name))
    return ax
