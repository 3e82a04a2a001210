"""Sums as lists of terms, and products as lists of factors."""

import functools
import operator
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from lastbit._rewrite.formulas.expressions import ZERO, Expr, built, negated, number

PRODUCTS = frozenset({"mul", "div", "neg", "power", "rsqrt"})
_SHORT = 1000  # the denominators that are written out
_RATIOS = {"sin": ("cos", "tan"), "sinh": ("cosh", "tanh")}


def terms(x: Expr) -> list[Expr]:
    """Each with its sign."""
    if x.op == "neg":
        return [-term for term in terms(x.args[0])]
    if x.op in ("add", "sub"):
        return terms(x.args[0]) + [term if x.op == "add" else -term for term in terms(x.args[1])]
    return [x]


def total(items: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, items, ZERO)


class Product(NamedTuple):
    coefficient: Fraction
    factors: Mapping[Expr, int]  # with their exponents

    def times(self, other: "Product", exponent: int = 1) -> "Product":
        factors, coefficient = dict(self.factors), self.coefficient * other.coefficient**exponent
        for x, n in other.factors.items():
            if x.op == "sub" and (turned := -x) in factors:
                x, coefficient = turned, coefficient * (-1) ** abs(n * exponent)
            factors[x] = factors.get(x, 0) + n * exponent
        return Product(coefficient, {x: n for x, n in factors.items() if n})

    def without(self, *gone: Expr) -> "Product":
        return Product(self.coefficient, {x: n for x, n in self.factors.items() if x not in gone})

    def merged(self) -> "Product":
        """With one exponential, and with tangents for their ratios."""
        factors = dict(self.factors)
        if len(exponentials := [x for x in factors if x.op == "exp"]) > 1 or any(
            abs(factors[x]) > 1 for x in exponentials
        ):
            exponent = collected(total(factors.pop(x) * x.args[0] for x in exponentials))
            factors |= {built("exp", exponent): 1} if exponent is not ZERO else {}
        for x in [x for x in factors if x.op in _RATIOS]:
            below, ratio = (Expr(op, *x.args) for op in _RATIOS[x.op])
            if factors.get(below) == -factors[x] and ratio not in factors:
                factors[ratio], _ = factors.pop(x), factors.pop(below)
        return Product(self.coefficient, factors)

    def expr(self) -> Expr:
        """The constants come first, so that Python multiplies them before any array is touched."""
        coefficient, sides = self.coefficient, []
        for sign in (1, -1):
            sides.append(
                [x ** (sign * n) for x, n in self.factors.items() if sign * n > 0 and x.leaves]
            )
        constants = [(x, n) for x, n in self.factors.items() if not x.leaves]
        is_divisor = coefficient.denominator <= _SHORT and abs(coefficient.numerator) == 1
        first = number(coefficient.numerator if is_divisor else coefficient)
        for x, n in sorted(constants, key=lambda item: -item[1]):
            first = first * x**n if n > 0 else first / x**-n
        last = number(coefficient.denominator if is_divisor else 1)
        above, below = (
            functools.reduce(operator.mul, xs, start)
            for xs, start in zip(sides, (first, last), strict=True)
        )
        return above / below


UNIT = Product(Fraction(1), {})


def product(x: Expr) -> Product:
    if x.op == "number" and x.value:
        return Product(x.value, {})
    if x.op == "neg":
        return Product(Fraction(-1), {}).times(product(x.args[0]))
    if x.op in ("mul", "div"):
        return product(x.args[0]).times(product(x.args[1]), 1 if x.op == "mul" else -1)
    if x.op == "power" and abs(x.value) <= 64:
        return UNIT.times(product(x.args[0]), x.value)
    return Product(Fraction(1), {Expr("sqrt", *x.args): -1} if x.op == "rsqrt" else {x: 1})


def cancelled(x: Expr) -> Expr:
    """A product, with each factor once."""
    once = product(x).merged().expr()
    return product(once).expr()  # the square of a root may have brought factors of its own


def collected(x: Expr) -> Expr:
    """A sum, with like terms added."""
    sums: dict[frozenset[tuple[Expr, int]], Product] = {}
    for term in map(product, terms(x)):
        known = sums.get(key := frozenset(term.factors.items()))
        sums[key] = Product(term.coefficient + (known.coefficient if known else 0), term.factors)
    return total(term.expr() for term in sums.values() if term.coefficient)


def magnitude(x: Expr) -> tuple[int, Expr]:
    """A term's written sign, and the term without it."""
    return (-1, plain) if (plain := negated(x)) else (1, x)


def shortest(candidates: Iterable[Expr], count: int = 1) -> list[Expr]:
    return sorted(dict.fromkeys(candidates), key=lambda x: x.size)[:count]
