"""The forms that are one step from a formula."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from lastbit._formats import FLOAT64, precision
from lastbit._rewrite.formulas import ranges, series
from lastbit._rewrite.formulas.algebra import (
    PRODUCTS,
    cancelled,
    collected,
    magnitude,
    product,
    terms,
    total,
)
from lastbit._rewrite.formulas.differences import differences, near_one
from lastbit._rewrite.formulas.expressions import Expr, mapped, nodes, replaced
from lastbit._rewrite.formulas.floats import Floats
from lastbit._rewrite.formulas.identities import by_identities, polished
from lastbit._rewrite.formulas.operations import TESTS
from lastbit._rewrite.formulas.polynomials import exponential_forms, rational_forms

_MOST_PLACES, _MOST_TERMS = 32, 6
_SUMS = frozenset({"add", "sub"})
_CENTRES = (0.0, math.inf, 1.0, -1.0, 0.5, 2.0)


def _of_a_sum(x: Expr) -> Iterator[Expr]:
    """Each pair of terms is taken first. Two with one sign cancel where one of them is negative."""
    yield collected(x)
    yield from differences(x.args[0], x.args[1] if x.op == "sub" else -x.args[1])
    items = terms(x)[:_MOST_TERMS] if len(terms(x)) <= _MOST_TERMS else []
    for i, j in itertools.combinations(range(len(items)), 2):
        rest = [item for k, item in enumerate(items) if k not in (i, j)]
        (first_sign, first), (second_sign, second) = magnitude(items[i]), magnitude(items[j])
        if first_sign != second_sign:
            pairs = [first_sign * d for d in differences(first, second)]
        else:
            others = (*differences(first, -second), *differences(second, -first))
            pairs = [first_sign * d for d in (*others, *by_identities(first + second))]
        yield from (total([pair, *rest]) for pair in [items[i] + items[j], *pairs])


def _forms(x: Expr, least: Fraction) -> Iterator[Expr]:
    yield from by_identities(x)
    yield from near_one(x)
    if x.op == "branch":
        yield from x.args[2 if x.value else 1 :]
    if x.op in _SUMS | PRODUCTS:
        yield from rational_forms(x)
        yield from exponential_forms(x)
    if x.op in _SUMS:
        yield from _of_a_sum(x)
        yield from (
            root**2 for root in itertools.islice(ranges.roots(x, least), 1) if root.op == "hypot"
        )
    if x.op in PRODUCTS:
        yield from ranges.arrangements(x)
        yield from ranges.rescalings(x)
    if x.op in ("sqrt", "rsqrt"):
        yield from (root if x.op == "sqrt" else 1 / root for root in ranges.roots(x.args[0], least))
    if x.op in ("log", "log1p"):
        whole = x.args[0] if x.op == "log" else 1 + x.args[0]
        forms = [
            whole,
            *(differences(*whole.args) if whole.op == "sub" else ()),
            *rational_forms(whole)[1:2],
        ]
        yield from (
            ranges.logarithm(form, has_signs) for form in forms for has_signs in (False, True)
        )


def _without_branches(x: Expr) -> Expr:
    return mapped(x, lambda y: y.args[2] if y.op == "branch" else y)


def _absorbed(root: Expr, known: set[Expr]) -> Expr:
    """With what cancels taken out of the products and arguments that are not `known`."""

    def tidy(x: Expr) -> Expr:
        if x in known or x.op not in PRODUCTS | _SUMS:
            return x
        shorter = cancelled(x) if x.op in PRODUCTS else collected(x)
        return shorter if shorter.size < x.size else x

    return polished(mapped(root, tidy))


class Moves:
    def __init__(self, floats: Floats) -> None:
        self._bits, self._least = (
            precision(floats.dtype),
            Fraction(f"{10 * float(jnp.finfo(floats.dtype).tiny):.0e}"),
        )
        self._forms: dict[Expr, list[Expr]] = {}

    def _places(self, root: Expr, floats: Floats, is_bad: np.ndarray) -> list[Expr]:
        """Of a long formula, the parts that cancel or leave the range, and their readers."""
        every = [
            x
            for x in nodes(root, stops=lambda x: x.op in TESTS or x.op == "stop_gradient")
            if x.args and x.leaves and x.op not in TESTS
        ]
        if len(every) <= _MOST_PLACES:
            return every
        blame: dict[Expr, float] = {}
        for x in every:
            made, *given = (np.abs(floats.value(y)[is_bad].astype(FLOAT64)) for y in (x, *x.args))
            is_sound = np.all([np.isfinite(y) & (y > 0) for y in given], axis=0)
            shrinks = 8 * made < given[0] if x.op in _SUMS | {"log", "acos"} else made == 0
            own = float((is_sound & (shrinks | ~np.isfinite(made))).sum())
            blame[x] = max(own, *(blame.get(y, 0) / 2 for y in x.args))
        return sorted(every, key=lambda x: -blame[x])[:_MOST_PLACES]

    def _series(self, x: Expr, floats: Floats, is_bad: np.ndarray) -> Iterator[Expr]:
        exact = _without_branches(x)
        if len(x.leaves) > 1 and x.op in _SUMS | PRODUCTS:
            for whole in [*[product(x)] * (x.op in PRODUCTS), *series.separated(exact)]:
                yield from series.linearized(x, whole, self._bits)
        if x.op not in _SUMS | {"div", "mul", "log", "branch"} or exact.size < 2:
            return
        variables = series.variables_of(exact)
        for t in dict.fromkeys(variables[:1] + variables[-1:]):
            values = floats.value(t)[is_bad].astype(FLOAT64)
            for centre in _CENTRES:
                distances = np.abs(1 / values if centre == math.inf else values - centre)
                if (distances < (0.5 if centre in _CENTRES[:2] else 0.01)).any():
                    yield from series.expansions(exact, x, t, centre, self._bits)

    def of(self, root: Expr, floats: Floats, is_bad: np.ndarray) -> Iterator[Expr]:
        known = set(nodes(root))
        yield polished(root)
        for x in self._places(root, floats, is_bad):
            if x not in self._forms:
                forms = [*_forms(x, self._least)]
                self._forms[x] = [
                    y
                    for y in dict.fromkeys([*forms, *map(polished, forms)])
                    if y is not x and y.size <= 3 * x.size + 16
                ]
            for form in self._forms[x]:
                yield (whole := replaced(root, {x: form}))
                yield _absorbed(whole, known)
            yield from (replaced(root, {x: form}) for form in self._series(x, floats, is_bad))
