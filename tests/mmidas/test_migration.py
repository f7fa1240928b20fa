"""Models that earlier releases saved give what those releases gave."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import mmidax as mx

SAVED = Path(__file__).parent / "saved"
FOLDERS = [SAVED / "format-2", SAVED / "format-2-edited"]
FOLDERS.append(SAVED.parents[1] / "inclust" / "saved" / "format-2")


@pytest.mark.parametrize("folder", FOLDERS, ids=["mmidas", "edited", "inclust"])
def test_format_2_gives_its_types_states_and_confidence_also_when_saved_again(folder, tmp_path):
    expected, opened = anndata.read_h5ad(folder / "expected.h5ad"), mx.load(folder)
    opened.save(tmp_path)
    for model in (opened, mx.load(tmp_path)):
        found = model.predict(anndata.AnnData(expected.X, expected.obs[["batch"]], expected.var))
        results = expected.obs.filter(like=model.KEY)
        assert len(results.columns) >= 3
        pd.testing.assert_frame_equal(
            found.obs[results.columns].astype(results.dtypes).reset_index(drop=True),
            results.reset_index(drop=True),
            atol=1e-3,
        )
        for name, values in expected.obsm.items():
            np.testing.assert_allclose(found.obsm[name], values, atol=1e-3)


def test_an_edited_model_of_format_2_decodes_and_can_be_edited_further():
    model, cells = mx.load(FOLDERS[1]), anndata.read_h5ad(FOLDERS[1] / "expected.h5ad")
    assert model.type_names == ["joined", "left", "right"]
    assert not model.programmes["supported"].any()
    observed = np.log1p(1e4 * cells.X / cells.X.sum(1, keepdims=True))
    decoded = model.decode(cells.obs["mmidax_type"], cells.obsm["X_mmidax_state"])
    markers = slice(0, 16)  # They tell the joined type's members apart.
    assert np.corrcoef(observed[:, markers].ravel(), decoded[:, markers].ravel())[0, 1] > 0.75
    states = model.rename({"left": "right"}).predict(cells).obsm["X_mmidax_state"]
    np.testing.assert_allclose(states, cells.obsm["X_mmidax_state"], atol=1e-3)
