"""The constants that JAX's own functions round to the dtype, restored to full width.

`jnp.log10`, `jnp.deg2rad` and the derivative of `sinpi` leave no call in a jaxpr, only a
product or a difference with a literal. Its traceback tells JAX's literal from the user's, which
stays as it is.
"""

import inspect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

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
_JAX = str(Path(jax.__file__).parent)
_JIT_BOUNDARY = "reraise_with_filtered_traceback"  # all that shows of an inlined function
_DIFFERENTIATES = frozenset({"_pjit_jvp", "_pjit_linearize"})
_OF_INLINED_FUNCTIONS = (1 / LN10, PI / 180, 180 / PI, Fraction(1, 3))
_BY_FUNCTION: dict[str, Sequence[Fraction]] = {
    **dict.fromkeys(["erf", "erfc"], (2 / _ROOT_PI, -2 / _ROOT_PI)),
    "cbrt": (Fraction(1, 3),),
    "erf_inv": (_ROOT_PI / 2,),
    "_ndtr": (_root(Fraction(1, 2)),),
    **dict.fromkeys(["radians", "degrees"], _OF_INLINED_FUNCTIONS),
    **dict.fromkeys(["sinc", "sinpi", "cospi", "tanpi"], (PI, -PI)),
    **dict.fromkeys(["asinpi", "acospi", "atanpi", "atan2pi"], (1 / PI, -1 / PI, PI)),
    **dict.fromkeys(["exp2m1", "log2p1", "logaddexp2", "_logaddexp2_jvp"], (LN2, 1 / LN2)),
    # In JAX 0.10, the derivatives of log_ndtr and of erfcx, whose rule is a lambda.
    "_norm_logpdf": (LN_SQRT_2PI,),
    "<lambda>": (2 / _ROOT_PI,),
}
_product, _difference, _polynomial = (RULES[name, False] for name in ("mul", "sub", "polynomial"))
# Traced under a rule, the jitted one would enter JAX's cache with the tracebacks of the site.
_plain_sinc = inspect.unwrap(jnp.sinc)


def callers_of(call: Call) -> list[str]:
    """JAX's functions between the user's code and this site, innermost first."""
    traceback = call.site.equation.source_info.traceback
    frames = traceback.frames if traceback else []
    inside = itertools.takewhile(lambda frame: frame.file_name.startswith(_JAX), frames)
    return [frame.function_name.rpartition(".")[2] for frame in inside]


def restored(atom: Any, call: Call) -> Fraction | None:
    aval = atom.aval
    if not isinstance(atom, Literal) or aval.shape:
        return None
    dtype = aval.dtype
    value = np.asarray(atom.val).astype(dtype)
    callers = callers_of(call)
    known = [exact for name in callers for exact in _BY_FUNCTION.get(name, ())]
    if callers[-1:] == [_JIT_BOUNDARY]:
        known += _OF_INLINED_FUNCTIONS
    if callers[-2:] == [_JIT_BOUNDARY, "__call__"] and _DIFFERENTIATES.intersection(callers):
        known.append(LN2)  # JAX 0.12's logaddexp2 is a ufunc, and shows as any other does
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
    if "sinc" not in callers_of(call):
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
