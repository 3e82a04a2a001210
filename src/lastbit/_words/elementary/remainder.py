"""The exact remainder of a division, rounded once to the width of its operands."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64
from lastbit._words import loops, order
from lastbit._words.container import Words
from lastbit._words.elementary import finite
from lastbit._words.elementary.tables import DIGIT_BITS
from lastbit._words.error_free import exponent, power_of_two, product, quotient, two_product
from lastbit._words.fusion import fence, kernel

_BASE = 2.0**DIGIT_BITS
_DIGITS = 2100 // DIGIT_BITS + 2  # the words of one number may span the whole range
_QUICK_QUOTIENT = 2.0**50


def _quickly(x: Words, y: Words) -> Words:
    """x - q·y in four words, for pairs and the nearest integer q: only the last step rounds."""
    q = finite.nearest_integer(quotient(x.head, y.head))
    rest = Words(x.parts, 4)
    for word in y.parts:
        rest = rest - Words(two_product(q, word), 4)
    return rest


def _digits(x: Words, top: Array) -> Array:
    """The signed digits of `x` on a new first axis; the first has the weight 2**top."""
    place = lax.broadcasted_iota(np.int64, (_DIGITS, *x.shape), 0)
    total = jnp.zeros(place.shape)
    for word in x.parts:
        power = exponent(word)
        significand = finite.times_power_of_two(Words([word], 1), -power).head
        shift = jnp.clip(power - top + DIGIT_BITS * place, -1, 53 + DIGIT_BITS)
        shifted = product(significand, power_of_two(shift, FLOAT64))
        total += jnp.trunc(shifted) - jnp.trunc(shifted * (1 / _BASE)) * _BASE
    return total


def _from_below(digits: Array) -> Array:
    return jnp.concatenate([digits[1:], jnp.zeros_like(digits[:1])])


def _leading(digits: Array) -> Array:
    return digits[0] + (digits[1] + digits[2] * (1 / _BASE)) * (1 / _BASE)


def _by_long_division(x: Words, y: Words) -> Words:
    """As `_quickly`, for any quotient. Digits are signed, so a carry moves one place only."""
    top = exponent(y.head) - 8
    shifts = lax.div(jnp.maximum(exponent(x.head) - top, 0), np.int64(DIGIT_BITS))
    divisor = fence(_digits(y, top))
    is_first = lax.broadcasted_iota(np.int32, divisor.shape, 0) == 0

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, left = state
        q = finite.nearest_integer(_leading(rest) / _leading(divisor))
        rest = rest - fence(jnp.where(left >= 0, q, 0)) * divisor
        carry = jnp.where(is_first, 0, finite.nearest_integer(rest * (1 / _BASE)))
        rest = rest - carry * _BASE + _from_below(carry)
        moved = _from_below(rest) + jnp.where(is_first, rest * _BASE, 0)
        return jnp.where(left > 0, moved, rest), left - 1

    start = (_digits(x, top + DIGIT_BITS * shifts), shifts)
    rest, _ = lax.while_loop(lambda state: jnp.any(state[1] >= 0), step, start)

    def add_digit(place: Array, total: Words) -> Words:
        weight = jnp.maximum(top - DIGIT_BITS * place, -2044)
        return total + finite.times_power_of_two(Words([rest[place]], 4), weight)

    result: Words = loops.fori_loop(0, _DIGITS, add_digit, Words([jnp.zeros(x.shape)], 4))
    return result


@kernel
def remainder(x: Words, y: Words) -> Words:
    """C's fmod: the result has the sign of `x`."""
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    x, y = (z.map(lambda word: jnp.broadcast_to(word, shape)) for z in (x, y))
    a, b = order.absolute(x), order.absolute(y)
    valid = (a.head < np.inf) & (b.head > 0)
    divides = valid & ~order.less(a, b)
    a, b = fence((order.where(divides, a, 0), order.where(divides, b, 1)))
    if x.count == 2:
        is_quick = jnp.all((a.head < b.head * _QUICK_QUOTIENT) & (a.head < 2.0**1023))
        rest = loops.cond(is_quick, _quickly, _by_long_division, a, b)
    else:
        rest = _by_long_division(a, b)
    rest = order.absolute(rest + order.where(rest.head < 0, Words(b.parts, 4), 0))
    result = order.with_sign_of(Words(rest.parts[: x.count], x.count), x.head)
    return finite.only_where(valid, order.where(divides, result, x), np.nan)
