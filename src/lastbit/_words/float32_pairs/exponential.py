"""Exponentials, logarithms, powers and the hyperbolic functions."""

import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._words import loops, order
from lastbit._words.arithmetic import full_like, ldexp, scale, sqrt
from lastbit._words.container import Words
from lastbit._words.elementary.tables import LN2
from lastbit._words.error_free import exponent
from lastbit._words.float32_pairs.series import is_ordinary, polynomial, reduced, with_specials
from lastbit._words.fusion import kernel

_EXPM1_OVER_X = [Fraction(1, math.factorial(n + 1)) for n in range(13)]
_ATANH_OVER_X = [Fraction(1, 2 * n + 1) for n in range(10)]
_OUT_OF_RANGE = 200.0  # as an exponent of 2 or of e
_EXACT_POWER_BITS = 6
_SQUARE_HIDES_ONE = 2.0**30


def _clipped(x: Words) -> Words:
    return order.where(jnp.abs(x.head) > _OUT_OF_RANGE, jnp.sign(x.head) * _OUT_OF_RANGE, x)


@kernel
def _exp_parts(x: Words) -> tuple[Array, Words]:
    """k and p, where exp(x) is 2**k·(1 + p)."""
    k, rest = reduced(_clipped(x), LN2)
    return k.astype(np.int32), rest * polynomial(rest, _EXPM1_OVER_X)


@kernel
def exp(x: Words) -> Words:
    k, p = _exp_parts(x)
    return ldexp(1 + p, k)


@kernel
def expm1(x: Words) -> Words:
    k, p = _exp_parts(x)
    return with_specials(order.where(k == 0, p, ldexp(1 + p, k) - 1), x, jnp.expm1)


@kernel
def exp2(x: Words) -> Words:
    x = _clipped(x)
    k = jnp.round(x.head)
    return ldexp(exp((x - k) * LN2), k.astype(np.int32))


def _near_one(x: Words) -> tuple[Array, Words]:
    """k and d, where x is 2**k·(1 + d) and 1 + d is within a factor of sqrt(2) of 1."""
    k = exponent(x.head)
    k += ldexp(x, -k).head > math.sqrt(2)
    return k, ldexp(x, -k) - 1


@kernel
def _small_log1p(d: Words) -> Words:
    """2·atanh(d / (2 + d))."""
    twice = d / (1 + scale(d, 0.5))
    return twice * polynomial(scale(twice * twice, 0.25), _ATANH_OVER_X)


def _if_positive(x: Words, logarithm: Words) -> Words:
    return order.where(is_ordinary(x) & (x.head > 0), logarithm, jnp.log(x.head))


@kernel
def log(x: Words) -> Words:
    k, d = _near_one(x)
    return _if_positive(x, _small_log1p(d) + full_like(x, LN2) * k)


@kernel
def log2(x: Words) -> Words:
    k, d = _near_one(x)
    return _if_positive(x, _small_log1p(d) * (1 / LN2) + k)


@kernel
def log1p(x: Words) -> Words:
    whole = 1 + x
    k, d = _near_one(whole)
    result = _small_log1p(order.where(k == 0, x, d)) + full_like(x, LN2) * k
    return order.where(x.head == 0, x, _if_positive(whole, result))


def _by_squaring(x: Words, n: Array) -> Words:
    def step(bit: Array, state: Any) -> Any:
        result, square = state
        return order.where((n >> bit) & 1 == 1, result * square, result), square * square

    result: Words = loops.fori_loop(0, _EXACT_POWER_BITS, step, (full_like(x, 1), x))[0]
    return result


@kernel
def power(x: Words, y: Words) -> Words:
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    size = order.absolute(x).map(lambda word: jnp.broadcast_to(word, shape))
    is_whole = order.equal(order.floor(y), y)
    result = order.where(order.equal(size, 1), 1, exp2(y * log2(size)))
    # 10.0**2.0 must be 100, or its floor is 99.
    is_small = is_whole & (y.head >= 0) & (y.head < 2**_EXACT_POWER_BITS)
    result = order.where(is_small, _by_squaring(size, y.head.astype(np.int32)), result)
    result = order.where(jnp.signbit(x.head) & is_whole & order.is_odd(y), -result, result)
    return order.where(is_ordinary(x) & (x.head < 0) & ~is_whole, math.nan, result)


@kernel
def cbrt(x: Words) -> Words:
    """Two Newton steps from the float32 root."""

    def step(_: Array, root: Words) -> Words:
        return root + (x / (root * root) - root) * Fraction(1, 3)

    return with_specials(loops.fori_loop(0, 2, step, Words([jnp.cbrt(x.head)], 2)), x, jnp.cbrt)


@kernel
def logistic(x: Words) -> Words:
    small = exp(-order.absolute(x))
    return order.where(x.head < 0, small, 1) / (1 + small)


@kernel
def tanh(x: Words) -> Words:
    t = -expm1(scale(order.absolute(x), -2.0))
    return order.with_sign_of(t / (2 - t), x.head)


@kernel
def sinh(x: Words) -> Words:
    k, p = _exp_parts(order.absolute(x))
    half = ldexp(1 + p, k - 1)
    size = order.where(k == 0, scale(p + p / (1 + p), 0.5), half - 0.25 / half)
    return order.with_sign_of(size, x.head)


@kernel
def cosh(x: Words) -> Words:
    k, p = _exp_parts(order.absolute(x))
    half = ldexp(1 + p, k - 1)
    return half + 0.25 / half


def _log1p_or_log_twice(small: Words, x: Words) -> Words:
    """log1p(small), or log(2x) where x is so large that `small` may have overflowed."""
    is_large = x.head > _SQUARE_HIDES_ONE
    result = log1p(order.where(is_large, x - 1, small))
    return order.where(is_large, result + LN2, result)


@kernel
def asinh(x: Words) -> Words:
    size = order.absolute(x)
    small = size + size * size / (1 + sqrt(1 + size * size))
    return order.with_sign_of(_log1p_or_log_twice(small, size), x.head)


@kernel
def acosh(x: Words) -> Words:
    d = x - 1
    return order.where(d.head < 0, math.nan, _log1p_or_log_twice(d + sqrt(d * (x + 1)), x))


@kernel
def atanh(x: Words) -> Words:
    size = order.absolute(x)
    return order.with_sign_of(scale(log1p(scale(size / (1 - size), 2.0)), 0.5), x.head)
