import numpy as np
import pytest
from scipy import optimize, special, stats

from mmidax.analysis import moderated

DESIGN = np.column_stack([np.ones(8), np.arange(8) % 3, np.arange(8) >= 4])


def test_with_no_noise_and_nothing_to_borrow_it_is_students_test():
    values = np.random.default_rng(0).normal(size=(5, 8)) + 1.5 * DESIGN[:, 2]
    effect, _, p = moderated.linear_effects(DESIGN[:, ::2], values, np.full(8, 1e-4))
    np.testing.assert_allclose(effect, values[:, 4:].mean(axis=1) - values[:, :4].mean(axis=1))
    student = stats.ttest_ind(values[:, 4:], values[:, :4], axis=1).pvalue
    np.testing.assert_allclose(p, student, rtol=0.02)


def test_with_many_deep_columns_it_is_smyths_test_under_the_true_prior(monkeypatch):
    monkeypatch.setattr(moderated, "_MOST_PRIORS", 1)  # His has one prior for all columns.
    rng = np.random.default_rng(0)
    variances = 0.05 * 6 / rng.chisquare(6, (1500, 1))
    logs = np.sqrt(variances) * rng.normal(size=(1500, 8))
    logs[:100] += DESIGN[:, 2]
    terms, squares = np.linalg.lstsq(DESIGN, logs.T)[:2]
    squeezed = (6 * 0.05 + squares) / (6 + 5)
    t = terms[2] / np.sqrt(squeezed * np.linalg.inv(DESIGN.T @ DESIGN)[2, 2])
    effect, _, p = moderated.count_effects(DESIGN, rng.poisson(1e6 * np.exp(logs)), np.ones(8))
    np.testing.assert_allclose(effect, terms[2], atol=0.005)
    smyth = 2 * stats.t.sf(np.abs(t), 11)
    np.testing.assert_allclose(np.log(p), np.log(smyth), rtol=0.1, atol=0.05)


@pytest.mark.parametrize("step", [4, 8, 10])
def test_the_likelihood_ratio_is_that_of_numerical_integration(step):
    counts, sizes = np.array([3.0, 9, 4, 25, 30, 12, 90, 41]), np.array([1.0, 2, 1, 3, 1, 1, 4, 2])
    deviates = np.linspace(-8, 8, 2001)[:, None]

    def best(design):
        def loss(terms):
            means = sizes * np.exp(design @ terms + np.sqrt(moderated._FITTED[step]) * deviates)
            joint = stats.poisson.logpmf(counts, means) + stats.norm.logpdf(deviates)
            return -special.logsumexp(joint, axis=0).sum()

        return optimize.minimize(loss, np.eye(design.shape[1])[0])

    full, null = best(DESIGN), best(DESIGN[:, :2])
    fit = moderated._count_fits(DESIGN, counts[None], sizes[None])[step]
    assert fit.effect[0] == pytest.approx(full.x[2], rel=0.01)
    assert fit.z[0] ** 2 == pytest.approx(2 * (null.fun - full.fun), rel=0.01)
