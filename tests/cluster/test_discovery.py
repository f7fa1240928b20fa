"""What becomes a type and what stays a state, with no training."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score

from mmidax.cluster.contrasts import Cluster, summarise
from mmidax.cluster.criterion import N_REDRAWS, Criterion
from mmidax.cluster.discovery import Start, find_types
from mmidax.cluster.discriminant import redrawn
from mmidax.cluster.gaps import Gap, alignment
from mmidax.cluster.joining import Comparer
from mmidax.cluster.responses import reunited
from mmidax.cluster.tree import divide_into_subtypes
from mmidax.data.counts import Counts
from mmidax.data.groups import to_groups, to_labels
from mmidax.data.simulate import plan_simulation
from mmidax.data.survey import measure
from mmidax.mmidas.settings import load_settings
from mmidax.mmidas.start import Milestones, find_start
from mmidax.nn.normalise import log_normalised
from mmidax.preprocess.ambient import empty_droplets
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.pca import one_thread

pytestmark = pytest.mark.seeds(3)


@pytest.fixture
def rng(seed):
    with one_thread():
        yield np.random.default_rng(seed)


def sequenced(log_means, rng, depth=2000):
    shares = np.exp(log_means) / np.exp(log_means).sum(1, keepdims=True)
    means = shares * depth * np.exp(rng.normal(0, 0.35, (len(shares), 1)))
    return sparse.csr_array(rng.poisson(rng.gamma(5, means / 5)).astype(np.float32))


def shifts(rng, n, share=0.1, size=1.2):
    return (rng.random((n, 500)) < share) * rng.normal(0, size, (n, 500))


def found_labels(values, rng, scale="counts", state_genes=None, **options):
    cells = Expression.of(Counts.of(values, scale), state_genes=state_genes)
    return to_labels(find_types(cells, Start(**options), rng)[0], values.shape[0])


@cache
def families(scale, seed):
    simulation = plan_simulation(2500, 1000, 10, seed=seed)
    values = simulation.counts()
    values = log_normalised(values) if scale == "log" else values
    return simulation.types, found_labels(values, np.random.default_rng(0), scale)


@pytest.mark.parametrize("scale", ["counts", "log"])
@pytest.mark.seeds(3, always=[0, 1])
def test_fine_types_in_families_are_found(scale, seed):
    types, labels = families(scale, seed)
    assert np.count_nonzero(np.bincount(types) >= 25) <= labels.max() + 1 <= 10
    assert adjusted_rand_score(types, labels) > 0.95


@pytest.mark.parametrize("scale", ["counts", "log"])
@pytest.mark.seeds(
    3, always=[1], xfails=dict.fromkeys([0, 2], "A type of under 25 cells is joined.")
)
def test_exactly_ten_fine_types_are_found(scale, seed):
    assert families(scale, seed)[1].max() + 1 == 10


def test_empty_droplets_are_set_apart_and_a_shallow_type_is_not_taken_for_them(rng):
    kind, base = np.repeat(np.arange(4), [300, 200, 150, 60]), rng.normal(0, 1.2, 500)
    depths = np.where(kind == 3, 150, 2000)[:, None]
    cells = sequenced((base + shifts(rng, 4, share=0.2, size=2))[kind], rng, depths).toarray()
    empty = rng.poisson(cells.mean(0) / cells.mean(0).sum() * rng.uniform(50, 200, (600, 1)))
    values, truth = np.vstack([cells, empty]).astype("f4"), np.append(kind, np.full(600, 4))
    labels = found_labels(values, rng)
    assert labels.max() + 1 == 5 and adjusted_rand_score(truth, labels) > 0.95
    flagged = empty_droplets(values, labels)
    assert flagged[truth == 4].mean() > 0.95 and flagged[truth < 4].sum() <= 2
    assert not empty_droplets(cells, kind).any()


def test_a_thin_stretch_does_not_cut_a_strong_gradient(rng):
    ends = rng.choice([-1.0, 1.0], (1200, 1)) + rng.normal(0, 0.45, (1200, 1))
    values = sequenced(rng.normal(0, 1.2, 500) + ends * shifts(rng, 1, 0.3, 0.7), rng)
    assert found_labels(values, rng).max() == 0
    assert found_labels(values, rng, criterion=Criterion(alignment=1, fold=0)).max() > 0


@pytest.mark.parametrize("shape", [stats.norm, stats.uniform(-2, 4)])
def test_a_gradient_stays_whole(shape, rng):
    gradient = shape.rvs(size=(2000, 1), random_state=rng)
    values = sequenced(rng.normal(0, 1.2, 500) + gradient * shifts(rng, 1, size=0.7), rng)
    assert found_labels(values, rng).max() == 0


def test_doublets_and_genes_that_are_only_turned_on_make_no_type(rng):
    kind, base = np.repeat(np.arange(4), [400, 300, 100, 40]), rng.normal(0, 1.2, 500)
    first, second = np.exp(base + shifts(rng, 2, share=0.2))
    # As in real cells, the programme's strength and the doublets' shares vary from cell to cell.
    strength = np.where(kind == 2, rng.lognormal(4, 0.5, len(kind)), 1)[:, None]
    share = np.where(kind == 3, rng.uniform(0.3, 0.7, len(kind)), kind == 1)[:, None]
    first = first * np.where(base < np.sort(base)[12], strength, 1)
    values = sequenced(np.log((1 - share) * first + share * second), rng, depth=1000)
    labels = found_labels(values, rng)
    assert labels.max() + 1 == 2 and adjusted_rand_score(kind[:800] == 1, labels[:800]) == 1
    assert found_labels(values, rng, criterion=Criterion(fold=0)).max() + 1 > 2


def test_a_group_that_took_in_doublets_is_not_chained_to_their_other_type(rng):
    share = np.concatenate([np.zeros(300), rng.uniform(0.2, 0.5, 100), np.ones(300)])[:, None]
    share = np.abs(share - rng.exponential(0.1, share.shape).clip(0, 0.4) * np.isin(share, (0, 1)))
    first, second = np.exp(rng.normal(0, 1.2, 500) + shifts(rng, 2, share=0.3, size=2))
    first, second = first / first.sum(), second / second.sum()
    values = sequenced(np.log((1 - share) * first + share * second), rng)
    comparer = Comparer(Expression.of(Counts.of(values)), Criterion(), rng, np.zeros((700, 1)))
    pure, doublets, other = summarise(comparer.cells, np.split(np.arange(700), [300, 400]))
    pair = comparer.pair(pure + doublets, other)
    pair, gap = pair._replace(distinctness=10), Gap(20, 0.1, 9, 9, alignment=0.82)
    assert comparer.as_identities({pure, doublets, other}, pair)(gap, [])
    assert not comparer.as_identities({pair.a, other}, pair)(gap, [])


def test_a_type_that_took_in_a_state_needs_only_its_valley(rng):
    kind = np.repeat(np.arange(2), 200)
    values = sequenced(rng.normal(0, 1.2, 500) + shifts(rng, 2, share=0.3, size=2)[kind], rng)
    comparer = Comparer(Expression.of(Counts.of(values)), Criterion(), rng, np.zeros((400, 1)))
    pair = comparer.pair(*summarise(comparer.cells, to_groups(kind)))._replace(distinctness=0.7)
    valley, ripple = Gap(8, 0.12, 7, 7), Gap(1, 0.9, 3, 3)
    assert not comparer.as_identities({pair.a, pair.b}, pair)(valley, [])
    assert comparer.as_identities({pair.b}, pair)(valley, [])
    assert not comparer.as_identities({pair.b}, pair)(ripple, [])


@pytest.mark.parametrize(("damaged", "stays"), [([0, 1, 2], True), ([0], False)])
def test_damaged_cells_are_the_state_of_a_type_only_if_they_are_all_its_own(damaged, stays, rng):
    kind = np.concatenate([np.repeat(np.arange(3), 200), rng.choice(damaged, 90)])
    logs = rng.normal(0, 1.2, 500) + shifts(rng, 3, share=0.4, size=2)[kind]
    logs[600:] -= 10 * (rng.random((90, 500)) < 0.4)
    cells = Expression.of(Counts.of(sequenced(logs, rng)))
    comparer = Comparer(cells, Criterion(), rng, np.zeros((690, 1)))
    clusters = summarise(cells, np.split(np.arange(690), [200, 400, 600]))
    pair = comparer.pair(clusters[0], clusters[3])._replace(distinctness=3)
    gap = Gap(8, 0.2, 6, 6, alignment=0.7)
    assert comparer.as_identities(set(clusters), pair)(gap, clusters) == stays


def test_the_sides_of_a_response_are_joined_again_and_a_larger_group_is_left(rng):
    rows = rng.permutation(400)

    def cluster(start, stop):
        return Cluster(rows[start:stop], np.zeros((3, 1)))

    later = [cluster(0, 90), cluster(90, 200), cluster(200, 230), cluster(230, 400)]
    responding = [(cluster(0, 100), cluster(100, 200)), (cluster(200, 230), cluster(230, 260))]
    assert sorted(map(len, reunited(later, responding))) == [30, 170, 200]


def test_redrawing_sorts_communities_that_were_cut_along_a_gradient(rng):
    kind = np.repeat([0, 1], 300)
    points = rng.normal(size=(600, 5)) * [8, 1, 1, 1, 1] + np.outer(kind, [0, 5, 0, 0, 0])
    mixed = (kind == 1) & (points[:, 0] > -4)
    found, expected = to_labels(redrawn(points, to_groups(1 * mixed)), 600), mixed
    for _ in range(N_REDRAWS):
        expected = LinearDiscriminantAnalysis().fit(points, expected).predict(points)
    assert (found == expected).mean() > 0.99
    assert (found == kind).mean() > (mixed == kind).mean()


def test_a_half_circle_is_aligned_and_types_with_doublets_are_not(rng):
    sides = np.repeat(np.eye(2, dtype="f4"), 400, axis=1)
    axes, noise = rng.normal(size=(2, 200)), rng.normal(size=(800, 200))
    angle = np.linspace(0, np.pi, 800)
    curve = np.column_stack([np.cos(angle), np.sin(angle)]) @ axes
    assert alignment(jnp.asarray(2 * curve + noise), sides) > Criterion.alignment
    share = np.repeat([0, 0.4, 0.6, 1], [385, 15, 15, 385])
    assert alignment(jnp.asarray(np.outer(share, 2 * axes[0]) + noise), sides) < 0.3


def test_stages_of_a_gradient_are_cuts_and_a_finer_type_is_not(rng):
    position, base = np.sort(rng.uniform(-2, 2, (900, 1)), 0), rng.normal(0, 1.2, 500)
    gradient = base + position * shifts(rng, 1, size=0.7)
    two_kinds = base + np.repeat(shifts(rng, 2), 150, 0)
    values = sequenced(np.vstack([gradient, two_kinds, np.tile(base, (300, 1))]), rng)
    cells = Expression.of(Counts.of(values))
    types = summarise(cells, np.split(np.arange(1500), [900, 1200]))
    stages, kinds, noise = divide_into_subtypes(Comparer(cells, Criterion(), rng), types)
    assert stages.is_cut and not kinds.is_cut and noise is None
    assert abs(position[stages.rows[0]].mean() - position[stages.rows[1]].mean()) > 1.5
    assert {tuple(np.sort(rows)) for rows in kinds.rows} == {
        tuple(range(900, 1050)),
        tuple(range(1050, 1200)),
    }


def test_deep_and_shallow_cells_of_one_type_stay_whole(rng):
    depths = np.where(np.arange(1000) % 2, 4000, 400)[:, None]
    values = sequenced(np.tile(rng.normal(0, 1.2, 500), (1000, 1)), rng, depths)
    assert found_labels(values, rng).max() == 0


def test_a_named_programme_is_a_state_even_with_genes_that_its_list_lacks(rng):
    cycling, listed = np.arange(600) % 2, np.arange(500) < 30
    effect = np.where(listed, 3.0, 1.5 * (np.arange(500) < 60))
    values = sequenced(rng.normal(-0.5, 1.2, 500) + cycling[:, None] * effect, rng)
    assert found_labels(values, rng, state_genes=listed).max() == 0
    assert adjusted_rand_score(cycling, found_labels(values, rng)) > 0.95


def test_a_difference_that_all_lineages_share_is_a_state(rng):
    lineage, damaged = np.divmod(np.arange(800) % 8, 2)
    profiles = rng.normal(0, 1.2, 500) + shifts(rng, 4, share=0.3)
    values = sequenced(profiles[lineage] + damaged[:, None] * shifts(rng, 1), rng)
    assert adjusted_rand_score(lineage, found_labels(values, rng)) == 1
    assert found_labels(values, rng, shared_states=False).max() + 1 == 8


@pytest.mark.parametrize("memory", [None, 2**30], ids=["cpu", "accelerator"])
def test_a_type_that_the_sample_missed_is_found_and_a_gradients_tail_is_not(
    rng, memory, as_accelerator
):
    as_accelerator(memory)
    kind = np.arange(12_000) % 2
    kind[-15:] = 2
    profiles = rng.normal(0, 1.2, 500) + shifts(rng, 3, share=0.2)
    gradient = rng.normal(size=(len(kind), 1)) * shifts(rng, 1, size=0.7)
    data = {"rna": measure(sequenced(profiles[kind] + gradient, rng))}
    settings = load_settings(None, {"training": {"sample_size": 500}})
    start = find_start(data, np.full(len(kind), -1), settings)
    used = ~start.held_out
    assert adjusted_rand_score(kind[start.rows[used]], start.labels[used]) == 1
    assert np.count_nonzero(start.labels == 2) >= 12


@pytest.mark.seeds(1)
def test_more_cells_resolve_more_of_an_atlas_and_a_stopped_start_goes_on(seed):
    atlas = plan_simulation(6000, 2000, 25, seed=seed, atlas=True)
    data, unlabelled = {"rna": measure(atlas.counts())}, np.full(6000, -1)
    settings, saved = load_settings(None, {"training": {"sample_size": 300}}), []
    with one_thread():
        milestones = Milestones(save=lambda reached: saved.append(dict(reached)))
        start = find_start(data, unlabelled, settings, milestones=milestones)
        resumed = find_start(data, unlabelled, settings, milestones=Milestones(saved[-2]))
    used = ~start.held_out
    assert saved[0]["sample"]["labels"].max() < 15
    assert adjusted_rand_score(atlas.types[start.rows[used]], start.labels[used]) > 0.9
    np.testing.assert_array_equal(resumed.labels, start.labels)
