"""True values and derivatives, from Arb's ball arithmetic at as many bits as each point needs."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import flint
import numpy as np
from flint import arb

from lastbit._rewrite.formulas.expressions import (
    CHOICES,
    ONE,
    ZERO,
    Expr,
    built,
    formula,
    nodes,
    number,
)
from lastbit._rewrite.formulas.operations import OPERATIONS

_PRECISIONS = (160, 640, 2560, 7680)  # x - sin(x) at 1e-300 needs 2,000 bits, and its slope more
_ENOUGH = 60  # bits
_NEGLIGIBLE = arb(2) ** -1200  # in any dtype
_OFFSET = arb(2) ** -1300  # from a point at which a formula is 0 / 0
_STEP = 2.0**-36
_lock = threading.RLock()


@contextlib.contextmanager
def bits(precision: int) -> Iterator[None]:
    """Arb's precision is one setting for the whole process."""
    with _lock, flint.ctx.workprec(precision):
        yield


def ball(value: Fraction) -> arb:
    return arb(flint.fmpq(value.numerator, value.denominator))


def _chosen(test: arb, yes: arb, no: arb) -> arb:
    return test if test.is_nan() else no if test.is_zero() else yes


def _step(x: Expr) -> Callable[..., arb]:
    if x.op == "number":
        return functools.partial(arb, flint.fmpq(x.value.numerator, x.value.denominator))
    own: dict[str, Callable[..., Any]] = {
        "named": lambda: arb(x.value[1]),
        "pi": arb.pi,
        "power": lambda a: a**x.value,
        "series": lambda a: flint.arb_poly(list(map(ball, x.value)))(a),
        **dict.fromkeys(CHOICES, _chosen),
    }
    return own.get(x.op) or OPERATIONS[x.op].exact


def exact_function(roots: Sequence[Expr], leaves: Sequence[Expr]) -> Callable[..., list[arb]]:
    """From a ball for each leaf, one for each root, at the current precision."""
    order = [*leaves, *(x for x in nodes(*roots) if x.op != "leaf")]
    slots = {x: i for i, x in enumerate(order)}
    steps = [(_step(x), [slots[y] for y in x.args]) for x in order[len(leaves) :]]
    results = [slots[root] for root in roots]

    def run(*given: arb) -> list[arb]:
        values = list(given)
        for step, operands in steps:
            values.append(step(*[values[i] for i in operands]))
        return [values[i] for i in results]

    return run


@functools.lru_cache(maxsize=4096)
def constant(x: Expr) -> float:
    """The value of an expression that has no leaves."""
    with bits(256):
        return float(exact_function([x], [])()[0])


def derivative(root: Expr, leaf: Expr) -> Expr:
    slopes: dict[Expr, Expr] = {leaf: ONE}
    for x in nodes(root):
        given = [slopes.get(y, ZERO) for y in x.args]
        if x.op in CHOICES:
            slopes[x] = built(x.op, x.args[0], *given[1:])
        elif x.op == "power":
            slopes[x] = x.value * x.args[0] ** (x.value - 1) * given[0]
        elif x.op in OPERATIONS:
            names = dict(zip("ab", x.args, strict=False), y=x)
            pairs = zip(OPERATIONS[x.op].slopes, given, strict=False)
            slopes[x] = sum(
                (formula(text, **names) * d for text, d in pairs if d is not ZERO), number(0)
            )
    return slopes.get(root, ZERO)


class Truth(NamedTuple):
    """Rounded to float64, and NaN where they do not exist. `slopes` has a row for each leaf, and
    `drifts` says how far each slope moves for a relative change of 1 in the inputs.

    At a point that `is_a_limit`, the formula is 0 / 0 or the like, and these are its limits.
    """

    values: np.ndarray
    slopes: np.ndarray
    drifts: np.ndarray
    is_a_limit: np.ndarray


def _is_known(x: arb) -> bool:
    return x.is_finite() and (x.rel_accuracy_bits() >= _ENOUGH or abs(x) < _NEGLIGIBLE)


def _settled(run: Callable[..., list[arb]], point: Sequence[float], offset: Any = 0) -> list[float]:
    for precision in _PRECISIONS[2 * bool(offset) :]:
        flint.ctx.prec = precision
        found = run(*(arb(x) + offset * (i + 1) for i, x in enumerate(point)))
        if all(map(_is_known, found)):
            break
    return [float(x) if _is_known(x) else math.nan for x in found]


def _limits(run: Callable[..., list[arb]], point: Sequence[float]) -> list[float]:
    """From the sides on which the formula is defined, if they agree. A limit does not drift."""
    sides = np.array([_settled(run, point, share * _OFFSET) for share in (1, 16, -1)])
    sides = sides if not np.isnan(sides[2, 0]) else sides[:2]
    with np.errstate(invalid="ignore"):
        agrees = (np.abs(sides - sides[0]) <= 1e-15 * np.abs(sides[0])).all(0)
    return np.where(agrees, sides[0], math.nan).tolist()  # type: ignore[no-any-return]


def _is_special(point: Sequence[float]) -> bool:
    """A singularity is hit exactly only at a round number, or where two inputs are equal."""
    return len(set(point)) < len(point) or any(abs(x) < 64 and 64 * x % 1 == 0 for x in point)


def truth_of(root: Expr, leaves: Sequence[Expr], points: np.ndarray) -> Truth:
    """`points` has a row of float64 for each leaf."""
    run = exact_function([root, *(derivative(root, leaf) for leaf in leaves)], leaves)
    rows, limits = [], []
    with bits(_PRECISIONS[0]):
        for point in points.T.tolist():
            found = _settled(run, point)
            limits.append(math.isnan(found[0]) and _is_special(point))
            rows.append(_limits(run, point) if limits[-1] else found)
        with np.errstate(all="ignore"):
            steps = _STEP * (-0.7) ** np.arange(len(leaves))
            moved = [_settled(run, point) for point in (points.T * (1 - steps)).tolist()]
            table, other = (np.array(x).reshape(-1, 1 + len(leaves)).T for x in (rows, moved))
            drifts = np.nan_to_num(np.abs(other[1:] - table[1:]) / _STEP)
    return Truth(table[0], table[1:], drifts, np.array(limits, bool))
