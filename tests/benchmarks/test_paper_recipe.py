import pytest
from paper_recipe import N_TYPES, planted, scaled_down
from sklearn.metrics import adjusted_rand_score

from mmidax.engine import Devices
from mmidax.mmidas.recipe import fit_arrays
from mmidax.mmidas.settings import load_settings


@pytest.mark.seeds(2)
def test_eq_19_and_pruning_recover_planted_types_from_random_weights(seed):
    cheaper = {"max_types": N_TYPES + 2, "augmenter": "none", "likelihood": "gaussian"}
    settings = load_settings("paper-sea-ad", scaled_down(seed, 2000, 2000), cheaper)
    counts, types = planted(seed, 200, 4000)
    fit = fit_arrays(counts, settings, devices=Devices.use(1))
    assert fit.record.path[0]["n_types"] == N_TYPES + 2
    assert len(fit.categories) == N_TYPES
    assert adjusted_rand_score(types, fit.assignment.category) >= 0.9
