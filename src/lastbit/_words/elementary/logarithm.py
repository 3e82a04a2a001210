"""Logarithms, and the inverse hyperbolic functions.

x = 2**e·m, and c is 1/m to ten bits, so that r = m·c - 1 is small and exact:
log(x) = e·log(2) - log(c) + log1p(r). Tang (1990).
"""

import math
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit import _compat
from lastbit._formats import FLOAT64
from lastbit._words import order
from lastbit._words.arithmetic import scale, sqrt
from lastbit._words.container import Words
from lastbit._words.elementary import finite, tables
from lastbit._words.elementary.finite import add, add_smaller, multiply, number
from lastbit._words.elementary.tables import LN2, LN2_FOR_LOG, LOG_FIRST, LOG_STEPS
from lastbit._words.error_free import (
    from_bits,
    multiply_add,
    ordered_sum,
    power_of_two,
    split,
    term,
    to_bits,
    two_sum,
)
from lastbit._words.fusion import kernel

_RADIUS = 0.71 / LOG_STEPS
_TINY = 2.0**-1022
_SQUARE_HIDES_ONE = 2.0**120  # beyond it, x² ± 1 is x² even in four words


class Terms(NamedTuple):
    """log(x) = doublings·log(2) + coarse + linear + nudge + small."""

    doublings: Array
    coarse: Array  # from the table
    linear: Array  # r of the head
    nudge: Words  # what the tail adds to r
    small: Words  # log1p(r) - r, and the table's tail


def _terms(head: Array, tail: Words, weight: float = _RADIUS) -> Terms:
    count = tail.count
    is_subnormal = head < _TINY  # which a GPU keeps
    bits = to_bits(jnp.where(is_subnormal, head * 2.0**52, head))
    e = (bits - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    m, e = from_bits(bits - (e << 52), FLOAT64), jnp.where(is_subnormal, e - 52, e)
    steps = finite.nearest_integer(LOG_STEPS / m)
    c = steps * (1 / LOG_STEPS)
    high, low = split(m)
    linear = (high * c - 1) + low * c if _compat.fma is None else multiply_add(m, c, -1)
    # 2**-e may be subnormal, so it is applied in two parts.
    first, second = power_of_two(-(e >> 1), FLOAT64), power_of_two((e >> 1) - e, FLOAT64)
    tail = tail.map(lambda word: term(term(word, first), second))
    nudge = multiply(tail, Words([c], count))
    # Splitting a tail near underflow would lose bits that a power can magnify.
    nudge = finite.shared(order.where(c == 1, tail, nudge))
    r = finite.shared(add(Words([linear], count), nudge))
    curve = finite.series(r, lambda k: Fraction((-1) ** (k + 1), k + 2), _RADIUS, weight)
    index, (coarse, fine) = finite.as_integer(steps) - LOG_FIRST, tables.logarithms()
    small = add(multiply(multiply(r, r), curve), tables.look_up(fine, index, count))
    doublings = e.astype(np.int32).astype(FLOAT64)
    return Terms(doublings, tables.entry(coarse, index), linear, nudge, small)


def _with_doublings(terms: Terms) -> Terms:
    count = terms.small.count
    excess = multiply(Words([terms.doublings], count), number(LN2 - Fraction(LN2_FOR_LOG), count))
    coarse = terms.doublings * LN2_FOR_LOG + terms.coarse
    return terms._replace(coarse=coarse, small=add(terms.small, excess))


def _total(terms: Terms) -> Words:
    """The sum of all but the doublings."""
    leading = Words(ordered_sum(terms.coarse, terms.linear), terms.small.count)
    return add_smaller(leading, add(terms.nudge, terms.small))


def _natural(terms: Terms) -> Words:
    return _total(_with_doublings(terms))


def _binary(terms: Terms) -> Words:
    count = terms.small.count
    fraction = multiply(_total(terms), number(1 / LN2, count))
    return add_smaller(Words([terms.doublings], count), fraction)


def _with_specials(result: Words, x: Array) -> Words:
    special = jnp.where(x == 0, -np.inf, jnp.where(x > 0, np.inf, np.nan))
    return finite.only_where((x > 0) & (x < np.inf), result, special)


def long_log(x: Words) -> tuple[Array, Words]:
    """log(x) for 0 < x < inf, as a float and a rest that together have ten bits more than `x`."""
    terms = _with_doublings(_terms(x.head, finite.tail(x), weight=1024 * _RADIUS))
    leading, first = ordered_sum(terms.coarse, terms.linear)
    head, second = two_sum(leading, terms.nudge.head)
    errors = add(Words(two_sum(first, second), x.count), finite.tail(terms.nudge))
    return head, add(errors, terms.small)


@kernel
def log(x: Words) -> Words:
    return _with_specials(_natural(_terms(x.head, finite.tail(x))), x.head)


@kernel
def log2(x: Words) -> Words:
    return _with_specials(_binary(_terms(x.head, finite.tail(x))), x.head)


def _one_plus(x: Words) -> tuple[Array, Words]:
    """1 + x as a head and a tail of full width."""
    total, error = two_sum(jnp.ones_like(x.head), x.head)
    rest = finite.tail(x)
    head, second = two_sum(total, rest.head)  # near -1, the tail of `x` may be all that is left
    tail = add(Words(two_sum(error, second), x.count), finite.tail(rest))
    return jnp.where(x.head < np.inf, head, x.head), tail


def _shifted_specials(result: Words, x: Words, head: Array) -> Words:
    return finite.only_where(x.head != 0, _with_specials(result, head), x.head)


@kernel
def log1p(x: Words) -> Words:
    head, tail = _one_plus(x)
    return _shifted_specials(_natural(_terms(head, tail)), x, head)


@kernel
def log2p1(x: Words) -> Words:
    head, tail = _one_plus(x)
    return _shifted_specials(_binary(_terms(head, tail)), x, head)


@kernel
def _log1p_unless_huge(moderate: Words, x: Words) -> Words:
    """log1p(moderate), or log(2x) where `x` is too large to square."""
    huge = x.head > _SQUARE_HIDES_ONE
    head, tail = _one_plus(finite.shared(order.where(huge, x - 1, moderate)))
    terms = _terms(head, tail)
    return _with_specials(_natural(terms._replace(doublings=terms.doublings + huge)), head)


@kernel
def asinh(x: Words) -> Words:
    size = order.absolute(x)
    square = size * size
    result = _log1p_unless_huge(size + square / (1 + sqrt(1 + square)), size)
    return order.with_sign_of(result, x.head)


@kernel
def acosh(x: Words) -> Words:
    t = x - 1
    result = _log1p_unless_huge(t + sqrt(scale(t, 2.0) + t * t), x)
    return finite.only_where(t.head >= 0, result, np.nan)


@kernel
def atanh(x: Words) -> Words:
    size = order.absolute(x)
    ratio = finite.shared(scale(size, 2.0) / (1 - size))
    return order.with_sign_of(scale(log1p(ratio), 0.5), x.head)
