"""Arithmetic on every gene of every cell: exp, log, 1 / x, and a row's sum and argmax.

XLA's CPU compiler writes the result of its own exp, log or division to memory whenever it is used
twice, which cuts a likelihood into a dozen passes over the batch. In float32 on a CPU these are
therefore polynomials, which fuse into one loop. Each is good to 6e-7, except that exp loses a digit
far from 0. Everywhere else they are JAX's own functions.
"""

import math
from collections.abc import Callable
from functools import wraps

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.polynomial import Chebyshev, Polynomial

_Function = Callable[[jax.Array], jax.Array]


def _coefficients(f: Callable, degree: int, low: float, high: float) -> list[float]:
    series = Chebyshev.interpolate(f, degree, (low, high)).convert(kind=Polynomial)
    return series.coef.astype(float).tolist()


_EXP2 = _coefficients(np.exp2, 5, -0.5, 0.5)
_LOG1P_NEAR_ZERO = _coefficients(lambda x: np.log1p(x) / x, 7, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_LOG1P_UP_TO_ONE = _coefficients(lambda x: np.log1p(x) / x, 8, 0, 1)

_MANTISSA = 23
_BITS_OF_ROOT_HALF = 0x3F3504F3
_RECIPROCAL_GUESS = 0x7EF311C7  # Less a float's bits, these are within 6% of its reciprocal.
_STRETCH = 32


def _bits(x: ArrayLike) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _polynomial(x: jax.Array, coefficients: list[float]) -> jax.Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _on_cpu_for(native: _Function, slope: _Function) -> Callable[[_Function], _Function]:
    """Use the decorated polynomial on a CPU. Its bit casts carry no derivative, so give `slope`."""

    def decorate(polynomial: _Function) -> _Function:
        @jax.custom_jvp
        @jax.jit
        @wraps(polynomial)
        def function(x: jax.Array) -> jax.Array:
            if x.dtype != jnp.float32:
                return native(x)
            return jax.lax.platform_dependent(x, cpu=polynomial, default=native)

        function.defjvps(lambda tangent, _, x: tangent * slope(x))
        return function

    return decorate


@_on_cpu_for(jnp.reciprocal, lambda x: -(reciprocal(x) ** 2))
def reciprocal(x: jax.Array) -> jax.Array:
    """1 / x for x from 1e-37 to 1e37, by two Newton steps of third order."""
    y = _float(_RECIPROCAL_GUESS - _bits(x))
    for _ in range(2):
        error = 1 - x * y
        y += y * (error + error * error)
    return y


@_on_cpu_for(jnp.exp, lambda x: exp(x))
def exp(x: jax.Array) -> jax.Array:
    """exp(x) for x up to 88. It levels off at 2^-100, so that its products stay normal floats."""
    power = jnp.maximum(x * math.log2(math.e), -100)
    whole = jnp.round(power)
    return _float(_bits(_polynomial(power - whole, _EXP2)) + (whole.astype(jnp.int32) << _MANTISSA))


@_on_cpu_for(jnp.log, reciprocal)
def log(x: jax.Array) -> jax.Array:
    """log(x) for positive, finite x."""
    power = (_bits(x) - _BITS_OF_ROOT_HALF) >> _MANTISSA
    return _log_of_parts(power, _float(_bits(x) - (power << _MANTISSA)) - 1)


@_on_cpu_for(jnp.log1p, lambda x: 1 / (1 + x))
def log1p(x: jax.Array) -> jax.Array:
    """log(1 + x) for x from 0 to 1e37. NaN stays NaN."""
    power = (_bits(1 + x) - _BITS_OF_ROOT_HALF) >> _MANTISSA
    scale = _float((127 - power) << _MANTISSA)
    return _log_of_parts(power, x * scale + (scale - 1))


@_on_cpu_for(jnp.log1p, lambda x: 1 / (1 + x))
def small_log1p(x: jax.Array) -> jax.Array:
    """log(1 + x) for x from 0 to 1."""
    return x * _polynomial(x, _LOG1P_UP_TO_ONE)


def _log_of_parts(power: jax.Array, rest: jax.Array) -> jax.Array:
    """log(2^power * (1 + rest))."""
    return power.astype(jnp.float32) * math.log(2) + rest * _polynomial(rest, _LOG1P_NEAR_ZERO)


@jax.custom_jvp
def row_sum(x: jax.Array) -> jax.Array:
    """`x.sum(-1)` as a product. On a CPU, XLA unfuses the arithmetic that feeds a wide sum."""
    return jnp.dot(x, jnp.ones(x.shape[-1], x.dtype), precision="highest")


# The backward pass is then a broadcast, which fuses, and not an outer product.
row_sum.defjvps(lambda tangent, _, x: tangent.sum(-1))


@jax.custom_jvp
def row_logsumexp(x: jax.Array) -> jax.Array:
    """`logsumexp(x, -1)` of finite `x`, which keeps no exponentials for the backward pass."""
    largest = x.max(-1)
    return largest + jnp.log(row_sum(exp(x - largest[..., None])))


row_logsumexp.defjvps(lambda t, total, x: (t * exp(x - total[..., None])).sum(-1))


def row_argmax(x: jax.Array) -> jax.Array:
    """`x.argmax(-1)` of floats. A CPU's takes them singly, and is ten times slower than its max."""

    def plain(x: jax.Array) -> jax.Array:
        return x.argmax(-1)

    def in_best_stretch(x: jax.Array) -> jax.Array:
        spare = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _STRETCH)]
        stretches = jnp.pad(x, spare, constant_values=-jnp.inf).reshape(*x.shape[:-1], -1, _STRETCH)
        best = plain(stretches.max(-1))
        own = jnp.take_along_axis(stretches, best[..., None, None], -2, mode="promise_in_bounds")
        return best * _STRETCH + plain(own[..., 0, :])

    if x.shape[-1] <= 2 * _STRETCH:
        return plain(x)
    return jax.lax.platform_dependent(jax.lax.stop_gradient(x), cpu=in_best_stretch, default=plain)
