import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from scipy.cluster import hierarchy

from mmidax import analysis, pl


def names(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_tree_and_consensus_follow_the_order_of_the_leaves(fitted):
    cells, _ = fitted(list("abcde"))
    record = cells.uns["mmidax"]
    order = hierarchy.dendrogram(record["tree"], no_plot=True)["leaves"]
    _, ax = plt.subplots()
    assert pl.tree(cells, ax=ax) is ax
    assert names(ax.xaxis) == ["abcde"[leaf] for leaf in order]
    matrix = pl.consensus_matrix(cells)
    assert names(matrix.yaxis) == names(ax.xaxis)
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
