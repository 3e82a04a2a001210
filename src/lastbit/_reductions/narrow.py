"""Exact sums and products of floats of at most 32 bits, in float64 arithmetic alone.

Float64 holds every product of two such floats, and no sum of them leaves its range. So one
float64 run of the map usually settles the rounding. Otherwise the map runs on slices of its
factors, which are so short that it adds them exactly (Ozaki, Ogita, Oishi and Rump, 2012).
All of it is a few small kernels, because a model has hundreds of such sums to compile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64, is_complex, is_inexact, precision
from lastbit._formats.bits import widen_small
from lastbit._reductions.over import Over
from lastbit._words import Format, Words
from lastbit._words.convert import round_to_odd
from lastbit._words.error_free import exponent, ordered_sum, power_of_two, to_bits
from lastbit._words.subnormals import from_float64, to_float64

Map = Callable[..., Array]  # linear in each of its one or two float64 arguments

SMALL = 1 << 18  # elements, whose float64 copies cost less than a leaner way does to compile
_MOST_TERMS = 1 << 24  # of an output, which leaves slices of 12 bits
_SPARE_BITS = 6  # for the sum of up to 25 slices' products, and a carry


def applies(operands: Sequence[Words], count: int, over: Over, format: Format) -> bool:
    def is_narrow(dtype: np.dtype) -> bool:
        return is_inexact(dtype) and not is_complex(dtype) and dtype.itemsize <= 4

    are_narrow = all(len(x.parts) == 1 and is_narrow(x.dtype) and x.head.size for x in operands)
    is_one_word = format.count == 1 and is_narrow(format.dtype) and format.dtype.itemsize > 1
    return are_narrow and is_one_word and count < _MOST_TERMS and over.has_float64


def exactly(
    fun: Map,
    factors: Sequence[Array],
    count: int,
    over: Over,
    dtype: np.dtype,
    bound: Map | None = None,
    to_odd: bool = False,
) -> Array:
    """`fun(*factors)`, whose outputs each add up to `count` terms, rounded to nearest or to odd.

    `bound(*factors)` is at least `fun` of their magnitudes. `over` names the axes that it mixes.
    """
    wide = [to_float64(widen_small(x)) for x in factors]
    rough = fun(*wide)  # which has the exact sum's infinities and NaNs

    def by_slices() -> Array:
        bits = (53 - count.bit_length() - _SPARE_BITS) // len(wide) + 1
        spans = [_span(x, precision(own.dtype), over) for x, own in zip(wide, factors, strict=True)]
        return jnp.where(jnp.isfinite(rough), _by_slices(fun, wide, spans, bits, rough), rough)

    if to_odd:  # too many results are exact for a bound to settle them
        value = by_slices()
    else:
        error = (count + 4) * 2.0**-52 * (bound(*wide) if bound else fun(*map(jnp.abs, wide)))
        doubts = over.across(jnp.any(_is_in_doubt(rough, error, dtype)).astype(np.int32))
        value = lax.cond(doubts > 0, by_slices, lambda: rough)
    value = jnp.where(value == 0, 0, jnp.where(value != value, np.nan, value))
    nearest = from_float64(Words([value], 1), dtype)
    return round_to_odd(nearest, value - to_float64(nearest)) if to_odd else nearest


def _is_in_doubt(rough: Array, error: Array, dtype: np.dtype) -> Array:
    """Whether a number within `error` of `rough` may round otherwise. Never if that is special."""
    info = jnp.finfo(dtype)
    place = jnp.maximum(exponent(rough), info.minexp) - info.nmant
    units, slack = (jnp.abs(x) * power_of_two(-place, FLOAT64) for x in (rough, error))
    to_a_tie = jnp.abs(units - jnp.floor(units) - 0.5)
    # Just below a power of two the floats are twice as close, and a zero has a sign.
    return (slack > 0) & (slack >= jnp.minimum(jnp.minimum(to_a_tie, 0.25), units))


def _span(x: Array, bits: int, over: Over) -> tuple[Array, Array]:
    """The lowest place of floats of `bits` bits, and how many places they reach from there."""
    fields = ((to_bits(x) >> 52) & 2047).astype(np.int32)
    counts = (fields > 0) & (fields < 2047)
    ends = [jnp.where(counts, end, -2047) for end in (-fields, fields)]

    def larger(xs: Sequence[Array], ys: Sequence[Array]) -> list[Array]:
        return list(map(lax.max, xs, ys))

    # XLA on CPU makes one loop of a reduction with several results, and stores nothing.
    found = lax.reduce(ends, [np.int32(-2047)] * 2, larger, range(x.ndim))
    depth, top = (over.across(end, lax.pmax) for end in found)
    return jnp.where(top < 0, 0, -depth - 1022 - bits), jnp.maximum(top + depth + bits, 0)


def _by_slices(
    fun: Map, factors: Sequence[Array], spans: Sequence[Any], bits: int, like: Array
) -> Array:
    """The finite outputs, rounded to odd. The slices are taken from the lowest up."""
    lows, counts = zip(*((low, lax.div(width + bits, np.int32(bits))) for low, width in spans), strict=True)
    base, shrink = 2.0**bits, 2.0**-bits

    def piece(factor: int, number: Array) -> Array:
        units = factors[factor] * power_of_two(-lows[factor] - number * bits, FLOAT64)
        return _nearest(units) - _nearest(units * shrink) * base

    def under(digit: Array, lower: Array) -> Array:
        return round_to_odd(*ordered_sum(digit, lower * shrink))

    def column(number: Array, state: Array) -> Array:
        if len(factors) == 1:
            total = state.real + fun(piece(0, number))
        else:
            first, last = jnp.maximum(number - counts[1] + 1, 0), jnp.minimum(number + 1, counts[0])
            total = lax.fori_loop(
                first, last, lambda i, s: s + fun(piece(0, i), piece(1, number - i)), state.real
            )
        # The digit is balanced about zero, so no later one can cancel what lies below it.
        carry = _nearest(total * shrink)
        return lax.complex(carry, under(total - carry * base, state.imag))

    columns = sum(counts) - len(factors) + 1
    state = lax.fori_loop(np.int32(0), columns, column, jnp.zeros_like(like, np.complex128))
    return under(state.real, state.imag) * power_of_two(sum(lows) + columns * bits, FLOAT64)


def _nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
