"""What a platform can do to known types makes no group new."""

import numpy as np
from scipy import sparse

from mmidax.confidence.profiles import Profiles, fit_profiles
from mmidax.mmidas.new_groups import NewGroup, beyond_states, new_groups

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


def test_a_group_that_its_state_explains_is_not_new_unless_the_model_lacks_its_markers():
    usual, rows = np.full((1, 100), 5.0), np.arange(50)
    raised = usual[0] * np.where(np.arange(100) < 10, 20, 1)
    profiles = Profiles(usual, np.ones(100), np.zeros((0, 100)), np.array([500]))
    found = [NewGroup(rows, np.log(raised / usual[0]))]
    counts = sparse.csr_array(np.tile(raised, (50, 1)))

    def kept(levels):
        return len(beyond_states(found, profiles, counts, 0 * rows, lambda _: levels))

    assert (kept(raised), kept(usual[0])) == (0, 1)
    assert kept(np.where(np.arange(100) < 9, np.nan, raised)) == 1
