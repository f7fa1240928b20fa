import numpy as np

from mmidax.nn.normalise import Normaliser

CENTRE, SPREAD = np.float32([0.5, 1, 2]), np.float32([1, 2, 4])


def test_counts_are_scaled_logged_and_standardised_and_back():
    counts = np.float32([[1, 3, 0], [10, 30, 0], [0, 0, 0]])
    normaliser = Normaliser(CENTRE, SPREAD, 100.0)
    expected = (np.log1p([[25, 75, 0], [25, 75, 0], [0, 0, 0]]) - CENTRE) / SPREAD
    np.testing.assert_allclose(normaliser(counts), expected, rtol=1e-6)
    restored = normaliser.invert(normaliser(counts), counts.sum(1, keepdims=True))
    np.testing.assert_allclose(restored, counts, rtol=1e-5, atol=1e-6)


def test_other_values_are_not_logged_and_missing_ones_sit_at_the_centre():
    normaliser, values = Normaliser(CENTRE, SPREAD), np.float32([-1.5, np.nan, 10])
    np.testing.assert_array_equal(normaliser(values), [-2, 0, 2])
    np.testing.assert_array_equal(normaliser.standardise(values), [-2, np.nan, 2])
