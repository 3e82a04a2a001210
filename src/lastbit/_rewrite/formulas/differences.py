"""Differences of nearly equal values, in forms that do not cancel.

`f(u) - f(v)` is written in terms of `u - v`, and that in turn, down to a difference that algebra
takes exactly. This is divided differencing (Kahan and Fateman, 1999; Reps and Rall, 2003).
"""

import functools
import itertools
from collections.abc import Iterator
from fractions import Fraction

from lastbit._rewrite.formulas.algebra import (
    PRODUCTS,
    Product,
    cancelled,
    collected,
    magnitude,
    product,
    shortest,
    terms,
    total,
)
from lastbit._rewrite.formulas.expressions import ONE, ZERO, Expr, built, formula, mapped, number
from lastbit._rewrite.formulas.identities import by_identities, polished
from lastbit._rewrite.formulas.polynomials import rational_forms, simplest

_DEEPEST, _WIDEST = 5, 4
# f(u) - f(v), where d is u - v, and m is their mean.
_OF_FUNCTIONS = {
    "sqrt": ["d / (sqrt(u) + sqrt(v))"],
    "cbrt": ["d / (cbrt(u) * (cbrt(u) + cbrt(v)) + cbrt(v) ** 2)"],
    "exp": ["exp(v) * expm1(d)", "-exp(u) * expm1(-d)", "2 * exp(m) * sinh(d / 2)"],
    "expm1": ["exp(v) * expm1(d)", "-exp(u) * expm1(-d)"],
    "exp2": ["exp2(v) * expm1(d * log(2))"],
    "log": ["log1p(d / v)", "log(u / v)", "-log1p(-d / u)"],
    "log2": ["log1p(d / v) / log(2)"],
    "log1p": ["log1p(d / (1 + v))"],
    "sin": ["2 * cos(m) * sin(d / 2)"],
    "cos": ["-2 * sin(m) * sin(d / 2)"],
    "tan": ["sin(d) / (cos(u) * cos(v))"],
    "sinh": ["2 * cosh(m) * sinh(d / 2)"],
    "cosh": ["2 * sinh(m) * sinh(d / 2)"],
    "tanh": ["sinh(d) / (cosh(u) * cosh(v))"],
    "atan": ["atan2(d, 1 + u * v)"],
    "asin": ["2 * atan2(d, sqrt((1 - u) * (1 + u)) + sqrt((1 - v) * (1 + v)))"],
    "acos": ["-2 * atan2(d, sqrt((1 - u) * (1 + u)) + sqrt((1 - v) * (1 + v)))"],
    "asinh": ["2 * atanh(d / (hypot(u, 1) + hypot(v, 1)))"],
    "atanh": ["atanh(d / (1 - u * v))"],
    "sigmoid": ["-sigmoid(u) * sigmoid(-v) * expm1(-d)", "sigmoid(-u) * sigmoid(v) * expm1(d)"],
    "softplus": ["log1p(sigmoid(v) * expm1(d))"],
    "erf": ["erfc(v) - erfc(u)", "erfc(-u) - erfc(-v)"],
    "erfc": ["erf(v) - erf(u)"],
    "ndtr": ["ndtr(-v) - ndtr(-u)"],
}
# The points at which a function has a round value.
_ROUND_VALUES = {(op, ONE): ZERO for op in ("exp", "exp2", "cos", "cosh")} | {
    ("sigmoid", number(Fraction(1, 2))): ZERO
}


def _tidied(x: Expr) -> Expr:
    """The arguments of functions, which a rule leaves as sums of products of numbers."""

    def tidy(y: Expr) -> Expr:
        is_function = y.args and y.op not in PRODUCTS | {"add", "sub"}
        return y.with_args(map(simplest, y.args)) if is_function else y

    found = mapped(x, tidy)
    return polished(shortest([cancelled(found), found])[0] if found.op in PRODUCTS else found)


def _of_a_function(a: Expr, b: Expr, depth: int) -> Iterator[Expr]:
    if a.op == "pow" and (b is ONE or (b.op == "pow" and a.args[1] is b.args[1])):
        u, v = a.args[0], b.args[0] if b.args else ONE
        for d in _best(u, v, depth):
            yield b * formula("expm1(p * log1p(d / v))", p=a.args[1], d=d, v=v)
    elif a.op == "pow" and b.op == "pow" and a.args[0] is b.args[0]:
        for d in _best(a.args[1], b.args[1], depth):
            yield b * formula("expm1(d * log(u))", d=d, u=a.args[0])
    elif a.op in ("sqrt", "hypot") and b.op != "sqrt":
        square = a.args[0] if a.op == "sqrt" else a.args[0] ** 2 + a.args[1] ** 2
        yield from (d / (a + b) for d in _best(square, b**2, depth))
    elif a.op in _OF_FUNCTIONS and (inverse := _argument_for(a.op, b)):
        u, v = a.args[0], inverse
        for d in _best(u, v, depth):
            mean = shortest([simplest((u + v) / 2), v + d / 2])[0]
            yield from (formula(text, u=u, v=v, d=d, m=mean) for text in _OF_FUNCTIONS[a.op])


def _argument_for(op: str, value: Expr) -> Expr | None:
    """That at which a function has this value."""
    if value.op == op:
        return value.args[0]
    return _ROUND_VALUES.get((op, value)) or {"cbrt": value**3, "log": built("exp", value)}.get(op)


def _of_products(a: Expr, b: Expr, depth: int) -> Iterator[Expr]:
    p, q = product(a), product(b)
    shared = {
        x: min(n, m, key=abs) for x, n in p.factors.items() if n * (m := q.factors.get(x, 0)) > 0
    }
    common = Product(p.coefficient if p.coefficient == q.coefficient else Fraction(1), shared)
    if shared or common.coefficient != 1:
        rest = (side.times(common, -1).expr() for side in (p, q))
        yield from (common.expr() * d for d in _best(next(rest), next(rest), depth))
        return
    (a1, a2), (b1, b2) = (_halves(side) for side in (p, q))
    if a2 is not ONE or b2 is not ONE:
        yield from (d / (a2 * b2) for d in _best(cancelled(a1 * b2), cancelled(b1 * a2), depth))
        return
    powers = {n for side in (p, q) for n in side.factors.values()}
    if len(powers) == 1 and (n := powers.pop()) > 1 and p.coefficient == q.coefficient:
        u, v = (Product(Fraction(1), dict.fromkeys(side.factors, 1)).expr() for side in (p, q))
        for d in _best(u, v, depth):
            if n <= 4:
                yield d * total(u**i * v ** (n - 1 - i) for i in range(n))
            yield v**n * formula("expm1(n * log1p(d / v))", n=number(n), d=d, v=v)
    if a.op == "mul":  # a1 a2 - b1 b2 = (a1 - b1) a2 + b1 (a2 - b2)
        others = b.args if b.op == "mul" else (b, ONE)
        for (a1, a2), (b1, b2) in itertools.product((a.args, a.args[::-1]), (others, others[::-1])):
            for d1, d2 in zip(_best(a1, b1, depth, 1), _best(a2, b2, depth, 1), strict=True):
                if d1 is not a1 - b1 or d2 is not a2 - b2:
                    yield d1 * a2 + b1 * d2


def _halves(of: Product) -> tuple[Expr, Expr]:
    above = Product(of.coefficient, {x: n for x, n in of.factors.items() if n > 0})
    return above.expr(), above.times(of, -1).expr()


def _peeled(items: list[Expr]) -> Iterator[list[Expr]]:
    """With a factor that is near 1 as 1 plus the rest, where an identity then joins two terms."""
    for i, j in itertools.permutations(range(len(items)), 2):
        whole = product(items[i])
        for y in (y for y, n in whole.factors.items() if n == 1 and (y.op, ONE) in _ROUND_VALUES):
            rest, others = (
                whole.without(y).expr(),
                [x for k, x in enumerate(items) if k not in (i, j)],
            )
            for joined in by_identities(pair := items[j] + rest):
                if joined.size < pair.size:
                    yield [joined, *others, rest * differences(y, ONE)[0]]


def _of_sums(a: Expr, b: Expr, depth: int) -> Iterator[Expr]:
    items = terms(collected(a - b))
    if len(items) < len(terms(a - b)):
        yield total(items)
    if 1 < len(constants := [x for x in items if not x.leaves]) < len(items):
        yield total([total(constants), *(x for x in items if x.leaves)])
    for own in [items, *_peeled(items[:5] if len(items) <= 5 else [])]:
        yield from _by_pairs(own, (a, b), depth)


def _by_pairs(items: list[Expr], known: tuple[Expr, Expr], depth: int) -> Iterator[Expr]:
    """Each pair of terms with opposite signs, taken first."""
    for i, j in itertools.permutations(range(min(len(items), 5)), 2):
        (first_sign, first), (second_sign, second) = magnitude(items[i]), magnitude(items[j])
        if first_sign > second_sign and (first, second) != known:
            rest = [x for k, x in enumerate(items) if k not in (i, j)]
            for d in differences(first, second, depth - 1)[:1]:
                yield total([d, *rest])


def _best(a: Expr, b: Expr, depth: int, count: int = 2) -> list[Expr]:
    """A short exact difference needs no rival."""
    found, plain = differences(a, b, depth - 1), polished(a - b)
    if found and found[0].size < plain.size:
        return [found[0]]
    return [*found, plain][:count]


@functools.lru_cache(maxsize=8192)
def differences(a: Expr, b: Expr, depth: int = _DEEPEST) -> tuple[Expr, ...]:
    """Other forms of `a - b`, the shortest first."""
    plain = a - b
    if plain.op not in ("add", "sub") or not plain.leaves or depth < 0:
        return ()
    found = [x for x in rational_forms(plain) if x.size < plain.size or len(terms(x)) == 1]
    if any(x.size < plain.size / 2 for x in found):
        return tuple(shortest(map(polished, found), 2))
    found += [*by_identities(plain), *(-x for x in by_identities(b - a))]
    found += [*_of_a_function(a, b, depth)]
    found += [-x for x in _of_a_function(b, a, depth)] if a.op != b.op else []
    if {a.op, b.op} & {"add", "sub"}:
        found += _of_sums(a, b, depth)
    elif {a.op, b.op} & PRODUCTS:
        found += _of_products(a, b, depth)
    return tuple(
        shortest(
            (x for x in map(_tidied, found) if x is not plain), _WIDEST + 2 * (depth == _DEEPEST)
        )
    )


def near_one(x: Expr) -> Iterator[Expr]:
    """A function that has a root or a branch point at 1, in terms of its argument less 1."""
    texts = {
        "log": "log1p(d)",
        "acos": "2 * asin(sqrt(-d / 2))",
        "asin": "atan2(u, sqrt(-d * (1 + u)))",
        "acosh": "2 * asinh(sqrt(d / 2))",
        "atanh": "log1p(-2 * u / d) / 2",
        "pow": "exp(p * log1p(d))",
        "power": "exp(p * log1p(d))",
    }
    if x.op in texts and (x.op != "power" or abs(x.value) > 4):
        u, exponent = x.args[0], number(x.value) if x.op == "power" else x.args[-1]
        yield from (
            _tidied(formula(texts[x.op], u=u, d=d, p=exponent)) for d in differences(u, ONE)
        )
