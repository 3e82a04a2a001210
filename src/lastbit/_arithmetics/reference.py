"""The audit's reference: float64 words, casts as the identity, and literals as written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.native import is_float_cast, run_in, runs_natively
from lastbit._arithmetics.rules import find_rule
from lastbit._arithmetics.rules.casts import CAST_NAME
from lastbit._formats import FLOAT64, is_complex, real_dtype
from lastbit._interpreter import transformed
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._words import Format, Words
from lastbit._words.convert import convert
from lastbit._words.subnormals import to_float64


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


def _is_float64(aval: Any) -> bool:
    return has_float_dtype(aval) and real_dtype(aval.dtype) == FLOAT64


def _widths(jaxpr: Any, words: int) -> Iterator[int]:
    """For each float that a program makes, the float64 words that have twice its digits."""
    for equation in jaxpr.eqns:
        nested = (
            equation.params["arithmetic"]
            if equation.primitive is transformed.transformed_p
            else None
        )
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _widths(inner, words * (nested.format(FLOAT64).count if nested else 1))
        # A Python number is a weak float64 on its way into a narrower program.
        only_passes = equation.primitive.name in ("broadcast_in_dim", "convert_element_type", "jit")
        for aval in (variable.aval for variable in equation.outvars):
            yield 2 * words if _is_float64(aval) and not (aval.weak_type and only_passes) else words


def words_needed(jaxpr: _compat.Jaxpr) -> int:
    least = 2 if any(map(_is_float64, jaxpr.out_avals)) else 1
    return min(4, max(least, *_widths(jaxpr.jaxpr, 1), 1))
