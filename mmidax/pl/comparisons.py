"""Plots of the types and states against other labels and metadata."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mmidax.errors import InputError
from mmidax.pl import style
from mmidax.pl.style import BLUE, GREY, INK, RED

FALSE_DISCOVERY_RATE = 0.05


def mutual_information(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The matrix of `analysis.mutual_information`, with each label beside its best type."""
    matrix = table.pivot_table("mutual_information", "reference", "type", sort=False)
    matrix = matrix.iloc[np.argsort(matrix.to_numpy().argmax(axis=1), kind="stable")]
    ax = style.panel(ax, style.extent(matrix.shape[1]), style.extent(matrix.shape[0]))
    style.heat_map(ax, matrix.to_numpy(), matrix.index, matrix.columns, "Mutual information")
    ax.set(xlabel="Type", ylabel="Reference label")
    return ax


def merged_taxonomy(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """A bar for each class of `analysis.merge_taxonomy`, cut into the labels that it joins."""
    classes = table.groupby("merged")["n_cells"].sum().sort_values(ascending=False).index
    ax = style.panel(ax, style.extent(len(classes)), 2.8)
    below = table.groupby("merged")["n_cells"].cumsum() - table["n_cells"]
    places = classes.get_indexer(table["merged"])
    ax.bar(places, table["n_cells"], bottom=below, color=BLUE, edgecolor="white", linewidth=0.6)
    style.name_ticks(ax.xaxis, classes)
    ax.set(xlabel="Merged class", ylabel="Cells")
    return ax


def clusterability(table: pd.DataFrame) -> Figure:
    """Accuracy and silhouette from `analysis.clusterability`, with a dot for each label."""
    groups = table.groupby(["embedding", "labels"], sort=False)
    figure, axes = plt.subplots(
        1, 2, figsize=(10, 0.4 * len(groups) + 1), sharey=True, layout="constrained"
    )
    rows = groups.ngroup() + np.random.default_rng(0).uniform(-0.18, 0.18, len(table))
    for ax, column in zip(axes, ["accuracy", "silhouette"], strict=True):
        means = groups[column].mean()
        style.tidy(ax).scatter(table[column], rows, s=14, c=BLUE, alpha=0.5, lw=0)
        ax.scatter(means, range(len(means)), marker="|", s=300, c=INK)
        ax.set_xlabel(column.capitalize())
    names = [f"{style.plain(labels)}, on {style.plain(space)}" for space, labels in means.index]
    axes[0].set_yticks(range(len(names)), names)
    axes[0].set(xlim=(-0.03, 1.03), ylim=(len(names) - 0.5, -0.5))
    axes[1].axvline(0, c=GREY, lw=1, zorder=0)
    return figure


def state_against_metadata(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each type's score from `analysis.state_against_metadata`, beside its chance level."""
    ax = style.panel(ax, style.extent(2 * len(table)), 2.6)
    places, scored = np.arange(len(table)), table["score"].notna().to_numpy()
    # R² has no lower limit, and one bad score would flatten all the others.
    score, chance = table["score"].clip(lower=-1), table["chance"].where(scored)
    ax.vlines(places, chance, score, colors=GREY, linewidths=1)
    keys = [
        ax.scatter(places, score, c=BLUE, s=22, zorder=3),
        ax.scatter(places, chance, c=INK, marker="_"),
    ]
    style.name_ticks(ax.xaxis, table["type"])
    style.legend(ax, keys, ["Held-out score", "Chance"])
    ax.set(xlim=(-0.8, len(table) - 0.2), ylim=(min([0, *score[scored]]) - 0.05, 1.03))
    ax.set(xlabel="Type", ylabel=table["metric"].iloc[0])
    ax.set_title(style.plain(table["metadata"].iloc[0]), fontsize=10)
    return ax


def abundance(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each type's early and late share from `analysis.abundance`. Findings are red."""
    ax = style.panel(ax, style.extent(2 * len(table)), 3)
    places = np.arange(len(table))
    colours = np.where(table["q_value"] < FALSE_DISCOVERY_RATE, RED, GREY).tolist()
    ax.vlines(places, table["share_early"], table["share_late"], colors=colours)
    ax.scatter(places, table["share_early"], c="white", edgecolors=colours, s=26, zorder=3)
    ax.scatter(places, table["share_late"], c=colours, s=26, zorder=3)
    # A square-root scale shows rare types and still has a place for zero.
    ax.set_yscale(
        "function", functions=(lambda y: np.sign(y) * np.abs(y) ** 0.5, lambda y: y * abs(y))
    )
    top = 1.15 * table[["share_early", "share_late"]].max(axis=None)
    ax.set_yticks([0, 0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1][:: 1 if top < 0.3 else 2])
    ax.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%")
    keys = [
        ax.scatter([], [], c="white", edgecolors=GREY),
        ax.scatter([], [], c=GREY),
        ax.scatter([], [], c=RED),
    ]
    early, late = table[["early", "late"]].iloc[0]
    style.legend(ax, keys, [f"Early: {early}", f"Late: {late}", f"q < {FALSE_DISCOVERY_RATE}"])
    style.name_ticks(ax.xaxis, table["type"])
    ax.set(xlim=(-0.8, len(table) - 0.2), ylim=(-0.001 * top, top))
    ax.set(xlabel="Type", ylabel="Mean share of a donor's cells")
    return ax


def donor_shares(table: pd.DataFrame, type_name: str, *, ax: Axes | None = None) -> Axes:
    """One type's share in each donor against the progression, from `analysis.donor_shares`."""
    donors = table[table["type"] == type_name]
    if donors.empty:
        raise InputError(f"The table has no type {type_name!r}. Choose from its `type` column.")
    ax = style.panel(ax, 4, 2.8)
    stage = donors["progression"]
    if not pd.api.types.is_any_real_numeric_dtype(stage):
        stage, names = pd.factorize(stage, sort=True)
        style.name_ticks(ax.xaxis, names)
    ax.scatter(stage, donors["share"], c=BLUE, alpha=0.7)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="Progression", ylabel="Share of the donor's cells", title=style.plain(type_name))
    return ax
