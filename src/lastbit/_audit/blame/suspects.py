"""Reading a site's record: what kind of loss it would be, and how guilty it looks."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._audit.blame.ledger import Record
from lastbit._audit.findings import Element
from lastbit._formats import precision, real_dtype
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site

ADDITIONS = frozenset({"add", "sub", "add_any"})
SUMS = frozenset(
    """
    conv_general_dilated cumsum dot_general psum psum_invariant reduce reduce_scatter reduce_sum
    reduce_window reduce_window_sum scatter-add scatter-sub select_and_scatter_add
    """.split()
)
PRODUCTS = frozenset({"mul", "square", "integer_pow"})
CASTS = frozenset({"convert_element_type", "reduce_precision"})
OUT_OF_RANGE = frozenset({"overflow", "underflow", "constant"})
_STEPS = frozenset({"floor", "ceil", "round", "sign"})
_MAGNIFIES = 6  # the factor from which an error's growth counts as a loss of its own


def _relative(element: Element) -> float:
    if element.value == element.accurate or math.isnan(element.accurate):
        return 0.0
    gap = abs(element.value - element.accurate)
    return gap / abs(element.accurate) if gap < abs(element.accurate) else 1.0


@dataclass(frozen=True)
class Suspect:
    number: int
    site: Site
    record: Record
    sources: list[int]  # for each operand, the sites that made it

    @cached_property
    def _floats(self) -> list[int]:
        avals = self.site.in_avals
        return [
            i for i, aval in enumerate(avals) if has_float_dtype(aval) and math.prod(aval.shape)
        ]

    @cached_property
    def dtype(self) -> np.dtype:
        avals = self.site.out_avals + self.site.in_avals
        return real_dtype(next((a.dtype for a in avals if has_float_dtype(a)), np.float32))

    @property
    def unit(self) -> float:
        return 2.0 ** -precision(self.dtype)

    @cached_property
    def operands(self) -> tuple[Element, ...]:
        r = self.record
        both = Element(r.first_value, r.first_accurate), Element(r.second_value, r.second_accurate)
        return both[: len(self._floats)]

    @property
    def result(self) -> Element:
        return Element(self.record.value, self.record.accurate)

    @cached_property
    def is_elementwise(self) -> bool:
        return _compat.is_elementwise(self.site.equation)

    @property
    def only_widens(self) -> bool:
        """A widening cast is exact: switched on, it would repeat its operand's rounding."""
        if self.site.name != "convert_element_type":
            return False
        avals = source, target = self.site.in_avals[0], self.site.out_avals[0]
        floats = all(map(has_float_dtype, avals))
        return floats and not source.weak_type and source.dtype.itemsize < target.dtype.itemsize

    @property
    def gain(self) -> float:
        return float(max(self.record.gain, self.record.element_gain * self.is_elementwise))

    @property
    def magnifies(self) -> bool:
        return self.gain >= _MAGNIFIES or self.kind == "comparison"

    @cached_property
    def damaged_constant(self) -> Element | None:
        """A constant that the dtype could not hold, or whose rounding alone this site magnifies."""
        pairs = list(zip(self._floats, self.operands, strict=False))
        invars = self.site.equation.invars
        if self.site.name in CASTS and invars[0].aval.weak_type and not self.sources[0]:
            pairs = [(0, self.result)]
        for position, element in pairs:
            error = _relative(element)
            # Inputs are exact, so an inexact operand that no site made is a literal.
            if error and (isinstance(invars[position], Literal) or not self.sources[position]):
                alone = all(other is element or not _relative(other) for _, other in pairs)
                ruined = error > 2 * self.unit or abs(element.value) == 1
                if ruined or (
                    alone and self.gain >= _MAGNIFIES and self.site.name not in ADDITIONS
                ):
                    return element
        return None

    @cached_property
    def kind(self) -> str:
        name, record, info = self.site.name, self.record, jnp.finfo(self.dtype)
        is_own = record.error_after > 4 * record.error_before
        if self.damaged_constant:
            return "constant"
        is_discrete = not any(map(has_float_dtype, self.site.out_avals)) or name in (
            "sort",
            "top_k",
        )
        if (record.flipped and is_discrete) or (name in _STEPS and is_own):
            return "comparison"
        if not math.isfinite(record.value) and math.isfinite(record.accurate):
            if all(math.isfinite(x.value) for x in self.operands):
                inside_a_sum = name in SUMS and math.isinf(record.value)
                return (
                    "overflow" if abs(record.accurate) > float(info.max) or inside_a_sum else "nan"
                )
        tiny = float(info.tiny)
        if is_own and record.error_after > 4 * self.unit and name not in SUMS | ADDITIONS:
            if any(0 < abs(x.accurate) < tiny for x in (self.result, *self.operands)):
                return "underflow"
        if is_own and record.error_after > 4 * self.unit and 0 < record.largest < tiny:
            return "underflow"
        if name in CASTS:
            return "narrowing cast"
        if name in SUMS:
            terms = [abs(x.accurate) for x in self.operands]
            term = (
                math.prod(terms)
                if name in ("dot_general", "conv_general_dilated")
                else max(terms, default=0)
            )
            return "cancellation" if term > 4 * record.largest else "accumulation"
        if self.gain < _MAGNIFIES:
            return "rounding"
        magnified = name in ADDITIONS or (self.is_elementwise and record.error_before > 0)
        return "cancellation" if magnified else "inaccurate primitive"

    @cached_property
    def suspicion(self) -> float:
        """In digits, more or less. It only orders the search."""
        record, kind = self.record, self.kind
        weight = 0.25 if self.is_elementwise else 0.02
        score = math.log10(max(record.gain, 1)) + weight * math.log10(max(record.element_gain, 1))
        score += {"comparison": 1.5, "narrowing cast": 0.5, "accumulation": 0.3}.get(kind, 0)
        if kind in OUT_OF_RANGE:
            score += 2
        if self.site.name in ADDITIONS:
            score += math.log10(max(record.runs, 1)) / 4
        return score + 1e-3 * math.log10(max(record.error / self.unit, 1))
