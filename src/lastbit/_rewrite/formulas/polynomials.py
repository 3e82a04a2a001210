"""Formulas as ratios of polynomials, which FLINT expands, cancels and factors.

What is not arithmetic, such as `sin(x)`, counts as a variable.
"""

import functools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import flint

from lastbit._rewrite.formulas.algebra import UNIT, Product, product, shortest, terms, total
from lastbit._rewrite.formulas.expressions import (
    ONE,
    ZERO,
    Expr,
    built,
    formula,
    mapped,
    nodes,
    number,
)

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "power", "number"})
_MOST_TERMS, _HIGHEST_POWER = 200, 24
_IN_EXPONENTIALS = {
    "expm1": "exp(a) - 1",
    "sigmoid": "exp(a) / (1 + exp(a))",
    "sinh": "(exp(a) - 1 / exp(a)) / 2",
    "cosh": "(exp(a) + 1 / exp(a)) / 2",
    "tanh": "(exp(a) ** 2 - 1) / (exp(a) ** 2 + 1)",
}


def _is_variable(x: Expr) -> bool:
    return x.op not in _ARITHMETIC or (x.op == "power" and abs(x.value) > _HIGHEST_POWER)


def _ratio(root: Expr, variables: Sequence[Expr]) -> tuple[Any, Any] | None:
    """In lowest terms. None if it is too long, or divides by zero."""
    ring = flint.fmpq_mpoly_ctx.get(("v", len(variables)), "lex")
    one = ring.constant(1)
    known = {x: (v, one) for x, v in zip(variables, ring.gens(), strict=True)}
    for x in nodes(root, stops=_is_variable):
        if x.op == "number":
            known[x] = one * flint.fmpq(x.value.numerator, x.value.denominator), one
        elif x not in known:
            (a, b), (c, d) = known[x.args[0]], known[x.args[-1]]
            match x.op:
                case "add" | "sub":
                    above, below = a * d + c * b * (1 if x.op == "add" else -1), b * d
                case "mul" | "div":
                    above, below = (a * c, b * d) if x.op == "mul" else (a * d, b * c)
                case "neg":
                    above, below = -a, b
                case _ if max(len(a), len(b)) ** min(abs(x.value), 4) > 100 * _MOST_TERMS:
                    return None
                case _:
                    above, below = (
                        (a**x.value, b**x.value) if x.value >= 0 else (b**-x.value, a**-x.value)
                    )
            if below.is_zero() or len(above) + len(below) > _MOST_TERMS:
                return None
            common = above.gcd(below)
            known[x] = above / common, below / common
    return known[root]


def _fraction(value: Any) -> Fraction:
    return Fraction(int(value.p), int(value.q))


def _monomials(polynomial: Any, variables: Sequence[Expr]) -> list[Product]:
    return [
        Product(_fraction(c), {x: int(n) for x, n in zip(variables, powers, strict=True) if n})
        for powers, c in polynomial.terms()
    ]


def _nested(monomials: Sequence[Product]) -> Expr:
    """Horner's form, in the variable that most of the terms have."""
    variables = [x for term in monomials for x in term.factors]
    best = max(variables, key=variables.count, default=ONE)
    if variables.count(best) < 2:
        return total(term.merged().expr() for term in monomials)
    having = [term for term in monomials if best in term.factors]
    power = Product(Fraction(1), {best: min(term.factors[best] for term in having)})
    rest = _nested([term for term in monomials if best not in term.factors])
    return power.expr() * _nested([term.times(power, -1) for term in having]) + rest


def _factored(polynomial: Any, variables: Sequence[Expr]) -> Product:
    coefficient, factors = polynomial.factor()
    result = Product(_fraction(coefficient), {})
    for factor, exponent in factors:
        monomials = _monomials(factor, variables)
        # FLINT's factors have whole coefficients, and x - 0.1 reads better than 10 * x - 1.
        lead = monomials[0].coefficient if abs(monomials[0].coefficient) > 4 else Fraction(1)
        monic = _nested([term.times(Product(lead, {}), -1) for term in monomials])
        result = result.times(product(number(lead) * monic), int(exponent))
    return result


def _in_exponentials(x: Expr) -> Expr:
    """With `exp(2 * a - b)` as a product of powers of `exp(a)` and `exp(b)`."""

    def split(y: Expr) -> Expr:
        if y.op != "exp":
            return y
        result = UNIT
        for term in map(product, terms(expanded(y.args[0]))):
            count = term.coefficient.numerator if abs(term.coefficient.numerator) <= 4 else 1
            part = built("exp", Product(term.coefficient / count, term.factors).expr())
            result = result.times(product(part), count)
        return result.expr()

    def opened(y: Expr) -> Expr:
        return formula(_IN_EXPONENTIALS[y.op], a=y.args[0]) if y.op in _IN_EXPONENTIALS else y

    return mapped(mapped(x, opened), split)


def _forms(x: Expr) -> Iterator[Expr]:
    variables = [y for y in nodes(x, stops=_is_variable) if _is_variable(y)]
    if not variables or not (ratio := _ratio(x, variables)):
        return
    above, below = ratio
    if above.is_zero():
        yield ZERO
        return
    divisor, monomials = _factored(below, variables), _monomials(above, variables)
    yield total(term.times(divisor, -1).merged().expr() for term in monomials)
    yield _factored(above, variables).times(divisor, -1).merged().expr()
    yield product(_nested(monomials)).times(divisor, -1).expr()


def expanded(x: Expr) -> Expr:
    return next(_forms(x), x)


@functools.lru_cache(maxsize=4096)
def rational_forms(x: Expr) -> tuple[Expr, ...]:
    """Expanded, factored and nested."""
    return tuple(_forms(x))


def exponential_forms(x: Expr) -> tuple[Expr, ...]:
    """The same, where exponentials are related."""
    related = [y for y in nodes(x, stops=_is_variable) if y.op == "exp" or y.op in _IN_EXPONENTIALS]
    return rational_forms(_in_exponentials(x))[1:2] if len(related) > 1 else ()


def simplest(x: Expr) -> Expr:
    return shortest([x, *rational_forms(x)[::-1]])[0]
