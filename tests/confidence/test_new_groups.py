"""What a platform can do to known types makes no group new."""

import numpy as np
from scipy import sparse

from mmidax.confidence.known_groups import KnownGroups, log_shares
from mmidax.confidence.profiles import fit_profiles
from mmidax.mmidas.all_genes import AllGenes
from mmidax.mmidas.new_groups import NewGroup, new_groups, without_known

N_GENES, N_CELLS = 600, 150
RATES = np.full((3, N_GENES), 0.5)
RATES[:, 300:] = 0.01
for k in range(3):
    RATES[k, 300 + 40 * k : 340 + 40 * k] = 1


def draw(rates, seed):
    rng, means = np.random.default_rng(seed), np.repeat(rates, N_CELLS, axis=0)
    return rng.poisson(means * rng.gamma(10, 0.1, means.shape)).astype("f4")


def new_among(counts, types=(0, 1, 2)):
    """The numbers of the new groups, each of which was given one of the `types`."""
    groups, genes = np.arange(len(counts)) // N_CELLS, [f"G{i}" for i in range(N_GENES)]
    reference = sparse.csr_array(draw(RATES, 0)), np.repeat(range(3), N_CELLS), np.full(3, N_CELLS)
    query = sparse.csr_array(counts), np.array(types)[groups], groups
    return [groups[new.rows[0]] for new in new_groups(fit_profiles(*reference), *query, genes)]


def test_more_of_a_types_markers_is_new_only_beside_the_type_itself():
    louder = RATES.copy()
    louder[0, 300:340] *= 5
    assert new_among(draw(louder, 1)) == []
    assert new_among(draw(np.vstack([RATES, louder[0]]), 1), (0, 1, 2, 0)) == [3]


def test_a_drift_without_markers_must_be_wide_if_the_known_types_drift_too():
    def drifted(n_genes, n_in_others):
        rates = np.vstack([RATES, RATES[0]])
        rates[3, :n_genes] *= np.resize([3.5, 1 / 3.5], n_genes)
        for k in range(3):
            rates[k, 250 + 10 * k : 250 + 10 * k + n_in_others] /= 3.5
        return new_among(draw(4 * rates, 1), (0, 1, 2, 0))

    assert (drifted(50, 0), drifted(50, 10), drifted(250, 10)) == ([3], [], [3])


def test_genes_are_ambient_if_every_group_has_them():
    gained = np.zeros(N_GENES)
    gained[340:420] = 2  # The markers of the other types, which hide it from the factors.
    deep = RATES * np.where(np.arange(N_GENES) < 300, 1, 10)
    assert new_among(draw(deep + gained, 1)) == []
    assert new_among(draw(deep + gained * [[1], [0], [0]], 1)) == [0]


def test_one_huge_cell_does_not_speak_for_its_group():
    counts = draw(RATES, 1)
    counts[0, -8:] = 2000
    assert new_among(counts) == []


def test_a_group_is_known_if_the_reference_had_one_as_far_out_in_the_same_type():
    def with_tail(fold, seed):
        """Each type, and then a group of the first with 20 genes of its own."""
        tail = RATES[0] * np.where(np.arange(N_GENES) >= 580, fold, 1)
        return sparse.csr_array(draw(np.vstack([RATES, tail]), seed))

    types, markers = np.repeat([0, 1, 2, 0], N_CELLS), np.arange(580, 590)
    usual = np.log(RATES[0] / RATES[0].sum())
    seen = log_shares(with_tail(300, 1), np.arange(len(types)) // N_CELLS)[3]

    def known(fold, k=0):
        return KnownGroups.of(with_tail(fold, 0), types).reach(k, markers, usual, seen)

    assert known(300)
    assert not known(300, k=1)
    assert not known(8)
    assert not known(1)


def test_known_groups_are_dropped_from_a_query_with_fewer_genes_in_another_order():
    def with_tails(tails, seed):
        """Each type, and then for each (type, first gene) a group with 20 genes of its own."""
        rates = np.vstack([RATES, *(RATES[k] for k, _ in tails)])
        for row, (_, first) in enumerate(tails, 3):
            rates[row, first : first + 20] *= 300
        return draw(rates, seed), np.repeat([0, 1, 2, *(k for k, _ in tails)], N_CELLS)

    counts, types = with_tails([(0, 580)], 0)
    reference = sparse.csr_array(counts), types
    known = AllGenes.of(fit_profiles(*reference, np.bincount(types)), KnownGroups.of(*reference))
    tails, genes = [(0, 580), (0, 560), (1, 580)], np.arange(N_GENES)[:100:-1]
    counts, types = with_tails(tails, 1)
    found = [
        NewGroup(N_CELLS * row + np.arange(N_CELLS), 1.0 * np.isin(genes, first + np.arange(20)))
        for row, (_, first) in enumerate(tails, 3)
    ]
    left = without_known(found, known, genes, sparse.csr_array(counts[:, genes]), types)
    assert [group.rows[0] // N_CELLS for group in left] == [4, 5]


def test_the_known_groups_hold_nothing_of_a_gene_that_one_cell_has():
    counts, types = draw(RATES, 0), np.repeat(range(3), N_CELLS)
    counts[:, -2:] = 0
    counts[7, -1] = 1
    kept = KnownGroups.of(sparse.csr_array(counts), types).log_shares
    np.testing.assert_array_equal(kept[:, -1], kept[:, -2])
