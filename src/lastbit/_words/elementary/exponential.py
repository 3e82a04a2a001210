"""Exponentials, and the functions that are ratios of them.

x = (k + j/1024)·log(2) + r, so exp(x) = 2**k · table[j] · (1 + expm1(r)). Tang (1989, 1992).
"""

import math
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lastbit._formats import FLOAT64
from lastbit._words import order
from lastbit._words.arithmetic import scale
from lastbit._words.container import Words
from lastbit._words.elementary import finite, tables
from lastbit._words.elementary.finite import add, add_smaller, multiply, number
from lastbit._words.elementary.tables import EXP_STEPS, LN2, LN2_FOR_EXP
from lastbit._words.error_free import power_of_two, product
from lastbit._words.fusion import kernel

OUT_OF_RANGE = 800.0  # exp is 0 or inf from here on
_RADIUS = 0.35 / EXP_STEPS


class Reduced(NamedTuple):
    doublings: Array
    place: Array  # in the table
    growth: Words  # expm1(r)


def _reduced(steps: Array, r: Words) -> Reduced:
    r = finite.shared(r)
    curve = finite.series(r, lambda k: Fraction(1, math.factorial(k + 2)), _RADIUS, _RADIUS)
    growth = finite.shared(add_smaller(r, multiply(multiply(r, r), curve)))
    n = finite.as_integer(steps) + EXP_STEPS // 2
    return Reduced(n >> (EXP_STEPS.bit_length() - 1), n & (EXP_STEPS - 1), growth)


def reduce_sum(head: Array, rest: Words) -> Reduced:
    """The reduction of head + rest, for |rest| well below |head| <= OUT_OF_RANGE."""
    steps = finite.nearest_integer((head + rest.head) * float(EXP_STEPS / LN2))
    exact = Words([head - steps * (LN2_FOR_EXP / EXP_STEPS)], rest.count)
    excess = number((Fraction(LN2_FOR_EXP) - LN2) / EXP_STEPS, rest.count)
    return _reduced(steps, add(add(exact, rest), multiply(Words([steps], rest.count), excess)))


def _reduce(x: Words) -> Reduced:
    x = finite.clamp(x, OUT_OF_RANGE)
    return reduce_sum(x.head, finite.tail(x))


def _reduce_binary(x: Words) -> Reduced:
    x = finite.clamp(x, 1.5 * OUT_OF_RANGE)
    steps = finite.nearest_integer(x.head * EXP_STEPS)
    rest = add(Words([x.head - steps * (1 / EXP_STEPS)], x.count), finite.tail(x))
    r = multiply(rest, number(LN2, x.count))
    return _reduced(steps, r)


def assemble(x: Reduced) -> Words:
    start = tables.look_up(tables.powers_of_two(0), x.place, x.growth.count)
    return finite.times_power_of_two(add_smaller(start, multiply(start, x.growth)), x.doublings)


def _significand_less_one(x: Reduced) -> Words:
    start = tables.look_up(tables.powers_of_two(1), x.place, x.growth.count)
    return add_smaller(start, add_smaller(x.growth, multiply(start, x.growth)))


def _small_power(n: Array) -> Array:
    """2**-n, or a stand-in too small to matter."""
    return power_of_two(-jnp.minimum(n, 1000), FLOAT64)


def _assemble_less_one(x: Reduced, argument: Array) -> Words:
    """2**k·(m + 1 - 2**-k), where m is the significand less one."""
    m, k = _significand_less_one(x), jnp.maximum(x.doublings, -1000)
    offset = add(number(1, m.count), Words([-_small_power(k)], m.count))
    result = finite.times_power_of_two(add_smaller(offset, m), k)
    return finite.only_where(argument != 0, result, argument)


@kernel
def exp(x: Words) -> Words:
    return assemble(_reduce(x))


@kernel
def exp2(x: Words) -> Words:
    return assemble(_reduce_binary(x))


@kernel
def expm1(x: Words) -> Words:
    return _assemble_less_one(_reduce(x), x.head)


@kernel
def exp2m1(x: Words) -> Words:
    return _assemble_less_one(_reduce_binary(x), x.head)


def _half_sum(x: Words, sign: int) -> Words:
    """(exp|x| + sign·exp(-|x|)) / 2 = 2**(k-1)·(1 + w + m - w·m/(1 + m)), with w = sign·4**-k."""
    reduced = _reduce(order.absolute(x))
    m, k = finite.shared(_significand_less_one(reduced)), reduced.doublings
    one, w = number(1, x.count), sign * _small_power(2 * k)
    mirrored = (m / add_smaller(one, m)).map(lambda word: product(word, -w))
    total = add_smaller(add(one, Words([w], x.count)), add(m, mirrored))
    return finite.times_power_of_two(total, k - 1)


@kernel
def sinh(x: Words) -> Words:
    return finite.only_where(x.head != 0, finite.signed(_half_sum(x, -1), x.head < 0), x.head)


@kernel
def cosh(x: Words) -> Words:
    return _half_sum(x, 1)


@kernel
def tanh(x: Words) -> Words:
    """With e = expm1(2|x|): e / (e + 2) near zero, and 1 - 2 / (e + 2) beyond."""
    e = finite.shared(expm1(scale(finite.clamp(order.absolute(x), 300.0), 2.0)))
    near = e.head < 2
    ratio = order.where(near, e, -2) / (e + 2)
    return order.with_sign_of(ratio + jnp.where(near, 0.0, 1.0), x.head)


@kernel
def logistic(x: Words) -> Words:
    small = finite.shared(exp(-order.absolute(x)))
    return order.where(x.head < 0, small, 1) / (1 + small)
