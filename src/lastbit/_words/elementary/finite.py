"""Lean arithmetic for the inside of a function, where float64 words are finite and in range.

Pairs skip the care for infinities and signed zeros, which is half of their cost.
"""

import itertools
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64
from lastbit._words import loops, pairs
from lastbit._words.container import Format, Words
from lastbit._words.elementary.tables import Coefficient
from lastbit._words.error_free import (
    multiply_add,
    ordered_sum,
    power_of_two,
    product,
    term,
    to_bits,
    two_product_in_range,
    two_sum,
)
from lastbit._words.exact import constant, split_number
from lastbit._words.fusion import fence

U = 2.0**-53
_INTEGER_SHIFT = 1.5 * 2.0**52


def number(value: Fraction | float, count: int) -> Words:
    return constant(value, Format(FLOAT64, count))


def tail(x: Words) -> Words:
    return Words(x.padded(2)[1:], x.count)


def nearest_integer(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def as_integer(whole: Array) -> Array:
    """A whole number below 2**51 as int64, from its bits: a cast has no vector instruction."""
    return to_bits(whole + _INTEGER_SHIFT) - np.float64(_INTEGER_SHIFT).view(np.int64)


def shared(x: Words) -> Words:
    """`x` for several readers: four words cost too much to compute again in each one's fusion."""
    return fence(x) if x.count > 2 else x


def _pair(head: Array, *small: Array) -> Words:
    return Words(ordered_sum(head, sum(small[1:], small[0])), 2)


def add(x: Words, y: Words) -> Words:
    """x + y within 3u² of |x| + |y|."""
    if x.count > 2:
        return x + y
    head, error = two_sum(x.head, y.head)
    tails = (*y.parts[1:], *x.parts[1:])
    return _pair(head, *tails, error) if tails else Words([head, error], 2)


def add_smaller(x: Words, y: Words) -> Words:
    """`add`, for an `x` that is zero or has an exponent no less than that of `y`."""
    if x.count > 2:
        return x + y
    head, error = ordered_sum(x.head, y.head)
    return _pair(head, *y.parts[1:], *x.parts[1:], error)


def multiply(x: Words, y: Words) -> Words:
    """x * y within 5u². A pair's tail may be a few ulps of its head: pass it on to a sum."""
    if x.count > 2:
        return x * y
    return Words(pairs.partial_products(x.parts, y.parts, two_product_in_range), 2)


def series(x: Words, coefficient: Coefficient, radius: float, weight: float) -> Words:
    """The power series at |x| <= radius, within u**count / weight, and a rounding of its own.

    Terms must shrink fast. Those too small to need a tail are summed in plain float64.
    """
    sizes = (weight * abs(float(coefficient(k))) * radius**k for k in itertools.count())
    needed = list(itertools.takewhile(lambda size: size > U**x.count / 8, sizes))
    wide = sum(size > U ** (x.count - 1) / 3 for size in needed)
    plain = jnp.full(x.shape, float(coefficient(len(needed) - 1)))
    for k in reversed(range(wide, len(needed) - 1)):
        plain = multiply_add(plain, x.head, float(coefficient(k)))
    if x.count == 2:
        total = add_smaller(number(coefficient(wide - 1), 2), Words([term(plain, x.head)], 2))
        for k in reversed(range(wide - 1)):
            total = add_smaller(number(coefficient(k), 2), multiply(total, x))
        return total
    rows = np.array([split_number(coefficient(k), x.format) for k in reversed(range(wide))])
    terms = Words([jnp.asarray(column) for column in rows.T], x.count)
    result: Words
    result, _ = loops.scan(lambda total, c: (total * x + c, None), Words([plain], x.count), terms)
    return result


def times_power_of_two(x: Words, n: Array) -> Words:
    """x * 2**n for |n| <= 2044, with a zero tail beneath a head that is not finite."""
    first, second = power_of_two(n >> 1, FLOAT64), power_of_two(n - (n >> 1), FLOAT64)
    head, *rest = (product(product(word, first), second) for word in x.parts)
    return Words([head, *(jnp.where(jnp.abs(head) < np.inf, word, 0) for word in rest)], x.count)


def clamp(x: Words, limit: float) -> Words:
    """`x`, or ±limit beyond it."""
    beyond = jnp.abs(x.head) > limit
    head = jnp.where(beyond, jnp.where(x.head < 0, -limit, limit), x.head)
    return Words([head, *(jnp.where(beyond, 0, word) for word in x.parts[1:])], x.count)


def only_where(ordinary: Array, x: Words, special: Array | float) -> Words:
    """`x`, or the one word `special`."""
    return Words(
        [jnp.where(ordinary, w, 0 if i else special) for i, w in enumerate(x.parts)], x.count
    )


def signed(x: Words, negative: Array) -> Words:
    return x.map(lambda word: jnp.where(negative, -word, word))


def snap(x: Words, may_be_exact: Array) -> Words:
    """`x` without a tail that is mere rounding error, so that floor(9 ** 0.5) is 3."""
    noise = jnp.abs(x.padded(2)[1]) <= (4 if x.count == 2 else 32) * U**x.count * jnp.abs(x.head)
    return only_where(~(may_be_exact & noise), x, x.head)


def is_one_word(x: Words) -> Array:
    return x.padded(2)[1] == 0
