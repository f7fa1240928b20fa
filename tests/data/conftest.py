import numpy as np
import pytest

from mmidax.data.cells import open_cells
from mmidax.data.features import FeatureSpace
from mmidax.data.simulate import simulate


@pytest.fixture
def adata():
    return simulate(60, 150, 3, depth=400)


@pytest.fixture
def values():
    """The whole matrix of some cells' only modality, or of anything measured."""

    def read(source):
        measured = source.modalities["rna"].counts if hasattr(source, "modalities") else source
        return measured.take(range(len(measured))).toarray()

    return read


@pytest.fixture
def logged():
    """A copy of counts normalised to a total and logged to a base."""

    def transform(counts, total=1e4, base=np.e):
        result, dense = counts.copy(), counts.X.toarray().astype(float)
        result.X = np.log1p(dense / dense.sum(1, keepdims=True) * total) / np.log(base)
        return result

    return transform


@pytest.fixture
def blood(adata):
    """The same counts under barcodes and human symbols, with Ensembl ids in `var`."""
    symbols = ["HLA-DRA", "MT-CO1", "IDS", "C1orf54", "7SK", "RP11-34P13.7", "Y_RNA", "ACTB", "LYZ"]
    adata.var_names = [*symbols, *(f"ZNF{i}" for i in range(adata.n_vars - len(symbols)))]
    adata.var = adata.var[[]].assign(gene_ids=[f"ENSG{i:011}" for i in range(adata.n_vars)])
    letters = np.random.default_rng(0).choice(list("ACGT"), (adata.n_obs, 16))
    adata.obs_names = ["".join(row) + "-1" for row in letters]
    return adata


@pytest.fixture
def as_query(values):
    """The values that a model fitted on `training`, or one with that space, sees of a query."""

    def align(training, query, **options):
        if not isinstance(training, FeatureSpace):
            training = FeatureSpace.of(open_cells(training).modalities["rna"])
        cells = open_cells(query, **training.expectations(), **options)
        return values(training.align(cells.modalities["rna"]))

    return align
