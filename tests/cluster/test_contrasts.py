import numpy as np
import pytest
from scipy import stats

from mmidax.cluster.contrasts import markers, summarise, weaker_fold
from mmidax.cluster.criterion import Criterion
from mmidax.cluster.gaps import Gap, cross_fitted_lines, deepest_valley, measure_gaps
from mmidax.cluster.joining import Comparer
from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups
from mmidax.preprocess.expression import Expression


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def judged(points, second, rng, scale="real"):
    cells = Expression.of(Counts.of(points, scale))
    return Comparer(cells, Criterion(), rng), *summarise(cells, to_groups(second.astype(int)))


def gap_of(comparer, a, b):
    return measure_gaps(comparer.cells, [(a, b)], comparer.rng)[0]


@pytest.mark.parametrize("population", [stats.norm, stats.uniform, stats.expon, stats.t(2)])
@pytest.mark.parametrize("cut_at", [0.5, 0.9])
def test_no_cut_through_one_population_makes_two_types(population, cut_at, rng):
    points = population.rvs(size=(20_000, 1), random_state=rng)
    comparer, a, b = judged(points, points[:, 0] > population.ppf(cut_at), rng)
    assert not comparer.are_types(a, b, [])


@pytest.mark.parametrize(("n_rare", "distance"), [(500, 5), (100, 5), (8, 10)])
def test_two_normals_have_a_gap_of_their_distance(n_rare, distance, rng):
    second = np.arange(1000 + n_rare) >= 1000
    points = rng.normal(size=(len(second), 3)) + np.outer(second, [distance, 0, 0])
    comparer, a, b = judged(points, second, rng)
    assert comparer.are_types(a, b, [])
    assert gap_of(comparer, a, b).separation == pytest.approx(distance, rel=0.25)


@pytest.mark.parametrize(("lost", "weakness"), [(4, "markers"), (16, "")])
def test_the_weaker_fold_is_the_planted_one_and_decides_support(lost, weakness, rng):
    second, means = np.arange(4000) >= 2000, np.full((2, 400), 2.0)
    means[0, :3], means[1, 3:6] = 2 / 50, 2 / lost
    comparer, a, b = judged(rng.poisson(means[1 * second]).astype("f4"), second, rng, "counts")
    assert weaker_fold(a, b, np.zeros(400, bool)) == pytest.approx(lost, rel=0.25)
    assert weaker_fold(a, b, np.arange(400) // 3 == 1) < 1.1
    assert comparer.weakness(a, b, Gap(20, 0.1, 6, 6)) == weakness
    assert comparer.weakness(a, b, Gap(20, 0.1, 12, 12)) == ""
    assert comparer.weakness(a, b, Gap(20, 0.5, 12, 12)) == "valley"
    assert comparer.weakness(a, b, Gap(20, 0.5, 6, 6), size_ratio=0.1) == ""


def test_the_valley_is_the_mixtures_own(rng):
    line = rng.normal(np.arange(400_000) % 2, 0.25)
    mass = np.array([stats.norm([0, 1], 0.25).cdf([[x - 0.15], [x + 0.15]]) for x in (0.5, 0)])
    between, at_an_end = np.diff(mass.sum(2))[:, 0]
    _, valley = deepest_valley(line, np.ones(len(line)))
    assert valley == pytest.approx(between / at_an_end, rel=0.03)


def test_an_arbitrary_few_cells_among_thousands_of_genes_have_no_gap(rng):
    points = rng.normal(size=(60, 3000))
    comparer, a, b = judged(points, np.arange(60) < 8, rng)
    assert gap_of(comparer, a, b).separation < 2


def test_count_noise_is_left_out_of_the_true_separation_and_a_continuum_is_not(rng):
    second, loadings = np.arange(1600) >= 800, np.full(40, 4 / 40**0.5)
    gaps = []
    for spread in (0, 0.2):
        places = second + rng.normal(0, spread, 1600)
        comparer, a, b = judged(
            np.outer(places, loadings) + rng.normal(size=(1600, 40)), second, rng
        )
        gaps.append(gap_of(comparer, a, b))
    assert gaps[0].separation == pytest.approx(4, rel=0.15) and gaps[0].true_separation > 10
    assert gaps[1].true_separation < 8


def test_cells_on_the_wrong_side_of_a_deep_valley_do_not_shorten_the_distance(rng):
    second = np.arange(900) >= 800
    points = rng.normal(size=(900, 100)) + second[:, None] * 0.8
    comparer, a, b = judged(points, np.arange(900) >= 770, rng)
    assert gap_of(comparer, a, b).separation == pytest.approx(8, rel=0.15)


def test_genes_that_switch_are_markers_and_genes_that_double_are_not(rng):
    second, found = np.arange(600) >= 300, {}
    for fold in (0, 0.5):
        rates = np.where(second[:, None] & (np.arange(400) < 10), 20 * fold, 20)
        comparer, a, b = judged(rng.poisson(rates), second, rng, "counts")
        found[fold] = comparer.markers(a, b).strength
        assert markers(a, b, np.arange(400) < 10)[:2] == pytest.approx((0, found[fold]), abs=1e-3)
    assert found[0] > 0.95 and found[0.5] < 0.02


def test_each_cell_lies_on_the_line_between_the_means_of_the_other_cells(rng):
    second, used = np.arange(20) >= 8, np.arange(12) < 10
    x = (rng.normal(size=(20, 12)) + 3 * second[:, None]) * used
    a, b = x[~second].var(0), x[second].var(0)
    error, variance = np.sqrt(np.maximum(a / 8 + b / 12, a / 12 + b / 8)), (a + b) / 2
    expected = []
    for i, cell in enumerate(x):
        low, high = (x[side & (np.arange(20) != i)].mean(0) for side in (~second, second))
        weights = np.sign(high - low) * np.maximum(np.abs(high - low) - 2 * error, 0)
        terms = weights * (cell - (low + high) / 2) / (variance + 0.2 * variance[used].mean())
        expected.append([terms[[0, 3, 4, 7, 8]].sum(), terms[[1, 2, 5, 6, 9]].sum()])
    sides = np.pad([~second, second], [(0, 0), (0, 4)]).astype("f4")
    lines = cross_fitted_lines(np.pad(x, [(0, 4), (0, 0)]).astype("f4"), sides, used.astype("f4"))
    np.testing.assert_allclose(lines[:20], expected, rtol=1e-4)
