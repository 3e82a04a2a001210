"""The arithmetic in which no float is narrower than a floor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lastbit import _compat
from lastbit._arithmetics.native import is_float_cast, run_in, runs_natively
from lastbit._arithmetics.rules import find_rule
from lastbit._formats import is_complex
from lastbit._formats.names import at_least
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.plain import Plain
from lastbit._words import Format, Words, exact
from lastbit._words.convert import convert


@dataclass(frozen=True)
class Widened(Arithmetic):
    """`astype` rounds no further than the floor, and literals count as written."""

    floor: np.dtype
    words: int = 1

    def format(self, dtype: np.dtype) -> Format:
        return Format(at_least(np.dtype(dtype), self.floor), self.words)

    def is_observable(self) -> bool:
        return self.words == 1

    def enter(self, array: Any) -> Value:
        if self.words > 1 or not has_float_dtype(array):
            return super().enter(array)
        return convert(Words([array], 1), self.format(array.dtype))

    def constant(self, value: Any, aval: Any) -> Value:
        is_real = has_float_dtype(aval) and not is_complex(aval.dtype)
        written = _compat.as_written(value) if is_real else None
        if written is None:
            return super().constant(value, aval)
        return exact.constant(written, self.format(aval.dtype))

    def rule(self, call: Call, function: str | None) -> Rule | None:
        if is_float_cast(call.site):
            return lambda call: [convert(call.operands[0], call.out_formats[0])]
        if self.words > 1:
            return find_rule(call, function)
        if function:
            return None
        if runs_natively(call) and call.site.name != "reduce_precision":
            return lambda call: run_in(call, call.operands, lambda dtype: self.format(dtype).dtype)
        floats = filter(has_float_dtype, call.site.in_avals + call.site.out_avals)
        if all(self.format(aval.dtype).dtype == aval.dtype for aval in floats):
            return Plain().rule(call, function)
        return find_rule(call)

    def unsupported(self, call: Call) -> Sequence[Value]:
        where = f"{self.floor} pairs" if self.words > 1 else self.floor
        raise UnsupportedPrimitiveError(
            f"{call.site} cannot be run in {where}.\nMove it out of the transformed function."
        )

    def around(self, inner: Arithmetic) -> Arithmetic:
        return inner.widened_by(self)

    def widened_by(self, outer: Any) -> Arithmetic:
        return Widened(at_least(self.floor, outer.floor), max(self.words, outer.words))
