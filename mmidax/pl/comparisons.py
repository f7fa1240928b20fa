"""Plots of the types and states against other labels and metadata."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mmidax.analysis.clusterability import SPOKEN
from mmidax.analysis.reference import information_matrix
from mmidax.pl import style
from mmidax.pl.style import BLUE, GREY, INK


def mutual_information(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The matrix of `analysis.mutual_information`, with each label beside its best type."""
    matrix = information_matrix(table)
    ax = style.panel(ax, style.extent(matrix.shape[1]), style.extent(matrix.shape[0]))
    style.heat_map(ax, matrix, "Mutual information")
    ax.set(xlabel="Type", ylabel="Reference label")
    return ax


def merged_taxonomy(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """A bar for each class of `analysis.merge_taxonomy`, cut into the labels that it joins."""
    classes = table.groupby("merged")["n_cells"].sum().sort_values(ascending=False).index
    ax = style.columns(ax, classes, 2.8, "Merged class")
    below = table.groupby("merged")["n_cells"].cumsum() - table["n_cells"]
    places = classes.get_indexer(table["merged"])
    ax.bar(places, table["n_cells"], bottom=below, color=BLUE, edgecolor="white", linewidth=0.6)
    ax.set(ylabel="Cells")
    return ax


def clusterability(table: pd.DataFrame) -> Figure:
    """Accuracy and silhouette from `analysis.clusterability`, with a dot for each label."""
    groups = table.replace({"embedding": SPOKEN}).groupby(["embedding", "labels"], sort=False)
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
    ax = style.columns(ax, table["type"], 2.6)
    places, scored = np.arange(len(table)), table["score"].notna().to_numpy()
    # R² has no lower limit, and one bad score would flatten all the others.
    score, chance = table["score"].clip(lower=-1), table["chance"].where(scored)
    ax.vlines(places, chance, score, colors=GREY, linewidths=1)
    keys = [
        ax.scatter(places, score, c=BLUE, s=22, zorder=3),
        ax.scatter(places, chance, c=INK, marker="_"),
    ]
    style.legend(ax, keys, ["Held-out score", "Chance"])
    ax.set(ylim=(min([0, *score[scored]]) - 0.05, 1.03), ylabel=table["metric"].iloc[0])
    ax.set_title(style.plain(table["metadata"].iloc[0]), fontsize=10)
    return ax


def connectivity(table: pd.DataFrame, *, n_pairs: int = 30, ax: Axes | None = None) -> Axes:
    """The pairs of types in `analysis.connectivity` that share most links."""
    pairs = table.nlargest(n_pairs, "shared")
    ax = style.rows(ax, pairs["type"].astype(str) + " – " + pairs["other"].astype(str), 5)
    bars = ax.barh(range(len(pairs)), pairs["shared"], color=BLUE)
    ax.bar_label(bars, pairs["n_links"].map("{:,}".format), padding=3, fontsize=8)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("Share of the smaller type's links, and their number")
    return ax
