import numpy as np
import pytest

from mmidax.data.simulate import simulate


@pytest.fixture
def adata():
    return simulate(60, 150, 3, depth=400)


@pytest.fixture
def values():
    """The whole matrix of some cells' only modality, or of anything measured."""

    def read(source):
        measured = source.modalities["rna"].measured if hasattr(source, "modalities") else source
        return measured.rows.read(0, measured.rows.shape[0]).toarray()

    return read


@pytest.fixture
def logged():
    """A copy of counts normalised to a total and logged to a base."""

    def transform(counts, total=1e4, base=np.e):
        result, dense = counts.copy(), counts.X.toarray().astype(float)
        result.X = np.log1p(dense / dense.sum(1, keepdims=True) * total) / np.log(base)
        return result

    return transform
