"""Matrix products of `Words`.

Large products follow Ozaki, Ogita, Oishi and Rump (2012): each factor is cut into
slices so short that the platform's float64 GEMM multiplies them without error. The number
of slices is chosen at run time, from a rigorous bound on each entry's error.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64
from lastbit._words import loops
from lastbit._words.arithmetic import ldexp
from lastbit._words.container import Format, Words, make_complex, move
from lastbit._words.convert import convert, significant_bits
from lastbit._words.error_free import exponent, power_of_two, two_sum
from lastbit._words.fusion import fence, kernel
from lastbit._words.reduce import total

_THIN = 4  # rows or columns up to which slicing the other factor costs more than it saves
_SMALL = 1 << 15  # products of elements
_SPARE_SLICES = 2  # for entries of |A|·|B| that fall far short of their row's and column's peaks
_TILE = 32  # the side of the squares that are redone directly, where the spare slices are too few
_TILES_AT_ONCE = 16


def matmul(a: Words, b: Words, *, bits: int | None = None, entrywise: bool = True) -> Words:
    """a @ b for shapes (batch, m, k) and (batch, k, n), in memory that grows as the operands'.

    Each entry is within 16·2**-bits of |a| @ |b|; `bits` defaults to the format's.
    Without `entrywise` the bound is relative to the largest entries of the row and the
    column, the operands must be finite, and the slow path is not compiled.
    """
    bits = bits or significant_bits(a.format.real)
    if not a.is_complex:
        return _matmul(a, b, bits=bits, entrywise=entrywise)
    # One real product: [re, im] @ [[re, im], [-im, re]].
    left = move(lambda *xs: jnp.concatenate(xs, 2), a.real, a.imag)
    right = move(lambda re, im, minus: jnp.block([[re, im], [minus, re]]), b.real, b.imag, -b.imag)
    both = _matmul(left, right, bits=bits, entrywise=entrywise)
    return make_complex(both[..., : b.shape[2]], both[..., b.shape[2] :])


@kernel
def _matmul(a: Words, b: Words, *, bits: int, entrywise: bool) -> Words:
    (_, m, k), n = a.shape, b.shape[2]
    if min(m, n) <= _THIN or k == 1 or math.prod(a.shape) * n <= _SMALL:
        return total(a[:, :, :, None] * b[:, None, :, :], [2])
    if k <= 2 * _THIN:
        return _by_outer_products(a, b)
    wide = Format(FLOAT64, a.count)
    result, doubtful = _by_slices(convert(a, wide), convert(b, wide), bits, entrywise)
    result = convert(result, a.format)
    if doubtful is None:
        return result
    checked: Words = loops.cond(
        doubtful.any(), lambda x: _redo_tiles(x, doubtful, a, b), lambda x: x, result
    )
    return checked


def _by_outer_products(a: Words, b: Words) -> Words:
    """The direct product, for any scaling and for infinities and NaNs.

    The sum's last word has a compensation of its own, so the error does not grow with k.
    """

    def step(sums: tuple[Words, Array], factors: tuple[Words, Words]) -> tuple[object, None]:
        (so_far, lost), (column, row) = sums, factors
        carries = list((column[:, :, None] * row[:, None, :]).padded())
        words = list(so_far.padded())
        for i in reversed(range(so_far.count)):
            carry = carries[i]
            for j in range(i, so_far.count):
                words[j], carry = two_sum(words[j], carry)
            lost = lost + carry
        head = words[0]
        for j in range(so_far.count - 1):  # keeps the later words small
            words[j], words[j + 1] = two_sum(words[j], words[j + 1])
        words[0] = jnp.where(jnp.isfinite(head), words[0], head)
        return (Words(words, a.count), lost), None

    zeros = jnp.zeros((*a.shape[:2], b.shape[2]), a.dtype)
    factors = move(lambda x: jnp.moveaxis(x, 2, 0), a), move(lambda x: jnp.moveaxis(x, 1, 0), b)
    (sums, lost), _ = loops.scan(step, (Words([zeros], a.count), zeros), factors)
    result = Words([sums.head], a.count)
    for word in (*sums.parts[1:], lost):
        result = result + jnp.where(jnp.isfinite(sums.head), word, 0)
    return result


def _redo_tiles(result: Words, doubtful: Array, a: Words, b: Words) -> Words:
    """`result`, with the direct product in each tile that has a doubtful entry."""
    batch, m, n = result.shape
    height, width = min(m, _TILE), min(n, _TILE)
    down, across = -(-m // height), -(-n // width)
    padded = jnp.pad(doubtful, [(0, 0), (0, down * height - m), (0, across * width - n)])
    pending = padded.reshape(batch, down, height, across, width).any((2, 4)).ravel()
    group = min(pending.size, _TILES_AT_ONCE)
    queue = jnp.argsort(~pending, stable=False)

    def step(number: Array, result: Words) -> Words:
        tiles = lax.dynamic_slice_in_dim(queue, number * group, group)[:, None]
        which, i, j = tiles // (down * across), tiles // across % down, tiles % across
        rows = jnp.minimum(i * height + np.arange(height), m - 1)
        columns = jnp.minimum(j * width + np.arange(width), n - 1)
        left = move(lambda x: x[which, rows], a)
        right = move(lambda x: jnp.swapaxes(x[which, :, columns], 1, 2), b)
        places = which[:, None], rows[:, :, None], columns[:, None, :]
        direct = _by_outer_products(left, right)
        updated: Words = move(lambda x, new: x.at[places].set(new), result, direct)
        return updated

    redone: Words = loops.fori_loop(0, -(-pending.sum(dtype=np.int32) // group), step, result)
    return redone


def _scales(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Exponents that make each row of `a` and column of `b` peak just under 1, and undo that."""
    absent = -(1 << 14)  # zeros, infinities and NaNs set no scale

    def peak(powers: Array, axis: int) -> Array:
        largest = jnp.max(powers, axis, keepdims=True)
        return jnp.where(largest < absent // 2, absent // 4, largest)

    left, right = (
        jnp.where(jnp.isfinite(x) & (x != 0), exponent(x).astype(np.int32) + 1, absent)
        for x in (a, b)
    )
    # The inner scaling cancels in the product. It is read from the rows and columns
    # once scaled, or one large row would decide it.
    columns, rows = peak(left - peak(left, 2), 1), peak(right - peak(right, 1), 2)
    inner = (jnp.swapaxes(rows, 1, 2) - columns) >> 1
    inner_rows = jnp.swapaxes(inner, 1, 2)
    by_row, by_column = peak(left + inner, 2), peak(right - inner_rows, 1)
    return inner - by_row, -inner_rows - by_column, by_row + by_column


def _unit(number: Array, width: int) -> Array:
    """The last place of a slice, which has `width` bits and a sign."""
    return power_of_two(1 - (width + 1) * (number + 1), FLOAT64)


def _slice(rest: Array, number: Array, width: int) -> Array:
    unit = _unit(number, width)
    return lax.round(rest * (1 / unit), lax.RoundingMethod.TO_NEAREST_EVEN) * unit


def _rests(x: Words, count: Array | int, most: int, width: int) -> Array:
    """What is left of `x` before each of `count` slices and after the last, each rounded."""

    def step(number: Array, state: tuple[Words, Array]) -> tuple[Words, Array]:
        rest, heads = state
        heads = lax.dynamic_update_index_in_dim(heads, rest.head, number, 0)
        piece = _slice(rest.head, number, width)
        if x.count == 2:  # the first difference is exact, and all is finite or will be redone
            return Words(two_sum(rest.head - piece, rest.parts[1]), 2), heads
        return rest - piece, heads

    heads: Array = loops.fori_loop(0, count + 1, step, (x, jnp.zeros((most + 1, *x.shape))))[1]
    return heads


def gemm(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _slices_needed(
    heads: Sequence[Array], scaled: Sequence[Array], bits: int, most: int, width: int
) -> Array:
    """For each entry, the slices that make its bound certain; over `most` if none do."""
    # An entry that underflowed in the scaling must not pass for a zero.
    sizes = [
        jnp.where(x == 0, 0, jnp.abs(y) + 2.0**-60).astype(np.float32)
        for x, y in zip(heads, scaled, strict=True)
    ]
    magnitude = gemm(*sizes).astype(FLOAT64)
    counter = np.float32 if heads[0].shape[2] <= 1 << 24 else np.float64
    terms = gemm(*((x != 0).astype(counter) for x in heads)).astype(FLOAT64)
    # With c slices, each nonzero term leaves at most (c + 3)/2·2**(-c·(width + 1)) to the
    # rounded products, and a rounded sum of t terms is within (t + c + 2)·u of their magnitudes.
    needed = jnp.ones(magnitude.shape, np.int32)
    for count in range(1, most + 1):
        lost = (count + 3) / 2 * 2.0 ** (-(width + 1) * count)
        error = (terms + count + 2) * terms * (2.0**-53 * lost)
        needed += (error > 12 * 2.0**-bits * (magnitude - terms * 2.0**-58)) & (magnitude != 0)
    return jnp.where(jnp.isfinite(magnitude), needed, most + 1)


def _by_slices(a: Words, b: Words, bits: int, entrywise: bool) -> tuple[Words, Array | None]:
    """The product, and the entries that are not certain to be within the entrywise bound."""
    k, heads = a.shape[2], (a.head, b.head)
    width = (53 - math.ceil(math.log2(k))) // 2  # k products of two slices sum exactly
    most = max(1, math.ceil((bits - 52 + math.log2(k)) / (width + 1)))
    left, right, powers = _scales(*heads)
    a, b = fence((ldexp(a, left), ldexp(b, right)))
    count: Any = most
    doubtful = None
    if entrywise:
        most += _SPARE_SLICES
        needed = _slices_needed(heads, (a.head, b.head), bits, most, width)
        doubtful = needed > most
        count = jnp.max(jnp.where(doubtful, 1, needed))
    a_rests, b_rests = _rests(a, count, most, width), _rests(b, count, most, width)

    def a_slice(i: Array) -> Array:
        return _slice(a_rests[i], i, width)

    # All that the exact products leave out is small enough for rounded ones.
    def add_rounded(i: Array, so_far: Array) -> Array:
        return so_far + gemm(jnp.where(i == count, a_rests[i], a_slice(i)), b_rests[count - i])

    leftover = loops.fori_loop(0, count + 1, add_rounded, jnp.zeros(powers.shape))
    largest_first = jnp.array([(i, n - i) for n in range(most) for i in range(n + 1)], np.int32)
    products = count * (count + 1) // 2

    def add_exact(number: Array, so_far: Words) -> Words:
        i, j = largest_first[products - 1 - number]
        return so_far + gemm(a_slice(i), _slice(b_rests[j], j, width))

    result = loops.fori_loop(0, products, add_exact, Words([leftover], a.count))
    return ldexp(result, powers), doubtful
