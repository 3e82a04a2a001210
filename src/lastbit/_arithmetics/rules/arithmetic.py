"""Arithmetic, comparisons and rounding to integers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from lastbit import _compat
from lastbit._arithmetics.rules.table import as_floats, computes, elementwise, rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, arithmetic, order
from lastbit._words.fusion import kernel

_scale = kernel(arithmetic.scale)


def _power_of_two(x: Words) -> float | None:
    """The value of a constant that scales exactly, as its reciprocal does too."""
    value = _compat.known_scalar(x.head) if len(x.parts) == 1 else None
    significand, exponent = math.frexp(value or 0)
    return value if abs(significand) == 0.5 and abs(exponent) < 100 else None


def _multiply(x: Words, y: Words) -> Words:
    x, y = (y, x) if _power_of_two(x) else (x, y)
    return _scale(x, y.head) if _power_of_two(y) else arithmetic.multiply(x, y)


def _divide(x: Words, y: Words) -> Words:
    divisor = _power_of_two(y)
    return _scale(x, jnp.asarray(1 / divisor, y.dtype)) if divisor else arithmetic.divide(x, y)


elementwise(
    {
        "add": arithmetic.add,
        "add_any": arithmetic.add,
        "sub": arithmetic.subtract,
        "neg": lambda x: -x,
        "div": _divide,
        "square": lambda x: x * x,
        "one_minus_square": lambda x: (1 - x) * (1 + x),
        "abs": order.absolute,
        "max": order.maximum,
        "min": order.minimum,
    },
    domain="both",
)
elementwise(
    {
        "sqrt": arithmetic.sqrt,
        "fma": lambda x, y, z: x * y + z,
        "fmuladd": lambda x, y, z: x * y + z,
        "polynomial": lambda x, *terms: functools.reduce(lambda p, c: p * x + c, reversed(terms)),
        "sign": lambda x: Words([lax.sign(x.head)], x.count),
        "clamp": lambda low, x, high: order.minimum(order.maximum(low, x), high),
        "floor": order.floor,
        "ceil": order.ceil,
        "is_finite": lambda x: lax.is_finite(x.head),
    }
)
elementwise(
    {
        name: functools.partial(order.compare, relation)
        for name, relation in {
            "eq": jnp.equal,
            "ne": jnp.not_equal,
            "lt": jnp.less,
            "le": jnp.less_equal,
            "gt": jnp.greater,
            "ge": jnp.greater_equal,
        }.items()
    },
    domain="both",
)


@rule("mul", domain="both")
def multiplied(call: Call) -> Sequence[Value] | None:
    """With an `out_dtype`, the factors may be integers, or the result may be one."""
    if call.out_formats[0] is None:
        return None
    are_floats = all(isinstance(x, Words) for x in call.operands)
    return stored(call, _multiply(*(widened(call) if are_floats else as_floats(call))))


@computes("integer_pow", domain="both")
def _integer_pow(x: Words, *, y: int) -> Words:
    return arithmetic.integer_power(x, y)


@computes("round")
def _round(x: Words, *, rounding_method: Any) -> Words:
    ties_to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return order.round_to_integer(x, ties_to_even=ties_to_even)
