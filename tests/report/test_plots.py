import re
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.colors import to_hex
from matplotlib.text import Text
from scipy.cluster import hierarchy

from mmidax import analysis, pl
from mmidax.pl.style import plain, type_colours
from mmidax.report.parts import asset


def names(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_tree_and_consensus_follow_the_order_of_the_leaves(fitted):
    cells, _ = fitted(list("abcde"))
    record = cells.uns["mmidax"]
    order = hierarchy.dendrogram(record["tree"], no_plot=True)["leaves"]
    _, ax = plt.subplots()
    assert pl.tree(cells, ax=ax) is ax
    assert names(ax.xaxis) == ["abcde"[leaf] for leaf in order]
    sizes = record["consensus_matrix"].sum(axis=1)
    record["summary"]["n_held_out"] = sizes.sum()
    record["consensus_matrix"] *= 4  # As from four pairs of networks.
    matrix = pl.consensus_matrix(cells)
    assert names(matrix.xaxis) == names(ax.xaxis)
    assert names(matrix.yaxis) == [f"{'abcde'[leaf]} ({sizes[leaf]:.0f})" for leaf in order]
    shares = record["consensus_matrix"] / record["consensus_matrix"].sum(axis=1, keepdims=True)
    np.testing.assert_allclose(matrix.images[0].get_array(), shares[order][:, order])


def test_a_legend_shows_names_that_start_with_an_underscore(fitted):
    cells, model = fitted(["a", "b"], gene_prefix="_")
    cells.obsm["X_mmidax_state"][:, 1] = 0
    ax = pl.decode(analysis.decode(cells, model, "a"), n_features=3)
    assert [text.get_text()[:6] for text in ax.get_legend().get_texts()] == ["_gene_"] * 3


def test_a_state_of_one_dimension(fitted):
    cells, _ = fitted(["a", "b"])
    cells.obsm["X_mmidax_state"] = cells.obsm["X_mmidax_state"][:, :1]
    assert pl.states(cells).collections[0].get_offsets().shape == (150, 2)


def test_the_axes_of_each_types_state_are_named_by_their_genes(fitted, programmes):
    cells, _ = fitted(["a", "b"])
    table = programmes(
        ("a", 1, "interferon", ["ISG15", "MX1", "IFI6"]), ("b", 2, "x", ["$A$", "B"])
    )
    table.loc[table["type"] == "b", "loading"] *= -1
    model = SimpleNamespace(programme_table=lambda only_supported: table, spaces={"rna": None})
    ax = pl.states(cells, model)
    noise = "axis {} (may be noise)".format
    expected = ["a", "ISG15, MX1 →", noise(2), "b", noise(1), r"← \$A\$, B"]
    assert [text.get_text() for text in ax.texts] == expected
    own = cells.obsm["X_mmidax_state"][cells.obs["mmidax_type"] == "a"]
    drawn = ax.collections[0].get_offsets()[: len(own)]
    assert min(np.corrcoef(drawn[:, i], own[:, i])[0, 1] for i in range(2)) > 0.99


def test_shares_are_drawn_in_the_order_of_the_stages(fitted):
    cells, _ = fitted(["a", "b"])
    stages = ["well", "onset", "late"]
    cells.obs["stage"] = pd.Categorical.from_codes(
        2 - cells.obs["donor"] // 3, stages, ordered=True
    )
    shares = analysis.donor_shares(cells, donor_key="donor", progression_key="stage")
    ax = pl.donor_shares(shares, "a")
    assert names(ax.xaxis) == stages
    assert ax.collections[0].get_offsets()[0].tolist() == [2, shares["share"][0]]


def test_merged_classes_stack_their_labels():
    table = pd.DataFrame({"label": list("abc"), "merged": ["n", "b", "n"], "n_cells": [1, 2, 4]})
    ax = pl.merged_taxonomy(table)
    assert names(ax.xaxis) == ["n", "b"]
    assert [(bar.get_y(), bar.get_height()) for bar in ax.patches] == [(0, 1), (0, 2), (1, 4)]
    plt.close(ax.figure)


def test_the_tables_of_a_study_are_drawn(full_report):
    tables, cells = full_report.tables, full_report.cells
    genes = tables["differential_expression"].copy()
    genes.loc[0, ["p_value", "q_value"]] = 1e-9
    ax = pl.differential_expression(genes)
    assert ax.collections[0].get_offsets()[0].tolist() == [genes["log2_fold_change"][0], 9]
    assert ax.texts[0].get_text() == plain(genes["feature"][0])
    shares = tables["differential_abundance"]
    drawn = pl.differential_abundance(shares).collections[2].get_offsets()
    np.testing.assert_allclose(drawn[:, 1], shares["share"])
    bars = pl.state_shift(tables["state_shift"]).patches
    np.testing.assert_allclose([b.get_height() for b in bars], tables["state_shift"]["shift"].abs())
    assert names(pl.pseudotime(tables["pseudotime"]).yaxis)[0] == full_report.names[0]
    quality = analysis.quality(cells)
    depth = quality.query("axis == '2'")["depth"]
    np.testing.assert_allclose(pl.quality(quality, axis=2).images[0].get_array()[0], depth)
    links = pd.DataFrame({"type": ["a", "b"], "other": "c", "shared": [0.1, 0.2]})
    ax = pl.connectivity(links.assign(n_links=[1200, 3]))
    assert names(ax.yaxis) == ["b – c", "a – c"]
    assert [text.get_text() for text in ax.texts] == ["3", "1,200"]


def test_long_names_and_legends_lie_within_the_figure(fitted):
    cells, _ = fitted([f"FCGR3A monocyte of the blood {i}" for i in range(3)])
    cells.obs["sample"] = [f"Long-standing diabetes {donor}" for donor in cells.obs["donor"]]
    drawn = [pl.composition(cells, "sample"), pl.consensus_matrix(cells), pl.tree(cells)]
    for figure in [pl.training(cells), *(ax.figure for ax in drawn)]:
        figure.canvas.draw()
        corners = figure.get_tightbbox().get_points()
        assert corners[0].min() > -0.02 and (corners[1] < figure.get_size_inches() + 0.02).all()


def test_the_first_twenty_types_have_the_reports_colours():
    assert re.findall(r"#\w{6}", asset("common.js"))[:20] == list(map(to_hex, type_colours(20)))


def test_every_plot_of_a_fit_draws_names_as_they_are(full_report):
    cells, expected = full_report.cells, set(map(plain, full_report.names))
    types = cells.obs["mmidax_type"]
    drawn = [plot(cells) for plot in (pl.embedding, pl.states, pl.type_sizes, pl.tree)]
    drawn += [
        pl.composition(cells, "donor"),
        pl.novelty(cells, key="mmidax"),
        pl.markers(analysis.marker_profiles(cells, types, analysis.markers(cells, types))),
        pl.mutual_information(analysis.mutual_information(cells, "cell_type")),
    ]
    for ax in drawn:
        with warnings.catch_warnings(action="ignore"):  # Matplotlib's own font has no Chinese.
            ax.figure.canvas.draw()
        assert expected <= {text.get_text() for text in ax.findobj(Text)}
    history = cells.uns["mmidax"]["history"]
    np.testing.assert_array_equal(pl.training(cells).axes[0].lines[0].get_ydata(), history["loss"])
    assert list(pl.pruning(cells).axes[0].lines[0].get_ydata()) == [7, 5, 4]
