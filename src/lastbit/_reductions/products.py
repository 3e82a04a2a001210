"""Exact sums of products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64, is_complex
from lastbit._formats.bits import is_below
from lastbit._reductions.elements import Elements
from lastbit._reductions.estimate import quickly
from lastbit._reductions.leading import Leading
from lastbit._reductions.narrow_products import free_axes, narrow_product
from lastbit._reductions.over import Over
from lastbit._reductions.results import Summation, finish, summation
from lastbit._reductions.terms import Term, products, terms_of
from lastbit._reductions.windows import Addends, Measure, added, carry_through, outline_if, span
from lastbit._words import Format, Words
from lastbit._words.container import make_complex
from lastbit._words.error_free import product, rounded, two_product_in_range
from lastbit._words.subnormals import to_float64

Bilinear = Callable[[Array, Array], Array]
Pairs = Sequence[tuple[Words, Words]]

_SMALL = 2.0**-900  # below it, a part of a product may be flushed
_MOST_PRODUCTS = 1 << 42  # of each output, which leaves digits of two bits


def _by_parts(a: Words, b: Words, format: Format, sums: Callable[[Pairs], Summation]) -> Words:
    if not (a.is_complex or b.is_complex):
        real = finish(sums([(a, b)]), format.real)
        return make_complex(real, real.map(jnp.zeros_like)) if is_complex(format.dtype) else real
    both = a.is_complex and b.is_complex
    real = finish(sums([(a.real, b.real)] + [(-a.imag, b.imag)] * both), format.real)
    if not is_complex(format.dtype):
        return real
    crossed = [(a.imag, b.real)] * a.is_complex + [(a.real, b.imag)] * b.is_complex
    return make_complex(real, finish(sums(crossed), format.real))


def contracted(a: Words, b: Words, numbers: Any, over: Over, format: Format) -> Words:
    """`lax.dot_general`, which also adds `over` mapped axes."""
    if result := narrow_product(a, b, numbers, over, format):
        return result
    (a_summed, b_summed), (a_batch, b_batch) = numbers
    a_free, b_free = free_axes(a, a_summed, a_batch), free_axes(b, b_summed, b_batch)
    summed = [a.shape[i] for i in a_summed]
    has_matrices = all(math.prod(x.shape[i] for i in f) > 1 for x, f in ((a, a_free), (b, b_free)))
    if has_matrices or len(a.parts) * len(b.parts) > 4:

        def matrix_product(x: Array, y: Array) -> Array:
            return lax.dot_general(x, y, numbers, lax.Precision.HIGHEST)

        return bilinear(matrix_product, a, b, over.count(()) * math.prod(summed), over, format)
    shape = [a.shape[i] for i in (*a_batch, *a_free)] + [b.shape[i] for i in b_free] + summed
    batch, own = len(a_batch), len(a_batch) + len(a_free)
    over = replace(over, axes=tuple(range(len(shape) - len(summed), len(shape))))

    def aligned(x: Words, order: Sequence[int], start: int, stop: int) -> Words:
        places = (*range(batch), *range(start, stop), *over.axes)
        sizes = [n if i in places else 1 for i, n in enumerate(shape)]
        return x.map(lambda word: word.transpose(order).reshape(sizes))

    def addends(x: Words, y: Words) -> Addends:
        def terms(*words: Array) -> list[Term]:
            return products(terms_of(*words[: len(x.parts)]), terms_of(*words[len(x.parts) :]))

        return Addends([*x.parts, *y.parts], over, terms)

    def sums(x: Words, y: Words) -> Words:
        def exactly() -> Words:
            return _by_parts(x, y, format, lambda pairs: summation(*starmap(addends, pairs)))

        if (
            x.is_complex
            or y.is_complex
            or is_complex(format.dtype)
            or len(x.parts) + len(y.parts) > 2
        ):
            return exactly()
        return quickly(Elements([x.head, y.head], _float_products), over, format, exactly)

    left = aligned(a, (*a_batch, *a_free, *a_summed), batch, own)
    right = aligned(b, (*b_batch, *b_free, *b_summed), own, own + len(b_free))
    return over.in_slabs(sums, shape, left, right)


def _float_products(a: Array, b: Array) -> Sequence[Array]:
    """a · b exactly in float64 words, or NaN where their range is too small for that."""
    if FLOAT64 not in (a.dtype, b.dtype):
        return [product(to_float64(a), to_float64(b))]
    a, b = jnp.broadcast_arrays(to_float64(a), to_float64(b))
    head, tail = two_product_in_range(a, b)
    is_small = is_below(a, _SMALL) | is_below(b, _SMALL)
    is_small |= (abs(head) < _SMALL) & (a != 0) & (b != 0)
    return [jnp.where(is_small, np.nan, head), rounded(tail)]


def bilinear(
    multiply: Bilinear, a: Words, b: Words, count: int, over: Over, format: Format
) -> Words:
    """A map whose outputs each add up to `count` products, from the same map on digits.

    The digits are so short that float64 adds their products exactly (Ozaki and others, 2012).
    """
    if count >= _MOST_PRODUCTS:
        raise ValueError(f"An exact product adds fewer than 2**42 terms, and this has {count:,}.")
    # A sum of up to four words' digits has two more bits.
    spare = sum((len(terms_of(*x.real.parts)) - 1).bit_length() for x in (a, b))
    bits = (51 - count.bit_length() - spare) // 2

    def sums(pairs: Pairs) -> Summation:
        lefts, rights = ([Addends(pair[side].parts, over) for pair in pairs] for side in (0, 1))
        (a_low, a_high, a_special), (b_low, b_high, b_special) = span(lefts), span(rights)

        def mapped(step: Array, left: Measure, right: Measure) -> Array:
            sides = zip(lefts, rights, strict=True)
            own = (multiply(x.at(step).each(left), y.at(step).each(right)) for x, y in sides)
            return over.across(added(own))

        def digits(place: Array) -> Measure:
            return lambda term: term.digit(place, bits).astype(FLOAT64)

        def window(place: Array) -> Array:
            def add(i: Array, so_far: Array) -> Array:
                own = a_low + i * bits
                return so_far + mapped(i, digits(own), digits(place - own)).astype(np.int64)

            first = jnp.maximum((place - a_low - b_high) // bits + 1, 0)
            last = jnp.minimum(a_high - 1 - a_low, place - a_low - b_low) // bits
            return lax.fori_loop(first, last + 1, add, jnp.zeros(shape, np.int64))

        def head_outline(term: Term) -> Array:
            return term.outline if term.factors else jnp.zeros_like(term.outline)

        shape = multiply(a.real.head.astype(FLOAT64), b.real.head.astype(FLOAT64)).shape
        special = a_special | b_special
        outline = outline_if(special, lambda: mapped(special, head_outline, head_outline), shape)

        def summed(more: Sequence[Addends]) -> tuple[Leading, Array]:
            low, high = a_low + b_low, a_high + b_high

            def with_more(place: Array) -> Array:
                return added(
                    [window(place), *(x.sum(lambda t: t.digit(place, bits)) for x in more)]
                )

            top = jnp.maximum(high, span(more)[1]) if more else high
            return carry_through(with_more, low, top, bits), outline

        return summed

    return _by_parts(a, b, format, sums)
