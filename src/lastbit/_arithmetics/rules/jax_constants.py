"""The constants that JAX's own functions round to the dtype, restored to full width.

`jnp.log10`, `jnp.deg2rad` and the derivative of `sinpi` leave no call in a jaxpr, only a
product or a difference with a literal. Its traceback tells JAX's literal from the user's, which
stays as it is.
"""

import inspect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._arithmetics.rules import arithmetic  # noqa: F401  (its rules are wrapped here)
from lastbit._arithmetics.rules.table import RULES, rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, elementary, order
from lastbit._words.elementary import finite
from lastbit._words.elementary.tables import LN2, LN10, PI
from lastbit._words.special.tables import LN_SQRT_2PI


def _root(x: Fraction) -> Fraction:
    return Fraction(math.isqrt(int(x * 4**300)), 2**300)


_ROOT_PI = _root(PI)
_CONSTANTS = {
    "1/3": Fraction(1, 3), "sqrt 1/2": _root(Fraction(1, 2)), "ln sqrt 2pi": LN_SQRT_2PI,
    "ln 2": LN2, "1/ln 2": 1 / LN2, "1/ln 10": 1 / LN10,
    "pi": PI, "-pi": -PI, "1/pi": 1 / PI, "-1/pi": -1 / PI, "pi/180": PI / 180, "180/pi": 180 / PI,
    "2/sqrt pi": 2 / _ROOT_PI, "-2/sqrt pi": -2 / _ROOT_PI, "sqrt pi/2": _ROOT_PI / 2,
}  # fmt: skip
_product, _difference, _polynomial = (RULES[name, False] for name in ("mul", "sub", "polynomial"))
# Traced under a rule, the jitted one would enter JAX's cache with the tracebacks of the site.
_plain_sinc = inspect.unwrap(jnp.sinc)


def restored(atom: Any, call: Call) -> Fraction | None:
    aval = atom.aval
    if not isinstance(atom, Literal) or aval.shape:
        return None
    dtype = aval.dtype
    value = np.asarray(atom.val).astype(dtype)
    known = (_CONSTANTS[name] for name in _compat.possible_constants(call.site.equation))
    return next((exact for exact in known if np.asarray(float(exact)).astype(dtype) == value), None)


@rule("mul")
def _mul(call: Call) -> Sequence[Value] | None:
    for i, atom in enumerate(call.site.equation.invars):
        if exact := restored(atom, call):
            other = widened(call, in_float64=True)[1 - i]
            result = other * exact
            if exact == 1 / LN10:  # log10(1000) is 3
                result = finite.snap(result, result.head == jnp.floor(result.head))
            return stored(call, result)
    return _product(call)


@rule("sub")
def _sub(call: Call) -> Sequence[Value] | None:
    exact = restored(call.site.equation.invars[1], call)
    return stored(call, widened(call)[0] - exact) if exact else _difference(call)


def _sinc_body(aval: Any) -> Any:
    return jax.make_jaxpr(_plain_sinc)(jax.ShapeDtypeStruct(aval.shape, aval.dtype))


@rule("polynomial")
def _sinc_polynomial(call: Call) -> Sequence[Value] | None:
    """JAX 0.12's sinc cuts off the series of (sinc(r) - 1) / r² in r² to suit the dtype."""
    if not _compat.is_in_sinc(call.site.equation):
        return _polynomial(call)
    (whole,) = (
        e for e in _sinc_body(call.site.in_avals[0]).eqns if e.primitive.name == call.site.name
    )
    derivatives = len(whole.invars) - len(call.operands)  # each one drops a coefficient

    def coefficient(k: int) -> Fraction:
        n = k + derivatives + 1
        return (-PI * PI) ** n * math.perm(n - 1, derivatives) / math.factorial(2 * n + 1)

    weight = 1 / abs(float(coefficient(0)))
    return stored(call, finite.series(widened(call, True)[0], coefficient, 0.25, weight))


def _steps(jaxpr: Any) -> list[str]:
    return [e.primitive.name for e in jaxpr.eqns if e.primitive.name != "broadcast_in_dim"]


@rule("sinc()")
def _sinc(call: Call) -> Sequence[Value] | None:
    """sin(pi·x) would lose the zeros, even with all the digits of pi."""
    site = call.site
    if site.name != "jit" or len(site.in_avals) != 1 or len(site.out_avals) != 1:
        return None
    if not isinstance(call.operands[0], Words):
        return None
    if _steps(site.params["jaxpr"]) != _steps(_sinc_body(site.in_avals[0])):
        return None  # a piece that autodiff split off
    (x,) = widened(call, in_float64=True)
    size = jnp.abs(x.head)
    at_infinity = _plain_sinc(jnp.float64(np.inf))  # the releases differ
    result = order.where(size < 2.0**-120, 1, elementary.sinpi(x) * (1 / PI) / x)
    result = order.where(result.head == 0, 0, result)
    return stored(call, order.where(size == np.inf, at_infinity, result))
