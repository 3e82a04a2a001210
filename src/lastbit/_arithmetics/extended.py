"""The arithmetic of `doubledouble`: each float is several words of its own dtype."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.float32_pairs import pair_rule
from lastbit._arithmetics.recipes import warn_of_recipe
from lastbit._arithmetics.rules import find_rule
from lastbit._arithmetics.rules.casts import CAST_NAME
from lastbit._arithmetics.rules.table import USER_RULES
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.literals import Number
from lastbit._words import Format

MOST_WORDS = 4


def can_have_tail(dtype: np.dtype) -> bool:
    """A tail needs a sign, a zero, and a byte to itself."""
    info = jnp.finfo(dtype)
    return info.bits >= 8 and float(info.min) < 0


@dataclass(frozen=True)
class Extended(Arithmetic):
    words: int
    round_unsupported: bool = False

    def format(self, dtype: np.dtype) -> Format:
        return Format(np.dtype(dtype), self.words if can_have_tail(dtype) else 1)

    def exact_constant(self, number: Number, value: Any, aval: Any) -> Value:
        if isinstance(_compat.as_written(value), int):  # the user's, which counts as JAX rounded it
            return self.constant(value, aval)
        return super().exact_constant(number, value, aval)

    def rule(self, call: Call, function: str | None) -> Rule | None:
        site = call.site
        dtypes = [aval.dtype for aval in site.in_avals + site.out_avals if has_float_dtype(aval)]
        possible = site.name in ("convert_element_type", "bitcast_convert_type", CAST_NAME) or all(
            map(can_have_tail, dtypes)
        )
        if not possible or call.run.has_float64 or site.equation.primitive in USER_RULES:
            return find_rule(call, function) if possible else None
        return pair_rule(call, function, self.words)

    def has_x64(self, has_float64: bool) -> bool:
        return has_float64

    def rolls_loops(self) -> bool:
        return True

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        warn_of_recipe(call)
        return compute(call)

    def unsupported(self, call: Call) -> Sequence[Value]:
        site = call.site
        dtype = next(a.dtype for a in site.in_avals + site.out_avals if has_float_dtype(a))
        where = " for a TPU, which has no true float64" * (not call.run.has_float64)
        if not self.round_unsupported:
            raise UnsupportedPrimitiveError(
                f"{site} has no double-word rule{where}.\nMove it out of the transformed function, "
                f'or pass unsupported="round" to run it in {dtype}.'
            )
        if site.name not in call.run.warned:
            call.run.warned.add(site.name)
            warnings.warn(f"{site} has no double-word rule, and runs in {dtype}.", stacklevel=1)
        return call.run_as_traced()

    def around(self, inner: Arithmetic) -> "Extended":
        if not isinstance(inner, Extended):
            return self
        words = self.words * inner.words
        if words > MOST_WORDS:
            raise ValueError(
                f"{inner.words} words inside {self.words} make {words}, and lastbit supports at "
                f"most {MOST_WORDS} words. Remove one doubledouble, or use a wider dtype."
            )
        return Extended(words, self.round_unsupported or inner.round_unsupported)
