"""Plots of what each type is made of."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from mmidax.analysis.annotations import Annotated, labels_of, members, types_of
from mmidax.analysis.sampling import at_most
from mmidax.data.labels import read_column
from mmidax.pl import style

MOST_BATCHES = 20
CELLS_PER_TYPE = 300


def composition(
    adata: Annotated, batch_key: str, *, key: str = "mmidax", ax: Axes | None = None
) -> Axes:
    """A bar for each type, cut into the batches that its cells come from."""
    counts = pd.crosstab(types_of(adata, key), labels_of(adata, batch_key))
    largest = np.sort(np.argsort(-counts.sum().to_numpy(), kind="stable")[:MOST_BATCHES])
    shares = counts.div(counts.sum(axis=1), axis=0).iloc[:, largest]
    ax = style.panel(ax, style.extent(2 * len(shares)), 2.8)
    below, colours = shares.cumsum(axis=1) - shares, style.type_colours(shares.shape[1])
    bars = [
        ax.bar(range(len(shares)), shares[name], bottom=below[name], color=colour)
        for name, colour in zip(shares, colours, strict=True)
    ]
    style.name_ticks(ax.xaxis, shares.index)
    style.legend(ax, bars, shares.columns, style.plain(batch_key))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlim=(-0.8, len(shares) - 0.2), ylim=(0, 1), xlabel="Type", ylabel="Share of the cells")
    return ax


def novelty(adata: Annotated, *, key: str = "inclust", ax: Axes | None = None) -> Axes:
    """The novelty of each type's cells."""
    types, scores = types_of(adata, key), read_column(adata.obs, f"{key}_novelty").to_numpy(float)
    rng = np.random.default_rng(0)
    groups = members(types, np.isfinite(scores)).values()
    rows = np.concatenate([at_most(rows, CELLS_PER_TYPE, rng) for rows in groups])
    codes, n_types = types.codes[rows], len(types.categories)
    ax = style.panel(ax, style.extent(2 * n_types), 2.6)
    places, colours = codes + rng.uniform(-0.3, 0.3, len(rows)), style.type_colours(n_types)[codes]
    ax.scatter(places, scores[rows], c=colours, s=8, lw=0, alpha=0.6, rasterized=True)
    ax.axhline(0.5, c=style.GREY, lw=1, ls="--")
    style.name_ticks(ax.xaxis, types.categories)
    ax.set(xlim=(-0.8, n_types - 0.2), ylim=(-0.04, 1.04), xlabel="Type", ylabel="Novelty")
    return ax
