"""Exact sums over axes, running sums and scattered sums."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64, is_inexact
from lastbit._reductions.estimate import estimate
from lastbit._reductions.leading import Leading
from lastbit._reductions.over import GROUP, LARGE, Over, from_blocks, in_blocks, in_chunks
from lastbit._reductions.results import Summation, by_parts, finish, summation
from lastbit._reductions.terms import Term, from_integers
from lastbit._reductions.windows import Addends, exact_sum, outline_if
from lastbit._words import Format, Words
from lastbit._words.error_free import to_bits

_BINS, _PIECE = 4096, 26  # float64's signs and exponents, and half of its stored significand


def total(x: Words, over: Over, format: Format, divisor: Array | None = None) -> Words:
    """The sum over some axes, or its quotient by a count."""
    return by_parts(functools.partial(_real_total, over=over, divisor=divisor), format, x)


def _real_total(format: Format, x: Words, *, over: Over, divisor: Array | None) -> Words:
    size, length = math.prod(x.shape), x.shape[over.longest(x.shape)] if over.axes else 1
    is_large = size >= LARGE and length >= GROUP * over.devices
    simple = len(x.parts) == 1 and is_inexact(x.dtype)
    local = replace(over, names=(), groups=None).count(x.shape)
    in_bins = simple and x.dtype == FLOAT64 and 16 * _BINS <= local < 1 << (62 - _PIECE)
    in_bins &= over.devices == 1  # or else whole tables would cross devices

    def exactly() -> Words:
        sums = _binned(x.head, over) if in_bins else summation(Addends(x.parts, over))
        return finish(sums, format, divisor)

    if not (is_large and simple and format.count == 1):
        return exactly()
    value, is_sure = estimate(x.head, over, format.dtype, divisor)
    if divisor is not None:
        is_sure &= jnp.all(divisor > 0)
    return lax.cond(is_sure, lambda: Words([value], 1), exactly)


def _binned(x: Array, over: Over) -> Summation:
    """Float64 has 50 windows, so it is first added by sign and exponent (Neal's xsum, 2015)."""
    kept = [1 if i in over.axes else n for i, n in enumerate(x.shape)]
    rows = lax.iota(np.int32, math.prod(kept)).reshape(kept) * _BINS

    def add(tables: Sequence[Array], chunk: Array) -> list[Array]:
        bits, mask = to_bits(chunk), (1 << _PIECE) - 1
        places = rows + ((bits >> 52).astype(np.int32) & (_BINS - 1))
        hidden = jnp.where(bits & (2047 << 52) == 0, 0, 1 << _PIECE)
        pieces = bits & mask, ((bits >> _PIECE) & mask) | hidden
        options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return [t.at[places].add(piece, **options) for t, piece in zip(tables, pieces, strict=True)]

    empty = [jnp.zeros(rows.size * _BINS, np.int64)] * 2
    tables = in_chunks(add, empty, [x], [over.longest(x.shape)], over.devices)
    shape = tuple(n for i, n in enumerate(x.shape) if i not in over.axes)
    tables = [table.reshape(*shape, 2, _BINS // 2) for table in tables]

    def terms(*tables: Array) -> list[Term]:
        exponents = jnp.maximum(lax.iota(np.int64, _BINS // 2), 1) - 1075
        return [from_integers(table, exponents + i * _PIECE) for i, table in enumerate(tables)]

    signed = [table[..., 0, :] - table[..., 1, :] for table in tables]
    bins = Addends(signed, replace(over, axes=(len(shape),)), terms)
    special = over.across(jnp.count_nonzero(tables[1][..., -1])) > 0
    outline = outline_if(special, lambda: Addends([x], over).sum(lambda t: t.outline), shape)

    def summed(more: Sequence[Addends]) -> tuple[Leading, Array]:
        return exact_sum([bins, *more])[0], outline

    return summed


def running_total(x: Words, axis: int, reverse: bool, devices: int, format: Format) -> Words:
    """Every prefix's sum. Only the totals of whole blocks cross devices."""

    def prefixes(values: Array) -> Array:
        blocks = in_blocks(values, axis, devices)
        within = lax.cumsum(blocks, axis + 1, reverse)
        if blocks.shape[axis] == 1:
            return from_blocks(within, axis)
        ranks = np.arange(blocks.shape[axis]) * (-1 if reverse else 1)
        earlier = (ranks[:, None] < ranks).reshape(
            ranks.shape * 2 + (1,) * (values.ndim - axis - 1)
        )
        totals = lax.reduce_sum(blocks, (axis + 1,))
        before = jnp.where(earlier, jnp.expand_dims(totals, axis + 1), 0).sum(axis)
        return from_blocks(within + jnp.expand_dims(before, axis + 1), axis)

    return mapped_total(x, prefixes, x.shape[axis], Over(devices=devices), format)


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
    devices: int,
    format: Format,
    **options: Any,
) -> Words:
    """`lax.scatter_add`."""
    over = Over(devices=devices)
    listed = [i for i in range(len(updates.shape)) if i not in numbers.update_window_dims]
    free = [i for i in range(len(listed)) if i not in numbers.scatter_indices_batching_dims]

    def real_sum(format: Format, target: Words, updates: Words) -> Words:
        def combine(values: Callable[..., Array], *parts: Array) -> Array:
            def add(table: Array, places: Array, *words: Array) -> Array:
                return lax.scatter_add(table, places, values(*words), numbers, **options)

            empty = jnp.zeros(target.shape, jax.eval_shape(values, *parts).dtype)
            arrays = [indices, *parts]
            if not free:
                return add(empty, *arrays)
            axis = max(free, key=lambda i: indices.shape[i])
            axes = [axis] + [listed[axis]] * len(parts)
            return in_chunks(add, empty, arrays, axes, devices)

        terms = Addends(updates.parts, over, combine=combine, most=math.prod(indices.shape[:-1]))
        return finish(summation(terms, Addends(target.parts, over)), format)

    return by_parts(real_sum, format, target, updates)
