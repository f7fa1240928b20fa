"""Plots of the types and of the fit that found them."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter
from scipy.cluster import hierarchy

from mmidax.analysis import metadata
from mmidax.analysis.annotations import (
    LOSS_TERMS,
    Annotated,
    fit_record,
    labels_of,
    members,
    tree_order,
    types_of,
)
from mmidax.analysis.sampling import few_of_each
from mmidax.data.labels import read_column
from mmidax.pl import style
from mmidax.pl.style import BLUE, GREY, INK, RED

CELLS_PER_TYPE = 300


def type_sizes(adata: Annotated, *, key: str = "mmidax", ax: Axes | None = None) -> Axes:
    """The number of cells of each type, on a log scale if they differ over a hundredfold."""
    sizes = types_of(adata, key).value_counts()
    ax = style.columns(ax, sizes.index, 2.4)
    log = sizes.max() > 100 * sizes.min()
    ax.bar(range(len(sizes)), sizes, color=style.type_colours(len(sizes)), log=log)
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.set(ylabel="Cells" + " (log scale)" * int(log))
    return ax


def tree(adata: Annotated, *, key: str = "mmidax", ax: Axes | None = None) -> Axes:
    """The tree over the types."""
    record = fit_record(adata, key)
    order, linkage = tree_order(record), np.asarray(record["tree"], float)
    ax = style.columns(ax, order, 2.8)
    if linkage.size:
        drawing = hierarchy.dendrogram(linkage, no_plot=True)
        # SciPy puts the leaves at 5, 15, 25, ...
        links = np.stack([(np.array(drawing["icoord"]) - 5) / 10, drawing["dcoord"]], axis=2)
        ax.add_collection(LineCollection(list(links), colors=INK, linewidths=1))
        ax.set_ylim(0, 1.05 * linkage[:, 2].max() or 1)
    ax.set(ylabel="Distance")
    return ax


def consensus_matrix(adata: Annotated, *, key: str = "mmidax", ax: Axes | None = None) -> Axes:
    """Where a second network puts the cells of each of the first's types, of those held out."""
    record = fit_record(adata, key)
    names, order = record["types"]["type"].astype(str), tree_order(record)
    counts = pd.DataFrame(record["consensus_matrix"], names, names).loc[order, order]
    sizes, side = counts.sum(axis=1), style.extent(len(order))
    # With several pairs of networks, each cell is counted once for each pair.
    n_cells = sizes * record["summary"].get("n_held_out", sizes.sum()) / max(sizes.sum(), 1)
    shares = counts.div(sizes, axis=0).rename(lambda name: f"{name} ({n_cells[name]:,.0f})")
    ax = style.heat_map(style.panel(ax, side, side), shares, "Share of the row")
    ax.set(xlabel="Type by the second network", ylabel="Type by the first (its held-out cells)")
    return ax


def pruning(adata: Annotated, *, key: str = "mmidax") -> Figure:
    """The number of types and their consensus at each check."""
    path = fit_record(adata, key)["pruning"]
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 2.8), sharex=True, layout="constrained")
    style.tidy(left).plot(path["step"], path["n_types"], ".-", c=INK, ds="steps-post")
    left.set(xlabel="Training step", ylabel="Types", ylim=(0, 1.1 * max([1, *path["n_types"]])))
    left.locator_params(integer=True, nbins=5)
    style.tidy(right).set(xlabel="Training step", ylabel="Consensus", ylim=(0, 1.03))
    lines = [
        right.plot(path["step"], path[column], ".-", c=colour)[0]
        for column, colour in [("mean_consensus", BLUE), ("min_consensus", RED)]
    ]
    style.legend(right, lines, ["Mean over types", "Weakest type"])
    return figure


def training(adata: Annotated, *, key: str = "mmidax") -> Figure:
    """Each term of the loss against the step. Dotted lines part the stages."""
    history = fit_record(adata, key)["history"]
    drawn = [name for name in LOSS_TERMS if name in history and history[name].notna().any()]
    stages = np.asarray(history.get("stage", np.zeros(len(history))))
    starts = history["step"].to_numpy()[1:][stages[1:] != stages[:-1]]
    figure = plt.figure(figsize=(12, 4.4), layout="constrained")
    for index, name in enumerate(drawn, start=1):
        ax = style.tidy(figure.add_subplot(2, 4, index))
        ax.plot(history["step"], history[name], c=BLUE, lw=1.2, marker="." * (len(history) < 30))
        ax.vlines(starts, 0, 1, transform=ax.get_xaxis_transform(), colors=GREY, linestyles=":")
        ax.set_title(LOSS_TERMS[name], fontsize=9)
        ax.set_xlabel("Step", fontsize=9)
        ax.locator_params(nbins=4)
    return figure


def composition(
    adata: Annotated, batch_key: str, *, key: str = "mmidax", ax: Axes | None = None
) -> Axes:
    """A bar for each type, cut into the batches that its cells come from."""
    types = types_of(adata, key)
    shares = metadata.composition(style.first_labels(types), labels_of(adata, batch_key))
    ax = style.columns(ax, shares.index, 2.8)
    below, colours = shares.cumsum(axis=1) - shares, style.type_colours(shares.shape[1])
    bars = [
        ax.bar(range(len(shares)), shares[name], bottom=below[name], color=colour)
        for name, colour in zip(shares, colours, strict=True)
    ]
    style.legend(ax, bars, shares.columns, style.plain(batch_key))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(ylim=(0, 1), ylabel="Share of the cells")
    return ax


def novelty(adata: Annotated, *, key: str = "inclust", ax: Axes | None = None) -> Axes:
    """The novelty of each type's cells."""
    types = style.first_labels(types_of(adata, key))
    scores = read_column(adata.obs, f"{key}_novelty").to_numpy(float)
    groups = few_of_each(members(types, np.isfinite(scores)), CELLS_PER_TYPE)
    rows, rng = np.concatenate(list(groups.values())), np.random.default_rng(0)
    codes, n_types = types.codes[rows], len(types.categories)
    ax = style.columns(ax, types.categories, 2.6)
    places, colours = codes + rng.uniform(-0.3, 0.3, len(rows)), style.type_colours(n_types)[codes]
    ax.scatter(places, scores[rows], c=colours, s=8, lw=0, alpha=0.6, rasterized=True)
    ax.axhline(0.5, c=style.GREY, lw=1, ls="--")
    ax.set(ylim=(-0.04, 1.04), ylabel="Novelty")
    return ax
