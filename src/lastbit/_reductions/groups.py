"""Sums of small groups in floats, each with a bound on its error.

A group's sum is a complex128: a head, and a tail whose last 12 bits are a *mark*. The mark is
zero if the sum is exact, and otherwise gives a power of two that bounds the error. With one
array to store, XLA makes one loop.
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
from lastbit._words.fusion import apart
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
    info, integer = jnp.finfo(xs[0].dtype), jnp.iinfo(to_bits(xs[0]).dtype)
    sizes = [to_bits(x) & integer.max for x in xs]
    smallest = functools.reduce(lax.min, [(size - 1) & integer.max for size in sizes])
    return functools.reduce(lax.max, sizes) >> info.nmant, smallest >> info.nmant


def _as_float32(x: Array) -> Array:
    if x.dtype == jnp.bfloat16:
        return from_bits(to_bits(x).astype(np.int32) << 16, FLOAT32)
    return x.astype(FLOAT32)


def _narrow_sum(xs: Sequence[Array]) -> Array:
    """Of floats that float32 holds: a tree of float64 additions, with no tail."""
    bits, levels, xs = precision(xs[0].dtype), (len(xs) - 1).bit_length(), [*map(_as_float32, xs)]
    largest, smallest = _exponent_fields(xs)
    sums = [x.astype(FLOAT64) for x in xs]
    while len(sums) > 1:
        sums = [*sums[2:], sums[0] + sums[1]]
    # Each level of the tree rounds at most 2**levels times the largest; a subnormal is flushed.
    bound = jnp.maximum(largest - 126 + 3 - 53, -126 + 1) + levels
    exact = (largest - smallest <= 53 - levels - bits) & (smallest > 0)
    mark = jnp.where(exact, 0, bound + _BIAS).astype(np.int64)
    return lax.complex(sums[0], from_bits(mark, FLOAT64))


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


def _of_words(index: int, compute: Callable[..., Any], members: Sequence[Any]) -> Array:
    xs = [compute(*sources)[index] for sources in members]
    return _wide_sum(xs) if xs[0].dtype == FLOAT64 else _narrow_sum(xs)


def _of_heads(members: Sequence[Array]) -> Array:
    return _wide_sum([x.real for x in members], [*map(_marks, members)])


def _of_tails(members: Sequence[Array]) -> Array:
    return _wide_sum([*map(tails, members)])


def _layout(length: int, least: int) -> tuple[int, int]:
    """The size of a group, and the number of groups, which is also their members' stride."""
    if length >= 512 * GROUP:  # threads split a long loop, and a ragged one is ten times slower
        return least, length // least // 64 * 64

    def left(size: int) -> int:  # a count that does not fill the vectors costs as if it did
        return -(length // size // -4) * 4 + length % size

    size = min(range(min(length, least), min(length, 2 * GROUP) + 1), key=left)
    return size, length // size


def group_sums(x: Elements, over: Over) -> tuple[Array, bool]:
    """A short array of groups' sums whose total is nearly that of `x`, and whether it has tails."""
    axis = over.longest(x.shape)
    blocks = np.gcd(x.shape[axis], over.devices)

    cut = functools.partial(slice_in_blocks, axis=axis, blocks=blocks)

    def level(adders: Sequence[Any], tree: Any, length: int) -> tuple[list[Array], list[Any]]:
        is_in_bytes = jax.tree.leaves(tree)[0].itemsize == 1  # or the sums would be as large
        size, count = _layout(length // blocks, 2 * GROUP if is_in_bytes else GROUP)

        def grouped(add: Callable[..., Array], tree: Any) -> Array:
            return add([cut(tree, i * count, count) for i in range(size)])

        sums = [apart(functools.partial(grouped, add), tree) for add in adders]
        left = length // blocks - size * count
        return sums, [cut(tree, size * count, left)] if left else []

    def joined(arrays: Sequence[Array]) -> Array:
        def join(arrays: Sequence[Array]) -> Array:
            pieces = [in_blocks(array, axis, blocks) for array in arrays]
            return from_blocks(jnp.concatenate(pieces, axis + 1), axis)

        return apart(join, arrays) if arrays[1:] else arrays[0]  # fast only where nothing fuses

    dtypes = x.dtypes
    adders: list[Any] = [functools.partial(_of_words, i, x.compute) for i in range(len(dtypes))]
    sums, left = level(adders, x.sources, x.shape[axis])
    plain = (to_float64(word) for sources in left for word in x.compute(*sources))
    rest = [lax.complex(word, jnp.zeros_like(word)) for word in plain]
    has_tails = FLOAT64 in dtypes
    while sums[0].size >= LARGE and sums[0].shape[axis] >= GROUP * blocks:
        adders = [_of_heads, _of_tails][: 1 + has_tails]
        levels = (level(adders, array, array.shape[axis]) for array in sums)
        sums = [joined([piece for new, left in levels for piece in (*new, *left)] + rest)]
        rest, has_tails = [], True
    return joined(sums + rest), has_tails
