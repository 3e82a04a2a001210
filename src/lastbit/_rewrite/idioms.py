"""Array idioms: formulas around a sum or a product that lose their digits or leave the range.

Their results have operations that no formula has. The `value` of each is a `Reduction`, which
gives its axes. A "pick" has the leaf whose indexing it repeats.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from lastbit._rewrite.formulas import floats
from lastbit._rewrite.formulas.algebra import PRODUCTS, Product, product, terms, total
from lastbit._rewrite.formulas.expressions import (
    ONE,
    Expr,
    built,
    nodes,
    number,
    replaced,
)
from lastbit._rewrite.formulas.identities import polished
from lastbit._rewrite.formulas.polynomials import rational_forms, simplest
from lastbit._rewrite.formulas.ranges import logarithm
from lastbit._rewrite.reading import Reduction

ARRAY_FUNCTIONS = {
    **{name: f"jax.numpy.{name}" for name in ("sum", "mean", "prod", "var", "expand_dims")},
    **{name: f"jax.nn.{name}" for name in ("logsumexp", "logmeanexp", "softmax", "log_softmax")},
    "amax": "jax.numpy.max",
}
KEEP_THEIR_SHAPE = frozenset({"softmax", "log_softmax", "expand_dims"})
_ARITHMETIC = PRODUCTS - {"rsqrt"} | {"add", "sub"}
_COUNT, _COVARIANCE = Expr("leaf", value="count"), Expr("leaf", value="covariance")


def in_jax(x: Expr, operands: Sequence[Any]) -> Any:
    """As for a formula. A pick is left out, so the result has the elements that it picks from."""
    if x.op == "pick":
        return operands[0]
    if x.op not in ARRAY_FUNCTIONS:
        return floats.in_jax(x, operands)
    function = getattr(jax.nn if ".nn." in ARRAY_FUNCTIONS[x.op] else jnp, x.op)
    options = {"b": operands[1]} if operands[1:] else {}
    options |= {} if x.op in KEEP_THEIR_SHAPE else {"keepdims": x.value.keepdims}
    return function(operands[0], axis=x.value.axes, **options)


def _alike(a: Reduction, b: Reduction) -> bool:
    return a[2:] == b[2:]


class Idioms:
    def __init__(
        self, reductions: Mapping[Expr, Reduction], largest: float, has_signs: bool
    ) -> None:
        """`largest` is the dtype's largest value. If it `has_signs`, factors may be negative."""
        self._reductions, self._largest, self._has_signs = reductions, largest, has_signs

    def _reduction(self, x: Expr, *ops: str) -> Reduction | None:
        found = self._reductions.get(x)
        return found if found and found.op in ops else None

    def forms(self, x: Expr) -> Iterator[Expr]:
        """Other forms of `x` itself, and not of its operands."""
        if not any(leaf in self._reductions for leaf in x.leaves):
            return
        if x.op == "log" and (form := self._logarithm(x.args[0])):
            yield form
        if x.op in ("div", "mul"):
            yield from self._softmax(x)
        if x.op in ("sqrt", "rsqrt"):
            yield from (form if x.op == "sqrt" else 1 / form for form in self._norm(x.args[0]))
        if x.op == "pow" and (whole := self._reduction(x.args[0], "prod")):
            yield built("exp", x.args[1] * self._sum_of_logarithms(whole))
        if x.op in ("add", "sub"):
            yield from self._log_softmax(x)
            yield from self._covariance(x)
            yield from self._one_sum(x)

    def _unshifted(self, x: Expr, over: Reduction) -> Expr:
        """Without the maximum that a careful softmax subtracts."""
        shift = x.args[1] if x.op == "sub" else x
        largest = self._reduction(shift.args[0] if shift.op == "stop_gradient" else shift, "amax")
        return x.args[0] if x.op == "sub" and largest and _alike(largest, over) else x

    def _exponent(self, x: Expr) -> tuple[Expr, Reduction] | None:
        """If `x` is the sum of some exponentials, and broadcasts against them."""
        found = self._reduction(x, "sum")
        is_plain = found and found.operand.op == "exp" and found.broadcasts_back
        return (found.operand.args[0], found) if found and is_plain else None

    def _ratios(self, whole: Product) -> Iterator[tuple[Expr, Reduction, Product]]:
        """The logits of each softmax among the factors, with the other factors."""
        for factor, n in whole.factors.items():
            if (
                n == -1
                and (found := self._exponent(factor))
                and whole.factors.get(found[1].operand) == 1
            ):
                yield self._unshifted(*found), found[1], whole.without(factor, found[1].operand)

    def _softmax(self, x: Expr) -> Iterator[Expr]:
        for logits, over, rest in self._ratios(product(x)):
            yield rest.expr() * Expr("softmax", logits, value=over)
        yield from self._shifted(product(x))

    def _shifted(self, whole: Product) -> Iterator[Expr]:
        """A softmax with weights or a mask, in which each exponential is divided by the largest."""
        for leaf in (y for y, n in whole.factors.items() if n == -1):
            over = self._reduction(leaf, "sum", "mean")
            own = product(over.operand).factors if over and over.broadcasts_back else {}
            for y in (
                y for y, n in own.items() if y.op == "exp" and n == whole.factors.get(y) == 1
            ):
                assert over
                shift = built("stop_gradient", Expr("amax", y.args[0], value=over))
                smaller = {y: built("exp", y.args[0] - shift)}
                total_of = Expr(over.op, replaced(over.operand, smaller), value=over)
                yield replaced(whole.expr(), smaller | {leaf: total_of})

    def _log_softmax(self, x: Expr) -> Iterator[Expr]:
        for term in terms(x):
            found = self._exponent((-term).args[0]) if (-term).op == "log" else None
            if found and set(own := terms(found[0])) <= set(terms(x)):
                rest = (other for other in terms(x) if other is not term and other not in own)
                yield total([Expr("log_softmax", self._unshifted(*found), value=found[1]), *rest])

    def _sum_of_logarithms(self, whole: Reduction) -> Expr:
        operand = whole.operand
        if any(y.op == "exp" for y in product(operand).factors):
            return Expr("sum", logarithm(operand, self._has_signs), value=whole)
        size = built("abs", operand) if self._has_signs else operand
        return Expr("sum", polished(built("log", size)), value=whole)

    def _logarithm(self, x: Expr) -> Expr | None:
        whole = product(x)
        for logits, over, rest in self._ratios(whole):
            return Expr("log_softmax", logits, value=over) + built("log", rest.expr())
        for factor, n in whole.factors.items():
            found, form = self._reduction(factor, "sum", "mean", "prod", "pick"), None
            if found and found.op == "pick":
                inner = self._logarithm(found.operand)
                form = inner and Expr("pick", inner, value=factor)
            elif found and found.op == "prod":
                form = self._sum_of_logarithms(found)
            elif found:
                form = self._logsumexp(found)
            if form:
                others = whole.without(factor).expr()
                return n * form + (self._logarithm(others) or built("log", others))
        return None

    def _logsumexp(self, over: Reduction) -> Expr | None:
        whole = product(over.operand).merged()
        exponentials = [y for y, n in whole.factors.items() if y.op == "exp" and n == 1]
        if not exponentials:
            return None
        weights, exponent = whole.without(*exponentials).expr(), exponentials[0].args[0]
        name = "logsumexp" if over.op == "sum" else "logmeanexp"
        if not weights.leaves:
            return Expr(name, exponent, value=over) + built("log", weights)
        return Expr(name, exponent, weights, value=over) if over.op == "sum" else None

    def _norm(self, radicand: Expr) -> Iterator[Expr]:
        """The scale is kept away from the ends of the range, where its reciprocal would not fit."""
        for leaf in sorted(radicand.leaves, key=lambda x: str(x.value)):
            over = self._reduction(leaf, "sum", "mean")
            own = [term for term in terms(radicand) if product(term).factors.get(leaf) == 1]
            others = [term for term in terms(radicand) if term not in own]
            if not over or len(own) != 1 or [*product(over.operand).factors.values()] != [2]:
                continue
            (x,), limit = (
                product(over.operand).factors,
                Fraction(10) ** int(0.8 * math.log10(self._largest)),
            )
            size = built("stop_gradient", Expr("amax", built("abs", x), value=over))
            scale = built("min", built("max", size, ONE if others else 1 / limit), limit)
            spread = scale if over.broadcasts_back else Expr("expand_dims", scale, value=over)
            squares = Expr(
                over.op, product(over.operand).coefficient * (x / spread) ** 2, value=over
            )
            scaled = [replaced(own[0], {leaf: squares}), *(term / scale**2 for term in others)]
            yield scale * built("sqrt", total(scaled))

    def _sums_in(self, x: Expr) -> dict[Expr, Reduction]:
        edge = nodes(x, stops=lambda y: y.op not in _ARITHMETIC)
        return {y: found for y in edge if (found := self._reduction(y, "sum", "mean"))}

    def _covariance(self, x: Expr) -> Iterator[Expr]:
        """With mean(u v) as a covariance plus mean(u) mean(v), the means may cancel on paper."""
        sums = self._sums_in(x)
        for leaf, over in sums.items():
            whole = product(over.operand)
            pair = [y for y, n in whole.factors.items() for _ in range(n)]
            if len(pair) != 2 or whole.coefficient != 1 or min(whole.factors.values()) < 0:
                continue
            means = {u: Expr("leaf", value=("mean", i)) for i, u in enumerate(dict.fromkeys(pair))}
            values = {leaf: _COVARIANCE + means[pair[0]] * means[pair[1]]}
            values |= {
                y: means[r.operand]
                for y, r in sums.items()
                if r.operand in means and _alike(r, over)
            }
            values = {
                y: value * _COUNT if sums[y].op == "sum" else value for y, value in values.items()
            }
            counts = [
                y
                for y in nodes(x)
                if y.op in ("named", "number") and floats.constant(y) == over.terms
            ]
            for named in ([], counts):
                form = simplest(replaced(x, values | dict.fromkeys(named, _COUNT)))
                is_alone = _COVARIANCE in form.leaves and len(terms(form)) == 1
                if is_alone and not form.leaves & set(means.values()):
                    yield from self._centred(form, pair, over, named)
                    break

    def _centred(
        self, form: Expr, pair: list[Expr], over: Reduction, counts: list[Expr]
    ) -> Iterator[Expr]:
        inner = over._replace(op="centre", keepdims=len(over.axes) < len(over.shape))
        first, second = (u - Expr("mean", u, value=inner) for u in pair)
        spread, whole = first**2 if first is second else first * second, product(form)
        if whole.factors.get(_COUNT, 0) > 0 and whole.factors.get(_COVARIANCE) == 1:
            form = whole.times(product(_COUNT), -1).expr()
            covariance = Expr("sum", spread, value=over)
        else:
            covariance = (
                Expr("var", pair[0], value=over)
                if first is second
                else Expr("mean", spread, value=over)
            )
        if counts or _COUNT not in form.leaves:
            yield replaced(form, {_COVARIANCE: covariance, _COUNT: [*counts, ONE][0]})

    def _one_sum(self, x: Expr) -> Iterator[Expr]:
        """Sums that cancel each other become the sum of their terms' differences."""
        parts = [(product(term), term) for term in terms(x)]
        sums = [
            (p, found)
            for p, _ in parts
            if [*p.factors.values()] == [1]
            and (found := self._reduction([*p.factors][0], "sum", "mean"))
        ]
        if len(sums) == len(parts) > 1 and all(
            r.op == sums[0][1].op and _alike(r, sums[0][1]) for _, r in sums
        ):
            inside = total(number(p.coefficient) * found.operand for p, found in sums)
            forms = [*rational_forms(inside)[1:2], inside]
            yield from (Expr(sums[0][1].op, form, value=sums[0][1]) for form in forms)
