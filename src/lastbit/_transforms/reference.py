"""The audit's reference: float64 words, casts as the identity, and literals as written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._formats import FLOAT64, is_complex, is_inexact, real_dtype
from lastbit._interpreter import carrier
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.sites import Site
from lastbit._transforms.rules import find_rule
from lastbit._transforms.rules.casts import CAST_NAME
from lastbit._transforms.rules.exact_sums import stated_exact_rule
from lastbit._transforms.rules.table import USER_RULES
from lastbit._words import Format, Words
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

    def format(self, dtype: np.dtype) -> Format:
        return Format(np.dtype("complex128") if is_complex(dtype) else FLOAT64, self.words)

    def enter(self, array: Any) -> Value:
        if not has_float_dtype(array):
            return array
        return super().enter(to_float64(array))

    def constant(self, value: Any, aval: Any) -> Value:
        written = _compat.as_written(value) if has_float_dtype(aval) else None
        if written is None:
            return super().constant(value, aval)
        return Words([jnp.asarray(written, self.format(aval.dtype).dtype)], self.words)

    def rule(self, call: Call, function: str | None) -> Rule | None:
        if call.site.name in ("reduce_precision", CAST_NAME) or is_float_cast(call.site):
            return lambda call: [convert(call.operands[0], call.out_formats[0])]
        if self.words == 1 and not function and runs_natively(call):
            return lambda call: run_in(call, call.operands, lambda dtype: self.format(dtype).dtype)
        return find_rule(call, function)

    def unsupported(self, call: Call) -> Sequence[Value]:
        raise UnsupportedPrimitiveError(
            f"{call.site} has no rule in the reference's precision.\n"
            "Move it out of the audited function, and pass its result in."
        )

    def around(self, inner: Arithmetic) -> Arithmetic:
        return self


def is_float_cast(site: Site) -> bool:
    avals = site.in_avals + site.out_avals
    return site.name == "convert_element_type" and all(map(has_float_dtype, avals))


def run_in(
    call: Call, operands: Sequence[Value], dtype_for: Callable[[np.dtype], np.dtype]
) -> Sequence[Value]:
    """The primitive itself on one-word `operands`, with other dtypes in its parameters too."""
    arrays = [x.head if isinstance(x, Words) else x for x in operands]
    params = call.params
    if call.site.name in _SCATTERS:  # their parameters hold a jaxpr in the traced dtype
        options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
        results = [_SCATTERS[call.site.name](*arrays, params["dimension_numbers"], **options)]
    else:
        changes: dict[str, Any] = {
            name: dtype_for(params[name])
            for name in _DTYPE_PARAMS
            if params.get(name) is not None and is_inexact(params[name])
        }
        if "precision" in params and has_float_dtype(result := call.site.out_avals[0]):
            changes["preferred_element_type"] = dtype = dtype_for(result.dtype)
            if real_dtype(dtype) == FLOAT64:
                changes["precision"] = (lax.Precision.HIGHEST,) * 2
        wanted = changes.get("preferred_element_type")
        if call.site.name == "dot_general" and _compat.is_fragile_product(arrays[0].dtype, wanted):
            results = [_shielded_product(call, *arrays, **changes)]
        else:
            results = call.bind(*arrays, **changes)
    return [Words([x], 1) if has_float_dtype(x) else x for x in results]


def _shielded_product(call: Call, a: Any, b: Any, **changes: Any) -> Any:
    """A `dot_general` in its plainest layout, which no transpose can be folded into."""
    (a_summed, b_summed), (a_batch, b_batch) = call.params["dimension_numbers"]
    batch, summed = tuple(range(len(a_batch))), range(len(a_summed))
    a_places = tuple(a.ndim - len(summed) + i for i in summed)
    b_places = tuple(len(batch) + i for i in summed)
    a = jnp.moveaxis(a, (*a_batch, *a_summed), batch + a_places)
    b = jnp.moveaxis(b, (*b_batch, *b_summed), batch + b_places)
    numbers = ((a_places, b_places), (batch, batch))
    (result,) = call.bind(*lax.optimization_barrier((a, b)), dimension_numbers=numbers, **changes)
    return lax.optimization_barrier(result)


def runs_natively(call: Call) -> bool:
    name = call.site.name
    holds_program = any(map(_compat.is_jaxpr, call.params.values())) and name not in _SCATTERS
    primitive = call.site.equation.primitive
    built_in = _compat.is_built_in(primitive) and primitive not in USER_RULES
    return built_in and not (holds_program or name in _AS_TRACED or stated_exact_rule(call))


def _is_float64(aval: Any) -> bool:
    return has_float_dtype(aval) and real_dtype(aval.dtype) == FLOAT64


def _widths(jaxpr: Any, words: int) -> Iterator[int]:
    """For each float that a program makes, the float64 words that have twice its digits."""
    for equation in jaxpr.eqns:
        nested = equation.params["arithmetic"] if equation.primitive is carrier.carrier_p else None
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _widths(inner, words * (nested.format(FLOAT64).count if nested else 1))
        # A Python number is a weak float64 on its way into a narrower program.
        only_passes = equation.primitive.name in ("broadcast_in_dim", "convert_element_type", "jit")
        for aval in (variable.aval for variable in equation.outvars):
            yield 2 * words if _is_float64(aval) and not (aval.weak_type and only_passes) else words


def words_needed(jaxpr: _compat.Jaxpr) -> int:
    least = 2 if any(map(_is_float64, jaxpr.out_avals)) else 1
    return min(4, max(least, *_widths(jaxpr.jaxpr, 1), 1))
