"""Arithmetic on one or two words, giving two.

Algorithms are numbered as in Joldes, Muller and Popescu, "Tight and rigorous error
bounds for basic building blocks of double-word arithmetic" (2017).
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from lastbit import _compat
from lastbit._formats import FLOAT32, precision
from lastbit._words.container import Link
from lastbit._words.error_free import (
    multiply_add,
    ordered_sum,
    product,
    quotient,
    rounded,
    settle,
    two_product,
    two_sum,
    with_specials,
)

Parts = Sequence[Array]
Results = tuple[Array, Link]  # the true tail, and the rest


def _checked(plain: Array, unchecked: tuple[Array, Array], near: Array | None = None) -> Results:
    head, tail = with_specials(plain, *unchecked)
    return tail, Link(head, unchecked, near)


def add(x: Link, y: Link) -> Results:
    """x + y within 3u² (algorithm 6), or 2u² if one has no tail (algorithm 4)."""
    x, y = (y, x) if x.near is None else (x, y)
    plain = x.head + y.head
    head, error = two_sum(x.unchecked[0], y.unchecked[0], x.near)
    tails = [*x.unchecked[1:], *y.unchecked[1:]]
    if not tails:
        unchecked = rounded(head), error
    elif len(tails) == 1:
        unchecked = ordered_sum(head, error + tails[0])
    else:
        tail, tail_error = two_sum(*tails)
        head, rest = ordered_sum(head, error + tail)
        plain, _ = with_specials(plain, head, rest)  # the tails may have made it overflow
        unchecked = ordered_sum(head, rest + tail_error)
    return _checked(plain, unchecked)


def partial_products(
    x: Parts, y: Parts, exact: Callable[[Array, Array], tuple[Array, Array]] = two_product
) -> tuple[Array, Array]:
    """x * y within 5u², as the heads' product and a rest of a few ulps.

    Algorithms 9 and 11, or 8 and 10 without an FMA, with the bounds of Muller and Rideau (2022).
    """
    head, error = exact(x[0], y[0])
    if len(x) > 1 and len(y) > 1:
        first = product(x[0], y[1]) if _compat.fma is None else x[0] * y[1]
        return head, error + multiply_add(x[1], y[0], first)
    x, y = sorted((x, y), key=len)
    return head, multiply_add(x[0], y[1], error) if len(y) > 1 else error


def multiply(x: Link, y: Link) -> Results:
    head, rest = partial_products(x.unchecked, y.unchecked)
    return _checked(x.head * y.head, ordered_sum(head, rest), head)


def _remainder(x: Parts, a: Array, b: Array) -> Array:
    """x - a * b, for a product within a few ulps of x."""
    if _compat.fma is None:
        head, error = two_product(a, b)
        exact = (x[0] - head) - error
    else:
        exact = multiply_add(-a, b, x[0])
    return exact + x[1] if len(x) > 1 else exact


def _quotient(a: Array, b: Array) -> Array:
    """a / b within an ulp. XLA's float32 quotient on a GPU may be 2 ulps off, so it is refined."""
    first = quotient(a, b)
    if first.dtype != FLOAT32:
        return first
    step = quotient(_remainder([a], first, b), b)
    return jnp.where((jnp.abs(step) > 0) & jnp.isfinite(first + step), rounded(first + step), first)


def _lift(x: Array) -> Array:
    """A factor for both operands of x / y, so that no remainder underflows or overflows.

    Where `y` times it leaves the range, so does the quotient.
    """
    info, bits, number = jnp.finfo(x.dtype), precision(x.dtype), x.dtype.type
    is_small = jnp.abs(x) < 2.0 ** (info.minexp + 2 * bits + 6)
    factor = jnp.where(is_small, number(2.0 ** (3 * bits)), number(1))
    if _compat.fma is None:  # Dekker's product rounds what may be just above the largest float
        factor = jnp.where(jnp.abs(x) > float(info.max) / 2, number(0.5), factor)
    return factor


def divide(x: Parts, y: Parts) -> Parts:
    """x / y within 12u²: the heads' quotient, and one step of long division."""
    factor, is_refined = _lift(x[0]), x[0].dtype == FLOAT32
    top, bottom = ([word * factor for word in words] for words in (x, y))
    head = _quotient(top[0], bottom[0]) if is_refined else quotient(x[0], y[0])
    remainder = _remainder(top, head, bottom[0])
    if len(y) > 1:
        remainder = multiply_add(-head, bottom[1], remainder)
    step = _quotient(remainder, bottom[0]) if is_refined else quotient(remainder, bottom[0], x[0])
    return settle(head, step)


def sqrt(x: Parts) -> Parts:
    """The square root within 25u²/8. Lefèvre, Louvet, Muller, Picot and Rideau (2023)."""
    negated = -jnp.sqrt(x[0])  # a single reader, as in `quotient`
    return settle(-negated, _quotient(_remainder(x, negated, negated), -2 * negated))
