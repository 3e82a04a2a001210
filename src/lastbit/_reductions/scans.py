"""Exact running sums."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT32
from lastbit._formats.names import at_least
from lastbit._reductions.over import Over
from lastbit._reductions.pieces import (
    from_blocks,
    in_blocks,
    in_slabs,
    over_slabs,
    slab_length,
    slice_in_blocks,
)
from lastbit._reductions.results import by_parts, finish, summation
from lastbit._reductions.terms import OUTLINE, Term, from_integers
from lastbit._reductions.windows import Addends, outline_if, span, window_bits
from lastbit._words import Format, Words
from lastbit._words.error_free import from_bits
from lastbit._words.loops import movable


def running_total(x: Words, axis: int, reverse: bool, over: Over, format: Format) -> Words:
    """Every prefix's sum, which goes on `over` mapped axes. Only blocks' totals cross devices."""

    def whole(x: Words) -> Words:
        def real_sum(format: Format, x: Words) -> Words:
            length = x.shape[axis]
            size = slab_length(length, math.prod(x.shape), x)
            if over.is_local and size < length:
                return _with_carries(x, axis, reverse, size, format)
            return finish(summation(_prefixes(x.parts, axis, reverse, over)), format)

        return by_parts(real_sum, format, x)

    # Cut another axis if a carry for each of its places would be large.
    other = max(range(len(x.shape)), key=lambda i: x.shape[i] * (i != axis))
    if other == axis or (over.is_local and x.shape[axis] >= 4096):
        return whole(x)
    return in_slabs(whole, [x], [other], x.shape, other, over.devices)


def _prefixes(words: Sequence[Array], axis: int, reverse: bool, over: Over) -> Addends:
    def combine(values: Any, *words: Array) -> Array:
        terms = values(*words)
        return local(terms) + over.before(terms.sum(axis, keepdims=True), reverse)

    def local(terms: Array) -> Array:
        blocks = in_blocks(terms, axis, over.devices)
        within = lax.cumsum(blocks, axis + 1, reverse)
        if blocks.shape[axis] == 1:
            return from_blocks(within, axis)
        ranks = np.arange(blocks.shape[axis]) * (-1 if reverse else 1)
        earlier = (ranks[:, None] < ranks).reshape(
            ranks.shape * 2 + (1,) * (blocks.ndim - axis - 2)
        )
        totals = lax.reduce_sum(blocks, (axis + 1,))
        before = jnp.where(earlier, jnp.expand_dims(totals, axis + 1), 0).sum(axis)
        return from_blocks(within + jnp.expand_dims(before, axis + 1), axis)

    return Addends(words, over, combine=combine, most=over.count(()) * words[0].shape[axis])


def _with_carries(x: Words, axis: int, reverse: bool, size: int, format: Format) -> Words:
    """`size` places at a time. The sum so far is a digit for each window, and an outline."""
    length, over, info = x.shape[axis], Over((axis,)), jnp.finfo(at_least(x.dtype, FLOAT32))
    bits = window_bits(Addends(x.parts, over).count)
    low, high, special = span([Addends(x.parts, over)])
    windows = (info.maxexp - info.minexp + info.nmant) // bits + 2

    def across(n: int) -> tuple[int, ...]:
        return (*x.shape[:axis], n, *x.shape[axis + 1 :])

    def places(n: int) -> Array:
        return lax.broadcasted_iota(np.int64, across(n), axis)

    def carried(digits: Array) -> list[Term]:
        return [from_integers(digits, low + places(windows) * bits)]

    def total(values: Any, digits: Array) -> Array:
        return over.spread(over.sum(values(digits)))

    def step(start: Array, done: Array, state: Any) -> tuple[Words, Array, Array]:
        results, digits, outline = state
        is_new = start + (size - 1 - places(size) if reverse else places(size)) >= done
        start = length - size - start if reverse else start

        def put(whole: Array, part: Array) -> Array:
            merged = jnp.where(is_new, movable(part), slice_in_blocks(whole, start, size, axis))
            return lax.dynamic_update_slice_in_dim(whole, merged, start, axis)

        words = [
            jnp.where(is_new, word, jnp.zeros_like(word))
            for word in slice_in_blocks(x.parts, start, size, axis)
        ]
        before = Addends([digits], over, carried, total, windows), Addends([outline], Over())
        part = finish(summation(_prefixes(words, axis, reverse, Over()), *before), format)
        own = Addends(words, over)

        def add(window: Array, digits: Array) -> Array:
            digit = own.at(window).sum(lambda term: term.digit(low + window * bits, bits))
            return digits + jnp.where(places(windows) == window, over.spread(digit), 0)

        digits = lax.fori_loop(0, -((high - low) // -bits), add, digits)
        shape = jax.eval_shape(over.sum, digits).shape
        outline += over.spread(outline_if(special, lambda: own.sum(lambda t: t.outline), shape))
        results = jax.tree.map(put, results, Words(part.padded(), part.count))
        return results, digits, jnp.where(jnp.isfinite(outline), 0, outline)

    empty = Words([movable(jnp.zeros(x.shape, format.dtype))] * format.count, format.count)
    start = empty, jnp.zeros(across(windows), np.int64), jnp.zeros(across(1), OUTLINE)
    results: Words = over_slabs(step, start, length, size)[0]
    return results.map(lambda word: from_bits(word, format.dtype))
