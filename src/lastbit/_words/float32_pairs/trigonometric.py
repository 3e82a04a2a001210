"""The circular functions, their inverses, and the remainder."""

import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._words import loops, order
from lastbit._words.arithmetic import full_like, largest_exponent, ldexp, scale, sqrt
from lastbit._words.container import Words
from lastbit._words.convert import convert
from lastbit._words.elementary.tables import PI
from lastbit._words.error_free import exponent
from lastbit._words.float32_pairs.series import PAIR, polynomial, reduced
from lastbit._words.fusion import kernel

_SINE_OVER_X = [Fraction((-1) ** n, math.factorial(2 * n + 1)) for n in range(9)]
_COSINE = [Fraction((-1) ** n, math.factorial(2 * n)) for n in range(9)]
_REDUCIBLE = 2.0**42


def _turned(quarters: Array, angle: Words) -> tuple[Words, Words]:
    """The sine and cosine of so many quarter turns and an `angle` of up to pi/4."""
    square = angle * angle
    sine, cosine = angle * polynomial(square, _SINE_OVER_X), polynomial(square, _COSINE)
    odd, opposite = quarters % 2 == 1, quarters % 4 >= 2
    sine, cosine = order.where(odd, cosine, sine), order.where(odd, -sine, cosine)
    return order.where(opposite, -sine, sine), order.where(opposite, -cosine, cosine)


@kernel
def sin_cos(x: Words) -> tuple[Words, Words]:
    """Past 2**30 the error grows as 2**-70·|x|, and past 2**42 it is that of float32."""

    def step(_: Array, state: Any) -> Any:  # one float32 quotient is too coarse for a large x
        k, rest = reduced(state[1], PI / 2)
        return state[0] + k % 4, rest

    sine, cosine = _turned(*loops.fori_loop(0, 2, step, (jnp.zeros_like(x.head), x)))
    (a, b), (c, d) = ((jnp.sin(word), jnp.cos(word)) for word in x.padded())
    reducible = jnp.abs(x.head) < _REDUCIBLE
    sine = order.where(x.head == 0, x, order.where(reducible, sine, a * d + b * c))
    return sine, order.where(reducible, cosine, b * d - a * c)


@kernel
def sin_cos_pi(x: Words) -> tuple[Words, Words]:
    """Of pi·x, with the zeros signed as IEEE 754 has them."""
    fraction = x.map(lambda word: jnp.fmod(word, 2))
    rest = Words(fraction.parts[:1], 2) + fraction.padded()[1]
    quarters = jnp.round(2 * rest.head)
    sine, cosine = _turned(quarters, (rest - quarters / 2) * PI)
    zero = jnp.copysign(jnp.zeros_like(x.head), x.head)
    return order.where(sine.head == 0, zero, sine), order.where(cosine.head == 0, 0, cosine)


def tan(x: Words) -> Words:
    sine, cosine = sin_cos(x)
    return sine / cosine


def tanpi(x: Words) -> Words:
    sine, cosine = sin_cos_pi(x)
    return sine / cosine


@kernel
def atan2(y: Words, x: Words) -> Words:
    """The float32 angle, and the tangent of what it lacks."""
    guess = Words([jnp.arctan2(jnp.abs(y.head), x.head)], 2)
    infinite = jnp.isinf(x.head) | jnp.isinf(y.head)
    shift = largest_exponent(x, y)
    across, up = (
        order.where(infinite, jnp.sign(v.head) * jnp.isinf(v.head), ldexp(v, -shift))
        for v in (x, order.absolute(y))
    )
    at_origin = (across.head == 0) & (up.head == 0)
    across = order.where(at_origin, jnp.copysign(jnp.ones_like(x.head), x.head), across)
    sine, cosine = sin_cos(guess)
    angle = guess + (up * cosine - across * sine) / (across * cosine + up * sine)
    return order.with_sign_of(angle, y.head)


def atan(x: Words) -> Words:
    return atan2(x, full_like(x, 1))


def asin(x: Words) -> Words:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Words) -> Words:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@kernel
def remainder(x: Words, y: Words) -> Words:
    """Binary long division, in four words, since a difference of pairs needs more than two."""
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    divisor = Words(order.absolute(y).parts, 4)
    defined = jnp.isfinite(x.head) & (divisor.head >= np.finfo(np.float32).tiny)

    def pending(rest: Words) -> Array:
        return defined & order.less_equal(divisor, rest)

    def step(rest: Words) -> Words:
        multiple = ldexp(divisor, exponent(rest.head) - exponent(divisor.head))
        multiple = order.where(order.less(rest, multiple), scale(multiple, 0.5), multiple)
        return order.where(pending(rest), rest - multiple, rest)

    start = Words(order.absolute(x).parts, 4).map(lambda word: jnp.broadcast_to(word, shape))
    rest = loops.while_loop(lambda rest: pending(rest).any(), step, start)
    return order.where(defined, order.with_sign_of(convert(rest, PAIR), x.head), math.nan)
