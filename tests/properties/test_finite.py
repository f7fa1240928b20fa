"""The loss and its gradient are finite for any valid counts."""

from functools import cache, partial

import chex
import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mmidax.batch import Batch, View
from mmidax.mmidas import objective
from mmidax.mmidas.initialise import build_modalities
from mmidax.mmidas.settings import load_settings
from mmidax.nn.normalise import Normaliser

SHAPE = (6, 8)
KEY = jax.random.key(0)
SMALL = {"architecture": {"hidden": 4, "embedding": 3}}
COUNT = st.sampled_from([0, 1, 2**-20, 10**6]) | st.floats(0, 2**24, width=32)

jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@cache
def loss_and_gradient(likelihood):
    chosen = load_settings(None, SMALL, {"likelihood": likelihood})
    modalities = build_modalities(chosen, {"rna": ("counts", SHAPE[1])}, 3)
    params, statistics = jit(lambda key: objective.init(key, modalities))(KEY)
    context = objective.Context(
        np.ones(3, bool), objective.Weights(), {"rna": Normaliser(total=1e4)}
    )
    cells = np.arange(SHAPE[0])

    def loss(params, counts):
        batch = Batch({"rna": View(counts, np.ones((len(cells), 1), bool))}, cells, cells)
        return objective.loss(params, statistics, batch, context, KEY, modalities=modalities)[0]

    return partial(jit(jax.value_and_grad(loss)), params)


@pytest.mark.parametrize("likelihood", ["nb", "zinb", "gaussian"])
@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(counts=arrays(np.float32, SHAPE, elements=COUNT))
@example(counts=np.zeros(SHAPE, np.float32))
@example(counts=np.full(SHAPE, 1e-37, np.float32))
@example(counts=np.full(SHAPE, 2**24, np.float32))
@example(counts=np.eye(*SHAPE, dtype=np.float32) * 10**6)
def test_the_loss_and_its_gradient_are_finite(likelihood, counts):
    chex.assert_tree_all_finite(jax.device_get(loss_and_gradient(likelihood)(counts)))
