"""Sums of small groups in floats, each with a bound on its error.

A group's sum is a complex128: a head, and a tail whose last 12 bits are a *mark*. The mark is
zero if the sum is exact, and otherwise gives a power of two that bounds the error. With one
array to store, XLA makes one loop. Narrow data give their sums in *pieces* as narrow instead, since
the widest type that a loop reads or writes decides how many elements its vectors hold.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT32, FLOAT64, precision
from lastbit._reductions.elements import Elements
from lastbit._reductions.over import GROUP, LARGE, NOTHING, Over
from lastbit._reductions.pieces import from_blocks, in_blocks, slice_in_blocks
from lastbit._reductions.windows import added, highest
from lastbit._words.error_free import from_bits, to_bits
from lastbit._words.fusion import apart, jointly
from lastbit._words.subnormals import to_float64

_MARK = 4095
_BIAS = 1100  # a mark, less this, is the exponent of its bound


def tails(sums: Array) -> Array:
    return from_bits(to_bits(sums.imag) & ~_MARK, FLOAT64)


def _marks(sums: Array) -> Array:
    return to_bits(sums.imag) & _MARK


def bounds(sums: Array) -> Array:
    """Exponents of powers of two that the errors do not exceed."""
    return jnp.where(_marks(sums) == 0, NOTHING, _marks(sums) - _BIAS)


def _marked(head: Array, tail: Array, mark: Array) -> Array:
    return lax.complex(head, from_bits((to_bits(tail) & ~_MARK) | mark, FLOAT64))


def _exponent_fields(xs: Sequence[Array]) -> tuple[Array, Array]:
    """Of the largest, and of the smallest that is not zero (or of the float below that)."""
    info = jnp.finfo(xs[0].dtype)
    sizes = [lax.bitcast_convert_type(x, f"uint{info.bits}") << 1 for x in xs]
    ends = highest(sizes), functools.reduce(lax.min, [size - 1 for size in sizes])
    largest, smallest = ((end >> (info.nmant + 1)).astype(f"int{info.bits}") for end in ends)
    return largest, smallest


def _shifted(x: Array) -> Array:
    """A finite bfloat16 over 2**896 in float64. Moving its bits is quicker than a cast."""
    return from_bits((to_bits(x).astype(np.int64) << 45) & ~(7 << 60), FLOAT64)


def _narrow_sum(xs: Sequence[Array]) -> Array:
    """Of floats that float32 holds: a tree of float64 additions, with no tail."""
    bits, levels = precision(xs[0].dtype), (len(xs) - 1).bit_length()
    is_shifted = xs[0].dtype == jnp.bfloat16
    xs = xs if is_shifted else [x.astype(FLOAT32) for x in xs]
    largest, smallest = _exponent_fields(xs)
    sums = [_shifted(x) if is_shifted else x.astype(FLOAT64) for x in xs]
    while len(sums) > 1:
        sums = [*sums[2:], sums[0] + sums[1]]
    total = jnp.where(largest < 255, sums[0] * 2.0**896, np.nan) if is_shifted else sums[0]
    # Each level of the tree rounds at most 2**levels times the largest; a subnormal is flushed.
    bound = jnp.maximum(largest - 126 + 3 - 53, -126 + 1) + levels
    exact = (largest - smallest <= 53 - levels - bits) & (smallest > 7 * is_shifted)
    mark = jnp.where(exact, 0, bound + _BIAS).astype(np.int64)
    return lax.complex(total, from_bits(mark, FLOAT64))


def _wide_sum(xs: Sequence[Array], marks: Sequence[Array] = ()) -> Array:
    """Sum2 of Ogita, Rump and Oishi (2005), of float64s that may have errors of their own."""
    head, errors, levels = xs[0], [], (len(xs) - 1).bit_length()
    for x in xs[1:]:
        total = head + x
        taken = total - head
        errors.append((head - (total - taken)) + (x - taken))
        head = total
    largest, smallest = _exponent_fields(xs)
    # The tail is under 2**(2·levels - 53) of the largest term, and keeps 41 bits.
    exact = (largest - smallest <= 40 - 2 * levels) & (smallest > 53)
    mark = jnp.where(exact, 0, jnp.maximum(largest, 100) - 1022 + 2 * levels - 92 + _BIAS)
    if marks:
        inherited = highest(marks)
        mark = jnp.where(inherited == 0, mark, jnp.maximum(mark, inherited + levels) + 1)
    return _marked(head, added(errors), mark)


def _in_pieces(sums: Array, bits: int, has_tail: bool) -> Sequence[Array]:
    words, shifts = (to_bits(sums.real), to_bits(sums.imag)), range(0, 64, bits)
    pieces = [(word >> shift).astype(f"uint{bits}") for word in words for shift in shifts]
    return jointly(pieces if has_tail else pieces[: len(shifts) + 1])


def _whole(sums: Array | Sequence[Array]) -> Array:
    if isinstance(sums, Array):
        return sums
    bits = 8 * sums[0].itemsize
    pieces = [piece.astype(np.int64) << (i * bits % 64) for i, piece in enumerate(sums)]
    words = pieces[: 64 // bits], pieces[64 // bits :]
    return lax.complex(*(from_bits(added(word), FLOAT64) for word in words))


def _of_words(index: int, compute: Callable[..., Any], members: Sequence[Any]) -> Any:
    xs = [compute(*sources)[index] for sources in members]
    has_tail = xs[0].dtype == FLOAT64
    sums = _wide_sum(xs) if has_tail else _narrow_sum(xs)
    if _first(members).itemsize > 4:
        return sums
    return _in_pieces(sums, 16 if xs[0].dtype == jnp.bfloat16 else 32, has_tail)


def _of_heads(members: Sequence[Any]) -> Array:
    sums = [*map(_whole, members)]
    return _wide_sum([x.real for x in sums], [*map(_marks, sums)])


def _of_tails(members: Sequence[Any]) -> Array:
    return _wide_sum([tails(_whole(x)) for x in members])


def _first(tree: Any) -> Array:
    first: Array = jax.tree.leaves(tree)[0]
    return first


def _layout(length: int, least: int) -> tuple[int, int]:
    """The size of a group, and the number of groups, which is also their members' stride."""
    if length >= 512 * GROUP:  # threads split a long loop, and a ragged one is ten times slower
        return least, length // least // 64 * 64

    def left(size: int) -> int:  # a count that does not fill the vectors costs as if it did
        return -(length // size // -4) * 4 + length % size

    size = min(range(min(length, least, 2 * GROUP), min(length, 2 * GROUP) + 1), key=left)
    return size, length // size


def group_sums(x: Elements, over: Over) -> tuple[Array, bool]:
    """A short array of groups' sums whose total is nearly that of `x`, and whether it has tails."""
    axis = over.longest(x.shape)
    blocks = np.gcd(x.shape[axis], over.devices)

    cut = functools.partial(slice_in_blocks, axis=axis, blocks=blocks)

    def level(
        adders: Sequence[Any], tree: Any, length: int, least: int = GROUP
    ) -> tuple[list[Any], list[Any]]:
        size, count = _layout(length // blocks, least)

        def grouped(add: Callable[..., Array], tree: Any) -> Array:
            return add([cut(tree, i * count, count) for i in range(size)])

        sums = [
            apart(functools.partial(grouped, add), tree, is_local=over.is_local) for add in adders
        ]
        left = length // blocks - size * count
        return sums, [cut(tree, size * count, left)] if left else []

    def joined(arrays: Sequence[Array]) -> Array:
        def join(arrays: Sequence[Array]) -> Array:
            pieces = [in_blocks(array, axis, blocks) for array in arrays]
            return from_blocks(jnp.concatenate(pieces, axis + 1), axis)

        arrays = [*map(_whole, arrays)]  # joining them is fast only where nothing fuses
        return apart(join, arrays, is_local=over.is_local) if arrays[1:] else arrays[0]

    dtypes = x.dtypes
    adders: list[Any] = [functools.partial(_of_words, i, x.compute) for i in range(len(dtypes))]
    # Of 16-bit data, the sums of small groups would be nearly as large, and as slow to add.
    least = GROUP * (1 + (_first(x.sources).itemsize <= 2) + (dtypes[0] == jnp.bfloat16))
    sums, left = level(adders, x.sources, x.shape[axis], least)
    plain = (to_float64(word) for sources in left for word in x.compute(*sources))
    rest = [lax.complex(word, jnp.zeros_like(word)) for word in plain]
    has_tails = FLOAT64 in dtypes
    while _first(sums).size >= LARGE and _first(sums).shape[axis] >= GROUP * blocks:
        adders = [_of_heads, _of_tails][: 1 + has_tails]
        levels = (level(adders, array, _first(array).shape[axis]) for array in sums)
        sums = [joined([piece for new, left in levels for piece in (*new, *left)] + rest)]
        rest, has_tails = [], True
    return joined(sums + rest), has_tails
