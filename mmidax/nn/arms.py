"""Several arms as one pytree, stacked on its first axis."""

from functools import partial

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from mmidax.nn import noise
from mmidax.nn.arm import Arm, Encoding
from mmidax.nn.layers import STATISTICS, Tree
from mmidax.nn.likelihoods import Target

_STARTS = {
    "profiles": "decoder/profiles",
    "covariate_profiles": "decoder/covariate_profiles",
    "output_bias": "decoder/bias0",
    "encoder_kernel": "encoder/dense0/kernel",
    "encoder_bias": "encoder/dense0/bias",
    "category_kernel": "category/kernel",
    "category_bias": "category/bias",
    "log_shape": "log_shape",
}


@partial(jax.jit, static_argnames=("arm", "n_arms"))
def init_arms(key: jax.Array, arm: Arm, n_arms: int) -> tuple[Tree, Tree]:
    """The parameters and running statistics of `n_arms` independent arms."""
    x = jnp.zeros((1, arm.n_features))
    keys = noise.derive(key, jnp.arange(n_arms))
    variables = jax.vmap(lambda key: arm.init(key, x, Target(x, x), True))(keys)
    return variables["params"], variables.get(STATISTICS, {})


def with_start(params: Tree, **values: ArrayLike) -> Tree:
    """A copy of stacked `params` with some set from data, for all arms alike or for each.

    The keywords are `profiles` [K, G], `covariate_profiles` [C, G], `output_bias` [G],
    `encoder_kernel` [G, width], `encoder_bias` [width], `category_kernel` [L, K], `category_bias`
    [K] and `log_shape` [G].
    """
    flat = flatten_dict(params, sep="/", keep_empty_nodes=True)
    for name, value in values.items():
        old = flat[_STARTS[name]]
        flat[_STARTS[name]] = jnp.array(jnp.broadcast_to(value, old.shape), old.dtype)
    return unflatten_dict(flat, sep="/")


@partial(jax.jit, static_argnames="arm")
def infer(
    arm: Arm,
    params: Tree,
    statistics: Tree,
    x: jax.Array,
    active: ArrayLike = True,
    category: jax.Array | None = None,
) -> Encoding:
    """Every arm's encoding, [arms, cells, n], of the normalised cells `x` [cells, features].

    The state is that within `category` [cells], by default each arm's likeliest. Nothing is
    random, and no cell's result depends on another cell.
    """

    def encode(variables: Tree) -> Encoding:
        return arm.apply(variables, x, active, None, category, method="encode")  # type: ignore[return-value]

    return jax.vmap(encode)({"params": params, STATISTICS: statistics})


@partial(jax.jit, static_argnames="arm")
def decode(
    arm: Arm, params: Tree, category: jax.Array, state: jax.Array, library: ArrayLike = 1.0
) -> jax.Array:
    """[arms, cells, features] the expected values at `category` [cells] and `state`.

    `state` is [arms, cells, S] or [cells, S]; arms have unrelated state coordinates. The result
    is on the normalised scale for a Gaussian, and otherwise in counts, for cells of size
    `library` (a scalar or [cells, 1]) where the likelihood has one.
    """
    c = jax.nn.one_hot(category, arm.architecture.categories)

    def expected(params: Tree, state: jax.Array) -> jax.Array:
        return arm.apply({"params": params}, c, state, library, method="decode")  # type: ignore[return-value]

    return jax.vmap(expected, (0, 0 if state.ndim == 3 else None))(params, state)
