import numpy as np

from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.variable_genes import (
    highly_variable_genes,
    modelled_genes,
    streamed_variable_genes,
)


def test_a_rare_types_marker_is_chosen_once_the_type_is_known():
    labels = (np.arange(1000) < 10).astype(int)
    x = np.random.default_rng(0).normal(size=(1000, 5)) * [0.1, 1, 0.1, 1.2, 0.5]
    x[:, 2] += 5 * labels
    cells, every = Expression.of(Counts.of(x, "real")), np.ones(5, bool)
    for types, expected in ((0 * labels, np.sort(np.argsort(x.var(0))[-2:])), (labels, [2, 3])):
        np.testing.assert_array_equal(modelled_genes(cells, to_groups(types), 2), expected)
        np.testing.assert_array_equal(
            streamed_variable_genes(Counts.of(x), types, every, 2), expected
        )
    assert streamed_variable_genes(Counts.of(x), labels, np.arange(5) != 3, 2).tolist() == [1, 2]


def test_a_faint_marker_outranks_a_loud_gene_that_only_samples_and_a_state_gene_is_left_out():
    rates = np.tile(np.geomspace(0.1, 20, 200), (2000, 1))
    rates[:100, :2] = 5
    cells, rows = Expression.of(Counts.of(np.random.default_rng(0).poisson(rates))), np.arange(2000)
    known = cells.logged(rows).mean(0), cells.logged(rows).var(0), cells.bins(rows, cells.depth)
    assert highly_variable_genes(*known, np.zeros(200, bool), 2).tolist() == [0, 1]
    assert highly_variable_genes(*known, np.arange(200) == 0, 1).tolist() == [1]
