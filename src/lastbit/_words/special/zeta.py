"""The Hurwitz zeta function and the polygamma functions, by Euler-Maclaurin summation."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import elementary, loops
from lastbit._words.arithmetic import full_like, ldexp, scale
from lastbit._words.container import Words
from lastbit._words.error_free import power_of_two
from lastbit._words.fusion import fence, kernel
from lastbit._words.order import floor, is_odd, where
from lastbit._words.special import tables
from lastbit._words.special.gamma import digamma
from lastbit._words.special.steps import broadcast, from_rows, is_integer, is_pole, or_plain


def _positive_sum(n: Words, q: Words, unit: Array) -> Words:
    """ζ(n + 1, q)/unitⁿ, for n, q > 0 and a power of two `unit`.

    After N terms and the Bernoulli numbers up to M, the relative error is about
    M!/(2πN)**M for all n and q.
    """
    direct = 8 * q.count

    def add_term(k: Array, state: Any) -> Any:
        total, _, _ = state
        w = fence(q + k)
        power = fence(elementary.power(fence(scale(w, unit)), -n))
        return where(k < direct, total + power / w, total), power, w

    zero = full_like(q, 0)
    total, power, w = loops.fori_loop(0, direct + 1, add_term, (zero, zero, zero))
    t = fence(0.5 / w)
    table = tables.euler_maclaurin(q.count)

    def add_bernoulli(total: Words, row: Any) -> tuple[Words, None]:
        coefficient, order = row
        factor = (n + (order - 1)) * t * where(order > 2, (n + (order - 2)) * t, t)
        return (total + from_rows(coefficient)) * factor, None

    orders = 2.0 * jnp.arange(len(table), 0, -1)
    series, _ = loops.scan(add_bernoulli, zero, (jnp.asarray(table), orders))
    # The series may overflow where the power has long underflowed.
    return total + where(power.head == 0, 0, power * (1 / n + (t + series)))


@kernel
def _hurwitz(n: Words, q: Words, *, scaled: bool) -> tuple[Words, Array]:
    """ζ(n + 1, q) 2**(en), and e: 0, or if `scaled` such that the first is in range.

    For q < 0 with fraction f, ζ(s, q) = ζ(s, f) + (-1)**s (ζ(s, 1 - f) - ζ(s, 1 - q)).
    """
    n, q = fence((n, q))
    negative, below = q.head < 0, floor(q)
    first, second, third = fence((where(negative, q - below, q), (below + 1) - q, 1 - q))
    nearest = jnp.where(negative, jnp.minimum(first.head, second.head), q.head)
    e = jnp.clip(jnp.round(jnp.log2(nearest)), -1022, 1022) if scaled else jnp.zeros(q.shape)
    unit, even = power_of_two(-e, q.dtype), is_odd(n)

    def add_sum(i: Array, total: Words) -> Words:
        start = where(negative & (i > 0), where(i == 1, second, third), first)
        part = fence(_positive_sum(n, fence(start), unit))
        part = where((i == 0) | (even == (i == 1)), part, -part)
        return where(negative | (i == 0), total + part, total)

    sums = jnp.where(jnp.any(negative), np.int32(3), np.int32(1))
    return loops.fori_loop(0, sums, add_sum, full_like(q, 0)), e.astype(np.int64)


@kernel
def zeta(s: Words, q: Words) -> Words:
    s, q = broadcast(s, q)
    n = s - 1
    # Where only the tail of s is at fault, plain JAX cannot tell.
    invalid = ((n.head < 0) & (s.head == 1)) | ((n.head > 0) & (q.head <= 0) & ~is_integer(s))
    ordinary = (n.head > 0) & jnp.isfinite(n.head) & jnp.isfinite(q.head) & ~is_pole(q)
    result = or_plain(ordinary, _hurwitz(n, q, scaled=False)[0], lax.zeta, s, q)
    return where(invalid, np.nan, result)


@kernel
def polygamma(n: Words, x: Words) -> Words:
    """(-1)**(n + 1) n! ζ(n + 1, x), where either factor alone may be out of range."""
    n, x = broadcast(n, x)
    valid = is_integer(n) & (n.head >= 0) & (n.head <= tables.LARGEST_FACTORIAL)
    index = jnp.where(valid, n.head, 0).astype(np.int32)
    significands, exponents = map(jnp.asarray, tables.factorials(x.count))
    order = Words([n.head], n.count)
    total, e = _hurwitz(order, x, scaled=True)
    size = ldexp(total * from_rows(significands[index]), exponents[index] - e * index)
    result = where(index == 0, digamma(x), where(index % 2 == 1, size, -size))
    result = or_plain(jnp.isfinite(x.head) & ~is_pole(x), result, lax.polygamma, n, x)
    return where(valid, result, np.nan)
