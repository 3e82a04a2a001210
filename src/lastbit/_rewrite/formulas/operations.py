"""The operations of a formula: how each is written, computed exactly, and differentiated."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.scipy.special
from flint import arb


class Operation(NamedTuple):
    """
    Attributes:
        path: that of JAX's function, or empty for an operator.
        exact: the same on Arb's balls.
        slopes: the partial derivatives, in the operands `a` and `b` and the result `y`.
        cost: its rough time on a CPU, in multiplications.
    """

    path: str
    exact: Callable[..., Any]
    slopes: tuple[str, ...]
    cost: float

    @property
    def function(self) -> Callable[..., Any]:
        found: Any = functools.reduce(getattr, self.path.split(".")[1:], jax)
        return found  # type: ignore[no-any-return]


def _sigmoid(a: arb) -> arb:
    return 1 / (1 + (-a).exp()) if a > 0 else a.exp() / (1 + a.exp())


def _logaddexp(a: arb, b: arb) -> arb:
    return a.max(b) + (-abs(a - b)).exp().log1p()


def _ndtr(a: arb) -> arb:
    return (-a / arb(2).sqrt()).erfc() / 2


def _lgamma(a: arb) -> arb:
    return a.lgamma() if a > 0 else abs(a.gamma()).log()


def _power(a: arb, b: arb) -> arb:
    if b.is_integer() and abs(b) < 2**20:
        return a ** round(float(b))
    return a if a.is_zero() and b > 0 else a**b


def _test(holds: Callable[[Any, Any], bool], fails: Callable[[Any, Any], bool]) -> Operation:
    """1 or 0, or NaN while the balls overlap."""
    return Operation("", lambda a, b: arb(1 if holds(a, b) else 0 if fails(a, b) else "nan"), (), 1)


def _numpy(name: str, exact: Callable[..., Any], cost: float, *slopes: str) -> Operation:
    return Operation(f"jax.numpy.{name}", exact, slopes, cost)


def _special(name: str, exact: Callable[..., Any], cost: float, *slopes: str) -> Operation:
    return Operation(f"jax.scipy.special.{name}", exact, slopes, cost)


_DENSITY = "exp(-a * a / 2) / sqrt(2 * pi)"
OPERATIONS = {
    "add": Operation("", operator.add, ("1", "1"), 1),
    "sub": Operation("", operator.sub, ("1", "-1"), 1),
    "mul": Operation("", operator.mul, ("b", "a"), 1),
    "div": Operation("", operator.truediv, ("1 / b", "-y / b"), 3),
    "neg": Operation("", operator.neg, ("-1",), 0.5),
    "pow": Operation("", _power, ("b * pow(a, b - 1)", "y * log(a)"), 30),
    "lt": _test(operator.lt, operator.ge),
    "le": _test(operator.le, operator.gt),
    "gt": _test(operator.gt, operator.le),
    "ge": _test(operator.ge, operator.lt),
    "eq": _test(operator.eq, operator.ne),
    "ne": _test(operator.ne, operator.eq),
    "and": Operation("", arb.min, (), 1),
    "or": Operation("", arb.max, (), 1),
    "not": Operation("", lambda a: 1 - a, (), 1),
    "stop_gradient": Operation("jax.lax.stop_gradient", operator.pos, ("0",), 0),
    "abs": _numpy("abs", abs, 1, "sign(a)"),
    "sign": _numpy("sign", arb.sgn, 2, "0"),
    "max": _numpy("maximum", arb.max, 1, "(1 + sign(a - b)) / 2", "(1 + sign(b - a)) / 2"),
    "min": _numpy("minimum", arb.min, 1, "(1 + sign(b - a)) / 2", "(1 + sign(a - b)) / 2"),
    "sqrt": _numpy("sqrt", arb.sqrt, 4, "1 / (2 * y)"),
    "rsqrt": Operation("jax.lax.rsqrt", arb.rsqrt, ("-y / (2 * a)",), 6),
    "cbrt": _numpy(
        "cbrt", lambda a: a if a.is_zero() else a.sgn() * abs(a).root(3), 30, "y / (3 * a)"
    ),
    "hypot": _numpy("hypot", lambda a, b: (a * a + b * b).sqrt(), 12, "a / y", "b / y"),
    "exp": _numpy("exp", arb.exp, 8, "y"),
    "exp2": _numpy("exp2", lambda a: arb(2) ** a, 10, "y * log(2)"),
    "expm1": _numpy("expm1", arb.expm1, 14, "exp(a)"),
    "log": _numpy("log", arb.log, 12, "1 / a"),
    "log2": _numpy("log2", lambda a: a.log_base(2), 12, "1 / (a * log(2))"),
    "log1p": _numpy("log1p", arb.log1p, 18, "1 / (1 + a)"),
    "logaddexp": _numpy("logaddexp", _logaddexp, 30, "sigmoid(a - b)", "sigmoid(b - a)"),
    "sin": _numpy("sin", arb.sin, 25, "cos(a)"),
    "cos": _numpy("cos", arb.cos, 25, "-sin(a)"),
    "tan": _numpy("tan", arb.tan, 30, "1 + y * y"),
    "asin": _numpy("arcsin", arb.asin, 30, "1 / sqrt(1 - a * a)"),
    "acos": _numpy("arccos", arb.acos, 30, "-1 / sqrt(1 - a * a)"),
    "atan": _numpy("arctan", arb.atan, 25, "1 / (1 + a * a)"),
    "atan2": _numpy("arctan2", arb.atan2, 30, "b / (a * a + b * b)", "-a / (a * a + b * b)"),
    "sinh": _numpy("sinh", arb.sinh, 25, "cosh(a)"),
    "cosh": _numpy("cosh", arb.cosh, 18, "sinh(a)"),
    "tanh": _numpy("tanh", arb.tanh, 10, "4 * sigmoid(2 * a) * sigmoid(-2 * a)"),
    "asinh": _numpy("arcsinh", arb.asinh, 40, "1 / sqrt(a * a + 1)"),
    "acosh": _numpy("arccosh", arb.acosh, 40, "1 / sqrt(a * a - 1)"),
    "atanh": _numpy("arctanh", arb.atanh, 36, "1 / (1 - a * a)"),
    "sigmoid": Operation("jax.nn.sigmoid", _sigmoid, ("y * sigmoid(-a)",), 12),
    "softplus": Operation("jax.nn.softplus", lambda a: _logaddexp(a, arb(0)), ("sigmoid(a)",), 28),
    "log_sigmoid": Operation(
        "jax.nn.log_sigmoid", lambda a: -_logaddexp(-a, arb(0)), ("sigmoid(-a)",), 28
    ),
    "erf": _special("erf", arb.erf, 15, "2 * exp(-a * a) / sqrt(pi)"),
    "erfc": _special("erfc", arb.erfc, 30, "-2 * exp(-a * a) / sqrt(pi)"),
    "ndtr": _special("ndtr", _ndtr, 45, _DENSITY),
    "log_ndtr": _special(
        "log_ndtr",
        lambda a: (-_ndtr(-a)).log1p() if a > 0 else _ndtr(a).log(),
        90,
        f"{_DENSITY} / ndtr(a)",
    ),
    "xlogy": _special(
        "xlogy", lambda a, b: a if a.is_zero() else a * b.log(), 15, "log(b)", "a / b"
    ),
    "lgamma": _special("gammaln", _lgamma, 80, "digamma(a)"),
    "digamma": _special("digamma", arb.digamma, 80, "trigamma(a)"),
    "trigamma": Operation("", lambda a: arb(2).zeta(a), (), 0),  # only in true derivatives
}
TESTS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"})
