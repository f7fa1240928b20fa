"""Batches are taken out, and the types that only some of them hold are not."""

from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import mmidax as mx
from mmidax.cluster.components import components
from mmidax.cluster.contrasts import summarise
from mmidax.cluster.criterion import Criterion
from mmidax.cluster.discovery import Start, find_types
from mmidax.cluster.gaps import Gap
from mmidax.cluster.joining import Comparer
from mmidax.data.counts import Counts
from mmidax.data.groups import to_labels
from mmidax.data.simulate import plan_simulation
from mmidax.preprocess.expression import Expression
from mmidax.preprocess.pca import one_thread


def batched(sizes, seed=0):
    """`sizes[batch][type]` cells, where a batch changes every gene by more than a type does."""
    sizes = np.array(sizes)
    pairs = np.repeat(np.arange(sizes.size), sizes.ravel())
    plan = plan_simulation(len(pairs), 500, sizes.shape[1], seed=seed)
    effects = np.random.default_rng(seed).normal(0, 0.4, (len(sizes), 1, 500))
    log_means = (plan.log_means + effects).reshape(sizes.size, -1).astype("f4")
    batches, types = np.divmod(pairs, sizes.shape[1])
    obs = {"batch": np.array(["none", "b", "c", "d"])[batches], "truth": types, "code": batches}
    obs = pd.DataFrame(obs | {"gradient": plan.gradient}, index=map(str, range(len(pairs))))
    counts = replace(plan, log_means=log_means, types=pairs).counts()
    return anndata.AnnData(sparse.csr_matrix(counts), obs=obs)


def expression(adata):
    return Expression.of(Counts.of(adata.X), adata.obs["code"].to_numpy())


def agreement(adata, cells):
    return adjusted_rand_score(adata.obs["truth"], cells.obs["mmidax_type"])


@pytest.fixture(scope="module")
def everything():
    return batched([[200, 200, 150, 0], [150, 250, 100, 150], [0, 1, 0, 0], [150, 10, 0, 40]])


@pytest.fixture(scope="module")
def reference(everything):
    return everything[everything.obs["batch"] != "d"].copy()


@pytest.fixture(scope="module")
def model(reference):
    streamed = {"start": {"repeats": 3}, "training": {"sample_size": 900, "batch_size": 64}}
    blind = anndata.AnnData(reference.X, obs=reference.obs[["batch"]])
    return mx.fit(blind, batch_key="batch", config=streamed, devices=1)


def test_types_span_batches_and_one_batchs_own_type_survives(model, reference):
    cells = model.predict(reference)
    assert len(model.types) == 4 and agreement(reference, cells) > 0.95
    assert cells.uns["mmidax"]["batch_key"] == "batch"


def test_the_state_follows_the_gradient_and_not_the_batch(model, reference):
    shared = reference[(reference.obs["truth"] == 0).to_numpy()]
    states = np.c_[model.predict(shared).obsm["X_mmidax_state"], np.ones(len(shared))]

    def explained(column):
        target = shared.obs[column].to_numpy(float)
        return 1 - np.linalg.lstsq(states, target)[1][0] / len(target) / target.var()

    assert explained("gradient") > 0.7 and explained("code") < 0.1


def test_batches_are_matched_by_name_whatever_cells_come_along(model, reference):
    whole = model.predict(reference)
    part = reference[::-40].copy()
    part.obs["batch"] = pd.Categorical(part.obs["batch"], ["unused", "none", "c", "b"])
    for cells in (part, part[:1]):
        expected = whole[cells.obs_names].obsm["X_mmidax"]
        np.testing.assert_allclose(model.predict(cells).obsm["X_mmidax"], expected, atol=1e-4)


def test_a_new_batch_with_an_odd_mix_is_adapted_to(model, everything, reference, tmp_path):
    with pytest.raises(mx.InputError, match=r"not seen the batch 'd'.*--adapt"):
        model.predict(everything)
    model.adapt(everything).save(tmp_path)
    cells = mx.load(tmp_path).predict(everything)
    assert agreement(everything, cells) > 0.95
    before = model.predict(reference).obsm["X_mmidax"]
    np.testing.assert_allclose(cells[reference.obs_names].obsm["X_mmidax"], before, atol=1e-4)

    query = anndata.AnnData(everything[everything.obs["batch"] == "d"].X)
    with pytest.raises(mx.InputError, match=r"column 'batch', which these cells lack.*--adapt"):
        model.predict(query)
    alone = model.adapt(query).predict(query).obsm["X_mmidax"]
    np.testing.assert_allclose(alone, cells.obsm["X_mmidax"][-len(query) :], atol=1e-4)


@pytest.mark.parametrize(
    ("key", "message"), [("gradient", "too many for batches"), ("gap", "1 cell.* have no gap")]
)
def test_a_column_that_cannot_hold_batches_is_refused(reference, key, message):
    adata = reference.copy()
    adata.obs["gap"] = adata.obs["batch"].where(adata.obs_names != "5")
    with pytest.raises(mx.InputError, match=message):
        mx.fit(adata, batch_key=key)


def first_types(adata):
    with one_thread():
        return find_types(expression(adata), Start(), np.random.default_rng(0))[0]


@pytest.mark.seeds(6, always=[0, 5])
def test_two_similar_types_that_never_share_a_batch_stay_two(seed):
    adata = batched([[200, 0, 150, 150, 150], [0, 200, 150, 150, 150]], seed)
    groups = first_types(adata)
    assert len(groups) == 5
    assert adjusted_rand_score(adata.obs["truth"], to_labels(groups, len(adata))) > 0.9


@pytest.mark.seeds(6, xfails={3: "One sibling has no marker of its own, and passes for a copy."})
def test_four_siblings_that_were_sorted_into_a_batch_each_stay_four(seed):
    adata = batched(120 * np.eye(4, dtype=int), seed)
    groups = first_types(adata)
    assert len(groups) == 4
    assert adjusted_rand_score(adata.obs["truth"], to_labels(groups, len(adata))) > 0.9


@pytest.mark.seeds(6, always=[0, 3])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([[150, 150, 150, 150], [150, 0, 0, 0]], id="a batch of one known type"),
        pytest.param([[150, 150, 150, 150, 0], [0, 0, 0, 0, 150]], id="a batch of a new type"),
        pytest.param(120 * np.eye(16, dtype=int)[::5], id="sorted samples of four families"),
        pytest.param([[200], [200], [200]], id="one type"),
    ],
)
def test_a_batch_of_one_type_is_joined_only_to_that_type(sizes, seed, request):
    adata = batched(sizes, seed)
    truth, groups = adata.obs["truth"].to_numpy(), first_types(adata)
    assert sorted(np.bincount(truth[rows]).argmax() for rows in groups) == sorted(set(truth))
    if request.node.callspec.id == "3-a batch of a new type":
        reason = "Mixed communities put a tenth of one type's cells with its sibling."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert adjusted_rand_score(truth, to_labels(groups, len(adata))) > 0.9


def test_groups_that_are_mostly_of_two_batches_must_differ_within_one():
    adata = batched([[300, 100], [300, 100]])
    cells, (truth, batch) = expression(adata), adata.obs[["truth", "code"]].to_numpy().T
    positions = components(
        cells, summarise(cells, [np.arange(len(cells))]), np.random.default_rng(0)
    )[0]
    comparer = Comparer(
        cells, Criterion(), np.random.default_rng(0), positions, typical_sharpness=0.02
    )

    def mostly(kind, own):
        strays = np.flatnonzero((truth == kind) & (batch != own))[:100]
        return np.union1d(np.flatnonzero((truth == kind) & (batch == own)), strays)

    def are_types(second):
        pair = comparer.pair(*summarise(cells, [mostly(0, 0), second]))
        assert pair.distinctness > comparer.criterion.distinctness
        return comparer.as_types(pair)(Gap(20, 0.1, 6, 6), [])

    copy = np.flatnonzero((truth == 0) & (batch == 1))[100:]
    assert not are_types(copy)
    assert are_types(np.flatnonzero((truth == 1) & (batch == 1)))
