"""The error function and the gamma function, with their relatives."""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import mpmath
from jax import Array, lax

from lastbit._words import loops, order
from lastbit._words.arithmetic import full_like, scale
from lastbit._words.container import Words
from lastbit._words.elementary.tables import PI
from lastbit._words.float32_pairs.exponential import exp, log, log1p
from lastbit._words.float32_pairs.series import polynomial
from lastbit._words.float32_pairs.trigonometric import sin_cos_pi
from lastbit._words.fusion import kernel

_mp = mpmath.MPContext()  # the caller's own precision is left alone
_mp.prec = 128


def _fractions(values: Iterable[Any]) -> list[Fraction]:
    return [Fraction(int(_mp.ldexp(value, 120)), 1 << 120) for value in values]


_ROOT_HALF, _TWO_OVER_ROOT_PI, _LOG_ROOT_TWO_PI = _fractions(
    [_mp.sqrt(0.5), 2 / _mp.sqrt(_mp.pi), _mp.log(2 * _mp.pi) / 2]
)
_ERF_OVER_X = [_TWO_OVER_ROOT_PI * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(17)]
_BERNOULLI = {n: Fraction(*map(int, mpmath.bernfrac(n))) for n in range(2, 18, 2)}
_CENTRE = 3.75  # of the map from x >= 0 to [-1, 1]; Shepherd and Laframboise (1981)
_STIRLING_FROM = 9


@functools.cache
def _erfcx_coefficients(slope: bool) -> list[Fraction]:
    """Of (x + c)·erfcx(x), or (x + c)²·erfcx'(x), in (x - c) / (x + c), at Chebyshev's nodes."""
    count = 24
    nodes = [_mp.cospi(_mp.mpf(2 * j + 1) / (2 * count)) for j in range(count)]
    points = [_CENTRE * (1 + t) / (1 - t) for t in nodes]

    def scaled(x: Any) -> Any:
        value = _mp.erfc(x) * _mp.exp(x * x)
        if slope:
            value = (x + _CENTRE) * (2 * x * value - 2 / _mp.sqrt(_mp.pi))
        return (x + _CENTRE) * value

    values = [scaled(x) for x in points]
    return _fractions(_mp.lu_solve([[t**n for n in range(count)] for t in nodes], values))


@functools.cache
def _lgamma_coefficients() -> list[Fraction]:
    """Of lgamma(2 + d) / d."""
    later = ((-1) ** n * (_mp.zeta(n) - 1) / n for n in range(2, 25))
    return _fractions([1 - _mp.euler, *later])


def gaussian(x: Words, rate: float = -1.0) -> Words:
    return exp(scale(x, rate) * x)


@kernel
def _erfcx_of_size(x: Words, *, slope: bool = False) -> Words:
    shifted = order.absolute(x) + _CENTRE
    result = polynomial(1 - 2 * _CENTRE / shifted, _erfcx_coefficients(slope)) / shifted
    return result / shifted if slope else result


@kernel
def erfcx(x: Words) -> Words:
    right = _erfcx_of_size(x)
    return order.where(x.head < 0, scale(gaussian(x, 1.0), 2.0) - right, right)


@kernel
def erfcx_slope(x: Words) -> Words:
    right = _erfcx_of_size(x, slope=True)
    return order.where(x.head < 0, scale(x, 4.0) * gaussian(x, 1.0) + right, right)


@kernel
def erfc(x: Words) -> Words:
    right = order.where(x.head == 0, 1, gaussian(x) * _erfcx_of_size(x))
    return order.where(x.head < 0, 2 - right, right)


@kernel
def erf(x: Words) -> Words:
    far = order.with_sign_of(1 - gaussian(x) * _erfcx_of_size(x), x.head)
    return order.where(jnp.abs(x.head) < 1, x * polynomial(x * x, _ERF_OVER_X), far)


def _normal_tail_over_gaussian(x: Words) -> Words:
    return order.where(x.head == 0, 0.5, scale(_erfcx_of_size(x * _ROOT_HALF), 0.5))


@kernel
def ndtr(x: Words) -> Words:
    tail = gaussian(x, -0.5) * _normal_tail_over_gaussian(x)
    return order.where(x.head > 0, 1 - tail, tail)


@kernel
def log_ndtr(x: Words) -> Words:
    ratio, power = _normal_tail_over_gaussian(x), scale(x, -0.5) * x
    return order.where(x.head > 0, log1p(-(exp(power) * ratio)), log(ratio) + power)


@kernel
def log_ndtr_slope(x: Words) -> tuple[Words, Words]:
    """r = φ(x)/Φ(x), and x + r, which cancels as written in the lower tail."""
    ratio, bell, upper = _normal_tail_over_gaussian(x), gaussian(x, -0.5), x.head > 0
    density = order.where(upper, bell, 1) * (_TWO_OVER_ROOT_PI * _ROOT_HALF / 2)
    slope = density / order.where(upper, 1 - ratio * bell, ratio)
    lower = _erfcx_of_size(x * _ROOT_HALF, slope=True) * (-_ROOT_HALF / 2) / ratio
    return slope, order.where(jnp.isinf(x.head), 0, order.where(upper, x + slope, lower))


def _positive_lgamma(x: Words) -> Words:
    """For x >= -1/2: Stirling's series, or the recurrence from the series about 2."""
    nearest = jnp.round(x.head)
    d = x - nearest

    def step(j: Array, so_far: Words) -> Words:
        return order.where(j < nearest, so_far * (d + j), so_far)

    rising = loops.fori_loop(2, _STIRLING_FROM, step, full_like(x, 1))
    falling = order.where(nearest == 1, x, order.absolute(x) * (1 + x))
    is_large = x.head >= _STIRLING_FROM
    logarithm = log(order.where(is_large, x, order.where(nearest < 2, falling, rising)))
    near = d * polynomial(d, _lgamma_coefficients())
    near = near + order.where(nearest < 2, -logarithm, logarithm)
    inverse = 1 / x
    rest = polynomial(inverse * inverse, [b / (n * (n - 1)) for n, b in _BERNOULLI.items()])
    far = (x - 0.5) * (logarithm - 1) + (inverse * rest + (_LOG_ROOT_TWO_PI - Fraction(1, 2)))
    return order.where(is_large, far, near)


@kernel
def lgamma(x: Words) -> Words:
    """Near the zeros below -2 the error is absolute."""
    reflects = x.head < -0.5
    result = _positive_lgamma(order.where(reflects, -x, x))
    reflected = -log(order.absolute(x * sin_cos_pi(x)[0]) * (1 / PI)) - result
    return order.where(jnp.isinf(x.head), math.inf, order.where(reflects, reflected, result))


@kernel
def digamma(x: Words) -> Words:
    """Near the zeros the error is absolute."""
    reflects = x.head < 0
    start = order.where(reflects, 1 - x, x)
    skipped = loops.fori_loop(
        0, _STIRLING_FROM, lambda j, so_far: so_far + 1 / (start + j), full_like(x, 0)
    )
    far = start + _STIRLING_FROM
    inverse = 1 / far
    rest = polynomial(inverse * inverse, [b / n for n, b in _BERNOULLI.items()])
    result = log(far) - inverse * (inverse * rest + 0.5) - skipped
    sine, cosine = sin_cos_pi(x)
    result = order.where(reflects, result - cosine / sine * PI, result)
    at_pole = (x.head <= 0) & (sine.head == 0)
    return order.where(at_pole, lax.digamma(x.head), result)
