"""exp, log and 1 / x in float32, from multiplications, additions and shifts alone.

They are for arithmetic on every gene of every cell. XLA's CPU compiler writes the result of its
own exp, log or division to memory whenever it is used twice, which cuts a likelihood into a dozen
passes over the batch. These fuse into one loop, and use the widest vectors that the CPU has.

Each is good to 6e-7, except that exp loses a digit far from 0. They have no derivatives: use them
on data, or inside a custom derivative rule.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.polynomial import Chebyshev, Polynomial


def _coefficients(f: Callable, degree: int, low: float, high: float) -> list[float]:
    series = Chebyshev.interpolate(f, degree, (low, high)).convert(kind=Polynomial)
    return series.coef.astype(float).tolist()


_EXP2 = _coefficients(np.exp2, 5, -0.5, 0.5)
_LOG1P_NEAR_ZERO = _coefficients(lambda x: np.log1p(x) / x, 7, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_LOG1P_UP_TO_ONE = _coefficients(lambda x: np.log1p(x) / x, 8, 0, 1)

_MANTISSA = 23
_BITS_OF_ROOT_HALF = 0x3F3504F3
_RECIPROCAL_GUESS = 0x7EF311C7  # Less a float's bits, these are within 6% of its reciprocal.


def _bits(x: ArrayLike) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _polynomial(x: jax.Array, coefficients: list[float]) -> jax.Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


@jax.jit
def reciprocal(x: jax.Array) -> jax.Array:
    """1 / x for x from 1e-37 to 1e37, by two Newton steps of third order."""
    y = _float(_RECIPROCAL_GUESS - _bits(x))
    for _ in range(2):
        error = 1 - x * y
        y += y * (error + error * error)
    return y


@jax.jit
def exp(x: jax.Array) -> jax.Array:
    """exp(x) for x up to 88. It levels off at 2^-100, so that its products stay normal floats."""
    power = jnp.maximum(x * math.log2(math.e), -100)
    whole = jnp.round(power)
    return _float(_bits(_polynomial(power - whole, _EXP2)) + (whole.astype(jnp.int32) << _MANTISSA))


@jax.jit
def log(x: jax.Array) -> jax.Array:
    """log(x) for positive, finite x."""
    power = (_bits(x) - _BITS_OF_ROOT_HALF) >> _MANTISSA
    return _log_of_parts(power, _float(_bits(x) - (power << _MANTISSA)) - 1)


@jax.jit
def log1p(x: jax.Array) -> jax.Array:
    """log(1 + x) for x from 0 to 1e37. NaN stays NaN."""
    power = (_bits(1 + x) - _BITS_OF_ROOT_HALF) >> _MANTISSA
    scale = _float((127 - power) << _MANTISSA)
    return _log_of_parts(power, x * scale + (scale - 1))


@jax.jit
def small_log1p(x: jax.Array) -> jax.Array:
    """log(1 + x) for x from 0 to 1."""
    return x * _polynomial(x, _LOG1P_UP_TO_ONE)


def _log_of_parts(power: jax.Array, rest: jax.Array) -> jax.Array:
    """log(2^power * (1 + rest))."""
    return power.astype(jnp.float32) * math.log(2) + rest * _polynomial(rest, _LOG1P_NEAR_ZERO)
