"""Γ(1 + a) and the Poisson term xᵃ exp(-x)/Γ(1 + a), in parts that do not cancel."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._words import loops
from lastbit._words.arithmetic import full_like, ldexp, scale, sqrt
from lastbit._words.container import Words
from lastbit._words.error_free import exponent
from lastbit._words.fusion import fence, kernel
from lastbit._words.order import where
from lastbit._words.special import tables
from lastbit._words.special.steps import horner, with_count


class Factorial(NamedTuple):
    """Γ(1 + a) is √(2πa) (a/e)ᵃ exp(series) where `large`, and else product/(1 + series)."""

    large: Array
    series: Words
    product: Words


@kernel
def factorial(a: Words, *, offset: int = 0) -> Factorial:
    """The parts of Γ(1 + a), for a >= 0.

    With offset=1 the product lacks its last factor, a, if it has any: that gives Γ(a).
    """
    a, start = fence(a), tables.stirling_start(a.count)
    large = ~(a.head < start)
    whole = jnp.where(large, 0, jnp.round(a.head))
    t = fence(where(large, 1 / a, a - whole))
    series = t * horner(tables.gamma(a.count), where(large, t * t, t), large)

    def step(k: Array, product: Words) -> Words:
        return where(k <= whole - offset, product * (t + k), product)

    product = loops.fori_loop(1, int(start) + 1, step, full_like(a, 1))
    result: Factorial = fence(Factorial(large, series, product))
    return result


class Poisson(NamedTuple):
    """xᵃ exp(-x)/Γ(1 + a) = exp(power)/divisor. The `pivot` is a where `large`, and else 1."""

    power: Words
    divisor: Words
    log_ratio: Words  # log(pivot/x)
    large: Array


@kernel
def poisson(a: Words, x: Words, shift: Any = 0, gap: Words | None = None) -> Poisson:
    """The Poisson term at x 2**shift, in the saddle-point form of Loader (2000).

    `x` may have more words than `a`, and `power` has as many. `gap` is a - x 2**shift,
    for a caller that knows it better than the subtraction would.
    """
    parts = factorial(a)
    large, wide = parts.large, with_count(a, x.count)
    pivot, unscaled = where(large, wide, 1), ldexp(x, jnp.asarray(shift))
    gap = fence(wide - unscaled if gap is None else gap)

    # log(pivot/x) = k log 2 + 2 atanh(v), with k = 0 for ratios from 0.35 to 2.8.
    octaves = jnp.log2(pivot.head) - jnp.log2(x.head) - shift
    near = jnp.abs(octaves) < 1.5
    k, size = jnp.where(near, 0, jnp.round(octaves)), exponent(pivot.head)
    top, bottom = fence((ldexp(pivot, -size), ldexp(x, k.astype(np.int64) + shift - size)))
    v = fence(where(near & large, ldexp(gap, -size), top - bottom) / (top + bottom))
    square = fence(v * v)
    cubic = fence(v * square * horner(tables.atanh(x.count), square))
    log_ratio = fence(scale(v + cubic, 2.0) + full_like(v, tables.LN2) * k)

    # Near the peak, a log(a/x) - (a - x) = (a - x) v + 2a (atanh(v) - v).
    peak = near & large
    linear = where(large, where(peak, gap * -v, gap), -unscaled)
    power = linear - wide * where(peak, scale(cubic, 2.0), log_ratio)
    power = power - with_count(where(large, parts.series, 0), x.count)
    divisor = where(large, sqrt(a) * (tables.SQRT_2 * tables.SQRT_PI), parts.product)
    divisor = divisor / where(large, 1, 1 + parts.series)
    result: Poisson = fence(Poisson(power, divisor, with_count(log_ratio, a.count), large))
    return result
