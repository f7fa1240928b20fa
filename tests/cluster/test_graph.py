from itertools import product

import networkx as nx
import numpy as np
import pytest
from scipy import sparse
from scipy.cluster import hierarchy
from sklearn.datasets import make_moons
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score

from mmidax.cluster.discriminant import deal_genes, fit_discriminant, within_covariance
from mmidax.cluster.graph_cut import cut_graph
from mmidax.cluster.labelled import spread_labels
from mmidax.cluster.louvain import louvain
from mmidax.cluster.neighbours import nearest_neighbours, neighbours_within, shared_neighbour_graphs
from mmidax.cluster.tree import count_classes, cut, resize, type_tree
from mmidax.data.counts import Counts
from mmidax.data.groups import group_means, to_groups, to_labels
from mmidax.preprocess.expression import Expression


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_louvain_reaches_the_modularity_of_a_search_by_brute_force(rng):
    block = np.arange(9) // 3
    weights = rng.random((9, 9)) * np.where(block[:, None] == block, 1, 0.2) * (1 - np.eye(9))
    weights += weights.T
    excess = weights - np.outer(weights.sum(0), weights.sum(0)) / weights.sum()

    def modularity(labels):
        return excess[np.equal.outer(labels, labels)].sum()

    found = to_labels(louvain([sparse.csr_array(weights)], rng)[0], 9)
    assert modularity(found) == pytest.approx(max(map(modularity, product(range(3), repeat=9))))


@pytest.mark.parametrize("n", [129, 300, 1500])
def test_louvain_on_a_device_reaches_the_modularity_of_networkx(n, rng):
    centres = rng.normal(size=(6, 20))
    graph = shared_neighbour_graphs([centres[np.arange(n) % 6] + rng.normal(size=(n, 20))])[0]
    assert np.diff(graph.indptr).max() > 24  # Some cells have more links than they follow.
    groups, theirs = louvain([graph], rng)[0], nx.from_scipy_sparse_array(graph)
    reached = nx.community.modularity(theirs, nx.community.louvain_communities(theirs, seed=0))
    assert nx.community.modularity(theirs, groups) > reached - 0.005


def test_louvain_leaves_a_node_without_links_alone(rng):
    cliques = sparse.block_diag([1 - np.eye(10)] * 20 + [np.zeros((1, 1))], format="csr")
    found = to_labels(louvain([sparse.csr_array(cliques)], rng)[0], 201)
    assert adjusted_rand_score(np.arange(201) // 10, found) == 1


def test_the_graph_follows_curved_types(rng):
    points, truth = make_moons(600, noise=0.04, random_state=0)
    lifted = np.column_stack([points, np.repeat([-9, 9], 300)])  # Clear of the origin.
    labels = to_labels(cut_graph(lifted - lifted.mean(0), 4, 3, rng), 600)
    assert adjusted_rand_score(truth + 2 * (lifted[:, 2] > 0), labels) > 0.95


@pytest.mark.parametrize("n", [50, 700, 2500])
def test_neighbours_are_other_cells_that_are_allowed(n, rng):
    points, allowed = rng.normal(size=(n, 3)), np.arange(n) % 5 > 0
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    distances[:, ~allowed] = distances[np.diag_indices(n)] = np.inf
    found = np.take_along_axis(distances, nearest_neighbours(points, allowed), 1)
    np.testing.assert_allclose(found, np.sort(distances)[:, :10], atol=1e-4)


def test_neighbours_come_from_a_cells_own_batch_unless_its_type_is_scarce_there(rng):
    types, batches = np.repeat([0, 1], 60), np.r_[np.arange(60) % 2, 0, np.ones(59, int)]
    strata = [types, 2 * types + batches]
    found = neighbours_within(rng.normal(size=(120, 2)), np.ones(120, bool), strata)
    assert (types[found] == types[:, None]).all()
    assert np.flatnonzero((batches[found] != batches[:, None]).any(1)).tolist() == [60]


def test_the_discriminant_is_scikit_learns_shrunk_one(rng):
    labels = np.arange(3000) % 3
    x = (rng.normal(size=(3000, 5)) @ rng.normal(size=(5, 5)) + np.eye(3, 5)[labels]).astype("f4")
    means, sizes = group_means(x, labels, 3), np.bincount(labels)
    found = 2 * fit_discriminant(means, sizes, within_covariance(x, labels, means))(x)
    expected = LinearDiscriminantAnalysis("lsqr", 0.5).fit(x, labels).decision_function(x)
    np.testing.assert_allclose(np.diff(found), np.diff(expected), atol=0.03)


def test_each_arm_gets_half_of_every_types_markers_and_both_get_a_lone_one():
    means = np.zeros((4, 30))
    means[1, :8], means[2, 8:14], means[3, 14] = 1, 1, 3
    dealt = deal_genes(means, 2)
    assert np.flatnonzero(dealt.all(0)).tolist() == [14] and dealt.any(0).all()
    assert dealt[:, :8].sum(1).tolist() == [4, 4] and dealt[:, 8:14].sum(1).tolist() == [3, 3]


def test_cutting_the_tree_matches_scipy(rng):
    tree = type_tree(rng.normal(size=(12, 3)))
    for n in range(1, 13):
        assert adjusted_rand_score(cut(tree, n), hierarchy.fcluster(tree, n, "maxclust")) == 1


def test_classes_are_the_families(rng):
    family = np.arange(20) // 5
    tree = type_tree(rng.normal(size=(4, 300))[family] + rng.normal(0, 0.6, (20, 300)))
    assert adjusted_rand_score(family, cut(tree, count_classes(tree))) == 1


@pytest.mark.parametrize("n_types", [2, 6])
def test_resizing_nests_with_the_first_partition(n_types, rng):
    kind = np.arange(200) % 4
    points = rng.normal(size=(200, 2)) + np.array([0, 10, 100, 110])[kind, None]
    cells = Expression.of(Counts.of(points, "real"))
    labels = to_labels(resize(cells, to_groups(kind), n_types, rng), 200)
    assert labels.max() + 1 == n_types
    assert len(set(zip(kind // 2, labels, strict=True))) == n_types


def test_labels_spread_and_an_unlabelled_group_becomes_a_new_type(rng):
    kind = np.arange(300) % 3
    points = rng.normal(size=(300, 3)) + 10 * np.eye(3)[kind]
    given = np.where((kind < 2) & (np.arange(300) < 60), kind, -1)
    np.testing.assert_array_equal(spread_labels(points, given, to_groups(kind), 2, 5), kind)
    assert spread_labels(points, given, to_groups(kind), 2, 0).max() == 1


def test_labelling_one_type_does_not_spread_its_name_over_the_others(rng):
    kind = np.repeat(np.arange(3), [100, 1000, 100])
    points = rng.normal(size=(len(kind), 3)) + 10 * np.eye(3)[kind]
    given = np.where(np.arange(len(kind)) < 20, 0, -1)
    np.testing.assert_array_equal(spread_labels(points, given, to_groups(kind), 1, 5), kind)
