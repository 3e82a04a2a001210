"""Exact sums over axes, and scattered sums."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64
from lastbit._reductions import narrow
from lastbit._reductions.elements import Elements
from lastbit._reductions.estimate import quickly
from lastbit._reductions.leading import Leading
from lastbit._reductions.over import LARGE, Over
from lastbit._reductions.pieces import in_chunks, in_slabs
from lastbit._reductions.results import Summation, by_parts, finish, summation
from lastbit._reductions.terms import Term, from_integers
from lastbit._reductions.windows import Addends, exact_sum, outline_if
from lastbit._words import Format, Words
from lastbit._words.error_free import to_bits
from lastbit._words.fusion import apart

_BINS, _PIECE = 4096, 26  # float64's signs and exponents, and half of its stored significand


def total(x: Words, over: Over, format: Format, divisor: Array | None = None) -> Words:
    """The sum over some axes, or its quotient by a count."""
    if divisor is None and is_small(x, over, format):
        return Words([apart(_small_sum(over, format.dtype), x.head, is_local=over.is_local)], 1)

    def real_sum(format: Format, x: Words) -> Words:
        return real_total(Elements(x.parts), over, format, divisor)

    return by_parts(real_sum, format, x)


def is_small(x: Words, over: Over, format: Format) -> bool:
    return x.head.size <= narrow.SMALL and narrow.applies([x], over.count(x.shape), over, format)


@functools.lru_cache
def _small_sum(over: Over, dtype: np.dtype) -> Callable[[Array], Array]:
    def add(x: Array) -> Array:
        return over.across(lax.reduce_sum(x, over.axes))

    return lambda x: narrow.exactly(add, [x], over.count(x.shape), over, dtype)


def real_total(x: Elements, over: Over, format: Format, divisor: Array | None = None) -> Words:
    dtypes, local = x.dtypes, replace(over, names=(), groups=None).count(x.shape)
    in_bins = dtypes[0] == FLOAT64 and 16 * _BINS <= local * len(dtypes) < 1 << (62 - _PIECE)
    in_bins &= over.devices == 1  # or else whole tables would cross devices

    def exactly() -> Words:
        return finish(_binned(x, over) if in_bins else summation(x.addends(over)), format, divisor)

    return quickly(x, over, format, exactly, divisor)


def _binned(x: Elements, over: Over) -> Summation:
    """Float64 has 50 windows, so it is first added by sign and exponent (Neal's xsum, 2015)."""
    kept = [1 if i in over.axes else n for i, n in enumerate(x.shape)]
    rows = lax.iota(np.int32, math.prod(kept)).reshape(kept) * _BINS

    def add_all(tables: Sequence[Array], sources: Sequence[Any]) -> Sequence[Array]:
        return functools.reduce(add, x.compute(*sources), tables)

    def add(tables: Sequence[Array], word: Array) -> Sequence[Array]:
        bits, mask = to_bits(word), (1 << _PIECE) - 1
        places = rows + ((bits >> 52).astype(np.int32) & (_BINS - 1))
        hidden = jnp.where(bits & (2047 << 52) == 0, 0, 1 << _PIECE)
        pieces = bits & mask, ((bits >> _PIECE) & mask) | hidden
        options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return [t.at[places].add(piece, **options) for t, piece in zip(tables, pieces, strict=True)]

    empty = [jnp.zeros(rows.size * _BINS, np.int64)] * 2
    tables = in_chunks(add_all, empty, [x.sources], [over.longest(x.shape)], over.devices)
    shape = tuple(n for i, n in enumerate(x.shape) if i not in over.axes)
    tables = [table.reshape(*shape, 2, _BINS // 2) for table in tables]

    def terms(*tables: Array) -> list[Term]:
        exponents = jnp.maximum(lax.iota(np.int64, _BINS // 2), 1) - 1075
        return [from_integers(table, exponents + i * _PIECE) for i, table in enumerate(tables)]

    signed = [table[..., 0, :] - table[..., 1, :] for table in tables]
    bins = Addends(signed, replace(over, axes=(len(shape),)), terms)
    special = over.across(jnp.count_nonzero(tables[1][..., -1])) > 0
    outline = outline_if(special, lambda: x.addends(over).sum(lambda t: t.outline), shape)

    def summed(more: Sequence[Addends]) -> tuple[Leading, Array]:
        return exact_sum([bins, *more])[0], outline

    return summed


def mapped_total(
    x: Words, linear: Callable[[Array], Array], most: int, over: Over, format: Format
) -> Words:
    """A map whose outputs each add at most `most` elements. `over` names the axes that it mixes."""

    def real_sum(format: Format, x: Words) -> Words:
        terms = Addends(x.parts, over, combine=lambda f, *words: linear(f(*words)), most=most)
        return finish(summation(terms), format)

    return by_parts(real_sum, format, x)


def scattered_total(
    target: Words,
    indices: Array,
    updates: Words,
    numbers: lax.ScatterDimensionNumbers,
    over: Over,
    format: Format,
    **options: Any,
) -> Words:
    """`lax.scatter_add`, which also adds `over` mapped axes."""
    most = over.count(()) * math.prod(indices.shape[:-1])
    listed = [i for i in range(len(updates.shape)) if i not in numbers.update_window_dims]
    free = [i for i in range(len(listed)) if i not in numbers.scatter_indices_batching_dims]

    def real_sum(format: Format, target: Words, updates: Words) -> Words:
        def combine(values: Callable[..., Array], *parts: Array) -> Array:
            def add(table: Array, places: Array, *words: Array) -> Array:
                return lax.scatter_add(table, places, values(*words), numbers, **options)

            empty = jnp.zeros(target.shape, jax.eval_shape(values, *parts).dtype)
            arrays = [indices, *parts]
            if over.devices > 1:  # XLA crashes if it traces indices out of a loop in a branch
                arrays = lax.optimization_barrier(arrays)
            if not free:
                return over.across(add(empty, *arrays))
            axis = max(free, key=lambda i: indices.shape[i])
            axes = [axis] + [listed[axis]] * len(parts)
            return over.across(in_chunks(add, empty, arrays, axes, over.devices))

        def exactly() -> Words:
            terms = Addends(updates.parts, over, combine=combine, most=most)
            return finish(summation(terms, Addends(target.parts, over)), format)

        def total(values: Callable[[Array], Array]) -> Array:
            return combine(values, updates.head) + over.across(values(target.head))

        count, heads = most + over.count(()), [target.head, updates.head]
        if updates.head.size < LARGE or not narrow.applies([target, updates], count, over, format):
            return exactly()
        value, is_sure = narrow.in_two_slices(total, heads, count, over, format.dtype)
        result: Words = lax.cond(is_sure, lambda: Words([value], 1), exactly)
        return result

    def whole(target: Words, updates: Words) -> Words:
        return by_parts(real_sum, format, target, updates)

    collapsed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windowed = (i for i in range(len(target.shape)) if i not in collapsed)
    features = [
        (own, theirs)
        for own, theirs in zip(windowed, numbers.update_window_dims, strict=True)
        if own not in numbers.scatter_dims_to_operand_dims
        and target.shape[own] == updates.shape[theirs]
    ]
    if not features:
        return whole(target, updates)
    axes = max(features, key=lambda pair: target.shape[pair[0]])
    return in_slabs(whole, [target, updates], axes, target.shape, axes[0], over.devices)
