"""Exact matrix products of floats of at most 32 bits."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit import _compat
from lastbit._reductions import narrow
from lastbit._reductions.over import Over
from lastbit._reductions.pieces import in_slabs
from lastbit._words import Format, Words
from lastbit._words.fusion import apart

# A tile's float64 copy of a factor stays in cache, and few tiles have a result that is in doubt.
_TILE_OPERAND, _TILE_RESULT, _TILE_SIDE = 1 << 20, 1 << 16, 256
_WORTH_A_BOUND = 1 << 15  # elements


def free_axes(x: Any, *others: Sequence[int]) -> list[int]:
    return [i for i in range(len(x.shape)) if not any(i in axes for axes in others)]


@functools.lru_cache
def _product(
    numbers: Any, over: Over, dtype: np.dtype, to_odd: bool
) -> Callable[[Array, Array], Array]:
    (a_summed, b_summed), (a_batch, b_batch) = numbers

    def multiply(a: Array, b: Array) -> Array:
        return over.across(lax.dot_general(a, b, numbers, lax.Precision.HIGHEST))

    def squares(x: Array, summed: Sequence[int], batch: Sequence[int]) -> Array:
        sums = over.across(jnp.sum(x * x, summed, keepdims=True))
        free = free_axes(x, summed, batch)
        return sums.transpose(*batch, *free, *summed)[..., *[0] * len(summed)]

    def squared_bound(a: Array, b: Array) -> Array:
        """Cauchy and Schwarz's."""
        rows, columns = squares(a, a_summed, a_batch), squares(b, b_summed, b_batch)
        columns = jnp.expand_dims(columns, range(len(a_batch), rows.ndim))
        return jnp.expand_dims(rows, range(rows.ndim, columns.ndim)) * columns

    def whole(a: Array, b: Array) -> Array:
        count = over.count(()) * math.prod(a.shape[i] for i in a_summed)
        bound = squared_bound if max(a.size, b.size) > _WORTH_A_BOUND else None
        return narrow.exactly(multiply, [a, b], count, over, dtype, bound, to_odd)

    def in_tiles(a: Array, b: Array) -> Array:
        frees = free_axes(a, a_summed, a_batch), free_axes(b, b_summed, b_batch)
        extents = [[x.shape[i] for i in free] for x, free in zip((a, b), frees, strict=True)]
        shape, side = [a.shape[i] for i in a_batch] + extents[0] + extents[1], int(b.size > a.size)
        large, rows, others = (a, b)[side], math.prod(extents[side]), math.prod(extents[1 - side])
        wanted = max(large.size // _TILE_OPERAND, math.prod(shape) // _TILE_RESULT) // over.devices
        parts = min(wanted, rows // min(others, _TILE_SIDE) // over.devices)
        if parts < 2:
            return whole(a, b)
        index = int(np.argmax(extents[side]))
        axis, place = frees[side][index], len(a_batch) + side * len(frees[0]) + index
        most = -(large.shape[axis] // math.gcd(large.shape[axis], over.devices) // -parts)
        part = functools.partial(in_tiles, a) if side else functools.partial(in_tiles, b=b)
        if large.shape[axis] <= most * over.devices:
            return whole(a, b)
        result: Array = in_slabs(part, [large], [axis], shape, place, over.devices, most)
        return result

    return in_tiles


def _as_stored(x: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, Any, Any]:
    """A factor and its axes, without a transpose that XLA cannot fold into a product `apart`."""
    source, order = _compat.before_transpose(x)
    free = [order[i] for i in free_axes(x, summed, batch)]
    if free != sorted(free):
        source, order = x, range(x.ndim)
    return source, tuple(order[i] for i in summed), tuple(order[i] for i in batch)


def narrow_product(
    a: Words, b: Words, numbers: Any, over: Over, format: Format, to_odd: bool = False
) -> Words | None:
    """`lax.dot_general`, or None for other formats, and for a long vector: it would be copied."""
    sides = list(zip((a.head, b.head), *numbers, strict=True))
    length = math.prod(a.shape[i] for i in numbers[0][0])
    matrices = sum(any(side[0].shape[i] > 1 for i in free_axes(*side)) for side in sides)
    is_long = matrices < 2 and (length if matrices else a.head.size) > narrow.SMALL
    if is_long or not narrow.applies([a, b], over.count(()) * length, over, format):
        return None
    factors, *axes = zip(*starmap(_as_stored, sides), strict=True)
    product = _product(tuple(axes), over, format.dtype, to_odd)
    return Words([apart(product, *factors, is_local=over.is_local)], 1)
