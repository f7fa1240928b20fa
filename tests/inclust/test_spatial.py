import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.errors import InputError
from mmidax.inclust.histology import stored_colour


def test_the_neighbours_mean_stays_within_a_section():
    rng = np.random.default_rng(0)
    values, places = rng.random((30, 3)), rng.random((30, 2))
    sections = np.array(["a", "b"] * 14 + ["c"] * 2)
    distances = np.linalg.norm(places[:, None] - places, axis=2) + 9 * (
        sections[:, None] != sections
    )
    expected = values[np.argsort(distances, axis=1)[:, :5]].mean(1)
    expected[-2:] = values[-2:].mean(0)
    for form in (values, sparse.csr_matrix(values)):
        found = mx.inclust.neighbour_mean(form, places, sections, n_neighbours=4)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def visium(image, places, factor):
    library = {"images": {"hires": image}, "scalefactors": {"tissue_hires_scalef": factor}}
    obs = pd.DataFrame(index=[f"spot{i}" for i in range(len(places))])
    return AnnData(obs=obs, obsm={"spatial": places}, uns={"spatial": {"slide": library}})


def test_the_colour_is_the_mean_of_fifty_pixels_square(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(120, 200, 3), dtype=np.uint8)
    places = np.array([[150.0, 60], [10, 110]])
    expected = [image[35:85, 125:175].mean((0, 1)) / 255, image[85:, :35].mean((0, 1)) / 255]
    adata = visium(image, places, 1.0)
    np.testing.assert_allclose(mx.inclust.histology_colour(adata, image), expected, rtol=1e-5)
    # A stored image has a tenth of the full resolution, so the window is 5 of its pixels.
    adata = visium(image, 10 * places, 0.1)
    small = image[58:63, 148:153].mean((0, 1)) / 255
    np.testing.assert_allclose(mx.inclust.histology_colour(adata)[0], small, rtol=1e-5)
    adata.write_h5ad(tmp_path / "slide.h5ad")
    from_file = stored_colour([tmp_path / "slide.h5ad"], adata.obs, 10 * places, None, 50)
    np.testing.assert_allclose(from_file[0], small, rtol=1e-5)


def test_a_missing_or_mismatched_image_is_refused():
    adata = visium(np.ones((20, 20, 3)), np.array([[5.0, 5], [30, 5]]), 1.0)
    with pytest.raises(InputError, match="1 spots lie outside"):
        mx.inclust.histology_colour(adata)
    adata.uns["spatial"]["second"] = adata.uns["spatial"]["slide"]
    with pytest.raises(InputError, match=r"'slide', 'second'.*--section-key"):
        mx.inclust.histology_colour(adata)
    del adata.uns["spatial"]
    with pytest.raises(InputError, match="no image"):
        mx.inclust.histology_colour(adata)


def section(seed):
    """Quarters: left differs faintly from right in expression, and top from bottom in colour."""
    rng, places = np.random.default_rng(seed), 10.0 * np.indices((20, 20)).reshape(2, -1).T
    right, low = (places >= 100).T
    means = np.exp(0.3 * np.outer(right, np.arange(40) % 2) + rng.normal(0, 0.3, 40))
    image = 0.5 * (np.arange(200) >= 95)[:, None, None] + 0.3 * rng.random((200, 200, 3))
    adata = visium(image, places, 1.0)
    obs = adata.obs.assign(truth=2 * right + low, section=f"s{seed}").add_prefix(f"{seed}-", axis=0)
    return AnnData(rng.poisson(2 * means), obs, obsm=dict(adata.obsm), uns=adata.uns)


def test_domains_come_from_neighbours_and_colour_across_sections(tiny_settings):
    both = anndata.concat([section(1), section(2)], uns_merge="first")
    model = mx.inclust.fit(
        both,
        spatial_key="spatial",
        section_key="section",
        histology=True,
        n_new=4,
        config=tiny_settings | {"spatial": {"window": 8}},
        devices=1,
    )
    assert model.type_names == ["0", "1", "2", "3"]
    for adata in (both, section(3)):
        obs = model.predict(adata).obs
        assert adjusted_rand_score(obs["truth"], obs["inclust_type"]) > 0.8
