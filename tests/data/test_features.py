import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mmidax.data.cells import open_cells
from mmidax.data.features import FeatureSpace
from mmidax.errors import InputError

COLUMNS = np.arange(149, 0, -3)


def rna(source, **options):
    return open_cells(source, **options).modalities["rna"]


def space(source):
    saved = json.dumps(FeatureSpace.of(rna(source), COLUMNS).to_dict())
    return FeatureSpace(**json.loads(saved))


@pytest.mark.parametrize("log", [False, True])
def test_gene_order_does_not_matter(adata, logged, values, log):
    adata.var_names = [*adata.var_names[:-1], "gene_2"]
    training = logged(adata) if log else adata
    modality = rna(training)
    features = FeatureSpace.of(modality, COLUMNS[1:])
    expected = values(modality.counts)[:, COLUMNS[1:]]
    assert_array_equal(values(features.align(modality)), expected)
    assert_array_equal(values(features.align(rna(training[:, ::-1]))), expected)


def test_queries_come_onto_a_log_models_scale(adata, logged, values):
    features, expected = space(logged(adata)), logged(adata).X[:, COLUMNS]
    for query in adata, logged(adata, total=1e6, base=2):
        assert_allclose(values(features.align(rna(query))), expected, rtol=1e-4)


def test_counts_for_a_model_whose_total_is_unknown(adata, logged, values):
    training = logged(adata)[:, COLUMNS]
    aligned = values(FeatureSpace.of(rna(training)).align(rna(adata)))
    assert_allclose(np.expm1(aligned).sum(1), np.median(np.expm1(training.X).sum(1)), rtol=1e-4)


@pytest.mark.parametrize("total", [1e4, 1e6])
def test_a_log_query_gives_a_counts_model_its_counts_back(adata, logged, values, total):
    aligned = values(space(adata).align(rna(logged(adata, total=total))))
    assert_allclose(aligned, adata.X.toarray()[:, COLUMNS], rtol=1e-5)


def test_a_tiny_value_does_not_make_a_logged_cell_deep(adata, logged, values):
    query = logged(adata)
    query.X[:, 0] = 1e-4
    assert values(space(adata).align(rna(query))).sum(1).max() < 2e4


def test_a_query_whose_base_cannot_be_seen_takes_the_models(adata, logged, values):
    training = logged(adata, base=2)
    query = training[:2].copy()
    query.X *= np.random.default_rng(0).uniform(0.9, 1, query.shape)
    aligned = values(space(training).align(rna(query)))
    assert_allclose(aligned, query.X[:, COLUMNS] * np.log(2), rtol=1e-5)


def test_missing_genes_are_zeros_and_reported(adata, values, caplog):
    aligned = values(space(adata).align(rna(adata[:, :120])))
    assert_array_equal(aligned, adata.X[:, COLUMNS].toarray() * (COLUMNS < 120))
    assert "40 of the model's 50" in caplog.text


def test_real_values_keep_to_themselves(adata, values):
    real = adata.copy()
    real.X = np.random.default_rng(0).normal(size=adata.shape)
    assert_array_equal(np.isnan(values(space(real).align(rna(real[:, :120])))[0]), COLUMNS >= 120)
    for training, query in (real, adata), (adata, real):
        with pytest.raises(InputError, match="one cannot be made from the other"):
            space(training).align(rna(query))


def test_other_names_are_refused_with_examples(adata):
    features = space(adata)
    adata.var_names = [f"ENSG{i:011}" for i in range(150)]
    with pytest.raises(InputError, match=r"0 of the model's 50.*gene_149.*ENSG00000000000"):
        features.align(rna(adata))
