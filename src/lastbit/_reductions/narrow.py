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

from lastbit._formats import FLOAT32, FLOAT64, bits_dtype, is_complex, is_inexact, precision
from lastbit._formats.bits import is_below, widen_small
from lastbit._reductions.over import Over
from lastbit._reductions.pieces import two_sums
from lastbit._reductions.windows import highest
from lastbit._words import Format, Words
from lastbit._words.elementary.finite import nearest_integer
from lastbit._words.error_free import (
    exponent,
    from_bits,
    ordered_sum,
    power_of_two,
    rounded,
    to_bits,
)
from lastbit._words.subnormals import to_float64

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
    squared_bound: Map | None = None,
    to_odd: bool = False,
) -> Array:
    """`fun(*factors)`, whose outputs each add up to `count` terms, rounded to nearest or to odd.

    `over` names the axes that it mixes. With the square of a bound on `fun` of the factors'
    magnitudes, it takes slices only if a rounding to nearest is in doubt.
    """
    wide = [to_float64(widen_small(x)) for x in factors]
    rough = fun(*wide)  # which has the exact sum's infinities and NaNs

    def by_slices() -> Array:
        bits = (53 - count.bit_length() - _SPARE_BITS) // len(wide) + 1
        spans = [_span(x, precision(own.dtype), over) for x, own in zip(wide, factors, strict=True)]
        return _by_slices(fun, wide, spans, bits, rough)

    if squared_bound is None or to_odd:
        value = by_slices()
    else:
        squared_error = ((count + 4) * 2.0**-52) ** 2 * squared_bound(*wide)
        doubts = over.across(jnp.sum(_is_in_doubt(rough, squared_error, dtype), dtype=FLOAT32))
        value = lax.cond(doubts > 0, by_slices, lambda: rough)
    return _rounded(lax.select(lax.is_finite(rough), value, rough), dtype, to_odd)


def in_two_slices(
    total: Callable[[Callable[[Array], Array]], Array],
    terms: Sequence[Array],
    count: int,
    over: Over,
    dtype: np.dtype,
) -> tuple[Array, Array]:
    """A rounded sum that needs no copy of its terms, and whether two slices held all their bits.

    `total(values)` adds `values(x)` for each `x` of the `terms`, up to `count` for an output.
    """
    bits = 53 - count.bit_length()
    tops = (over.everything(x.ndim).max(exponent(x.astype(FLOAT32))) for x in terms)
    place = highest(tops) + 1 - bits

    def units(x: Array) -> Array:
        return rounded(x).astype(FLOAT64) * power_of_two(-place, FLOAT64)

    def lower(x: Array) -> Array:
        rest = (units(x) - nearest_integer(units(x))) * 2.0**bits
        is_flushed = is_below(x if x.dtype == jnp.bfloat16 else x.astype(FLOAT32), 2.0**-126)
        return jnp.where((nearest_integer(rest) != rest) | is_flushed, np.nan, rest)

    high, low = two_sums(total, lambda x: nearest_integer(units(x)), lower)
    value = _sum_to_odd(high, low * 2.0**-bits) * power_of_two(place, FLOAT64)
    return _rounded(value, dtype, to_odd=False), jnp.isfinite(low).all()


def _in_ulps(x: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """|x| in units of its last place in `dtype`, and the exponent field of its binade there."""
    info, size = jnp.finfo(dtype), lax.abs(x)
    field = to_bits(lax.max(size, np.float64(info.tiny))) >> 52
    return size * from_bits((2046 + info.nmant - field) << 52, FLOAT64), field


def _is_in_doubt(rough: Array, squared_error: Array, dtype: np.dtype) -> Array:
    """Whether a number within the error of `rough` may round otherwise. Never if it is special."""
    units, field = _in_ulps(rough, dtype)
    # Just below a power of two the floats are twice as close, and a zero has a sign.
    room = jnp.minimum(jnp.abs(units - jnp.floor(units) - 0.5), jnp.minimum(units, 0.25))
    return squared_error > jnp.square(
        room * from_bits((field - jnp.finfo(dtype).nmant) << 52, FLOAT64)
    )


def _rounded(x: Array, dtype: np.dtype, to_odd: bool) -> Array:
    """As `_formats.bits.encode` gives it, in a third of the operations."""
    info, (units, field) = jnp.finfo(dtype), _in_ulps(x, dtype)
    whole = lax.floor(units) if to_odd else nearest_integer(units)
    kept = whole.astype(np.int32) | (whole < units) if to_odd else whole.astype(np.int32)
    infinity = (2**info.nexp - 1) << info.nmant
    size = ((field - (1023 + info.minexp)) << info.nmant) + kept
    bits = jnp.minimum(size, infinity) | jnp.where(x < 0, 1 << (info.bits - 1), 0)
    bits = jnp.where(x != x, infinity | 1 << (info.nmant - 1), bits)
    return from_bits(bits.astype(bits_dtype(dtype)), dtype)


def _span(x: Array, bits: int, over: Over) -> tuple[Array, Array]:
    """The lowest place of floats of `bits` bits, and how many places they reach from there."""
    sizes = to_bits(lax.select(lax.is_finite(x), lax.abs(x), lax.full_like(x, 0)))

    # XLA on CPU makes one loop of a reduction with several results, and stores nothing.
    # Negated without a sign, the smallest size is the largest, and a zero stays the least.
    ends = [end.astype(np.uint64) for end in (sizes, -sizes)]
    found = lax.reduce(ends, [np.uint64(0)] * 2, lambda *xs: [*map(lax.max, *xs)], range(x.ndim))
    top, depth = (over.across(end, lax.pmax).astype(np.int64) for end in found)
    least = jnp.where(top == 0, 1023, -depth >> 52)
    return least - 1022 - bits, jnp.maximum((top >> 52) - least, 0) + bits


def _by_slices(
    fun: Map, factors: Sequence[Array], spans: Sequence[Any], bits: int, like: Array
) -> Array:
    """The finite outputs, rounded to odd. The slices are taken from the lowest up."""
    base, shrink = 2.0**bits, 2.0**-bits

    def piece(x: Array, place: Array) -> Array:
        units = x * power_of_two(-place, FLOAT64)
        return nearest_integer(units) - nearest_integer(units * shrink) * base

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Adds one product of slices to its column, which holds those of equal weight."""
        sums, (i, j, low_i, last_i, low_j, last_j) = state
        places = low_i + i * bits, low_j + j * bits
        total = sums.real + fun(*map(piece, factors, places))
        # The digit is balanced about zero, so no later one can cancel what lies below it.
        carry = nearest_integer(total * jnp.where(i + j < last_i + last_j, shrink, 0))
        digit = (total - carry * base) * power_of_two(places[0] + places[1], FLOAT64)
        lower = _sum_to_odd(digit, sums.imag)
        goes_on = (i < last_i) & (j > 0)
        sums = jnp.where(goes_on, lax.complex(total, sums.imag), lax.complex(carry, lower))
        next_j = jnp.where(goes_on, j - 1, jnp.minimum(i + j + 1, last_j))
        return sums, jnp.append(jnp.stack([i + j + ~goes_on - next_j, next_j]), state[1][2:])

    # The counters share an array, since XLA compiles a kernel for each scalar.
    limits = [n for low, width in spans for n in (low, lax.div(width, np.int64(bits)))]
    start = jnp.zeros_like(like, np.complex128), jnp.array([0, 0, *limits, 0, 0][:6])
    return lax.imag(lax.while_loop(lambda state: state[1][0] <= state[1][3], step, start)[0])


def _sum_to_odd(larger: Array, smaller: Array) -> Array:
    """`convert.round_to_odd` of a sum whose terms are finite and far from underflow."""
    head, rest = ordered_sum(larger, smaller)
    sign, zero = head * rest, jnp.zeros_like(head)
    return from_bits((to_bits(head) - (sign < zero)) | (sign != zero), FLOAT64)
