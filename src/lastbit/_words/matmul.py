"""Matrix products of `Words`.

Large products follow Ozaki, Ogita, Oishi and Rump (2012): each factor is cut into
slices so short that the platform's float64 GEMM multiplies them without error.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64
from lastbit._words import loops
from lastbit._words.arithmetic import ldexp
from lastbit._words.container import Format, Words, make_complex, move
from lastbit._words.convert import convert, significant_bits
from lastbit._words.error_free import exponent, two_sum
from lastbit._words.fusion import fence, kernel
from lastbit._words.reduce import total

_THIN = 4  # rows or columns up to which slicing the other factor costs more than it saves
_SMALL = 1 << 15  # products of elements
_MARGIN = 5  # bits by which |A|·|B| may fall short of the largest terms, and still use the GEMM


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
    if k <= _THIN:
        return _by_outer_products(a, b)
    wide = Format(FLOAT64, a.count)
    result, within_bound = _by_slices(convert(a, wide), convert(b, wide), bits)
    result = convert(result, a.format)
    if not entrywise:
        return result
    checked: Words = loops.cond(within_bound, lambda: result, lambda: _by_outer_products(a, b))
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


def _largest_exponent(powers: Array, axis: int) -> Array:
    return jnp.max(powers, axis, keepdims=True)


def _equilibrate(a: Words, b: Words) -> tuple[Words, Words, Array]:
    """Scale by powers of two so that each row of `a` and column of `b` peaks just under 1."""
    absent = -(1 << 14)  # a zero sets no scale
    left, right = (
        jnp.where(x.head == 0, absent, exponent(x.head).astype(np.int32) + 1) for x in (a, b)
    )
    # The inner scaling cancels in the product. It is read from the rows and columns
    # once scaled, or one large row would decide it.
    columns = _largest_exponent(left - _largest_exponent(left, 2), 1)
    rows = _largest_exponent(right - _largest_exponent(right, 1), 2)
    inner = jnp.clip((jnp.swapaxes(rows, 1, 2) - columns) >> 1, -2200, 2200)
    inner_rows = jnp.swapaxes(inner, 1, 2)
    by_row, by_column = _largest_exponent(left + inner, 2), _largest_exponent(right - inner_rows, 1)
    return ldexp(a, inner - by_row), ldexp(b, -inner_rows - by_column), by_row + by_column


def _slices(x: Words, count: int, width: int) -> tuple[Array, Array]:
    """`count` slices of x, of `width` bits and a sign each, and what is left before each."""

    def step(rest: Words, unit: Array) -> tuple[Words, tuple[Array, Array]]:
        piece = jnp.round(rest.head * (1 / unit)) * unit
        return rest - piece, (piece, rest.head)

    units = 2.0 ** (1 - (width + 1) * np.arange(1, count + 1))
    last, (pieces, rests) = loops.scan(step, x, units)
    return pieces, jnp.concatenate([rests, last.head[None]])


def _gemm(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _by_slices(a: Words, b: Words, bits: int) -> tuple[Words, Array]:
    """The product, and whether its error is certain to be within the entrywise bound."""
    k = a.shape[2]
    width = (53 - math.ceil(math.log2(k))) // 2  # k products of two slices sum exactly
    count = max(1, math.ceil((bits - 57 + math.log2(k) + _MARGIN) / (width + 1)))
    finite = jnp.isfinite(a.head).all() & jnp.isfinite(b.head).all()
    present = (a.head != 0, b.head != 0)
    a, b, powers = _equilibrate(a, b)
    a, b = fence((a, b))
    (a_slices, a_rests), (b_slices, b_rests) = _slices(a, count, width), _slices(b, count, width)

    # All that the exact products leave out is small enough for rounded ones.
    leftover = _gemm(a_rests[count], b.head)
    for i in range(count):
        leftover += _gemm(a_slices[i], b_rests[count - i])

    def add_product(so_far: Words, pair: Array) -> tuple[Words, None]:
        return so_far + _gemm(a_slices[pair[0]], b_slices[pair[1]]), None

    smallest_first = [(i, n - i) for n in reversed(range(count)) for i in range(n + 1)]
    result, _ = loops.scan(
        add_product, Words([leftover], a.count), np.array(smallest_first, np.int32)
    )

    # Each of an entry's nonzero terms leaves out at most `lost`, and a rounded sum of t
    # terms is within (t + count + 2)·u of their magnitudes.
    terms = jnp.minimum(present[0].sum(2, keepdims=True), present[1].sum(1, keepdims=True))
    lost = (count + 3) * 2.0 ** (-(width + 1) * count) / 2
    error = 2.0**-53 * (terms + count + 2) * terms * lost
    # An entry that underflowed in the scaling must not pass for a zero.
    sizes = [
        jnp.where(p, jnp.abs(x.head) + 2.0**-500, 0) for p, x in zip(present, (a, b), strict=True)
    ]
    magnitude = _gemm(*sizes)
    within_bound = finite & jnp.all((error <= 12 * 2.0**-bits * magnitude) | (magnitude == 0))
    return ldexp(result, powers), within_bound
