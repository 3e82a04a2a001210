"""Sine, cosine and tangent, of radians and of half turns.

x = a + r with `a` in a table: sin(x) = sin(a) + cos(a)·sin(r) + sin(a)·(cos(r) - 1).
"""

import math
from collections.abc import Callable
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops, order
from lastbit._words.container import Words, pack
from lastbit._words.elementary import angles, finite, tables
from lastbit._words.elementary.angles import RADIUS, Angle
from lastbit._words.elementary.finite import add, add_smaller, multiply
from lastbit._words.elementary.tables import SINE_STEPS
from lastbit._words.fusion import fence, kernel

_RIGHT_ANGLE = SINE_STEPS // 2
_ONE_PASS_FROM = 1 << 14  # elements; below it, compiling a second copy costs more than it saves


def _taylor(first: int) -> tables.Coefficient:
    return lambda k: Fraction((-1) ** (k + 1), math.factorial(2 * k + first))


def _sines(angle: Angle, *offsets: int) -> list[Words]:
    """The sine of the angle, turned on by each number of steps."""
    steps, r = angle[0], finite.shared(angle[1])
    square = finite.shared(multiply(r, r))
    odd, even = (finite.series(square, _taylor(n), RADIUS**2, 2 * RADIUS**2) for n in (3, 2))
    sine, droop = add_smaller(r, multiply(multiply(r, square), odd)), multiply(square, even)

    def from_table(offset: int) -> Words:
        return tables.look_up(tables.sines(), (steps + offset) & (2 * SINE_STEPS - 1), r.count)

    def turned(offset: int) -> Words:
        height, slope = from_table(offset), from_table(offset + _RIGHT_ANGLE)
        return add_smaller(height, add(multiply(slope, sine), multiply(height, droop)))

    return [turned(offset) for offset in offsets]


@kernel
def _sine(angle: Angle) -> Words:
    return _sines(angle, 0)[0]


def _cosine(angle: Angle) -> Words:
    return _sine((angle[0] + _RIGHT_ANGLE, angle[1]))


@kernel
def _tangent(angle: Angle) -> Words:
    sine, cosine = map(finite.shared, _sines(angle, 0, _RIGHT_ANGLE))
    return sine / cosine


def _reduce_with_care(x: Words) -> Angle:
    # Easy elements keep their bits, whatever their neighbours are.
    hard, quick, full = angles.is_hard(x), angles.reduce_quickly(x), angles.reduce_fully(x)
    return jnp.where(hard, full[0], quick[0]), order.where(hard, full[1], quick[1])


def _of_radians(fun: Callable[[Angle], Words], x: Words, is_odd: bool) -> Words:
    def finish(angle: Angle, x: Words) -> Words:
        result = finite.only_where(jnp.abs(x.head) < np.inf, fun(angle), np.nan)
        return finite.only_where(x.head != 0, result, x.head) if is_odd else result

    if x.count > 2:
        return finish(angles.reduce_fully(x), x)
    # The barrier keeps the operand packed: XLA would otherwise copy each word out for the branch.
    any_hard, packed = jnp.any(angles.is_hard(x)), lax.optimization_barrier(pack(x))
    if x.head.size < _ONE_PASS_FROM:
        return finish(loops.cond(any_hard, _reduce_with_care, angles.reduce_quickly, packed), x)
    result: Words = loops.cond(
        any_hard,
        lambda x: finish(fence(_reduce_with_care(x)), x),
        lambda x: finish(angles.reduce_quickly(x), x),
        packed,
    )
    return result


@kernel
def sin(x: Words) -> Words:
    return _of_radians(_sine, x, is_odd=True)


@kernel
def cos(x: Words) -> Words:
    return _of_radians(_cosine, x, is_odd=False)


@kernel
def tan(x: Words) -> Words:
    return _of_radians(_tangent, x, is_odd=True)


def _with_specials(result: Words, x: Words, negative_zero: Array | bool) -> Words:
    result = finite.only_where(result.head != 0, result, jnp.where(negative_zero, -0.0, 0.0))
    return finite.only_where(jnp.abs(x.head) < np.inf, result, np.nan)


@kernel
def sinpi(x: Words) -> Words:
    return _with_specials(_sine(angles.reduce_half_turns(x)), x, jnp.signbit(x.head))


@kernel
def cospi(x: Words) -> Words:
    return _with_specials(_cosine(angles.reduce_half_turns(x)), x, False)


@kernel
def tanpi(x: Words) -> Words:
    """Zeros and poles have the signs of sinpi(x) / cospi(x), as in IEEE 754."""
    angle = angles.reduce_half_turns(x)
    result, odd = _tangent(angle), (angle[0] & SINE_STEPS) != 0
    result = finite.only_where(
        ~jnp.isinf(result.head) | (angle[1].head != 0), result, jnp.where(odd, -np.inf, np.inf)
    )
    return _with_specials(result, x, jnp.signbit(x.head) != odd)
