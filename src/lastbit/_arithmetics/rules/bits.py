"""What depends on a float's bits, or must run as it was traced."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from lastbit._arithmetics.rules.table import computes, elementwise, rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value, leave
from lastbit._words import Words, arithmetic, order
from lastbit._words.convert import convert
from lastbit._words.error_free import exponent

# Bits are those of the value rounded to its dtype, and random draws are inputs.
rule("bitcast_convert_type", "random_gamma", "rng_uniform", domain="both")(Call.run_as_traced)


@rule("nextafter")
def _nextafter(call: Call) -> Sequence[Value]:
    """One ulp of the dtype toward y. The tail stays, so a step there and back is exact."""
    aval, (format,) = call.site.in_avals[0], call.out_formats
    x, y = widened(call)
    start, end = (leave(operand, aval) for operand in call.operands)
    toward = jnp.where(order.less(x, y), jnp.inf, jnp.where(order.less(y, x), -jnp.inf, end))
    (step,) = call.bind(start, toward.astype(aval.dtype))
    start, step = (call.arithmetic.enter(value) for value in (start, step))
    tail = x - convert(start, x.format)
    moved = convert(convert(step, x.format) + tail, format)
    # Arithmetic would flush the subnormal next to zero.
    return [order.where(jnp.abs(tail.head) > 0, moved, step)]


@rule("frexp()")
def _frexp(call: Call) -> Sequence[Value] | None:
    formats = call.out_formats  # an unused result may have been pruned
    if len(call.operands) != 1 or not isinstance(call.operands[0], Words):
        return None
    if [format is None for format in formats] not in ([False, True], [False], [True]):
        return None
    (x,) = widened(call)
    if len(x.parts) == 1 and call.operands[0].dtype == call.site.in_avals[0].dtype:
        return None  # with no tail to keep, JAX's own code is exact, and reads subnormals
    power = exponent(x.head) + 1
    power -= order.less(order.absolute(arithmetic.ldexp(x, -power)), 0.5)
    power = jnp.where(jnp.isfinite(x.head) & (x.head != 0), power, 0)
    results = [
        arithmetic.ldexp(x, -power) if format else power.astype(aval.dtype)
        for format, aval in zip(formats, call.site.out_avals, strict=True)
    ]
    return stored(call, results)


@computes("ldexp()")
def _ldexp(*operands: Value, **_: object) -> object:
    if [isinstance(x, Words) for x in operands] != [True, False]:
        return NotImplemented
    return arithmetic.ldexp(operands[0], operands[1].astype(jnp.int32))


@computes("copysign()")
def _copysign(*operands: Value, **_: object) -> object:
    if [isinstance(x, Words) for x in operands] != [True, True]:
        return NotImplemented
    return order.with_sign_of(order.absolute(operands[0]), operands[1].head)


def _in_total_order(primitive: Any, relation: Any) -> Any:
    def compare(x: Words, y: Words) -> Value:
        # Only NaNs and zeros are ordered otherwise than as numbers.
        ordinary = (jnp.abs(x.head) > 0) & (jnp.abs(y.head) > 0)
        return jnp.where(ordinary, order.compare(relation, x, y), primitive.bind(x.head, y.head))

    return compare


elementwise(
    {
        "eq_to": _in_total_order(lax.eq_to_p, jnp.equal),
        "lt_to": _in_total_order(lax.lt_to_p, jnp.less),
        "le_to": _in_total_order(lax.le_to_p, jnp.less_equal),
    }
)
