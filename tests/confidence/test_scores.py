"""The parts of the confidence, on plain arrays."""

import numpy as np
import pytest
from scipy import sparse, special, stats
from sklearn.metrics import roc_auc_score

from mmidax.confidence.calibration import fit_calibration
from mmidax.confidence.doublets import RATE, fit_make_up
from mmidax.confidence.flags import made_of_doublets, made_of_dying_cells
from mmidax.confidence.scoring import depths, fit_scorer, score_cells
from mmidax.confidence.simulation import as_counts, shallower
from mmidax.confidence.type_model import Imputer, TypeModel
from mmidax.confidence.unmeasured import measured_by_group
from mmidax.data.survey import measure
from mmidax.nn.normalise import log_normalised


def test_filling_is_the_conditional_mean_of_the_gaussian():
    rng, ones = np.random.default_rng(0), np.ones(12)
    means, states, noise = rng.normal(size=(4, 12)), rng.normal(size=(2, 12)), rng.uniform(1, 2, 12)
    seen, x = np.arange(12) % 3 > 0, rng.normal(size=(5, 12))
    covariance = np.cov(means.T, bias=True) + states.T @ states + np.diag(noise)
    slopes = np.linalg.solve(covariance[seen][:, seen], covariance[seen][:, ~seen])
    expected, centre = x.copy(), means.mean(0)
    expected[:, ~seen] = centre[~seen] + (x - centre)[:, seen] @ slopes
    imputer = Imputer.of(TypeModel(means, states, noise, ones, ones), seen, False)
    np.testing.assert_allclose(imputer.fill(x), expected, atol=1e-5)


def test_a_batch_of_one_type_measured_every_gene_and_a_zero_filled_one_did_not(blood):
    counts = blood(0, B=600, T=600, Mono=600).X.toarray()
    counts[1200:, ::3] = 0
    measured = measured_by_group(measure(counts), np.arange(1800) // 600)
    assert measured[:2].all()
    np.testing.assert_array_equal(measured[2], counts[1200:].any(0))


def test_calibration_finds_the_temperature_and_the_drift_at_each_depth():
    rng = np.random.default_rng(0)
    logits, shortfall = rng.normal(0, 6, (9000, 4)), rng.choice([0.0, 1, 2], (9000, 1))
    true = 0.5 * np.exp(-0.6 * shortfall) * logits + (shortfall > 0) * np.array([1, 0, 0, -1])
    truth = (true + rng.gumbel(size=logits.shape)).argmax(1)
    found = fit_calibration(logits, truth, shortfall[:, 0])(logits, shortfall[:, 0])
    assert np.abs(special.softmax(found, 1) - special.softmax(true, 1)).max() < 0.06


def test_the_likelihood_ratio_of_doublets_is_not_blunted_by_those_in_the_data():
    rng = np.random.default_rng(0)
    measured = rng.normal(3 * (rng.random((5000, 1)) < 0.7 * RATE))
    simulated = rng.normal(3 * (rng.random((3000, 1)) < 0.7))
    weights, alike = fit_make_up(measured, simulated)
    x = np.array([1.0, 1.5, 2])
    expected = stats.norm.logpdf(x, 3) - stats.norm.logpdf(x)
    np.testing.assert_allclose(weights[0] * x + weights[1], expected, atol=0.4)
    assert alike == pytest.approx(0.3, abs=0.05)


def test_only_types_of_doublets_or_dying_cells_are_flagged(blood, dying):
    cells, spare = blood(0, T=200, B=150, Mono=150, DC=30).X, blood(1, T=120, B=60).X
    between = np.random.default_rng(0).binomial(
        (spare[:30] + spare[120:150]).toarray().astype(int), 0.5
    )
    made = [spare[30:60] + spare[150:], between, 2 * spare[60:90], dying(spare[90:120])]
    counts = sparse.csr_array(sparse.vstack([cells, *map(sparse.csr_matrix, made)]), dtype="f4")
    types = np.repeat(np.arange(8), [200, 150, 150, 30, 30, 30, 30, 30])
    assert np.flatnonzero(made_of_doublets(counts, types, np.bincount(types))).tolist() == [4]
    shares, detected = counts[:, :8].sum(axis=1) / counts.sum(axis=1), np.diff(counts.indptr)
    flagged = made_of_dying_cells(shares, detected, types, np.ones(len(types)))
    assert np.flatnonzero(flagged).tolist() == [7]


def test_logs_are_thinned_as_their_counts_are(blood):
    counts, rates = sparse.csr_array(blood(0, T=20).X), np.full(20, 0.25)
    logs = log_normalised(counts)
    np.testing.assert_allclose(as_counts(logs, "log").toarray(), counts.toarray(), rtol=1e-4)
    thin = shallower(counts, "counts", rates, np.random.default_rng(0))
    assert thin.sum() / counts.sum() == pytest.approx(0.25, abs=0.01)
    found = shallower(logs, "log", rates, np.random.default_rng(0))
    np.testing.assert_allclose(found.toarray(), log_normalised(thin).toarray(), atol=1e-3)


@pytest.mark.parametrize(("scale", "n_types"), [("log", 3), ("real", 3), ("log", 1)])
def test_a_new_type_stands_out_on_other_scales_and_beside_one_type(blood, scale, n_types):
    sizes = dict.fromkeys(["T", "NK", "Mono"][:n_types], 100)
    axes = np.random.default_rng(0).normal(size=(500, 100)).astype("f4")

    def values(seed, **sizes):
        logs = log_normalised(sparse.csr_array(blood(seed, **sizes).X), 1000)
        return logs if scale == "log" else sparse.csr_array(logs @ axes)

    cells, types = values(0, **sizes), np.repeat(np.arange(n_types), 100)
    x, no_genes = cells.toarray(), np.zeros(cells.shape[1], "f4")
    fitted = fit_scorer(cells, x, types, np.ones(len(x)), scale, lambda v, _: v.toarray(), no_genes)
    query = values(1, B=100, **sizes)
    scores = score_cells(*fitted, query.toarray(), depths(query))[0]
    new = np.arange(query.shape[0]) < 100
    assert roc_auc_score(new, scores.novelty) > 0.98
    assert scores.novelty[new].mean() > 0.8
    assert scores.belonging[~new].mean() > 0.95
