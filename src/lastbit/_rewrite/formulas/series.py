"""Series, each behind a test that it is as good as the dtype there.

The coefficients come from interpolating true values very near the centre, so every function that
Arb has can be expanded, and so can a quotient that is 0 / 0 there.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import flint
from flint import arb

from lastbit._rewrite.formulas.algebra import PRODUCTS, Product, cancelled, product
from lastbit._rewrite.formulas.expressions import (
    APPROXIMATE,
    ONE,
    Expr,
    built,
    nodes,
    number,
    replaced,
)
from lastbit._rewrite.formulas.polynomials import rational_forms, simplest
from lastbit._rewrite.formulas.truth import ball, bits, exact_function

T = Expr("leaf", value="t")
_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15)  # in terms
_NODES, _STEP, _BITS = 36, Fraction(1, 2**48), 3000
_RADII = [m * Fraction(10) ** e for e in range(0, -41, -1) for m in (5, 2, 1)][1:]


class Expansion(NamedTuple):
    """`logarithm * log(t) + t**order * (c[0] + c[1] * t**stride + ...)`, for a small `t`.

    `radii` has the largest `t` for which so many coefficients are enough.
    """

    logarithm: Fraction
    order: Fraction
    stride: int
    coefficients: tuple[Fraction, ...]
    radii: dict[int, Fraction]
    has_both_sides: bool

    def polynomial(self, t: Expr, length: int) -> Expr:
        kept = self.coefficients[:length]
        return Expr("series", t**self.stride, value=kept) if length > 1 else number(kept[0])


def _fraction(x: arb) -> Fraction:
    mantissa, exponent = x.mid().man_exp()
    return int(mantissa) * Fraction(2) ** int(exponent)


def _short(x: Fraction, precision: int) -> Fraction:
    """A small fraction if `x` is one, and else as many decimals as the dtype needs."""
    simple = x.limit_denominator(10**7)
    if abs(simple - x) <= abs(x) / 10**28:
        return simple
    return Fraction(f"{float(x):.{min(math.ceil(precision * math.log10(2)) + 1, 17)}g}")


def _leading(f: Callable[[arb], arb]) -> tuple[Fraction, Fraction] | None:
    """The factor of `log(t)`, and the power of `t`, as `t` goes to 0."""
    near, nearer, nearest = (f(arb(2) ** -n) for n in (200, 201, 202))
    if (
        not all(x.is_finite() and x.rel_accuracy_bits() > 300 for x in (near, nearer, nearest))
        or not near * nearer > 0
    ):
        return None
    power, slope = (near / nearer).log() / arb(2).log(), (near - nearer) / arb(2).log()
    if (
        abs(power) < 32
        and abs((order := _fraction(power).limit_denominator(3)) - _fraction(power)) < 1e-15
    ):
        return Fraction(0), order
    if abs(near + nearest - 2 * nearer) < 1e-30 * abs(slope) and abs(slope) < 1e30:
        logarithm = _fraction(slope).limit_denominator(1000)
        rest = _leading(lambda t: f(t) - ball(logarithm) * t.log()) if logarithm else None
        return rest and (logarithm, rest[1])
    return None


@functools.lru_cache(maxsize=1024)
def expansion(x: Expr, precision: int) -> Expansion | None:
    """Of an expression in `T`, near 0. None if it has none, or is a short polynomial."""
    run = exact_function([x], [T])

    def f(t: arb) -> arb:
        return run(t)[0]

    with bits(_BITS):
        if not (leading := _leading(f)):
            return None
        logarithm, order = leading

        def smooth(t: arb) -> arb:
            power = t ** int(order) if order.denominator == 1 else t ** ball(order)
            return (f(t) - ball(logarithm) * t.log() if logarithm else f(t)) / power

        places = [ball(i * _STEP) for i in range(1, _NODES + 1)]
        found = flint.arb_poly.interpolate(places, list(map(smooth, places))).coeffs()[: _NODES - 5]
        if not found or not all(
            c.is_finite() and abs(c) < 1e300 and c.rad() < 1e-60 * abs(found[0]) for c in found
        ):
            return None
        exact = [_fraction(c) if abs(c) > 1e-50 * abs(found[0]) else Fraction(0) for c in found]
        if not 1e-300 < abs(exact[0]):
            return None
    stride = 1 if any(exact[1::2]) else 2
    coefficients = tuple(_short(c, precision) for c in exact[::stride])
    with bits(640):

        @functools.cache
        def truth(t: Fraction) -> arb:
            return smooth(ball(t))

        def holds(length: int, t: Fraction) -> bool:
            value = flint.arb_poly(list(map(ball, coefficients[:length])))(ball(t) ** stride)
            return bool(abs(value - truth(t)) < abs(value) * 2.0**-precision)

        radii: dict[int, Fraction] = {}
        has_both_sides = holds(len(coefficients), Fraction(-1, 10**6))
        sides = (1, -1) if has_both_sides else (1,)
        for length in _LENGTHS:
            fits = (
                r
                for r in _RADII
                if all(holds(length, s * r / k) for k in (1, 3, 100) for s in sides)
            )
            if coefficients[length - 1] and (radius := next(fits, 0)) > max(
                radii.values(), default=0
            ):
                radii[length] = Fraction(radius)
    return Expansion(logarithm, order, stride, coefficients, radii, has_both_sides)


def variables_of(x: Expr) -> list[Expr]:
    """The parts of `x` through which alone it depends on the inputs, innermost first."""
    if any(y.op in ("where", "max", "min") for y in nodes(x)):
        return []
    parts = (y for y in nodes(x)[:-1] if y.leaves == x.leaves)
    return [
        y
        for y in parts
        if all(z is T or z.op not in ("leaf", "named") for z in nodes(replaced(x, {y: T})))
    ]


def _power(t: Expr, order: Fraction) -> Expr:
    if order.denominator == 1:
        return t ** int(order) if order >= 0 else 1 / t ** -int(order)
    return built("sqrt" if order.denominator == 2 else "cbrt", t) ** order.numerator


def expansions(x: Expr, form: Expr, t: Expr, centre: float, precision: int) -> Iterator[Expr]:
    """`form`, which equals `x`, with a series in its place where `t` is near `centre`."""
    for sign in (1, -1):
        is_far = math.isinf(centre)
        shifted = sign / T if is_far else number(Fraction(centre)) + sign * T
        if not (found := expansion(replaced(x, {t: shifted}), precision)):
            continue
        offset = sign * t if is_far else simplest(sign * (t - Fraction(centre)))
        small = 1 / offset if is_far else offset
        for length, radius in found.radii.items():
            power = _power(offset, -found.order if is_far else found.order)
            rest = found.polynomial(small, length)
            series = (
                rest / power.args[1] if power.op == "div" and power.args[0] is ONE else power * rest
            )
            series = cancelled(series) if length == 1 else series
            series += found.logarithm * (-1 if is_far else 1) * built("log", offset)
            size = built("abs", offset) if found.has_both_sides else offset
            test = built("gt", size, 1 / radius) if is_far else built("lt", size, radius)
            if not (is_far or found.has_both_sides):
                test = built("and", built("gt", offset, 0), test)
            yield built("branch", test, series, form, value=APPROXIMATE)
        if found.has_both_sides:
            return


def _vanishing(whole: Product, precision: int) -> dict[Expr, tuple[Expr, Expansion]]:
    """The factors that are zero where their argument is, and those among the argument's own."""
    found: dict[Expr, tuple[Expr, Expansion]] = {}
    factors = list(whole.factors)
    for y in factors:
        if (
            (len(y.args) == 1 or y.op in ("add", "sub"))
            and y.op not in ("abs", "sqrt", "series")
            and (inner := variables_of(y))
        ):
            own = expansion(replaced(y, {inner[-1]: T}), precision)
            if own and own.order > 0 and own.has_both_sides and y not in found:
                found[y] = inner[-1], own
                factors += product(inner[-1]).factors
    return found


def separated(x: Expr) -> Iterator[Product]:
    """Products in which a sum depends on one function's argument alone, as in `u + expm1(-u)`.

    The argument is a product, and so can take the place of one of its inputs.
    """
    arguments = (y.args[0] for y in nodes(x) if len(y.args) == 1 and y.op not in PRODUCTS)
    for u in dict.fromkeys(u for u in arguments if len(u.leaves) > 1):
        whole = product(u)
        for leaf in [y for y, n in whole.factors.items() if y.op == "leaf" and n == 1][:2]:
            solved = product(T).times(whole.without(leaf), -1).expr()
            for form in rational_forms(replaced(x, {u: T, leaf: solved}))[1:2]:
                found = product(form)
                if any(y.leaves == {T} and y.op in ("add", "sub") for y in found.factors):
                    factors = {
                        replaced(y, {T: u}, is_tidy=False): n for y, n in found.factors.items()
                    }
                    yield Product(found.coefficient, factors)


def linearized(x: Expr, whole: Product, precision: int) -> Iterator[Expr]:
    """`x`, which equals a product of functions of small arguments, whose leading powers cancel."""
    every = _vanishing(whole, precision)
    choices = [[*every], *([y] for y in every if y in whole.factors and len(every) > 1)]
    for chosen, length in itertools.product(filter(None, choices), _LENGTHS[:7]):
        near, radii = whole, [every[y][1].radii.get(length, 0) for y in chosen]
        for y in chosen:
            t, own = every[y]
            series = product(_power(t, own.order) * own.polynomial(t, length))
            near = near.without(y).times(series, near.factors.get(y, 0))
        if all(radii):
            sizes = (built("abs", every[y][0]) for y in chosen)
            test = built("lt", functools.reduce(functools.partial(built, "max"), sizes), min(radii))
            yield built("branch", test, cancelled(near.expr()), x, value=APPROXIMATE)
