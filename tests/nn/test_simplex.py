import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from mmidax.nn import noise, simplex

A, B = np.random.default_rng(0).dirichlet(np.full(4, 2), (2, 20))


def measures(a, b, active=True):
    mask = jnp.ones(len(a), bool)
    spreads = simplex.category_spread(a, mask, 1e-4), simplex.category_spread(b, mask, 1e-4)
    return jnp.stack(
        [
            simplex.aitchison_distance(a, b, active),
            simplex.perturbed_distance(a, b, *spreads, active),
            simplex.entropy(a, active),
            simplex.agreement_loss(jnp.log(a), jnp.log(b), active),
        ]
    )


def test_measures_match_their_formulas():
    ratios = np.log(A / B)
    scaled = [np.log(q) / np.sqrt(q.var(0, ddof=1) + 1e-4) for q in (A, B)]
    expected = [
        ((ratios[:, :, None] - ratios[:, None, :]) ** 2).sum((1, 2)) / (2 * 4),
        ((scaled[0] - scaled[1]) ** 2).sum(1),
        stats.entropy(A, axis=1),
        -np.log((A * B).sum(1)),
    ]
    np.testing.assert_allclose(jax.jit(measures)(A, B), expected, rtol=1e-4)


def test_a_pruned_category_adds_no_value_and_no_gradient():
    active = np.array([True] * 4 + [False])
    a, b = np.c_[A, A[:, 0]], np.c_[B, B[:, 1]]
    np.testing.assert_allclose(
        jax.jit(measures)(a, b, active), jax.jit(measures)(A, B), rtol=1e-5, atol=1e-6
    )
    slope = jax.jit(jax.grad(lambda a: measures(a, b, active).sum()))(a)
    assert not slope[:, 4].any()
    assert slope[:, :4].all()


def test_arms_that_disagree_with_confidence_are_still_pulled_together():
    def loss(logits):
        return simplex.agreement_loss(jax.nn.log_softmax(logits), jnp.array([-500.0, 0.0]))

    np.testing.assert_allclose(jax.grad(loss)(jnp.array([200.0, 0.0])), [1, -1])


def test_gumbel_softmax_draws_active_categories_at_their_rates():
    q, active = jnp.array([0.6, 0.3, 0.1, 0.0]), jnp.array([True, True, True, False])
    keys = noise.derive(jax.random.key(0), jnp.arange(20_000))

    def sample(q, straight_through):
        return simplex.gumbel_softmax(keys, q, active, 2.0, straight_through)

    hard, soft = sample(q, True), sample(q, False)
    assert set(np.unique(hard)) == {0, 1}
    np.testing.assert_allclose(hard.mean(0), q, atol=0.01)
    np.testing.assert_allclose(soft.sum(1), 1, rtol=1e-5)
    assert not soft[:, 3].any()
    slopes = [jax.grad(lambda q, s=s: sample(q, s)[:, 0].mean())(q) for s in (True, False)]
    np.testing.assert_allclose(*slopes, rtol=1e-5)
    assert slopes[0][0] > 0


def test_consensus_by_hand():
    categories = jnp.array([[0, 0, 1, 1], [0, 1, 1, 1], [0, 0, 1, 2]])
    expected = [(1 / 2 + 1 + 1 / 2) / 3, (2 / 3 + 1 / 2 + 1 / 3) / 3, 0, 0]
    np.testing.assert_allclose(simplex.category_consensus(categories, 4), expected, rtol=1e-6)
    np.testing.assert_array_equal(simplex.category_consensus(categories[:1], 3), [1, 1, 0])
