import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from mmidax.analysis import state_against_metadata
from mmidax.errors import InputError


@pytest.fixture(scope="module")
def cells():
    """A donor's score sets the first state; the second is a fingerprint of the donor."""
    rng = np.random.default_rng(0)
    donor = np.repeat(np.arange(30), 10)
    score, fingerprint = rng.normal(size=(2, 30))
    states = np.column_stack([score[donor], fingerprint[donor]]) + rng.normal(0, 0.02, (300, 2))
    obs = {
        "mmidax_type": pd.Categorical(["rare"] * 5 + ["common"] * 295),
        "donor": donor,
        "score": np.where(donor == 29, np.nan, 100 + 20 * score[donor]),
        "shuffled": rng.permutation(score)[donor],
        "region": np.where(score[donor] > 0, "front", "back"),
    }
    obs = pd.DataFrame(obs, index=map(str, range(300)))
    return AnnData(obs=obs, obsm={"X_mmidax_state": states})


def scored(cells, name, **options):
    return state_against_metadata(cells, name, n_folds=4, **options).set_index("type")


@pytest.mark.parametrize("method", ["forest", "neural"])
def test_planted_metadata_is_recovered_on_held_out_donors(cells, method):
    numbers = scored(cells, "score", method=method)
    assert numbers["score"]["common"] > 0.75
    assert numbers.loc["common", ["chance", "n_cells", "n_donors"]].tolist() == [0, 285, 29]
    assert np.isnan(numbers["score"]["rare"])
    classes = scored(cells, "region", method=method).loc["common"]
    assert classes["score"] > 0.85
    assert classes["chance"] == 0.5


@pytest.mark.parametrize("column", ["donor", "donor_id", "Patient ID"])
def test_a_shuffled_score_leaks_only_when_donors_are_split(cells, column):
    cells = AnnData(obs=cells.obs.rename(columns={"donor": column}), obsm=dict(cells.obsm))
    assert scored(cells, "shuffled")["score"]["common"] < 0.1
    assert scored(cells, "shuffled", hold_out_donors=False)["score"]["common"] > 0.6


def test_a_column_named_donor_comes_before_others_of_its_kind(cells):
    cells.obs.insert(0, "animal", "mouse")
    assert scored(cells, "score")["n_donors"]["common"] == 29


def test_a_mistyped_column_is_named(cells):
    with pytest.raises(InputError, match=r"no column 'Donor'.*donor"):
        scored(cells, "score", donor_key="Donor")
