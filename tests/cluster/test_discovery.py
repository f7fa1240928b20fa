import numpy as np
import pytest
from scipy import sparse, stats
from scipy.cluster import hierarchy
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score

from mmidax.cluster.discovery import Start, find_types, rare_types
from mmidax.cluster.labelled import spread_labels
from mmidax.cluster.neighbours import graph_types, nearest_neighbours
from mmidax.cluster.splitting import vote
from mmidax.cluster.tree import cut, resize, type_tree
from mmidax.cluster.valleys import Criterion, measure_gap
from mmidax.data.groups import to_groups, to_labels
from mmidax.data.rows import as_rows, log_normalised
from mmidax.data.simulate import plan_simulation
from mmidax.preprocess.expression import Expression


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sequenced(log_means, rng, depth=2000):
    shares = np.exp(log_means) / np.exp(log_means).sum(1, keepdims=True)
    means = shares * depth * np.exp(rng.normal(0, 0.35, (len(shares), 1)))
    return sparse.csr_array(rng.poisson(rng.gamma(5, means / 5)).astype(np.float32))


def shifts(rng, n, share=0.1, size=1.2):
    return (rng.random((n, 500)) < share) * rng.normal(0, size, (n, 500))


def found_labels(values, rng, scale="counts", **options):
    groups = find_types(Expression.of(values, scale), Start(repeats=3, **options), rng)
    return to_labels(groups, values.shape[0])


@pytest.mark.parametrize("population", [stats.norm, stats.uniform, stats.expon, stats.t(2)])
@pytest.mark.parametrize("cut_at", [0.5, 0.9])
def test_no_cut_through_one_population_is_a_gap(population, cut_at, rng):
    points = population.rvs(size=(20_000, 1), random_state=rng)
    assert not Criterion().accepts(measure_gap(points, points[:, 0] > population.ppf(cut_at)))


@pytest.mark.parametrize(("n_rare", "distance"), [(500, 4.5), (100, 5), (8, 10)])
def test_two_normals_have_a_gap_of_their_distance(n_rare, distance, rng):
    second = np.arange(1000 + n_rare) >= 1000
    points = rng.normal(size=(len(second), 3)) + np.outer(second, [distance, 0, 0])
    gap = measure_gap(points, second)
    assert Criterion().accepts(gap)
    assert gap.separation == pytest.approx(distance, rel=0.25)


@pytest.mark.parametrize("scale", ["counts", "log"])
def test_fine_types_in_families_are_found(scale, rng):
    simulation = plan_simulation(2500, 1000, 10, seed=1)
    values = simulation.counts()
    values = log_normalised(values, "counts") if scale == "log" else values
    labels = found_labels(values, rng, scale)
    assert labels.max() + 1 == 10
    assert adjusted_rand_score(simulation.types, labels) > 0.95


@pytest.mark.parametrize("shape", [stats.norm, stats.uniform(-2, 4)])
def test_a_gradient_stays_whole(shape, rng):
    gradient = shape.rvs(size=(2000, 1), random_state=rng)
    values = sequenced(rng.normal(0, 1.2, 500) + gradient * shifts(rng, 1, size=0.7), rng)
    assert found_labels(values, rng).max() == 0


def test_a_difference_that_all_lineages_share_is_a_state(rng):
    lineage, damaged = np.divmod(np.arange(800) % 8, 2)
    profiles = rng.normal(0, 1.2, 500) + shifts(rng, 4, share=0.3)
    values = sequenced(profiles[lineage] + damaged[:, None] * shifts(rng, 1), rng)
    assert adjusted_rand_score(lineage, found_labels(values, rng)) == 1
    assert found_labels(values, rng, shared_states=False).max() + 1 == 8


def test_a_type_that_the_sample_missed_is_found_and_a_gradients_tail_is_not(rng):
    kind = np.arange(12_000) % 2
    kind[-15:] = 2
    profiles = rng.normal(0, 1.2, 500) + shifts(rng, 3, share=0.2)
    gradient = rng.normal(size=(len(kind), 1)) * shifts(rng, 1, size=0.7)
    values, unseen = sequenced(profiles[kind] + gradient, rng), np.arange(len(kind)) >= 1000
    sample = Expression.of(values[:1000], "counts")
    groups = to_groups(kind[:1000])
    (rare,) = rare_types(as_rows(values), "counts", unseen, sample, groups, Criterion(), rng)
    assert set(kind[rare]) == {2}
    assert len(rare) >= 12


def test_the_majority_decides_a_vote(rng):
    truth = np.arange(90) // 30
    ballots = np.stack([truth, 2 - truth, np.minimum(truth, 1), np.arange(90) // 15, truth], 1)
    assert adjusted_rand_score(truth, to_labels(vote(ballots, 6, rng), 90)) == 1


def test_cutting_the_tree_matches_scipy(rng):
    tree = type_tree(rng.normal(size=(12, 3)))
    for n in range(1, 13):
        assert adjusted_rand_score(cut(tree, n), hierarchy.fcluster(tree, n, "maxclust")) == 1


@pytest.mark.parametrize("n_types", [2, 6])
def test_resizing_nests_with_the_first_partition(n_types, rng):
    kind = np.arange(200) % 4
    points = rng.normal(size=(200, 2)) + np.array([0, 10, 100, 110])[kind, None]
    cells = Expression.of(sparse.csr_array(points), "real")
    labels = to_labels(resize(cells, to_groups(kind), n_types, rng), 200)
    assert labels.max() + 1 == n_types
    assert len(set(zip(kind // 2, labels, strict=True))) == n_types


def test_the_graph_follows_curved_types(rng):
    points, truth = make_moons(600, noise=0.04, random_state=0)
    lifted = np.column_stack([points, np.repeat([-9, 9], 300)])  # Clear of the origin.
    cells = Expression.of(sparse.csr_array(lifted), "real")
    labels = to_labels(graph_types(cells, 4, 3, rng), 600)
    assert adjusted_rand_score(truth + 2 * (lifted[:, 2] > 0), labels) > 0.95


def test_neighbours_are_other_cells_that_are_allowed(rng):
    points, allowed = rng.normal(size=(50, 3)), np.arange(50) % 5 > 0
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    distances[:, ~allowed] = distances[np.diag_indices(50)] = np.inf
    np.testing.assert_array_equal(nearest_neighbours(points, allowed), distances.argsort(1)[:, :10])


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
