import numpy as np
import pytest

from mmidax.data.survey import measure
from mmidax.preprocess.sampling import sample_and_hold_out, stratified_sample, thinned


def test_a_sample_has_the_fewest_asked_of_each_group_and_no_unusable_cell():
    labels, usable = np.repeat([-1, 0, 1], [9960, 30, 10]), np.arange(10_000) % 2 == 0
    rows = stratified_sample(usable, 100, [(labels, 12)])
    assert usable[rows].all() and (np.diff(rows) > 0).all()
    assert np.bincount(labels[rows] + 1)[1:].tolist() == [12, 5]
    assert 100 < len(rows) <= 117


def test_held_out_cells_have_every_modality_and_spare_scarce_labels():
    rna, protein = np.ones((2, 1000, 3))
    protein[::2] = 0
    labels = np.where(np.arange(1000) < 200, np.arange(1000) // 5, -1)
    rows, held_out = sample_and_hold_out(
        {"rna": measure(rna), "adt": measure(protein)}, labels, 1000
    )
    assert held_out.sum() == 40
    assert (rows[held_out] % 2 == 1).all() and (labels[rows[held_out]] < 0).all()


@pytest.mark.parametrize(("n", "expected"), [(0, []), (3, [0, 1, 2]), (7, [0, 3, 6])])
def test_thinning_spreads_over_all_rows(n, expected):
    assert thinned(np.arange(n), 3).tolist() == expected
