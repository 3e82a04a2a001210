"""The regularized incomplete gamma and beta functions.

Each is a Poisson or binomial term over a continued fraction for the nearer tail. The
fractions are written in the distance from the peak, so that their terms do not cancel.
With `guarded`, pairs take the term's exponent in four words, since exp magnifies its error.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import elementary, loops
from lastbit._words.arithmetic import full_like, ldexp
from lastbit._words.container import Words
from lastbit._words.error_free import exponent, two_product
from lastbit._words.fusion import fence, kernel
from lastbit._words.order import less, where
from lastbit._words.special import steps, tables
from lastbit._words.special.factorial import poisson
from lastbit._words.special.gamma import digamma_less_log
from lastbit._words.special.steps import is_positive, or_plain, times_exp, with_count

_MOST_TERMS = 2**17
_UNDERFLOW = -1500.0  # an exponent that no factor makes up for

Terms = Callable[..., tuple[Any, Any]]  # (k, *operands) -> the kth numerator and denominator


def _depth(terms: Terms, operands: tuple[Words, ...], active: Array) -> tuple[Array, Array]:
    """How many terms a fraction needs, and where `_MOST_TERMS` are too few.

    Steed's recurrence gives the differences of the convergents as products, so plain
    floats can follow them far below their own precision.
    """
    heads = [x.head for x in operands]
    tolerance = 2.0 ** -(tables.target_bits(operands[0].count) + 8)

    def step(state: Any) -> Any:
        k, depth, active, ratio, change, total = state
        numerator, denominator = terms(k, *heads)
        next_ratio = 1 / (denominator + numerator * ratio)
        change = jnp.where(k == 1, 1, -change * ratio) * (numerator * next_ratio)
        total = total + change
        moving = ~(jnp.abs(change) <= tolerance * jnp.abs(total))
        return k + 1, jnp.where(active, k, depth), active & moving, next_ratio, change, total

    zero = jnp.zeros(active.shape)
    _, depth, unsettled, *_ = lax.while_loop(
        lambda state: jnp.any(state[2]) & (state[0] <= _MOST_TERMS),
        step,
        (np.float64(1), zero, active, zero, zero, terms(jnp.float64(0), *heads)[1]),
    )
    return jnp.where(unsettled, 0, depth), unsettled


def _fraction(
    terms: Terms, operands: tuple[Words, ...], depth: Array, slopes: Terms | None = None
) -> tuple[Words, Words | None]:
    """b₀ + a₁/(b₁ + a₂/(b₂ + ...)), and its derivative given those of the terms.

    It is summed from the far end, which damps each rounding error.
    """

    def step(state: Any) -> Any:
        k, rest, rest_slope, _, _ = state
        numerator, denominator = fence(terms(k, *operands))
        value = fence(denominator + rest)
        rest, slope = fence(where(k <= depth, numerator / value, 0)), None
        if slopes:
            numerator_slope, denominator_slope = slopes(k)
            slope = fence(rest_slope + denominator_slope)
            rest_slope = where(k <= depth, (numerator_slope - rest * slope) / value, 0)
        return k - 1, rest, rest_slope, value, slope

    zero = full_like(operands[0], 0)
    zero_slope = zero if slopes else None
    initial = (jnp.max(depth, initial=0), zero, zero_slope, zero, zero_slope)
    *_, value, slope = loops.while_loop(lambda state: state[0] >= 0, step, initial)
    return value, slope


def _strip(a: Words, x: Words, edge: Array, slope: Words, rate: Words, needed: Array) -> Words:
    """∫ t**(a - 1) g(t) dt/g(1) from x/edge to 1, for g an exponential or a binomial.

    g's nth Taylor coefficient is the one before times slope - rate/n. When a is small,
    1 less the lower tail would cancel, so the upper tail is taken as this strip plus
    the tail from `edge` on.
    """
    terms = tables.target_bits(a.count) * 3 // 2  # for a slope of up to 0.6

    def compute() -> Words:
        ratio = fence(x / edge)
        excess = fence(elementary.expm1(fence(a * elementary.log(ratio))))

        def step(n: Array, state: Any) -> Any:
            coefficient, rest, total, at_one = state
            total = total + coefficient * (rest / (a + n))
            following = coefficient * (slope - rate / (n + 1))
            return following, rest * ratio + complement, total, at_one + coefficient

        complement, zero = fence(1 - ratio), full_like(a, 0)
        _, _, total, at_one = loops.fori_loop(
            0, terms, step, (full_like(a, 1), -excess, zero, zero)
        )
        result: Words = total / at_one
        return result

    result: Words = loops.cond(jnp.any(needed), compute, lambda: full_like(a, 0))
    return result


@kernel
def _incomplete_gamma(a: Words, x: Words, *, wanted: str, guarded: bool) -> Words:
    """P(a, x) ("lower"), Q(a, x) ("upper") or dP/da ("slope"), for finite a, x > 0."""
    a, x = fence((a, x))
    original = x
    by_strip = (a.head < 0.5) & (x.head < 1) & (wanted == "upper")
    x = where(by_strip, 1, x)
    upper = (x.head >= 1) & ~less(x, a)
    term = poisson(a, with_count(x, 4 if guarded else x.count))
    active = ~(term.power.head < _UNDERFLOW)
    first = fence(where(upper, x - a, a - x) + 1)

    # Legendre's fraction for Q = term a/f, or its like for P = term (1 + x/f).
    def terms(k: Array, first: Any, base: Any) -> tuple[Any, Any]:
        factor = base - jnp.where(upper, k, 0)
        if not isinstance(factor, Words):  # at a whole a the fraction ends, but its slope goes on
            factor = jnp.where(upper & (jnp.abs(factor) < 0.5), 0.5, factor)
        return factor * k, first + jnp.where(upper, 2 * k, k)

    def slopes(k: Array) -> tuple[Array, Array]:
        return jnp.where(upper, k, 0), jnp.where(upper, -1.0, 1.0)

    base = where(upper, a, x)
    depth, unsettled = _depth(terms, (first, base), active)
    value, slope = _fraction(terms, (first, base), depth, slopes if wanted == "slope" else None)
    ratio = fence(base / value)
    factor = ratio + ~upper
    if wanted == "upper":
        # Fenced, or XLA's simplifier goes round in circles on the constants.
        one, zero = fence((full_like(a, 1), full_like(a, 0)))
        strip = _strip(a, original, one.head, zero, one, by_strip)
        factor = factor + where(by_strip, a * strip, 0)
    if slope is not None:
        # log x - ψ(1 + a), with the logarithms cancelled by hand where a is large.
        rest, z = digamma_less_log(where(term.large, a, a + 1))
        pivot = where(term.large, a, 1)
        rest = rest + elementary.log1p(fence((z - pivot) / pivot)) + where(term.large, 1 / a, 0)
        factor = (upper - ratio * slope) / value - factor * fence(term.log_ratio + rest)
    tail = where(active, times_exp(fence(factor / term.divisor), term.power), 0)
    if wanted == "slope":
        result = where(upper, -tail, tail)
    else:
        result = where(upper == (wanted == "upper"), tail, 1 - tail)
    return where(unsettled, np.nan, result)


def _gamma_function(plain: Any, wanted: str, a: Words, x: Words, guarded: bool) -> Words:
    a, x = steps.broadcast(a, x)
    ordinary = is_positive(a) & is_positive(x)
    safe = where(ordinary, a, 1), where(ordinary, x, 0.5)
    result = _incomplete_gamma(*safe, wanted=wanted, guarded=guarded)
    return or_plain(ordinary, result, plain, a, x)


def igamma(a: Words, x: Words, *, guarded: bool = True) -> Words:
    return _gamma_function(lax.igamma, "lower", a, x, guarded)


def igammac(a: Words, x: Words, *, guarded: bool = True) -> Words:
    return _gamma_function(lax.igammac, "upper", a, x, guarded)


def igamma_grad_a(a: Words, x: Words, *, guarded: bool = True) -> Words:
    return _gamma_function(lax.igamma_grad_a, "slope", a, x, guarded)


def _distance(a: Words, b: Words, x: Words, count: int) -> Words:
    """a - (a + b) x, from exact products of words, largest first, since it cancels at the peak."""
    by_order = sorted(np.ndindex(len(x.parts), max(len(a.parts), len(b.parts))), key=sum)
    pairs = [(x.parts[i], y.parts[j]) for i, j in by_order for y in (a, b) if j < len(y.parts)]

    def step(total: Words, words: Any) -> tuple[Words, None]:
        return total - Words(two_product(*words), count), None

    factors = tuple(map(jnp.stack, zip(*pairs, strict=True)))
    result: Words = loops.scan(step, with_count(a, count), factors)[0]
    return result


def _beta_terms(m: Array, a: Any, b: Any, x: Any, first: Any) -> tuple[Any, Any]:
    """The fraction of DiDonato and Morris (1992), with first = 1 + a - (a + b) x."""
    before = a + jnp.maximum(2 * m - 1, 1)
    share = x / before
    inner = (b - m) * share * m
    lagged = a + (m - 1)
    outer = (a + m) / (a + (2 * m + 1)) * ((first + 2 * m) - x * m)
    return inner * (lagged * ((lagged + b) * share)), (inner + m) + outer


@kernel
def _incomplete_beta(a: Words, b: Words, x: Words, *, guarded: bool) -> Words:
    """I(a, b, x) for finite a, b > 0 and 0 < x < 1."""
    count = 4 if guarded else x.count
    a, b, x = fence((a, b, x))
    y = fence(1 - x)
    # With a small b, the lower tail is the one up to 1 - edge, and a strip.
    edge = (b.head + 1) / (a.head + b.head + 2)
    by_strip = (b.head < 0.5) & (y.head < edge)
    x = fence(where(by_strip, 1 - Words([edge], x.count), x))

    gap = _distance(a, b, x, count)
    flip = (gap.head + 1 < 2 * x.head) & ~by_strip
    wide = with_count(x, count)
    n, rest = fence((with_count(a, count) + with_count(b, count), 1 - wide))

    # xᵃ yᵇ/B(a, b) = P(a, nx) P(b, ny)/P(n, n) ab/n, in Poisson terms P.
    shares = steps.stack(wide, rest, 1)
    shifts = exponent(shares.head)
    total = with_count(n, a.count)
    term = poisson(
        steps.stack(a, b, total), n * ldexp(shares, -shifts), shifts, steps.stack(gap, -gap, 0)
    )
    power = fence(term.power[0] + term.power[1] - term.power[2])
    active = ~(power.head < _UNDERFLOW)

    p, q = where(flip, b, a), where(flip, a, b)
    first = with_count(where(flip, -gap, gap) + 1, a.count)
    operands = fence((p, q, where(flip, y, x), first))
    depth, unsettled = _depth(_beta_terms, operands, active)
    value, _ = _fraction(_beta_terms, operands, depth)
    edge_words = Words([edge], x.count)
    strip = _strip(b, y, edge, edge_words, fence(a * edge), by_strip)
    factor = fence(p / value + where(by_strip, a * strip / x, 0))
    factor = factor * (q / total) * (term.divisor[2] / term.divisor[0] / term.divisor[1])
    tail = where(active, times_exp(fence(factor), power), 0)
    return where(unsettled | jnp.isinf(n.head), np.nan, where(flip, 1 - tail, tail))


def betainc(a: Words, b: Words, x: Words, *, guarded: bool = True) -> Words:
    a, b, x = steps.broadcast(a, b, x)
    inside = (x.head > 0) & less(x, 1)
    ordinary = is_positive(a) & is_positive(b) & inside
    safe = where(ordinary, a, 1), where(ordinary, b, 1), where(ordinary, x, 0.5)
    result = _incomplete_beta(*safe, guarded=guarded)
    # The head alone may be 1 on either side of it.
    x = where(inside, 0.5, where(less(1, x), 2, x))
    return or_plain(ordinary, result, lax.betainc, a, b, x)
