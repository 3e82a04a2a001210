"""Functions of JAX's whose formulas would miss their exact values, even with all their digits."""

import inspect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.rules.arithmetic import multiplied
from lastbit._arithmetics.rules.table import RULES, rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._interpreter.literals import ONE_OVER_LN10, Number, exact_number
from lastbit._interpreter.sites import Site
from lastbit._words import Words, elementary, order
from lastbit._words.elementary import finite
from lastbit._words.elementary.tables import PI

_polynomial = RULES["polynomial", False]
# Traced under a rule, the jitted one would enter JAX's cache with the tracebacks of the site.
_plain_sinc = inspect.unwrap(jnp.sinc)


def is_log10(site: Site) -> bool:
    numbers = (exact_number(site, atom) for atom in site.equation.invars)
    return site.name == "mul" and Number(ONE_OVER_LN10) in numbers


@rule("mul")
def _mul(call: Call) -> Sequence[Value] | None:
    if not is_log10(call.site):
        return multiplied(call)
    a, b = widened(call, in_float64=True)
    result = a * b  # log10(1000) is 3
    return stored(call, finite.snap(result, result.head == jnp.floor(result.head)))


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
