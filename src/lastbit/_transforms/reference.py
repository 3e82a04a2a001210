"""The audit's reference: the same program in float64 words, with every cast the identity."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._formats import FLOAT64, is_complex, is_inexact, real_dtype
from lastbit._interpreter import carrier
from lastbit._interpreter.arithmetic import Arithmetic, Call, Value, has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.layout import group
from lastbit._transforms.rules import find_rule
from lastbit._transforms.rules.table import USER_RULES
from lastbit._words import Format, Words
from lastbit._words.container import from_leaves
from lastbit._words.convert import convert
from lastbit._words.subnormals import to_float64

_DTYPE_PARAMS = ("dtype", "new_dtype", "out_dtype", "preferred_element_type")
_AS_TRACED = ("bitcast_convert_type", "nextafter", "rng_uniform")
_SCATTERS: dict[str, Any] = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}


@dataclass(frozen=True)
class Reference(Arithmetic):
    words: int
    has_effects: ClassVar[bool] = False

    def format(self, dtype: np.dtype) -> Format:
        return Format(np.dtype("complex128") if is_complex(dtype) else FLOAT64, self.words)

    def enter(self, array: Any) -> Value:
        if not has_float_dtype(array):
            return array
        return super().enter(to_float64(array))

    def apply(self, call: Call) -> Sequence[Value] | None:
        name, (format, *_) = call.site.name, call.out_formats or [None]
        if name == "reduce_precision":
            return call.operands
        if name == "convert_element_type" and format and isinstance(call.operands[0], Words):
            return [convert(call.operands[0], format)]
        if self.words == 1 and _runs_natively(call):
            return self._natively(call)
        rule = find_rule(call)
        return rule(call) if rule else None

    def _natively(self, call: Call) -> Sequence[Value]:
        arrays = [x.head if isinstance(x, Words) else x for x in call.operands]
        params = call.params
        if call.site.name in _SCATTERS:  # their parameters hold a jaxpr in the narrow dtype
            options = {
                name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")
            }
            results = [_SCATTERS[call.site.name](*arrays, params["dimension_numbers"], **options)]
        else:
            changes: dict[str, Any] = {
                name: self.format(params[name]).dtype
                for name in _DTYPE_PARAMS
                if params.get(name) is not None and is_inexact(params[name])
            }
            if "precision" in params:
                changes["precision"] = (lax.Precision.HIGHEST,) * 2
            results = call.bind(*arrays, **changes)
        return [Words([x], 1) if has_float_dtype(x) else x for x in results]

    def apply_function(self, name: str, call: Call) -> Sequence[Value] | None:
        rule = find_rule(call, name)
        return rule(call) if rule else None

    def unsupported(self, call: Call) -> Sequence[Value]:
        raise UnsupportedPrimitiveError(
            f"{call.site} has no rule in the reference's precision.\n"
            "Move it out of the audited function, and pass its result in."
        )

    def around(self, inner: Arithmetic) -> Arithmetic:
        return self


def _runs_natively(call: Call) -> bool:
    name = call.site.name
    holds_program = any(map(_compat.is_jaxpr, call.params.values())) and name not in _SCATTERS
    primitive = call.site.equation.primitive
    built_in = _compat.is_built_in(primitive) and primitive not in USER_RULES
    return built_in and not holds_program and name not in _AS_TRACED


def _is_float64(aval: Any) -> bool:
    return has_float_dtype(aval) and real_dtype(aval.dtype) == FLOAT64


def _widths(jaxpr: Any, words: int) -> Iterator[int]:
    """For each float that a program makes, the float64 words that have twice its digits."""
    for equation in jaxpr.eqns:
        is_carrier = equation.primitive is carrier.carrier_p
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _widths(
                inner, words * equation.params["arithmetic"].words if is_carrier else words
            )
        # A Python number is a weak float64 on its way into a narrower program.
        only_passes = equation.primitive.name in ("broadcast_in_dim", "convert_element_type", "jit")
        for aval in (variable.aval for variable in equation.outvars):
            yield 2 * words if _is_float64(aval) and not (aval.weak_type and only_passes) else words


def words_needed(jaxpr: _compat.Jaxpr) -> int:
    least = 2 if any(map(_is_float64, jaxpr.out_avals)) else 1
    return min(4, max(least, *_widths(jaxpr.jaxpr, 1), 1))


def reference(jaxpr: _compat.Jaxpr) -> Callable[..., list[Value]]:
    """A compiled function from the jaxpr's inputs to its outputs without their rounding errors."""
    jaxpr = _compat.without_dead_code(jaxpr)
    arithmetic, x64 = Reference(words_needed(jaxpr)), jax.enable_x64.value
    outputs = tuple(
        arithmetic.format(aval.dtype) if has_float_dtype(aval) else None for aval in jaxpr.out_avals
    )

    @jax.jit
    def compiled(*arrays: Any) -> list[Value]:
        inputs = (None,) * len(arrays)
        results = carrier.call(
            jaxpr, arrays, arithmetic=arithmetic, inputs=inputs, outputs=outputs, x64=x64
        )
        return [
            from_leaves(leaves, format) if format else leaves[0]
            for leaves, format in zip(group(results, outputs), outputs, strict=True)
        ]

    def run(*arguments: Any) -> list[Value]:
        # Python numbers and NumPy arrays get their dtypes under the caller's setting.
        arrays = [
            x if isinstance(x, jax.Array) else np.asarray(x).astype(aval.dtype)
            for x, aval in zip(arguments, jaxpr.in_avals, strict=True)
        ]
        with jax.enable_x64(True):
            results: list[Value] = compiled(*arrays)
        return results

    return run
