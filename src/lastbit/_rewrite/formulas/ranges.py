"""Forms whose intermediate values stay within the dtype's range."""

import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

from lastbit._rewrite.formulas.algebra import (
    UNIT,
    Product,
    cancelled,
    collected,
    product,
    terms,
    total,
)
from lastbit._rewrite.formulas.expressions import (
    ONE,
    Expr,
    built,
    formula,
    is_never_negative,
    number,
)
from lastbit._rewrite.formulas.identities import by_identities, polished

_MOST_FACTORS = 6


def logarithm(x: Expr, has_signs: bool = False) -> Expr:
    """`log(x)`, taken factor by factor. With `has_signs`, the factors may be negative."""
    whole = product(x)
    coefficient, parts = whole.coefficient, []
    for factor, n in whole.factors.items():
        if coefficient < 0 and n % 2 and not is_never_negative(factor):
            coefficient, factor = -coefficient, -factor
        own = terms(factor)
        if factor.op in ("sqrt", "cbrt", "pow"):
            exponent = {"sqrt": ONE / 2, "cbrt": ONE / 3}.get(factor.op, factor.args[-1])
            parts.append(n * exponent * logarithm(factor.args[0], has_signs))
        elif (
            len(own) > 1
            and all(any(y.op == "exp" for y in product(t).factors) or not t.leaves for t in own)
            and all(product(t).coefficient > 0 for t in own)
        ):
            parts.append(n * functools.reduce(_log_of_sum, (logarithm(t, has_signs) for t in own)))
        else:
            parts.append(
                n * built("log", built("abs", factor) if has_signs or n % 2 == 0 else factor)
            )
    return polished(collected(total([*parts, built("log", abs(coefficient))])))


def _log_of_sum(a: Expr, b: Expr) -> Expr:
    others = [x for x in (a, b) if x is not number(0)]
    return built("logaddexp" if len(others) == 2 else "softplus", *others)


def root(x: Expr) -> Expr:
    """`sqrt(abs(x))`, taken factor by factor."""
    whole = product(x)
    size = abs(whole.coefficient)
    rounded = Fraction(math.isqrt(size.numerator), math.isqrt(size.denominator))
    result = Product(rounded, {}) if rounded**2 == size else product(built("sqrt", size))
    for factor, n in whole.factors.items():
        if factor.op == "exp":
            result = result.times(product(built("exp", cancelled(n * factor.args[0] / 2))))
        else:
            size_of = built("abs", factor)
            half = built("sqrt", size_of) if n % 2 else size_of
            result = result.times(product(half), n if n % 2 else n // 2)
    return result.expr()


def _without_abs(x: Expr) -> Expr:
    whole = product(x)
    return Product(
        whole.coefficient, {y.args[0] if y.op == "abs" else y: n for y, n in whole.factors.items()}
    ).expr()


def roots(radicand: Expr, least: Fraction) -> Iterator[Expr]:
    """Forms of a square root that do not form the squares. `least` is the least normal number."""
    items = terms(radicand)
    if len(items) == 1:
        yield root(radicand)
    elif all(map(is_never_negative, items)):
        yield functools.reduce(
            functools.partial(built, "hypot"), (_without_abs(root(x)) for x in items)
        )
    if 1 < len(items) <= 4:
        # The root does not depend on the scale, so no gradient need flow through that.
        sizes = [root(Product(Fraction(1), product(x).factors).expr()) for x in items]
        sizes += [number(least)] * all(x.leaves for x in sizes)
        scale = built("stop_gradient", functools.reduce(functools.partial(built, "max"), sizes))
        yield scale * built("sqrt", total(_over_square(x, scale) for x in items))


def _over_square(x: Expr, scale: Expr) -> Expr:
    whole = product(x)
    factors = [y for y, n in whole.factors.items() if y.leaves for _ in range(n)]
    if len(factors) == 2:
        rest = whole.without(*factors).expr()
        first, second = (y / scale for y in factors)
        return rest * first**2 if first is second else rest * first * second
    half = root(x) / scale
    return (
        half**2
        if is_never_negative(x)
        else -(half**2)
        if is_never_negative(-x)
        else built("sign", x) * half**2
    )


def arrangements(x: Expr) -> Iterator[Expr]:
    """A product in other orders. JAX's derivative of a quotient squares the divisor, so an order
    matters to the gradient long before it does to the value."""
    whole = product(x)
    yield cancelled(x)
    factors = [(y, n) for y, n in whole.factors.items() if y.leaves]
    if len(factors) > _MOST_FACTORS:
        return
    yield whole.expr()
    for y, n in factors:
        rest = whole.without(y).expr()
        yield rest * y**n if n > 0 else rest * (1 / y) ** -n
        yield rest * y**n
        if y.op == "exp" and n < 0:
            yield whole.without(y).times(product(built("exp", n * y.args[0]))).expr()
        if abs(n) > 1:
            once = Product(Fraction(1), {y: 1 if n > 0 else -1})
            yield whole.times(once, -1).expr() * once.expr()
        if n < 0 and len(items := terms(y)) > 1 and rest.leaves and n == -1:
            yield 1 / total(cancelled(item / rest) for item in items)
    for (y, n), (z, m) in itertools.combinations(factors, 2):
        for count in {1, min(abs(n), abs(m))}:
            pair = Product(Fraction(1), {y: 1 if n > 0 else -1, z: 1 if m > 0 else -1})
            others = whole.times(pair, -count)
            inner = Expr("mul", y, z) if n * m > 0 else pair.expr()
            for form in [inner, *by_identities(inner)]:
                joined = form**count
                yield others.expr() / joined if n < 0 and m < 0 else _before(joined, others)


def _before(first: Expr, rest: Product) -> Expr:
    above = Product(
        rest.coefficient, {x: n for x, n in rest.factors.items() if n > 0 or not x.leaves}
    )
    below = above.times(rest, -1).expr()
    return (
        above.expr() * first / below if first.op != "div" or below is ONE else rest.expr() * first
    )


def _summands(x: Expr) -> list[Expr]:
    if x.op in ("expm1", "sinh", "cosh"):
        texts = {
            "expm1": "exp(a) - 1",
            "sinh": "exp(a) / 2 - exp(-a) / 2",
            "cosh": "exp(a) / 2 + exp(-a) / 2",
        }
        return terms(formula(texts[x.op], a=x.args[0]))
    return terms(x)


def rescalings(x: Expr) -> Iterator[Expr]:
    """A product whose sums are each divided by one of their terms, which then cancel."""
    whole = product(x)
    sums = {y: items for y in whole.factors if 1 < len(items := _summands(y)) <= 3}
    for chosen in itertools.islice(itertools.product(*([ONE, *xs] for xs in sums.values())), 1, 32):
        result = whole.without(*sums)
        for (y, items), term in zip(sums.items(), chosen, strict=True):
            size = Product(Fraction(1), product(term).factors)
            scaled = y if size == UNIT else total(cancelled(item / size.expr()) for item in items)
            result = result.times(size.times(product(scaled)), whole.factors[y])
        yield polished(cancelled(result.expr()))
    for y, items in sums.items():
        if whole.factors[y] == 1 and len(whole.factors) > 1:
            yield total(cancelled(item * whole.without(y).expr()) for item in items)
