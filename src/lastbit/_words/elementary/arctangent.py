"""The inverse trigonometric functions, in radians or in half turns.

With 0 <= a <= b and c = a/b to eight bits, atan(a/b) = atan(c) + atan((a - c·b) / (b + c·a)).
"""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from lastbit._formats import FLOAT64
from lastbit._words import order
from lastbit._words.arithmetic import full_like, sqrt
from lastbit._words.container import Words
from lastbit._words.elementary import finite, tables
from lastbit._words.elementary.finite import add_smaller, multiply
from lastbit._words.elementary.tables import ARCTANGENT_STEPS, PI
from lastbit._words.error_free import exponent, power_of_two, product, quotient
from lastbit._words.fusion import kernel

_RADIUS = 0.51 / ARCTANGENT_STEPS


def _near_one(a: Words, b: Words) -> tuple[Words, Words]:
    """Finite numbers in the ratio a : b, for 0 <= a <= b; 0 : 0 is 0, and inf : inf is 1."""
    factor = power_of_two(-jnp.clip(exponent(b.head), -1022, 1022), FLOAT64)
    ordinary, both_infinite = (b.head > 0) & (b.head < np.inf), a.head == np.inf
    a, b = (x.map(lambda word: product(word, factor)) for x in (a, b))
    return finite.only_where(ordinary, a, both_infinite * 1.0), finite.only_where(ordinary, b, 1.0)


@kernel
def atan2(y: Words, x: Words, *, in_half_turns: bool = False) -> Words:
    rise, run = order.absolute(y), order.absolute(x)
    steep = rise.head > run.head
    a, b = _near_one(order.where(steep, run, rise), order.where(steep, rise, run))
    a, b = finite.shared(a), finite.shared(b)
    steps = finite.nearest_integer(quotient(a.head, b.head) * ARCTANGENT_STEPS)
    c = Words([steps * (1 / ARCTANGENT_STEPS)], x.count)
    # The head's product is subtracted first and exactly, which leaves a small rest to round.
    across = a - multiply(c, Words([b.head], x.count)) - multiply(c, finite.tail(b))
    r = finite.shared(across / add_smaller(b, multiply(c, a)))
    square = finite.shared(multiply(r, r))
    curve = finite.series(
        square, lambda k: Fraction((-1) ** (k + 1), 2 * k + 3), _RADIUS**2, _RADIUS**2
    )
    small = add_smaller(r, multiply(multiply(r, square), curve))
    if in_half_turns:
        small = multiply(small, finite.number(1 / PI, x.count))
    behind = jnp.signbit(x.head)
    index = (2 * behind + steep) * (ARCTANGENT_STEPS + 1) + finite.as_integer(steps)
    start = tables.look_up(tables.arctangents(in_half_turns), index, x.count)
    angle = add_smaller(start, finite.signed(small, steep != behind))
    is_number = ~(jnp.isnan(x.head) | jnp.isnan(y.head))
    return finite.only_where(is_number, finite.signed(angle, jnp.signbit(y.head)), np.nan)


def atan(x: Words, *, in_half_turns: bool = False) -> Words:
    return atan2(x, full_like(x, 1), in_half_turns=in_half_turns)


@kernel
def _other_side(x: Words) -> Words:
    """sqrt(1 - x²), as sqrt(2t - t²) with t = 1 - |x| where the square would cancel."""
    size = order.absolute(x)
    near_one = size.head > 0.5
    t = order.where(near_one, 1 - size, size)
    return finite.shared(sqrt(order.where(near_one, t + t, 1) - t * t))


def asin(x: Words, *, in_half_turns: bool = False) -> Words:
    return atan2(x, _other_side(x), in_half_turns=in_half_turns)


def acos(x: Words, *, in_half_turns: bool = False) -> Words:
    return atan2(_other_side(x), x, in_half_turns=in_half_turns)
