import numpy as np
import pytest

from mmidax.mmidas.pruning import agreement, prune
from mmidax.mmidas.settings import Pruning
from mmidax.nn import simplex

EVERYONE = np.ones((2, 60), bool)


def pruned(first, second, unseen=EVERYONE, protected=(), **settings):
    """Of four categories, 0 and 1 are each other's second choice."""
    likeness = np.eye(4) + 0.5 * np.eye(4)[[1, 0, 0, 0]]
    ranked = np.argsort(-likeness[np.array([[first, second]])])
    protected = np.isin(np.arange(4), protected)
    active, _ = prune(
        ranked, EVERYONE[:1], unseen, np.ones(4, bool), protected, Pruning(**settings)
    )
    return np.flatnonzero(active).tolist()


def test_counts_give_the_papers_scores():
    choices = np.random.default_rng(0).integers(0, 4, (2, 60))
    found = agreement(choices[None], EVERYONE[:1], EVERYONE, 4)
    assert found.overall == pytest.approx(np.mean(choices[0] == choices[1]))
    np.testing.assert_allclose(found.by_category, simplex.category_consensus(choices, 4), 1e-6)


def test_the_agreement_of_three_arms_by_hand():
    choices = np.array([[0, 0, 1, 1], [0, 1, 1, 1], [0, 0, 1, 2]])
    found = agreement(choices[None], np.ones((1, 4), bool), np.ones((3, 4), bool), 4)
    assert found.overall == pytest.approx((3 + 3 + 2) / 12)


def test_cells_that_both_arms_trained_on_do_not_count():
    choices = np.array([[[0, 0, 0, 0], [0, 0, 0, 1]]])
    unseen = np.array([[0, 0, 1, 0], [0, 0, 0, 1]], bool)
    assert agreement(choices, np.ones((1, 4), bool), unseen, 2).overall == 0.5


def test_modalities_are_compared_with_each_other_where_both_are_present():
    choices = np.array([[[0, 0, 0]] * 2, [[0, 1, 1]] * 2])
    present = np.array([[1, 1, 1], [1, 1, 0]], bool)
    assert agreement(choices, present, np.ones((2, 3), bool), 2).overall == 0.5


def test_one_of_two_confused_categories_survives_and_an_empty_one_goes():
    first, second = [0, 1] * 20 + [2] * 20, [0] * 24 + [1] * 16 + [2] * 20
    assert pruned(first, second) == [0, 2]
    assert pruned(first, second, per_round=1) == [0, 1, 2]
    assert pruned(first, second, protected=[0, 1, 3]) == [0, 1, 2, 3]


def test_a_type_that_the_other_modality_missed_is_not_pruned_for_a_stray_cell():
    kind = np.arange(60) // 20
    present = np.array([np.ones(60, bool), np.arange(60) <= 40])
    ranked = np.argsort(-np.eye(3)[np.array([[kind] * 2, [kind % 2] * 2])])
    assert prune(ranked, present, EVERYONE, np.ones(3, bool), np.zeros(3, bool), Pruning())[0].all()


def test_a_rare_category_with_no_hidden_cell_is_kept():
    choices = [0] * 29 + [1] * 29 + [2, 3]
    assert pruned(choices, choices, unseen=EVERYONE & (np.arange(60) < 50)) == [0, 1, 2, 3]
