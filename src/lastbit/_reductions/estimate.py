"""A sum in one pass over the data, which says whether it is sure of its rounding.

Groups of 16 or 32 are added in floats, each with a bound on its error that is zero when
the group's exponents are close enough. Two windows of digits then add the groups.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT32, FLOAT64, precision
from lastbit._reductions.leading import Leading
from lastbit._reductions.over import GROUP, LARGE, NOTHING, Over, from_blocks, in_blocks
from lastbit._reductions.windows import added, highest, window_bits
from lastbit._words.error_free import from_bits, power_of_two, product, rounded, to_bits
from lastbit._words.fusion import apart
from lastbit._words.subnormals import to_float64

_MARK = 4095  # the bits of a float64 tail that hold its group's largest exponent, if inexact
_AGAIN = 8 * GROUP  # from this length, another level of groups pays
_MAGIC = np.float64(3 * 2**51)


def _exponent_fields(xs: Sequence[Array]) -> tuple[Array, Array]:
    """Of the largest, and of the smallest that is not zero (or of the float below that)."""
    info, integer = jnp.finfo(xs[0].dtype), jnp.iinfo(to_bits(xs[0]).dtype)
    sizes = [to_bits(x) & integer.max for x in xs]
    smallest = functools.reduce(lax.min, [(size - 1) & integer.max for size in sizes])
    return functools.reduce(lax.max, sizes) >> info.nmant, smallest >> info.nmant


def _as_float32(x: Array, dtype: np.dtype) -> Array:
    if dtype == jnp.bfloat16:
        return from_bits(x.astype(np.int32) << 16, FLOAT32)
    return rounded(x.astype(FLOAT32))


def _narrow_group(xs: Sequence[Array], bits: int) -> Array:
    """The float64 sum of float32s with so many `bits`, and the exponent of a bound on its error."""
    largest, smallest = _exponent_fields(xs)
    sums = [x.astype(FLOAT64) for x in xs]
    while len(sums) > 1:
        sums = [*sums[2:], sums[0] + sums[1]]
    # Each level of the tree rounds at most 2**levels times the largest; a subnormal is flushed.
    levels = (len(xs) - 1).bit_length()
    bound = jnp.maximum(largest - 126 + 3 - 53, -126 + 1) + levels
    exact = (largest - smallest <= 53 - levels - bits) & (smallest > 0)
    return lax.complex(sums[0], jnp.where(exact, NOTHING, bound).astype(FLOAT64))


def _wide_group(xs: Sequence[Array]) -> Array:
    """Sum2 of Ogita, Rump and Oishi (2005), with a mark in its tail so that one loop does it."""
    head, *others = xs = [rounded(x) for x in xs]
    errors = []
    for x in others:
        total = head + x
        taken = total - head
        errors.append((head - (total - taken)) + (x - taken))
        head = total
    largest, smallest = _exponent_fields(xs)
    # An exact tail has at most 41 bits, and no part of it is flushed.
    exact = (largest - smallest <= 32) & (smallest > 53)
    mark = jnp.where(exact, 0, jnp.maximum(largest, 100))
    return lax.complex(head, from_bits((to_bits(added(errors)) & ~_MARK) | mark, FLOAT64))


def _grouped(x: Array, over: Over) -> tuple[Array, Array]:
    """A float64 array whose sum is nearly that of `x`, and exponents that bound groups' errors."""
    axis = over.longest(x.shape)
    blocks = in_blocks(x, axis, over.devices)
    length, dtype = blocks.shape[axis + 1], x.dtype
    # Larger groups leave less to do after them, but far apart they defeat the prefetcher.
    group = 2 * GROUP if dtype != FLOAT64 and 2 * GROUP <= length <= 1 << 21 else GROUP
    step = length // group
    if step >= 512:  # threads split a long loop, and a ragged one is then ten times slower
        step -= step % 64

    def grouped(x: Array) -> Array:
        # As bits, or XLA 0.10.2 converts and stores the whole of a bfloat16 array.
        blocks = in_blocks(to_bits(x) if dtype == jnp.bfloat16 else x, axis, over.devices)
        starts = range(0, group * step, step)
        parts = [lax.slice_in_dim(blocks, start, start + step, 1, axis + 1) for start in starts]
        if dtype == FLOAT64:
            return _wide_group(parts)
        return _narrow_group([_as_float32(part, dtype) for part in parts], precision(dtype))

    packed = apart(grouped, x)
    if x.dtype == FLOAT64:
        bits = to_bits(packed.imag)
        mark = (bits & _MARK).astype(np.int32)
        # The tail is under 2**-45 of the largest term, and has lost its last 12 bits.
        bounds = jnp.where(mark == 0, NOTHING, mark - 1022 - 84)
        pieces = [packed.real, from_bits(bits & ~_MARK, FLOAT64)]
    else:
        pieces, bounds = [packed.real], packed.imag.astype(np.int32)
    if length > group * step:
        pieces.append(to_float64(lax.slice_in_dim(blocks, group * step, None, 1, axis + 1)))
    # A concatenation is fast only where nothing fuses with it.
    joined = apart(lambda xs: jnp.concatenate(xs, axis + 1), pieces) if pieces[1:] else pieces[0]
    return from_blocks(joined, axis), from_blocks(bounds, axis)


def _whole(x: Array) -> tuple[Array, Array]:
    """The integer nearest to `x`, for |x| < 2**51, and what is left of `x`."""
    shifted = rounded(x + _MAGIC)
    return to_bits(shifted) - _MAGIC.view(np.int64), x - rounded(shifted - _MAGIC)


def estimate(x: Array, over: Over, dtype: Any, divisor: Array | None) -> tuple[Array, Array]:
    """The sum or the mean, and whether every output is certainly the correctly rounded one."""
    count, over = 0, replace(over, is_lean=False)
    errors: list[Array] = []
    while not errors or (
        x.size >= LARGE and x.shape[over.longest(x.shape)] >= _AGAIN * over.devices
    ):
        x, bounds = _grouped(x, over)
        count += over.count(bounds.shape)
        errors.append(over.max(bounds))
    count += over.count(x.shape)
    bits, bound = min(window_bits(2 * count), 50), highest(errors)
    largest = over.max((to_bits(x) >> 52) & 2047) - 1022
    top = jnp.maximum(jnp.maximum(largest, bound + bits), 2 * bits - 1000)
    base = top - 2 * bits
    scaled = product(x, over.spread(power_of_two(bits - top, FLOAT64)))
    upper, rest = _whole(scaled)
    lower, rest = _whole(product(rest, 2.0**bits))
    is_cut = (rest != 0) | ((scaled == 0) & (to_bits(x) << 1 != 0))
    lost = jnp.maximum(bound, jnp.where(over.max(is_cut) > 0, base, NOTHING))
    error = jnp.where(lost == NOTHING, 0, count << jnp.clip(lost - base, 0, bits))
    low, high = over.sum(lower), over.sum(upper)
    ends = jnp.stack([low - error, low + error])
    leading, carry = Leading.zero(ends.shape).absorb(ends, base, bits)
    least, most = leading.under(high + carry, base + bits).rounded(dtype, divisor)
    # An overflow on the way, like an infinity or NaN, has the exponent after the largest.
    return least, jnp.all((to_bits(least) == to_bits(most)) & (largest <= 1024))
