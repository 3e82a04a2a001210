"""Casts, and the primitives that make floats from nothing."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit._arithmetics.rules.table import elementwise, rule, stored, widened
from lastbit._formats import FLOAT64, precision, real_dtype
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Format, Words, order
from lastbit._words.container import make_complex
from lastbit._words.convert import convert, from_integer, round_to_odd, to_integer

CAST_NAME = "lastbit_cast"

elementwise(
    {"complex": make_complex, "real": lambda z: z.real, "imag": lambda z: z.imag}, domain="complex"
)


@rule("convert_element_type", domain="both")
def _cast(call: Call) -> Sequence[Value]:
    (x,), (format,), (source,) = call.operands, call.out_formats, call.site.in_avals
    if format is None:
        return [to_integer(x, call.params["new_dtype"])]
    if source.weak_type and isinstance(x, Words) and len(x.parts) == 1:
        # JAX rounds most Python numbers while tracing; `jnp.where` leaves it to this cast.
        return call.run_as_traced()
    return [convert(x, format) if isinstance(x, Words) else from_integer(x, format)]


@rule(CAST_NAME, domain="both")
def _stated_cast(call: Call) -> Sequence[Value]:
    """`lastbit.cast`: as `astype` if that would do, and otherwise to one word."""
    (x, *bits), (format,), params = call.operands, call.out_formats, call.params
    if params["rounding"] == "nearest" and not params["saturate"] and format.count > 1:
        return [convert(x, format)]
    if len(x.parts) > 1:
        pair = convert(x, Format(np.dtype("complex128") if x.is_complex else FLOAT64, 2))
        is_narrow = real_dtype(params["new_dtype"]) != FLOAT64 and not x.is_complex
        x = Words([round_to_odd(*pair.padded()) if is_narrow else pair.head], 1)
    return [call.arithmetic.enter(result) for result in call.bind(x.head, *bits)]


@rule("iota", domain="both")
def _iota(call: Call) -> Sequence[Value]:
    (format,), shape, axis = call.out_formats, call.params["shape"], call.params["dimension"]
    if shape[axis] <= 2 ** precision(format.dtype):
        return [Words(call.bind(dtype=format.dtype), format.count)]
    return [from_integer(lax.broadcasted_iota(np.int32, shape, axis), format)]


@rule("empty", "empty2", "zeros_like", domain="both")
def _zeros(call: Call) -> Sequence[Value]:
    (format,), (aval,) = call.out_formats, call.site.out_avals
    return [Words([jnp.zeros(aval.shape, format.dtype)], format.count)]


@rule("reduce_precision")
def _reduce_precision(call: Call) -> Sequence[Value]:
    own = jnp.finfo(call.site.in_avals[0].dtype)
    if call.params["mantissa_bits"] >= own.nmant and call.params["exponent_bits"] >= own.nexp:
        return call.operands  # `jax.checkpoint` marks its residuals so
    (x,) = widened(call, in_float64=call.params["mantissa_bits"] > 21)
    head, rest = order.canonical(x).padded(2)[:2]
    bits = min(call.params["mantissa_bits"], own.nmant)
    sticky = round_to_odd(head, rest) if bits < precision(x.dtype) - 2 else head
    return stored(call, Words(call.bind(sticky, mantissa_bits=bits), x.count))
