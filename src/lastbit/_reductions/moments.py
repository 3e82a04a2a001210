"""Variances and norms, within an ulp.

Each output's elements are scaled to about one and squared in a wider format, element
by element, so the exact sum of the squares is the same in any order.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from lastbit._formats import FLOAT64, is_inexact, precision
from lastbit._reductions.elements import Elements
from lastbit._reductions.over import NOTHING, Over
from lastbit._reductions.results import scaled, unscaled
from lastbit._reductions.sums import real_total
from lastbit._reductions.terms import terms_of
from lastbit._reductions.windows import added, highest
from lastbit._words import Format, Words, arithmetic, order
from lastbit._words.convert import convert, from_integer, significant_bits
from lastbit._words.error_free import product, rounded
from lastbit._words.subnormals import to_float64


def _real_parts(x: Words) -> list[Words]:
    return [x.real, x.imag] if x.is_complex else [x]


def _working_format(x: Words, format: Format, count: int) -> Format:
    """With 29 bits to spare, the rounding of the mean is harmless up to 2**30 elements."""
    own = x.count * precision(x.dtype) if is_inexact(x.dtype) else 64
    bits = max(own, significant_bits(format))
    return Format(FLOAT64, 1 if bits <= 24 and count <= 1 << 30 else 2 if bits <= 106 else 4)


def _widened(x: Words, shift: Any, wide: Format) -> Words:
    if not is_inexact(x.dtype):
        return from_integer(x.head, wide)
    if x.dtype != FLOAT64:
        return added(Words([to_float64(word)], wide.count) for word in x.parts)
    head, *tail = (scaled(term, shift) for term in terms_of(*x.parts))
    words = [jnp.where(jnp.isfinite(x.head), head, x.head), *tail]
    return added(Words([rounded(word)], wide.count) for word in words)


def _square_of_gap(x: Words, centre: Words | None) -> Words:
    if x.count == 1:
        gap = x.head if centre is None else x.head - centre.head
        return Words([product(gap, gap)], 1)
    far = x if centre is None else x - centre
    return far * far


def second_moment(
    x: Words,
    over: Over,
    format: Format,
    *,
    mask: Array | None = None,
    centre: Words | None = None,
    count: Array | None = None,
    ddof: Any = 0,
    root: bool = False,
) -> Words:
    """The sum of |x - centre|², or its root.

    With a `count`, the centre defaults to the mean, and the sum is divided by count - ddof.
    `x` must be zero outside the `mask`.
    """
    wide = _working_format(x, format, over.count(x.shape))
    parts, given = _real_parts(x), _real_parts(centre) if centre is not None else []
    shift: Any = 0
    if x.real.dtype == FLOAT64:  # the squares of narrower floats are in range
        shift = over.max(highest(terms_of(p.head)[0].top for p in (*parts, *given)))
        shift = jnp.where(shift == NOTHING, 0, shift)
    inner = over.spread(shift) if isinstance(shift, Array) else shift

    def mean(part: Words) -> Words:
        elements = Elements([part, inner], lambda part, shift: _widened(part, shift, wide).parts)
        return real_total(elements, over, wide, count).map(over.spread)

    def squares(parts: Any, given: Any, means: Any, mask: Any, shift: Any) -> Sequence[Array]:
        centres = [_widened(part, shift, wide) for part in given] or means
        each = list(map(_square_of_gap, (_widened(part, shift, wide) for part in parts), centres))
        square = added(each) if wide.count > 1 else Words([added(s.head for s in each)], 1)
        return (square if mask is None else order.where(mask, square, 0)).parts

    means = [None if given or count is None else mean(part) for part in parts]
    value = real_total(Elements([parts, given, means, mask, inner], squares), over, wide)
    if count is not None:
        value = per_degree_of_freedom(value, count, ddof)
    return unscaled(square_root(value) if root else value, shift * (1 if root else 2), format)


def per_degree_of_freedom(x: Words, count: Array, ddof: Any) -> Words:
    """Float64 words over count - ddof, or NaN unless that is positive, as in `jax.numpy`."""
    degrees = count.astype(FLOAT64) - ddof
    pair = convert(x, Format(FLOAT64, max(x.count, 2)))
    divisor = jnp.broadcast_to(jnp.where(degrees > 0, degrees, math.nan), x.shape)
    return convert(pair / Words([divisor], pair.count), x.format)


def square_root(x: Words) -> Words:
    return arithmetic.sqrt(x) if x.count > 1 else x.map(jnp.sqrt)
