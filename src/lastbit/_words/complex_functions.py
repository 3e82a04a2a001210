"""Elementary functions of finite complex float64 `Words`, accurate relative to the modulus.

The formulas and branch cuts are those of Kahan, "Branch cuts for complex elementary
functions" (1987).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from lastbit._words import arithmetic, elementary, order
from lastbit._words.arithmetic import hypot, largest_exponent, ldexp, scale
from lastbit._words.container import Words, make_complex, move
from lastbit._words.exact import constant
from lastbit._words.fusion import kernel

Function = Callable[[Words], Words]

_LN2 = "0.69314718055994530941723212145817656807550013436025525412068000949339362"


def _times_i(z: Words) -> Words:
    return make_complex(-z.imag, z.real)


def _over_i(z: Words) -> Words:
    return make_complex(z.imag, -z.real)


def _shifted(z: Words, by: int) -> Words:
    """z + by, with the sign of a zero imaginary part kept for the branch cuts."""
    return make_complex(z.real + by, z.imag)


def _both(fun: Function, a: Words, b: Words) -> tuple[Words, Words]:
    """fun(a) and fun(b), compiled once."""
    results = fun(move(lambda *xs: jnp.stack(xs), a, b))
    return results[0], results[1]


def ln2(like: Words) -> Words:
    return constant(_LN2, like.format.real)


@kernel
def sqrt(z: Words) -> Words:
    shift = largest_exponent(z.real, z.imag) >> 1
    x, y = ldexp(z.real, -2 * shift), ldexp(z.imag, -2 * shift)
    large = ldexp(arithmetic.sqrt(scale(order.absolute(x) + hypot(x, y), 0.5)), shift)
    small = order.where(large.head == 0, 0, order.absolute(z.imag) / scale(large, 2.0))
    real, imag = order.where(x.head < 0, small, large), order.where(x.head < 0, large, small)
    return make_complex(real, order.with_sign_of(imag, z.imag.head))


@kernel
def exp(z: Words) -> Words:
    huge = z.real.head > 700  # exp(x) may overflow where exp(x)·cos(y) does not
    size = elementary.exp(order.where(huge, scale(z.real, 0.5), z.real))
    turn = make_complex(elementary.cos(z.imag), elementary.sin(z.imag))
    return turn * size * order.where(huge, size, 1)


@kernel
def expm1(z: Words) -> Words:
    grown = elementary.expm1(z.real)
    sine, half = _both(elementary.sin, z.imag, scale(z.imag, 0.5))
    versine = scale(half * half, 2.0)
    return make_complex(grown * (1 - versine) - versine, (grown + 1) * sine)


def _log(z: Words, near_one: Array, excess: Words) -> Words:
    """log z, given |z|² - 1 where `near_one`."""
    x, y = order.absolute(z.real), order.absolute(z.imag)
    shift = largest_exponent(x, y)
    shift = jnp.where(near_one | (shift == -1), 0, shift)
    large, small = ldexp(order.maximum(x, y), -shift), ldexp(order.minimum(x, y), -shift)
    excess = order.where(near_one, excess, (large - 1) * (large + 1) + small * small)
    size = scale(elementary.log1p(excess), 0.5) + ln2(z) * shift
    return make_complex(size, elementary.atan2(z.imag, z.real))


@kernel
def log(z: Words) -> Words:
    return _log(z, jnp.zeros(z.shape, bool), z.real)


@kernel
def log1p(z: Words) -> Words:
    excess = z.real * (2 + z.real) + z.imag * z.imag
    return _log(_shifted(z, 1), jnp.abs(z.head) < 0.5, excess)


def power(base: Words, exponent: Words) -> Words:
    """Its error grows with |exponent·log(base)|."""
    return exp(exponent * log(base))


@kernel
def sinh(z: Words) -> Words:
    x, y = z.real, z.imag
    return make_complex(
        elementary.sinh(x) * elementary.cos(y), elementary.cosh(x) * elementary.sin(y)
    )


@kernel
def cosh(z: Words) -> Words:
    x, y = z.real, z.imag
    return make_complex(
        elementary.cosh(x) * elementary.cos(y), elementary.sinh(x) * elementary.sin(y)
    )


@kernel
def tanh(z: Words) -> Words:
    x = order.minimum(
        order.maximum(z.real, constant(-150, z.format.real)), constant(150, z.format.real)
    )
    s, sine, cosine = elementary.sinh(x), elementary.sin(z.imag), elementary.cos(z.imag)
    imag = order.where(jnp.abs(z.real.head) > 150, 0, sine * cosine)
    return make_complex(s * arithmetic.sqrt(1 + s * s), imag) / (s * s + cosine * cosine)


def logistic(z: Words) -> Words:
    left = z.real.head < 0
    small = exp(order.where(left, z, -z))
    return order.where(left, small, 1) / (1 + small)


@kernel
def asin(z: Words) -> Words:
    a, b = _both(sqrt, _shifted(-z, 1), _shifted(z, 1))
    real = elementary.atan2(z.real, a.real * b.real - a.imag * b.imag)
    return make_complex(real, elementary.asinh(a.real * b.imag - a.imag * b.real))


@kernel
def acos(z: Words) -> Words:
    a, b = _both(sqrt, _shifted(-z, 1), _shifted(z, 1))
    real = scale(elementary.atan2(a.real, b.real), 2.0)
    return make_complex(real, elementary.asinh(b.real * a.imag - b.imag * a.real))


def acosh(z: Words) -> Words:
    angle = acos(z)
    return order.where(jnp.signbit(z.imag.head), _over_i(angle), _times_i(angle))


@kernel
def atanh(z: Words) -> Words:
    x, y = order.absolute(z.real), z.imag
    gap = hypot(1 - x, y)
    # |1 + z| / |1 - z| - 1, with no cancellation and no square to overflow.
    excess = scale(x / gap, 4.0) / (hypot(1 + x, y) + gap)
    real = order.with_sign_of(scale(elementary.log1p(excess), 0.5), z.real.head)
    imag = elementary.atan2(y, scale((1 - x) * (1 + x) - y * y, 0.5))
    return make_complex(real, scale(imag, 0.5))


def sin(z: Words) -> Words:
    return _over_i(sinh(_times_i(z)))


def cos(z: Words) -> Words:
    return cosh(_times_i(z))


def tan(z: Words) -> Words:
    return _over_i(tanh(_times_i(z)))


def asinh(z: Words) -> Words:
    return _over_i(asin(_times_i(z)))


def atan(z: Words) -> Words:
    return _over_i(atanh(_times_i(z)))


def atan2(y: Words, x: Words) -> Words:
    return _over_i(log((x + _times_i(y)) / sqrt(x * x + y * y)))
