"""The gamma function, its logarithm and derivative, and the beta function's logarithm."""

from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import Array, lax

from lastbit._words import elementary, loops
from lastbit._words.arithmetic import full_like, scale
from lastbit._words.container import Words
from lastbit._words.fusion import fence, kernel
from lastbit._words.order import absolute, less, where
from lastbit._words.special import steps, tables
from lastbit._words.special.factorial import factorial, poisson
from lastbit._words.special.steps import is_pole, or_plain


def _is_ordinary(x: Words) -> Array:
    return jnp.isfinite(x.head) & ~is_pole(x)


def _sine(x: Words) -> Words:
    """sin(πx)/π. Beside 0 it is x itself: a product with π would have no room for its tail."""
    x = fence(x)
    return where(jnp.abs(x.head) < 1e-40, x, elementary.sinpi(x) * (1 / tables.PI))


@kernel
def _log_gamma(x: Words) -> tuple[Words, Words]:
    """log|Γ(x)|, and Stirling's remainder where |x| is large."""
    x = fence(x)
    size, negative = absolute(x), x.head < 0
    large, series, product = factorial(size, offset=1)
    # |Γ(-size)| = 1/(Γ(size) size sine), and up to 1/2 the parts are those of size Γ(size).
    sine = fence(absolute(_sine(x)))
    below_half = size.head <= 0.5
    weight = where(negative, sine * where(below_half, 1, size), 1)
    near = ~negative & ~below_half & (size.head <= 2.5)  # the zeros at 1 and 2
    top = where(near, (product - 1) - series, product * weight)
    bottom = where(large, 1, (1 + series) * where(below_half & ~negative, size, 1))
    ratio = fence(top / bottom)
    is_excess = jnp.stack([near, jnp.zeros_like(near)])
    logs = fence(steps.log_or_log1p(steps.stack(ratio, size), is_excess))
    # x (log x - 1) overflows only where the result does.
    stirling = (size - 0.5) * (logs[1] - 1) + (series + (tables.LN_SQRT_2PI - Fraction(1, 2)))
    total = logs[0] + where(large, stirling, 0)
    return where(negative, -total, total), series


@kernel
def lgamma(x: Words) -> Words:
    return where(_is_ordinary(x), _log_gamma(x)[0], jnp.where(jnp.isnan(x.head), np.nan, np.inf))


@kernel
def gamma(x: Words, *, guarded: bool = True) -> Words:
    """Γ(x), from the Poisson term at 1. `guarded` takes its exponent in four words."""
    negative, size = x.head < 0, absolute(x)
    size = where(size.head > 400, 400, size)  # Γ is out of range, however near a pole
    term = poisson(size, steps.with_count(full_like(size, 1), 4 if guarded else x.count))
    power = term.power + 1
    factor = where(negative, 1 / term.divisor, term.divisor) / where(negative, _sine(x), size)
    result = steps.times_exp(factor, where(negative, power, -power))
    plain = jnp.where((x.head == 0) | (x.head == np.inf), jnp.copysign(np.inf, x.head), np.nan)
    return where(_is_ordinary(x), result, plain)


@kernel
def digamma_less_log(x: Words) -> tuple[Words, Words]:
    """ψ(x) - log(z) and z, for x > 0; z is x, moved up by whole steps if it is small."""
    start = 2 * tables.stirling_start(x.count)

    def step(_: Array, state: Any) -> Any:
        total, z = state
        return where(z.head < start, total - 1 / z, total), z + jnp.where(z.head < start, 1.0, 0)

    total, z = loops.fori_loop(0, int(start), step, (full_like(x, 0), x))
    t = fence(1 / z)
    rest = t * (0.5 + t * steps.horner(tables.digamma(x.count), t * t))
    return total - rest, z


@kernel
def digamma(x: Words) -> Words:
    x = fence(x)
    negative = x.head < 0
    rest, z = digamma_less_log(where(negative, 1 - x, x))
    cotangent = elementary.cospi(x) / _sine(x)
    result = fence(elementary.log(z) + rest) - where(negative, cotangent, 0)
    return or_plain(_is_ordinary(x), result, lax.digamma, x)


@kernel
def betaln(a: Words, b: Words) -> Words:
    """log|B(a, b)|. The leading terms of Stirling's formula are cancelled by hand."""
    a, b = steps.broadcast(a, b)
    swap = less(b, a)
    p, q = where(swap, b, a), where(swap, a, b)
    n = fence(p + q)
    # Where Γ(p) and Γ(n) both have poles, the ratio's limit is B(1 - n, q).
    limit = is_pole(p) & is_pole(n) & (q.head > 0)
    other = where(limit, 1 - n, p)
    swap = less(q, other)
    p, q, n = fence((where(swap, q, other), where(swap, other, q), where(limit, 1 - p, n)))

    arguments = steps.stack(p, q, n)
    logs, rests = fence(_log_gamma(arguments))
    large = arguments.head >= tables.stirling_start(a.count)
    share = fence(p / n)
    ratios = steps.stack(where(large[0], share, 1), -share, n)
    is_excess = jnp.stack([jnp.full(a.shape, i == 1) for i in range(3)])
    log_share, log_rest, log_n = _unstack(steps.log_or_log1p(ratios, is_excess))
    first = (p - 0.5) * log_share - scale(log_n, 0.5) + (rests[0] + tables.LN_SQRT_2PI)
    first = where(large[0], first, logs[0] + p * (1 - log_n))
    stirling = first + ((q - 0.5) * log_rest + (rests[1] - rests[2]))
    result = where(large[1] & large[2], stirling, logs[0] + (logs[1] - logs[2]))
    return or_plain(jnp.all(_is_ordinary(arguments), 0), result, jax.scipy.special.betaln, a, b)


def _unstack(x: Words) -> list[Words]:
    x = fence(x)
    return [x[i] for i in range(x.shape[0])]
