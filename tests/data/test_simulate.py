import anndata
import numpy as np
import pytest

from mmidax.data import simulate as simulation


@pytest.mark.parametrize("atlas", [False, True])
def test_a_written_simulation_is_the_one_in_memory(tmp_path, monkeypatch, atlas):
    monkeypatch.setattr(simulation, "_BLOCK_VALUES", 1000)
    simulation.write_simulation(tmp_path / "a.h5ad", 90, 40, 7, sort=True, atlas=atlas)
    written, held = (
        anndata.read_h5ad(tmp_path / "a.h5ad"),
        simulation.simulate(90, 40, 7, sort=True, atlas=atlas),
    )
    np.testing.assert_array_equal(written.X.toarray(), held.X.toarray())
    assert written.obs["cell_type"].cat.codes.is_monotonic_increasing


def test_simulated_counts_have_the_planted_moments():
    plan = simulation.plan_simulation(4000, 100, 1, depth=1000)
    counts = plan.counts().toarray()
    means = np.exp(plan.log_means + np.outer(plan.gradient, plan.gradient_effect))
    means *= (plan.depths / means.sum(1))[:, None]
    residuals = (counts - means) / np.sqrt(means + means**2 / 5)
    assert (residuals.mean(), residuals.var()) == pytest.approx((0, 1), abs=0.02)
    assert np.count_nonzero(plan.gradient_effect) == 10


def test_an_atlas_nests_its_types_and_gives_each_subclass_a_gradient():
    plan = simulation.plan_simulation(5000, 2000, 1000, atlas=True)
    differing = (plan.log_means[0] != plan.log_means[[1, 5, 25, 125]]).mean(axis=1)
    untouched = np.cumprod((1 - np.array([0.025, 0.04, 0.08, 0.15])) ** 2)
    np.testing.assert_allclose(differing, 1 - untouched, atol=0.02)
    effects = np.unique(plan.gradient_effect, axis=0)
    assert len(effects) == 40 and (np.count_nonzero(effects, axis=1) == 160).all()
    assert (np.diff(plan.types // 125) >= 0).all() and (np.diff(plan.types) < 0).any()
    assert np.median(plan.depths) == pytest.approx(2000, rel=0.03)


def test_an_atlas_records_its_levels():
    cells = simulation.simulate(3000, 20, 130, atlas=True)
    assert cells.obs[["class", "subclass", "family"]].nunique().tolist() == [2, 6, 26]
    assert cells.varm["gradient_effect"].shape == (20, 6)
