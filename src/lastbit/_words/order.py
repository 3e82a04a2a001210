"""Comparing, choosing and rounding to integers: all read the tail."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lastbit._words import quads
from lastbit._words.arithmetic import as_words, hypot, scale
from lastbit._words.container import Words
from lastbit._words.fusion import kernel


def canonical(x: Words) -> Words:
    """`x` in the one form whose words can be compared one by one."""
    return _canonical(x) if len(x.parts) > 2 else x


@kernel
def _canonical(x: Words) -> Words:
    return Words(quads.canonical(x.parts), x.count)


def _aligned(*numbers: Words) -> list[tuple[Array, ...]]:
    length = max(len(x.parts) for x in numbers)
    return list(zip(*(x.padded(length) for x in numbers), strict=True))


@kernel
def _compare(x: Words, y: Words, *, relation: Callable[[Array, Array], Array]) -> Array:
    parts = [(x.real, y.real), (x.imag, y.imag)] if x.is_complex else [(x, y)]
    *leading, last = (words for a, b in parts for words in _aligned(canonical(a), canonical(b)))
    result = relation(*last)
    for a, b in reversed(leading):
        result = jnp.where(a == b, result, relation(a, b))
    return result


def compare(relation: Callable[[Array, Array], Array], x: Any, y: Any) -> Array:
    """`relation`, such as `jnp.less`, between the numbers `x` and `y`."""
    return _compare(*as_words(x, y), relation=relation)


def less(x: Any, y: Any) -> Array:
    return compare(jnp.less, x, y)


def less_equal(x: Any, y: Any) -> Array:
    return compare(jnp.less_equal, x, y)


def equal(x: Any, y: Any) -> Array:
    return compare(jnp.equal, x, y)


@kernel
def _where(condition: Array, x: Words, y: Words) -> Words:
    return Words([jnp.where(condition, a, b) for a, b in _aligned(x, y)], x.count)


def where(condition: Array, x: Any, y: Any) -> Words:
    return _where(condition, *as_words(x, y))


@kernel
def select(which: Array, cases: Sequence[Words]) -> Words:
    return Words([lax.select_n(which, *words) for words in _aligned(*cases)], cases[0].count)


def _extreme(pick: Callable[[Array, Array], Array], first: Array, x: Words, y: Words) -> Words:
    chosen = where(first, x, y)
    if x.is_complex:
        return chosen
    plain = pick(x.head, y.head)  # decides NaNs and the sign of zero
    return where(jnp.abs(plain) > 0, chosen, plain)


@kernel
def maximum(x: Words, y: Words) -> Words:
    return _extreme(jnp.maximum, less(y, x), x, y)


@kernel
def minimum(x: Words, y: Words) -> Words:
    return _extreme(jnp.minimum, less(x, y), x, y)


@kernel
def absolute(x: Words) -> Words:
    if x.is_complex:
        return hypot(x.real, x.imag)
    tail = [jnp.where(x.head < 0, -word, word) for word in x.parts[1:]]
    return Words([jnp.abs(x.head), *tail], x.count)


def with_sign_of(x: Words, sign: Array) -> Words:
    """The magnitude `x`, negated where `sign` has its sign bit set."""
    return where(jnp.signbit(sign), -x, x)


@kernel
def floor(x: Words) -> Words:
    """A word counts only while those before it are integers."""
    result = Words([jnp.floor(x.head)], x.count)
    whole = result.head == x.head
    for word in x.parts[1:]:
        floored = jnp.floor(word)
        result = result + jnp.where(whole & (floored != 0), floored, -0.0)
        whole = whole & (floored == word)
    return result


def ceil(x: Words) -> Words:
    return -floor(-x)


def truncate(x: Words) -> Words:
    return with_sign_of(floor(absolute(x)), x.head)


def is_odd(integer: Words) -> Array:
    half = scale(integer, 0.5)
    return less(floor(half), half)


@kernel
def round_to_integer(x: Words, *, ties_to_even: bool) -> Words:
    size = absolute(x)
    below = floor(size)
    fraction = size - below
    tie_goes_up = is_odd(below) if ties_to_even else True
    up = less(0.5, fraction) | (equal(fraction, 0.5) & tie_goes_up)
    return with_sign_of(below + up, x.head)


def extreme_mask(x: Words, axes: Sequence[int], largest: bool) -> tuple[Words, Array]:
    """The largest or smallest number along `axes`, and where it (or a NaN) stands."""
    reduce, worst = (lax.reduce_max, -jnp.inf) if largest else (lax.reduce_min, jnp.inf)
    mask, best = jnp.ones(x.shape, bool), []
    for word in canonical(x).parts:
        best.append(reduce(jnp.where(mask, word, worst), tuple(axes)))
        mask = mask & (word == jnp.expand_dims(best[-1], axes))
    nan = jnp.isnan(x.head)
    head = jnp.where(jnp.any(nan, tuple(axes)), jnp.nan, best[0])
    tail = [jnp.where(jnp.isfinite(head), word, 0) for word in best[1:]]
    return Words([head, *tail], x.count), mask | nan
