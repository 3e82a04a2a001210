"""Reducing an angle to whole steps of pi/512 and a rest that is accurate however small it is."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64
from lastbit._words import loops, order, quads
from lastbit._words.container import Format, Words
from lastbit._words.elementary import finite, tables
from lastbit._words.elementary.tables import DIGIT_BITS, PI, SINE_STEPS
from lastbit._words.error_free import (
    exponent,
    power_of_two,
    product,
    two_product_in_range,
    two_sum,
)
from lastbit._words.exact import split_number
from lastbit._words.fusion import fence, kernel

Angle = tuple[Array, Words]  # steps as int64, of which only those within a turn count; and radians

STEP = PI / SINE_STEPS
RADIUS = 0.56 * float(STEP)
_TURN = 2.0 * SINE_STEPS
_STEP_WORDS = split_number(STEP, Format(FLOAT64, 4))
_QUICK_UP_TO = 2.0**40
_PIECES = 4  # digits that the 53 bits of a word can touch


def _within(x: Array, period: float) -> Array:
    """x less the nearest multiple of a power of two: exact."""
    return x - period * finite.nearest_integer(x * (1 / period))


def _first_subtraction(x: Words) -> tuple[Array, Array]:
    steps = finite.nearest_integer(x.head * float(1 / STEP))
    head, error = two_product_in_range(steps, jnp.float64(_STEP_WORDS[0]))
    return steps, (x.head - head) - error


def reduce_quickly(x: Words) -> Angle:
    """Cody and Waite's subtraction of a step in four words, for pairs. Errs by 2**-210·|x|."""
    steps, exact = _first_subtraction(x)
    second, third = (two_product_in_range(steps, jnp.float64(-w)) for w in _STEP_WORDS[1:3])
    head, error = two_sum(exact, x.padded()[1])
    head, upper = two_sum(head, second[0])
    # Where the heads cancel, these sums are exact or cancel no further.
    low, lower = two_sum(error, second[1])
    head, low = two_sum(head, low)
    head, last = two_sum(head, third[0])
    lowest = lower + (third[1] - product(steps, _STEP_WORDS[3]))
    return finite.as_integer(steps), Words(two_sum(head, (upper + low) + (last + lowest)), 2)


def is_hard(x: Words) -> Array:
    """Where `reduce_quickly` falls short: `x` is huge, or all but a multiple of the step."""
    steps, exact = _first_subtraction(x)
    rest = (exact + x.padded()[1]) - product(steps, _STEP_WORDS[1])
    size = jnp.abs(x.head)
    return (size < np.inf) & ((size > _QUICK_UP_TO) | (jnp.abs(rest) < size * 2.0**-98))


@kernel
def reduce_fully(x: Words) -> Angle:
    """Payne and Hanek's reduction (1983): a long multiplication by 1/step, column by column.

    The columns are added from the top, so that the sum is exact for as long as it cancels.
    They go twice the width of `x` and 70 bits below the point: of all the numbers with that
    many bits, none is expected to come 20 bits closer to a multiple than one width.
    """
    columns = (2 * 53 * x.count + 70) // DIGIT_BITS + 3
    digits = np.pad(tables.inverse_step_digits(1024 // DIGIT_BITS + columns + 1), (1, 0))
    words = jnp.stack(x.parts)
    top = lax.div(exponent(words) + 43 * DIGIT_BITS, np.int64(DIGIT_BITS)) - 43
    below = lax.broadcasted_iota(np.int64, (_PIECES, *words.shape), 0)
    scaled = words * power_of_two(-DIGIT_BITS * jnp.maximum(top, -42), FLOAT64)
    shifted = product(scaled, power_of_two(DIGIT_BITS * below, FLOAT64))
    upper = jnp.where(below == 0, 0, jnp.trunc(shifted * 2.0**-DIGIT_BITS) * 2.0**DIGIT_BITS)
    pieces, first = fence((jnp.trunc(shifted) - upper, (top - below + 1).astype(np.int32)))

    def add_column(k: Array, state: tuple[Array, Words]) -> tuple[Array, Words]:
        steps, rest = state
        column = jnp.sum(pieces * tables.entry(digits, first + k), (0, 1))
        term = product(column, power_of_two(-DIGIT_BITS * k, FLOAT64))
        whole = jnp.where(k < 3, finite.nearest_integer(rest.head + term), 0)
        return steps + _within(whole, _TURN), rest + (term - whole)

    zero = jnp.zeros(x.shape)
    steps, rest = loops.fori_loop(0, columns, add_column, (zero, Words([zero], x.count)))
    small = jnp.abs(x.head) < RADIUS
    return finite.as_integer(jnp.where(small, 0, steps)), order.where(small, x, rest * STEP)


@kernel
def reduce_half_turns(x: Words) -> Angle:
    """The reduction of pi·x, in which each word sheds its whole steps exactly."""
    scaled = [jnp.where(jnp.abs(w) < 1, w, _within(w, 2.0)) * SINE_STEPS for w in x.padded()]
    wholes = [finite.nearest_integer(word) for word in scaled]
    rests = [word - whole for word, whole in zip(scaled, wholes, strict=True)]
    rest = Words(two_sum(*rests) if x.count == 2 else quads.renormalize(rests), x.count)
    last = finite.nearest_integer(rest.head)
    return finite.as_integer(sum(wholes, last)), (rest - last) * STEP
